"""Correctness and speed on the accelerator that JAX finds, in one process. See docs/benchmarks.md.

python -m benchmarks.accelerator [PART ...] [--gib 10] [--step 1.0]

The parts are launches, correctness, saves, pacing, restores and loop. Run `saves --gib 40` too.
"""

import argparse
import contextlib
import functools
import os
import statistics
import subprocess
import sys
import time
import traceback

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import common
from benchmarks.common import ms, times
from benchmarks.systems import open_system
from muster import checkpointing, training
from tests.checkpointing import scenario
from tests.checkpointing.pytree import test_devices, test_leaves
from tests.helpers import MUSTER, ROOT, write_script

LEAVES = 160


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state, rounds):
    """Multiplies matrices for a while, and only then adds one to every leaf, as an optimiser."""
    side = 256 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(rounds), (side, side), jnp.bfloat16) / side**0.5
    product = jax.lax.fori_loop(0, rounds, lambda _, x: jnp.tanh(x @ matrix), matrix)
    one = jnp.where(product[0, 0] > 2, 2.0, 1.0)
    return jax.tree.map(lambda x: x + one, state)


def donating_loop_that_never_blocks(root):
    """Every kept step must hold that step's values, though the next step overwrites them."""
    target = common.abstract(common.even(16, 256), 1)
    state = common.make(target)
    with scenario.manager(root, keep=8, every=5) as manager:
        for step in range(1, 13):
            state = train_step(state, step % 3 * 10)
            manager.save(step, state)
        jax.tree.map(lambda x: x.delete(), state)
        for step in range(12, 4, -1):
            assert common.is_step(manager.restore(target, step=step).state, step), step
    with scenario.manager(root, hosts=["empty"]) as manager:
        assert common.is_step(manager.restore(target, step=5).state, 5)


def restored_values_outlive_their_slots(root):
    target = common.abstract(common.even(16, 256), 1)
    with scenario.manager(root, keep=1, store=False) as manager:
        manager.save(0, common.make(target))
        kept, state = manager.restore(target).state, manager.restore(target).state
        for step in range(1, 5):
            state = train_step(state, 0)
            manager.save(step, state)
    assert common.is_step(kept, 0) and common.is_step(state, 4)


def saves_in_waves(root):
    target = common.abstract([*common.even(16, 256), *common.even(1, 80)], 1)
    system, state = open_system("Muster", root, target, staging_bytes=64 << 20), common.make(target)
    with system.manager:
        for step in range(1, 4):
            system.save(step, state := train_step(state, 10))
        state = train_step(state, 0)
        with jax.transfer_guard("disallow"):
            restored = system.manager.restore(state, donate=True)
    assert common.is_step(restored.state, 3)


def orbax_opens_the_persistent_step(root):
    import orbax.checkpoint as ocp

    with scenario.manager(root) as manager:
        scenario.save(manager, [3])
    with ocp.StandardCheckpointer() as checkpointer:
        found = checkpointer.restore(root / "store" / "3" / "state", scenario.state(0))
    scenario.assert_same(found, scenario.state(3))


def correctness(_):
    cases = [
        test_leaves.test_every_leaf_in_a_single_process,
        test_leaves.test_a_typed_key_restores_into_an_eval_shape_target,
        test_leaves.test_a_bare_array_and_a_changing_structure,
        test_leaves.test_an_array_that_is_not_row_major,
        test_devices.test_donation_spares_what_is_kept_and_a_target_that_gets_nothing,
        test_devices.keep_layouts,
        saves_in_waves,
        donating_loop_that_never_blocks,
        restored_values_outlive_their_slots,
        orbax_opens_the_persistent_step,
    ]
    rows = []
    for case in cases:
        with common.ram_directory() as root:
            try:
                case(root)
                outcome = "passed"
            except Exception:
                traceback.print_exc()
                outcome = "FAILED"
        rows.append([case.__name__.removeprefix("test_").replace("_", " "), outcome])
    common.print_table(f"Correctness on {jax.devices()[0].device_kind}", ["case", ""], rows)
    if any(outcome != "passed" for _, outcome in rows):
        raise SystemExit(1)


def seconds(action):
    start = time.perf_counter()
    jax.block_until_ready(action())
    return time.perf_counter() - start


