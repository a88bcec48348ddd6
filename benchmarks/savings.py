"""What frozen leaves, parity and a prepared first save spare, beside their floors.

python -m benchmarks.savings [frozen] [parity] [slots] [floors] [first] [shapes].
See docs/benchmarks.md.
"""

import argparse
import functools
import gc
import shutil
import statistics
import time

import jax
import numpy as np

from benchmarks import common
from benchmarks.checkpoints import STATES, Trainer
from benchmarks.common import MIB, ms, timed, times
from benchmarks.systems import open_system
from muster import barrier, testing

COMPILATION = 12  # Seconds between the restore and the first save.
median = statistics.median


def in_use(root):
    files = (root / f"host-{jax.process_index()}").rglob("slot-*")
    return sum(path.stat().st_blocks * 512 for path in files)


def paced(system, step, state, pause):
    """One save: the seconds of the call, those until its commit, and the CPU's."""
    time.sleep(pause)
    barrier.wait()
    cpu, start = time.process_time(), time.perf_counter()
    system.save(step, state)
    call = time.perf_counter() - start
    system.wait()
    return {"call": call, "commit": time.perf_counter() - start, "cpu": time.process_time() - cpu}


def medians(samples):
    return {name: median(sample[name] for sample in samples) for name in samples[0]}


def measure_frozen(root, mebibytes, how, options):
    """A hundred leaves, of which one changes, unless all do."""
    target = common.abstract(common.even(100, mebibytes), 1)
    state, system = common.make(target), open_system("Muster", root, target, **options)
    trained = set(target) if how == "nothing" else {"leaf50"}
    through_jit = jax.jit(lambda s: {k: x + (k in trained) for k, x in s.items()}, donate_argnums=0)
    samples, peak = [], 0
    for step in range(1, 16):
        if how == "the same objects":
            state |= common.train_step({"leaf50": state["leaf50"]})
        else:
            state = through_jit(state)
        samples.append(paced(system, step, jax.block_until_ready(state), 2 if step < 4 else 0.2))
        peak = max(peak, in_use(root))
    sent = system.manager.save_stats()[-1].bytes["copy"]
    barrier.wait()
    return medians(samples[4:]) | {"sent": sent / mebibytes / MIB, "held": peak / mebibytes / MIB}


def frozen_rows(processes, mebibytes, kinds, **options):
    for how in kinds:
        with common.ram_directory() as root:
            arguments = root, mebibytes, how, options
            yield how, common.worst(common.launch(measure_frozen, *arguments, processes=processes))


def cells(result):
    timings = [ms(result[name]) for name in ("call", "commit", "cpu")]
    return [*timings, f"{result['sent']:.1%}", times(result["held"])]


HEADERS = ["save call, ms", "save to commit, ms", "CPU, ms", "received", "peak RAM, in shares"]


def frozen(_):
    results = dict(frozen_rows(2, 512, ["nothing", "the same objects", "the same bytes"]))
    rows = [[how, *cells(result)] for how, result in results.items()]
    common.print_table("99% of 512 MiB frozen, with copies", ["frozen", *HEADERS], rows)


def measure_rebuild(root, mebibytes, options):
    system = open_system("Muster", root, common.abstract(common.even(100, mebibytes), 1), **options)
    seconds, (step, state) = timed(system.restore)
    assert step == 15 and common.is_step(state, step)
    barrier.wait()
    return seconds


def parity(_):
    rows = []
    for title, options in [("copies=2", {}), ("parity=4", {"parity": 4})]:
        with common.ram_directory() as root:
            result = common.launch(measure_frozen, root, 256, "nothing", options, processes=4)
            testing.wipe_host(root / "host-1")
            restore = max(common.launch(measure_rebuild, root, 256, options, processes=4))
        rows.append([title, "nothing", *cells(common.worst(result)), ms(restore)])
    for how, result in frozen_rows(4, 256, ["the same objects"], parity=4):
        rows.append(["parity=4", how, *cells(result), ""])
    headers = ["", "frozen", *HEADERS, "restore with a host wiped, ms"]
    common.print_table("Four hosts of 256 MiB", headers, rows)


def measure_slots(root):
    target = common.abstract(common.even(32, 256), 2)
    trainer, system = Trainer(target), open_system("Muster", root, target, every=40)
    calls, used = [], []
    for step in range(1, 80):
        trainer.advance()
        calls.append(timed(lambda step=step: system.save(step, trainer.state))[0])
        used.append(in_use(root) / (256 * MIB))
    system.wait()
    barrier.wait()
    usual = median(calls[10:39])
    return {"before": used[38], "peak": max(used), "after": used[-1], "usual": usual} | {
        "extra": sum(calls[39:60]) - 21 * usual
    }


