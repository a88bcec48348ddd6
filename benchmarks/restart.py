"""The time from SIGKILL to the next step, under `muster run`. See docs/benchmarks.md.

python -m benchmarks.restart [recoveries] [own_cost]
"""

import argparse
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import time

import numpy as np
import psutil

from benchmarks import common
from tests.helpers import run_to_the_end, until, write_script

TRAINER = os.path.join(os.path.dirname(__file__), "..", "examples", "train_transformer.py")
EVENTS = {
    "started": "start Python and JAX",
    "compiled": "trace and compile",
    "restored": "restore",
    "step": "step",
}
# Processes, --spare, and JAX's compilation cache. The first row of each size is its baseline.
CASES = [
    (1, "none", False),
    (1, "none", True),
    (1, "imports", True),
    (1, "setup", True),
    (4, "none", False),
    (4, "imports", False),
    (4, "setup", False),
]
REPEATS = 3


def at_rest(processes):
    """Whether these use no CPU for a second."""
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(1)
    return sum(sum(process.cpu_times()[:2]) for process in processes) - before < 0.05


def pythons(launcher):
    children = psutil.Process(launcher.pid).children()
    return sorted((c for c in children if c.name() != "sh"), key=psutil.Process.create_time)


def recover(processes, spare, cache):
    """The seconds of each stage, and the MiB that the spare held."""
    with common.ram_directory() as root:
        # Two restarts, so that the recovery runs beside whatever prepares the next one.
        command = [sys.executable, "-m", "muster.cli", "run", f"-n{processes}", "--restarts=2"]
        command += [f"--spare={spare}", TRAINER, "--text", __file__, "--steps", "1000000"]
        command += ["--local", f"{root}/{{process}}"]
        variables = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": str(cache)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, env=os.environ | variables, **pipes) as launcher:
            try:
                return measure(launcher, processes, spare != "none")
            finally:
                launcher.send_signal(signal.SIGTERM)
                launcher.communicate(timeout=60)


def measure(launcher, processes, has_spare):
    next(line for line in launcher.stdout if '"step": 5,' in line)
    until(lambda: len(pythons(launcher)) == processes * (1 + has_spare))
    family = pythons(launcher)
    job, spare = family[:processes], family[processes:]
    for process in job:  # A real job runs long enough for its spare to get ready.
        process.suspend()
    while not at_rest(spare):
        pass
    held = sum(process.memory_full_info().uss for process in spare) / common.MIB
    for process in job:
        process.resume()
    next(line for line in launcher.stdout if '"step": 30,' in line)

    marks, firsts = [time.perf_counter()], {kind: {} for kind in EVENTS}
    job[-1].kill()
    next(line for line in launcher.stdout if "Restart 1" in line)
    marks.append(time.perf_counter())
    while len(firsts["step"]) < processes:
        prefix, _, text = next(launcher.stdout).partition(" ")
        if text.startswith('{"event"'):
            firsts[json.loads(text)["event"]].setdefault(prefix, time.perf_counter())
    marks += [max(times.values()) for times in firsts.values()]
    return [end - start for start, end in itertools.pairwise(marks)], held


def recoveries(_):
    rows, baselines = [], {}
    for processes, spare, cache in CASES:
        runs = [recover(processes, spare, cache) for _ in range(REPEATS)]
        spans, held = statistics.median_low([(sum(run[0]), run) for run in runs])[1]
        baseline = baselines.setdefault(processes, sum(spans))
        seconds = [f"{span:.2f}" for span in [*spans, sum(spans)]]
        gain = f"{baseline / sum(spans):.1f}x"
        rows.append([processes, spare, "on" if cache else "off", *seconds, gain, f"{held:.0f}"])
    header = ["processes", "`--spare`", "cache", "end the job", *EVENTS.values()]
    common.print_table(
        "Seconds from SIGKILL to the next step", [*header, "total", "faster", "spare's MiB"], rows
    )


START = """
import os, sys, time
import jax, numpy as np
if sys.argv[1] == "bare":
    address = os.environ["MUSTER_COORDINATOR_ADDRESS"]
    jax.distributed.initialize(address, 4, int(os.environ["MUSTER_PROCESS_ID"]))
else:
    from muster import checkpointing, runtime
    runtime.initialize()
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
state = [jax.make_array_from_callback((64,), sharding, lambda _: np.ones(16)) for _ in range(32)]
if sys.argv[1] == "bare":
    print("ready", time.time(), time.process_time())
else:
    with checkpointing.CheckpointManager(f"{sys.argv[2]}/{jax.process_index()}", sys.argv[3]) as m:
        restored = m.restore(state)
        print("ready", time.time(), time.process_time())
        assert not (restored and "orbax.checkpoint" in sys.modules)
        m.save(0, state)
"""


def own_cost(_):
    """Until four processes have their state, from their start. The first turn makes the step."""
    turns = {"bare": [], "Muster": []}
    with common.ram_directory() as root:
        script = write_script(root, START)
        for _ in range(8):
            for name, own in turns.items():
                start = time.time()
                statuses, outputs = run_to_the_end(script, 4, name, root, root / "store")
                assert not any(statuses), outputs
                found = [text.partition("ready")[2].split()[:2] for text in outputs]
                own.append(np.array(found, float).max(axis=0) - [start, 0])
    rows = [[name, *(f"{x:.2f}" for x in np.median(own[1:], 0))] for name, own in turns.items()]
    common.print_table("A start on four processes", ["s", "wall", "CPU of a process"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    common.run_parts(parser, recoveries=recoveries, own_cost=own_cost)
