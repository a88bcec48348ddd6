"""Restarts across hosts, which are network namespaces. It needs root. See docs/benchmarks.md.

python -m benchmarks.cluster [PART ...]
"""

import argparse
import asyncio
import contextlib
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
import timeit

import jax
import psutil

from benchmarks import common, crowds
from muster import barrier
from muster.launcher._internal import read_status
from tests.helpers import unsupervised, until, write_script
from tests.launcher import rig as rigs
from tests.launcher.simulation import Cost, simulate

PATIENCE = 120


def kill(rig, seats):
    os.kill(seats[1]["pid"], signal.SIGKILL)


def lose(seat):
    return lambda rig, seats: rig.vanish(seats[seat]["host"])


def hang(rig, seats):
    (rig.root / f"{seats[1]['host']}.hang").touch()


def drain(*numbers, dies_after=None):
    def fault(rig, seats):
        hosts = [seats[number]["host"] for number in numbers]
        for host in hosts:
            rig.launchers[host].terminate()
        if dies_after is not None:
            time.sleep(dies_after)
            rig.vanish(hosts[0])

    return fault


# The hosts of the job, how many are started, the fault, and the target in seconds.
FAULTS = {
    "a process is killed": ("2", 2, kill, 4),
    "process 0's host vanishes, and a standby takes over": ("2", 3, lose(0), 12),
    "another host vanishes, and a standby takes over": ("2", 3, lose(1), 12),
    "a host vanishes, and the job shrinks": ("2:3", 3, lose(1), 15),
    "a hang, with a timeout of 5 s": ("2", 2, hang, 14),
}

NOTICES = {
    "process 0's host, with a standby": ("2", 3, drain(0)),
    "another host, with a standby": ("2", 3, drain(1)),
    "two hosts of three, and the job shrinks": ("1:3", 3, drain(0, 1)),
    "a host that dies 0.3 s later": ("2", 3, drain(1, dies_after=0.3)),
}


def recover(torchrun, hosts, started, fault, from_last_step=False):
    """Seconds from the fault to the next step on every process, and the steps repeated."""
    with common.ram_directory() as root, rigs.Rig(root) as rig:
        variables = {}
        if torchrun:
            launch = [torchrun, f"--nnodes={hosts}", "--max-restarts=9", "--rdzv-backend=c10d"]
            launch += ["--rdzv-endpoint=a:29400", "--no-python", sys.executable, rigs.TRAINER, root]
            variables = {"WATCHDOG": "5"} if fault is hang else {}
        else:
            flags = ["--hang-timeout=5"] if fault is hang else []
            launch = rigs.muster(root, f"--hosts={hosts}", "--restarts=9", *flags)
        members = int(hosts[-1])
        for host in "abc"[:members]:
            rig.start(host, launch, **variables)
        seats = rig.next_step(0)
        for host in "abc"[members:started]:
            rig.start(host, launch, **variables)
        time.sleep(12)  # A real job runs long enough for its spares to get ready.
        start = time.time()
        fault(rig, seats)
        try:
            seats = rig.next_step(start, PATIENCE)
        except AssertionError:
            ended = all(launcher.poll() is not None for launcher in rig.launchers.values())
            return None, "the job ends" if ended else f"none in {PATIENCE} s"
        resumed = {seat["pid"] for seat in seats}
        before = [event for event in rig.of("step") if event["pid"] not in resumed]
        reached = max(event["step"] for event in before)
        start = before[-1]["time"] if from_last_step else start
        assert not rig.of("wrong")
        return max(seat["time"] for seat in seats) - start, max(0, reached + 1 - seats[0]["step"])


