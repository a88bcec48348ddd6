"""What `training.Loop` and the search for stragglers cost when all is well. See docs/benchmarks.md.

python -m benchmarks.loop [overhead] [sampling] [spikes]
"""

import argparse
import statistics
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import common
from benchmarks.common import ms
from muster import barrier, checkpointing, runtime, training
from tests.helpers import MUSTER, ROOT, command

STEPS = 105  # The first five do not count. The rest have one of the loop's fallback saves.


@jax.jit(donate_argnums=0)
def train_step(state):
    return jax.tree.map(lambda x: x + 1, state), jnp.float32(1)


def by_hand(manager, state, body):
    manager.restore(state)
    for step in range(STEPS):
        state, _ = body(state)
        manager.save(step, state)
        if manager.reached_preemption(step):
            break


def with_loop(manager, state, body):
    loop = training.Loop(manager, state, int, steps=STEPS, spike_sigmas=6)
    for _ in loop:
        loop.state, loss = body(loop.state)
        loop.report(loss=loss)


def step_seconds(way, local):
    begun = []

    def body(state):
        begun.append(time.perf_counter())
        time.sleep(0.05)
        return train_step(state)

    with checkpointing.CheckpointManager(local) as manager:
        way(manager, common.make(common.abstract(common.even(32, 1), 1)), body)
    return (begun[-1] - begun[4]) / (STEPS - 5)


def take_turns(root):
    own, ways = root / f"host-{jax.process_index()}", (by_hand, with_loop)
    turns = [[step_seconds(way, own / f"{way.__name__}-{n}") for way in ways] for n in range(5)]
    return np.median(turns, axis=0).tolist()


def overhead(_):
    with common.ram_directory() as root:
        hand, loop = common.launch(take_turns, root)[0]
    print(f"\nA step takes {hand * 1e3:.2f} ms by hand, and {loop / hand - 1:.2%} more with Loop.")


def sample():
    """All the CPU time of the thread that samples, which also passes the monitor's news on."""
    runtime.initialize()
    (thread,) = (thread for thread in threading.enumerate() if thread.name == "muster-monitor")
    clock, shares = time.pthread_getcpuclockid(thread.ident), []
    for turn in range(5):
        wall, cpu = time.perf_counter(), time.clock_gettime(clock)
        for step in range(40):
            time.sleep(0.1)
            barrier.progress(40 * turn + step)
        shares.append((time.clock_gettime(clock) - cpu) / (time.perf_counter() - wall))
    share = statistics.median(shares)
    print(f"Sampling takes {share * 100:.2f} ms of CPU in each step of {ms(0.1)} ms.")


def sampling(_):
    print("\n" + command(*MUSTER, "run", "-n2", "-m", "benchmarks.loop", "sample").stdout)


def spikes(_):
    """The demo's transformer, which has `spike_sigmas=6`, on the text of this project's manual."""
    with common.ram_directory() as root:
        text = b"".join(page.read_bytes() for page in sorted(ROOT.glob("docs/*.md")))
        (root / "text").write_bytes(text)
        trainer = ROOT / "examples" / "train_transformer.py"
        flags = "--text", root / "text", "--local", root / "local", "--steps", "5000"
        result = command(sys.executable, trainer, *flags, timeout=1800)
    assert result.returncode == 0, result.stderr
    rollbacks = [line for line in result.stderr.splitlines() if " is bad" in line]
    print(f"\n5,000 healthy steps had {len(rollbacks)} rollbacks.", *rollbacks, sep="\n")


if __name__ == "__main__":
    if sys.argv[1:] == ["sample"]:
        sample()
    else:
        parts = {part.__name__: part for part in (overhead, sampling, spikes)}
        common.run_parts(argparse.ArgumentParser(description=__doc__), **parts)
