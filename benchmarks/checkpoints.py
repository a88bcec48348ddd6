"""What a checkpoint at every step costs, beside Orbax and the floor. See docs/benchmarks.md.

python -m benchmarks.checkpoints [compare] [partners] [budget] [--plot FILE]
"""

import argparse
import socket
import statistics
import threading
import time

import jax
import numpy as np

from benchmarks import common
from benchmarks.common import ms, timed, times
from benchmarks.systems import SYSTEMS, open_system
from muster import barrier, testing

IDLE = 0.2  # The host waits this long for the accelerator at each step.
STATES = {
    "32 leaves, 512 MiB": common.even(32, 512),
    "1,000 leaves, 16 MiB": common.even(1000, 16),
    "GPT-2 small with Adam": common.gpt2_small_with_adam(),
}
TARGETS = {"32 leaves, 512 MiB": (15, 15, 10), "1,000 leaves, 16 MiB": (100, 75, 15)}


class Trainer:
    def __init__(self, target, idle=IDLE):
        self.state, self.step, self.idle = common.make(target), 0, idle

    def advance(self):
        self.state = jax.block_until_ready(common.train_step(self.state))
        self.step += 1
        time.sleep(self.idle)

    def loop(self, steps, save=None):
        """Wall and CPU seconds for each step."""

        def run():
            for _ in range(steps):
                if save:
                    save(self.step, self.state)
                self.advance()

        cpu = time.process_time()
        return np.array([timed(run)[0], time.process_time() - cpu]) / steps


def measure_saves(name, root, shapes, replicas):
    target = common.abstract(shapes, replicas)
    trainer, system = Trainer(target), open_system(name, root, target)
    steps = 3 if name.startswith("Orbax") else 25

    def save_to_commit():
        trainer.advance()
        return timed(lambda: (system.save(trainer.step, trainer.state), system.wait()))[0]

    trainer.loop(2)
    first = save_to_commit()
    trainer.advance()
    trainer.loop(3, system.save)  # Until every slot has been used.
    saving = trainer.loop(steps, system.save)
    system.wait()
    time.sleep(1)  # For deletions in the background.
    lost, cpu = saving - trainer.loop(max(steps, 10))
    commit = statistics.median(save_to_commit() for _ in range(min(steps, 9)))
    barrier.wait()
    result = {
        "lost": float(lost),
        "cpu": float(cpu),
        "commit": commit,
        "first": first,
        "step": trainer.step,
    }
    if name == "floor":
        system.leave()
    if name == "Muster":
        recent = system.manager.save_stats()[-9:]
        result |= {
            phase: statistics.median(s.seconds[phase] for s in recent)
            for phase in recent[0].seconds
        }
    return result


def measure_restore(name, root, shapes, replicas, step):
    system = open_system(name, root, common.abstract(shapes, replicas))
    seconds, (found, state) = timed(system.restore)
    assert name == "floor" or (found == step and common.is_step(state, step)), (
        f"{name} restored wrong values"
    )
    barrier.wait()
    return seconds


def measure(name, shapes, replicas=2, wipe=False, restores=3):
    with common.ram_directory() as root:
        result = common.worst(common.launch(measure_saves, name, root, shapes, replicas))
        samples = []
        for _ in range(restores):
            if wipe:
                testing.wipe_host(root / "host-1")
            samples.append(
                max(common.launch(measure_restore, name, root, shapes, replicas, result["step"]))
            )
        return result | {"restore": statistics.median(samples) if samples else None}


def compare(args):
    results = {}
    for title in [list(STATES)[i] for i in args.states]:
        restores = 3 if title in TARGETS else 1
        own = results[title] = {n: measure(n, STATES[title], restores=restores) for n in SYSTEMS}
        columns = ("lost", "commit", "restore", "cpu", "first")
        rows = [[name, *(ms(result[column]) for column in columns)] for name, result in own.items()]
        muster, rivals = own["Muster"], [own["Orbax emergency"], own["Orbax p2p"]]
        ratios = [
            times(min(rival[column] for rival in rivals) / muster[column]) for column in columns
        ]
        rows.append(["Muster, times better than the better emergency manager", *ratios])
        if title in TARGETS:
            rows.append(["target", *(f"{target}x" for target in TARGETS[title]), "", ""])
        headers = [
            "ms",
            "training time lost",
            "save to commit",
            "restore",
            "CPU per save",
            "first save",
        ]
        common.print_table(title, headers, rows)
        print(
            f"\nMuster's time lost is {times(muster['lost'] / own['floor']['lost'])} the floor's."
        )
        phases = [name for name in muster if name not in (*columns, "step")]
        print("Its phases, in ms:", ", ".join(f"{name} {ms(muster[name])}" for name in phases))
    if args.plot:
        draw(results, args.plot)