class Trainer:
    def __init__(self, target, step_seconds):
        self.state, self.step, self.rounds = common.make(target), 0, 50
        self.loop(1)
        for _ in range(3):
            self.rounds = max(1, round(self.rounds * step_seconds / self.loop(1)))

    def loop(self, steps, save=None):
        """Seconds for each step. Only the end of the loop waits for the device."""

        def run():
            for _ in range(steps):
                self.state, self.step = train_step(self.state, self.rounds), self.step + 1
                if save:
                    save(self.step, self.state)
            self.state, self.step = train_step(self.state, 0), self.step + 1
            return self.state

        return seconds(run) / steps


def to_pinned(state):
    pinned = jax.tree.map(lambda x: x.sharding.with_memory_kind("pinned_host"), state)
    return jax.device_put(state, pinned, may_alias=False)


def saves(args):
    target = common.abstract(common.even(LEAVES, args.gib * 1024), 1)
    trainer, in_flight = Trainer(target, args.step), []

    def raw_copy(_, state):
        jax.block_until_ready(in_flight)
        in_flight[:] = [to_pinned(state)]

    with common.ram_directory() as root:
        muster = open_system("Muster", root, target)
        ways = {"no save": None, "raw copy to pinned memory": raw_copy, "Muster": muster.save}
        samples = {name: [] for name in ways}
        for _ in range(4):  # They take turns, so that drift cancels. The first turn warms up.
            for name, save in ways.items():
                samples[name].append(trainer.loop(6, save))
                muster.wait()
                in_flight.clear()
        recent = muster.manager.save_stats()[-5:]
    results = {name: statistics.median(own[1:]) for name, own in samples.items()}
    with common.ram_directory() as root:
        orbax = open_system("Orbax plain", root, target)
        trainer.loop(1, orbax.save)
        results["Orbax plain"] = trainer.loop(2, orbax.save)
        orbax.manager.close()
    bare, raw = results["no save"], results["raw copy to pinned memory"]
    rows = [[n, ms(t), ms(t - bare), f"{(t - raw) / bare:.1%}"] for n, t in results.items()]
    headers = ["ms", "a step", "training time lost", "beyond the raw copy"]
    common.print_table(f"A save at every step, {args.gib:g} GiB", headers, rows)
    phases = {p: statistics.median(s.seconds[p] for s in recent) for p in recent[0].seconds}
    print("\nMuster's phases, in ms:", ", ".join(f"{p} {ms(t)}" for p, t in phases.items()))


def pacing(args):
    """The interval that `max_overhead` picks, beside the one that a save's real cost calls for."""
    target = common.abstract(common.even(LEAVES, args.gib * 1024), 1)
    trainer, saved = Trainer(target, args.step), []
    with common.ram_directory() as root:
        system = open_system("Muster", root, target, max_overhead=0.03)

        def save(step, state):
            saved.extend([step] * system.save(step, state))

        while len(saved) < 7:
            trainer.loop(20, save)
            assert trainer.step < 2000, saved
        interval = saved[-1] - saved[-2]
        system.wait()
    with common.ram_directory() as root:
        system = open_system("Muster", root, target)
        trainer.loop(4, system.save)
        turns = [[trainer.loop(6, way) for way in (system.save, None)] for _ in range(5)]
        system.wait()
    saving, bare = np.median(turns, axis=0)
    print(
        f"\nWith steps of {ms(bare)} ms, a save loses {ms(saving - bare)} ms, so 3% calls "
        f"for one in {max(1, (saving - bare) / bare / 0.03):.0f} steps. The pacer chose {interval}."
    )


def restores(args):
    target = common.abstract(common.even(LEAVES, args.gib * 1024), 1)
    state, results = common.make(target), {}
    shardings = jax.tree.map(lambda x: x.sharding, target)
    for name, on_host in [("pinned", to_pinned(state)), ("NumPy", jax.tree.map(np.array, state))]:
        copy = functools.partial(jax.device_put, on_host, shardings, may_alias=False)
        results[f"raw copy from {name} memory"] = statistics.median(seconds(copy) for _ in range(3))
    del on_host, copy
    for name, repeats in (("Muster", 3), ("Orbax plain", 1)):
        with common.ram_directory() as root:
            system = open_system(name, root, target)
            system.save(0, state)
            system.wait()
            results[name] = statistics.median(seconds(system.restore) for _ in range(repeats))
            assert common.is_step(system.restore()[1], 0), f"{name} restored wrong values"
            system.manager.close()
    pinned, pageable, *_ = results.values()
    rows = [[n, ms(t), times(t / pinned), times(t / pageable)] for n, t in results.items()]
    headers = ["", "ms", "of the pinned copy", "of the NumPy copy"]
    common.print_table(f"A restore, {args.gib:g} GiB", headers, rows)