def faults(args):
    rows = []
    for name, (*case, target) in FAULTS.items():
        own = [recover(None, *case) for _ in range(3)]
        seconds = sorted(run[0] for run in own)
        theirs, outcome = recover(args.torchrun, *case) if args.torchrun else (None, "not run")
        row = [name, target, f"{seconds[1]:.1f}", f"{seconds[2]:.1f}", max(run[1] for run in own)]
        ratio = common.times(theirs / seconds[1]) if theirs else ""
        rows.append([*row, f"{theirs:.1f}" if theirs else outcome, ratio])
        print(rows[-1], file=sys.stderr)
    headers = ["fault", "target", "Muster", "its worst", "steps repeated", "torchrun", "faster"]
    common.print_table("Seconds from a fault to the next step", headers, rows)


def notices(args):
    rows = []
    for name, case in NOTICES.items():
        seconds, repeated = zip(*sorted(recover(None, *case, True) for _ in range(3)), strict=True)
        rows.append([name, f"{seconds[1]:.1f}", f"{seconds[2]:.1f}", max(repeated)])
    headers = ["SIGTERM to", "median", "worst", "steps repeated"]
    common.print_table("Seconds between the two steps around a hand-over", headers, rows)


SLOW_TO_COMPILE = """
    import json, os, sys, time
    import jax, jax.numpy as jnp, numpy as np
    from muster import barrier, runtime

    def report(event, **details):
        print(json.dumps({"event": event, "pid": os.getpid(), **details}))

    def layers(x):
        for n in range(int(sys.argv[1])):
            x = jnp.tanh(jnp.sort(x * (n + 2), axis=1)) + jnp.cumsum(x, axis=1)
        return x.sum()

    runtime.initialize()
    split = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x"))
    x = jax.make_array_from_callback((2, 8), split, lambda part: np.ones((2, 8), "f")[part])
    lowered, start = jax.jit(layers).lower(x), time.monotonic()
    train = lowered.compile()
    report("restored", seconds=time.monotonic() - start)
    for step in range(1 << 30):
        train(x).block_until_ready()
        barrier.progress(step)
        report("step", process=jax.process_index(), size=jax.process_count())
        time.sleep(0.2)
    """


def compiles(args):
    """Before JAX 0.12.2, only a job of one CPU process can use the cache."""
    size, rows = 1 + (jax.__version_info__ >= (0, 12, 2)), []
    events = {
        "the first start": lambda rig, seats: None,
        "a process is killed": lambda rig, seats: os.kill(seats[-1]["pid"], signal.SIGKILL),
        "a standby takes over from process 0's host": lose(0),
    }
    with common.ram_directory() as root, rigs.Rig(root) as rig:
        script, seats = [write_script(root, SLOW_TO_COMPILE), args.layers], []
        for host in "abc"[: size + 1]:
            rig.start(host, rigs.muster(root, f"--hosts={size}", "--restarts=9", script=script))
        for name, event in events.items():
            start = time.time()
            event(rig, seats)
            seats = rig.next_step(start, 600)
            rows.append([name, max(found["seconds"] for found in rig.of("restored", start))])
            time.sleep(4)
    rows = [[name, f"{seconds:.2f}", f"{seconds / rows[0][1]:.1%}"] for name, seconds in rows]
    title = f"Compiling on {size} host(s), with JAX {jax.__version__}"
    common.print_table(title, ["after", "seconds", "of the first"], rows)


RAISING = """
    import os, sys, time
    from jax.experimental import multihost_utils
    from muster import runtime

    runtime.initialize()
    multihost_utils.process_allgather(0)
    if os.environ["RANK"] == sys.argv[1]:
        print("failing")
        os.kill(os.getpid(), 9) if sys.argv[2] != "raises" else 1 / 0
    time.sleep(600)
    """


def time_exits(rank, how, **variables):
    with common.ram_directory() as root:
        script, ends = write_script(root, RAISING), {}
        with unsupervised(script, 3, str(rank), how, **variables) as job:
            until(lambda: "failing" in job[rank].log.read_text())
            if how.endswith("SIGTERM"):
                time.sleep(1)
                for child in job:
                    child.terminate()
            start = time.monotonic()
            while len(ends) < len(job) and (now := time.monotonic() - start) < 30:
                ends = {n: now for n, child in enumerate(job) if child.poll() is not None} | ends
                time.sleep(0.01)
    spans = ends.get(rank), max(ends.get(n, 99) for n in range(3) if n != rank)
    return ["over 30" if span in (None, 99) else f"{span:.1f}" for span in spans]