def slots(_):
    with common.ram_directory() as root:
        result = common.worst(common.launch(measure_slots, root))
    row = [f"{result[name]:.1f}" for name in ("before", "peak", "after")]
    headers = ["slots before", "at most", "after", "usual save, ms", "lost to the upload, ms"]
    common.print_table(
        "An upload of 256 MiB", headers, [[*row, ms(result["usual"]), ms(result["extra"])]]
    )


def measure_floors(root, shapes):
    """Muster and the floor take turns, so that the machine's drift cancels."""
    target = common.abstract(shapes, 2)
    trainer = Trainer(target)
    systems = {name: open_system(name, root, target) for name in ("Muster", "floor")}
    assert systems["Muster"].manager.restore(trainer.state) is None
    time.sleep(COMPILATION)
    first = []
    for _ in range(3):
        trainer.advance()
        first.append(timed(lambda: systems["Muster"].save(trainer.step, trainer.state))[0])
    trainer.advance()
    trainer.loop(3, systems["floor"].save)
    walls = {name: [] for name in (*systems, None)}
    for _ in range(7):
        for name, own in walls.items():
            own.append(trainer.loop(4, name and systems[name].save)[0])
    trainer.loop(1, systems["Muster"].save)
    systems["Muster"].wait()
    systems["floor"].leave()
    barrier.wait()
    lost = {name: float(median(walls[name]) - median(walls[None])) for name in systems}
    return lost | dict(zip(("first", "second", "third"), first, strict=True))


def measure_restores(root, shapes):
    """The first of each finds memory that the machine has never touched, and does not count."""
    target = common.abstract(shapes, 2)
    seconds = {"Muster": [], "floor": []}
    for _ in range(6):
        for name, own in seconds.items():
            system = open_system(name, root, target)
            own.append(timed(system.restore)[0])
            barrier.wait()
            del system
    return {name: median(own[1:]) for name, own in seconds.items()}


def floors(_):
    rows = []
    for title, shapes in [*list(STATES.items())[:2], ("10,000 leaves", common.even(10_000, 160))]:
        with common.ram_directory() as root:
            saves = common.worst(common.launch(measure_floors, root, shapes))
            restores = common.worst(common.launch(measure_restores, root, shapes))
        row = [title, " / ".join(ms(saves[name]) for name in ("first", "second", "third"))]
        for result in (saves, restores):
            own, floor = result["Muster"], result["floor"]
            row += [ms(own), ms(floor), times(own / floor)]
        rows.append(row)
    headers = ["ms", "the first three saves", "time lost", "floor", "ratio"]
    common.print_table("Beside the floor", [*headers, "restore", "floor", "ratio"], rows)


def measure_first(root, shapes):
    """With no restore before it. The first turn finds untouched memory, and does not count."""
    target = common.abstract(shapes, 2)
    state, seconds = common.make(target), {"Muster": [], "floor": []}

    def first_save(system):
        system.save(1, state)
        system.wait()

    for _ in range(4):
        for name, own in seconds.items():
            system = open_system(name, root, target)
            own.append(timed(functools.partial(first_save, system))[0])
            barrier.wait()
            del system
            gc.collect()
            shutil.rmtree(root / f"host-{jax.process_index()}")
    return {name: median(own[1:]) for name, own in seconds.items()}


def first(_):
    rows = []
    for title, shapes in STATES.items():
        with common.ram_directory() as root:
            own, floor = common.worst(common.launch(measure_first, root, shapes)).values()
        rows.append([title, ms(own), ms(floor), times(own / floor)])
    common.print_table("An unprepared first save", ["ms", "Muster", "floor", "ratio"], rows)


def measure_shapes(root, count):
    state = jax.device_put([np.ones(n + 1, np.uint8) for n in range(count)])
    system = open_system("Muster", root, None)
    return timed(lambda: (system.save(1, state), system.wait()))[0]


def shapes(_):
    for count in 1000, 10_000:
        with common.ram_directory() as root:
            (seconds,) = common.launch(measure_shapes, root, count, processes=1)
        print(f"A first save of {count:,} distinct shapes takes {ms(seconds)} ms.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = frozen, parity, slots, floors, first, shapes
    common.run_parts(parser, **{part.__name__: part for part in parts})