KILLED_ONCE = """
import os, signal, sys, time
import jax, jax.numpy as jnp
from muster import checkpointing, runtime, training
runtime.initialize()
seen = []
jax.monitoring.register_event_listener(lambda event, **_: seen.append(event))
train_step = jax.jit(lambda x: jnp.tanh(x @ x), donate_argnums=0)
with checkpointing.CheckpointManager(sys.argv[1]) as manager:
    loop = training.Loop(manager, jnp.eye(512), int, steps=20)
    for step, _ in loop:
        loop.state = train_step(loop.state)
        if step == 10 and os.environ["MUSTER_RESTART_COUNT"] == "0":
            time.sleep(10)  # For the spare, which must leave the device alone.
            print("killed", time.time())
            os.kill(os.getpid(), signal.SIGKILL)
print("finished", time.time(), sum(event.endswith("/cache_hits") for event in seen))
"""


def launches(_):
    """It comes first, while this process has not taken the device."""

    def output(*words):
        return subprocess.check_output(list(map(str, words)), text=True, timeout=300)

    with common.ram_directory() as root:
        print(output(sys.executable, ROOT / "examples/quickstart.py", root / "a", root / "b"))
        words = output(*MUSTER, "run", "--restarts=1", write_script(root, KILLED_ONCE), root / "c")
    killed = float(words.partition("killed ")[2].split()[0])
    finished, hits = words.partition("finished ")[2].split()[:2]
    assert int(hits), "The compilation cache did not hit."
    print(f"From a kill to the job's end: {float(finished) - killed:.1f} s, and {hits} cache hits.")


def loop(args):
    """Its cost with a step that the host never waits for, and whether steps can be replayed."""
    target = common.abstract(common.even(LEAVES, args.gib * 1024), 1)
    trainer, events, begun = Trainer(target, args.step), [], []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    with common.ram_directory() as root, checkpointing.CheckpointManager(root) as manager:
        trainer.loop(4, manager.save)
        by_hand = trainer.loop(12, manager.save)
    with common.ram_directory() as root, checkpointing.CheckpointManager(root) as manager:
        looping = training.Loop(manager, trainer.state, int, steps=18)
        for _ in looping:
            begun.append(time.perf_counter())
            looping.state = train_step(looping.state, trainer.rounds)
            looping.report(loss=looping.state["leaf0"][0])
    print(f"\nA step: {ms(by_hand)} ms by hand, and {ms((begun[-1] - begun[5]) / 12)} with Loop.")

    # Threads add in any order, unless XLA_FLAGS has --xla_gpu_deterministic_ops=true.
    scatter = jax.jit(lambda x, noise: x.at[jnp.arange(len(noise)) % 8].add(noise))
    noise = jax.random.normal(jax.random.key(0), (1 << 20,))
    with common.ram_directory() as root, checkpointing.CheckpointManager(root) as manager:
        audited = training.Loop(manager, jnp.zeros(8), int, steps=6, audit_every=2)
        for _ in audited:
            audited.state = scatter(audited.state, noise)
    found = [event for event in events if event.startswith("/muster/events/")]
    print(f"With XLA_FLAGS={os.environ.get('XLA_FLAGS', '')!r}, audits reported {found}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=10, help="the size of the state")
    parser.add_argument("--step", type=float, default=1.0, help="the seconds of a training step")
    parser.add_argument("--as-gpu", action="store_true", help="on a CPU, go through pinned memory")
    with test_devices.as_on("gpu") if "--as-gpu" in sys.argv else contextlib.nullcontext():
        parts = (launches, correctness, saves, pacing, restores, loop)
        common.run_parts(parser, **{part.__name__: part for part in parts})