def draw(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.6), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, sharex=True, squeeze=False)[0]
    for axes, (title, own) in zip(panels, results.items(), strict=True):
        lost = [1e3 * result["lost"] for result in own.values()]
        bars = axes.barh(
            list(own), lost, color=["#1f6fb4" if name == "Muster" else "#b0b0b0" for name in own]
        )
        axes.bar_label(bars, [f"{value:,.0f}" for value in lost], padding=3)
        axes.set(title=title, xscale="log", xlim=(1, 1e5), ylim=(len(own) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("training time lost per save, ms (log scale)", fontsize=10)
    figure.savefig(path, dpi=110)


def bare_socket(size, both_ways):
    """Seconds to move `size` bytes: both ways into reused memory, or one way into fresh."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = barrier.broadcast(listener.getsockname()[1])
    me = jax.process_index()
    connection = socket.create_connection(("127.0.0.1", port)) if me else listener.accept()[0]
    data, reused = np.ones(size, np.uint8), np.ones(size, np.uint8)

    def transfer():
        sender = threading.Thread(
            target=connection.sendall, args=(data[: size * (both_ways or not me)],)
        )
        sender.start()
        if both_ways or me:
            fresh.append(reused if both_ways else np.empty(size, np.uint8))
            assert connection.recv_into(fresh[-1], size, socket.MSG_WAITALL) == size
        sender.join()

    fresh = []
    return statistics.median(timed(transfer)[0] for _ in range(5 if both_ways else 1))


def partners(_):
    size = 512 * common.MIB
    result = measure("Muster", STATES["32 leaves, 512 MiB"], replicas=1, wipe=True)
    exchange = max(common.launch(bare_socket, size, True))
    one_way = statistics.median(max(common.launch(bare_socket, size, False)) for _ in range(3))
    rows = [
        [title, ms(seconds), ms(bare), times(seconds / bare)]
        for title, seconds, bare in [
            ("partner copy, checksums included", result["copy"], exchange),
            ("the whole save, to its commit", result["commit"], exchange),
            ("training time lost", result["lost"], exchange),
            ("restore of a wiped host", result["restore"], one_way),
        ]
    ]
    common.print_table(
        "Pure FSDP, 512 MiB a process", ["ms", "Muster", "bare socket", "ratio"], rows
    )


def measure_budget(root, shapes, idles):
    target = common.abstract(shapes, 2)
    trainer = Trainer(target)
    system = open_system("Muster", root, target, max_overhead=0.03)
    rows = []
    for idle in idles:
        trainer.idle, saved = idle, []

        def save(step, state, saved=saved):
            if system.save(step + 1, state):
                saved.append(step)

        while len(saved) < 8:  # It adapts, in the same run.
            trainer.loop(1, save)
        saved.clear()
        # Short loops with and without saving take turns, so that the machine's drift cancels.
        steps, walls = max(10, int(2 / (idle + 0.01))), np.zeros(2)
        for _ in range(8):
            walls[0] += trainer.loop(steps, save)[0]
            trainer.step -= steps
            walls[1] += trainer.loop(steps)[0]
        rows.append([idle, 8 * steps / len(saved), float(walls[0] / walls[1] - 1)])
    system.wait()
    barrier.wait()
    return rows


def budget(_):
    with common.ram_directory() as root:
        results = common.launch(measure_budget, root, common.even(32, 64), [0.2, 0.05, 0.5])
    rows = [
        [ms(idle), f"{interval:.1f}", f"{max(own[i][2] for own in results):.1%}"]
        for i, (idle, interval, _) in enumerate(results[0])
    ]
    headers = ["idle ms a step", "steps between saves", "measured overhead"]
    common.print_table("max_overhead=0.03, 64 MiB, one run whose steps change", headers, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--states", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--plot")
    common.run_parts(parser, compare=compare, partners=partners, budget=budget)