def exits(args):
    cases = [(1, "raises"), (0, "raises"), (1, "is killed"), (1, "is killed, then a SIGTERM")]
    rows = [
        [
            f"process {rank} {how}",
            *time_exits(rank, how),
            *time_exits(rank, how, MUSTER_FAIL_FAST="0"),
        ]
        for rank, how in cases
    ]
    headers = ["", "it is gone", "its peers are", "left to JAX, it", "left to JAX, its peers"]
    common.print_table("Seconds until processes exit, with no launcher", headers, rows)


def progress(args):
    def microseconds(call):
        return statistics.median(timeit.repeat(call, number=100_000, repeat=9)) * 10

    with barrier.watchdog(60):
        own, bare = microseconds(lambda: barrier.progress(7)), microseconds(lambda: time.time())
    print(f"\n`progress`: {own:.2f} µs a call, {own / bare:.1f} times a call of `time.time`.")


def launchers(args):
    async def scenario(world):
        async def cost_of(phase):
            for node in nodes:
                node.cost = Cost()
            seconds = await phase
            return seconds, [node.cost.copy() for node in nodes if node.up]

        nodes = world.add(*(f"node{n}" for n in range(world.settings.most + 2)))
        phases = {"start": await cost_of(world.recovery())}
        await asyncio.sleep(5)
        phases["10 s of training"] = await cost_of(asyncio.sleep(10, 10))
        world[world.seats()[0]].vanish()
        phases["process 0's host is lost"] = await cost_of(world.recovery())
        return phases

    rows = []
    for size in (10, 100, 1000):
        for phase, (seconds, costs) in simulate(scenario, least=size, most=size).items():
            row = [phase, f"{size:,}", f"{seconds:.1f}"]
            for kind in ("packets", "requests", "bytes read"):
                values = sorted(cost[kind] // (1024 if "bytes" in kind else 1) for cost in costs)
                row.append(f"{values[len(values) // 2]:,} / {values[-3]:,} / {values[-1]:,}")
            rows.append(row)
    headers = ["phase", "hosts", "seconds", "packets sent", "requests to the store", "KiB read"]
    title = "For each launcher: the median / the third largest / the largest"
    common.print_table(title, headers, sorted(rows, key=lambda row: row[0]))


def busy(args):
    with common.ram_directory() as root, rigs.Rig(root) as rig, contextlib.ExitStack() as stack:
        for host in "abcd":
            rig.start(host, rigs.muster(root, "--hosts=3", "--restarts=9", "--hang-timeout=60"))
        rig.next_step(0)
        for _ in range(8 * os.cpu_count()):
            spinner = subprocess.Popen(["sh", "-c", "while :; do :; done"])
            stack.callback(stack.enter_context(spinner).kill)
        psutil.cpu_percent()
        time.sleep(60 * args.minutes)
        busy, load = psutil.cpu_percent(), os.getloadavg()[1]
        status = read_status(str(root / "my job é"))
    print(f"\n{args.minutes} minutes, cores {busy:.0f}% busy, load {load:.0f}: {status.state},")
    print(f"{status.step} steps, {len(status.restarts)} restarts.")
    assert status.state == "running" and not status.restarts


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument(
        "--torchrun", default=os.environ.get("MUSTER_TORCHRUN") or shutil.which("torchrun")
    )
    parser.add_argument("--minutes", type=int, default=30)
    parser.add_argument("--hosts", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--layers", type=int, default=1000)
    parts = (
        faults,
        notices,
        compiles,
        exits,
        progress,
        launchers,
        crowds.leader,
        crowds.hub,
        busy,
    )
    common.run_parts(parser, **{part.__name__: part for part in parts})
