"""A trainer with a trivial step and a real collective. Files in its directory make it misbehave."""

import contextlib
import json
import os
import pathlib
import socket
import sys
import time

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from muster import barrier, checkpointing, runtime


def report(event, **details):
    os.write(1, f"{json.dumps({'event': event, 'pid': os.getpid(), **details})}\n".encode())


def next_batch(order):
    """A file called HOST.hang or HOST.raise is obeyed once, and "outage" while it is there."""
    if order.with_name("outage").exists():
        raise OSError("the data is out of reach")
    for fault in ("hang", "raise"):
        if (path := order.with_suffix(f".{fault}")).exists():
            path.unlink()
            report(fault)
            time.sleep(3600 * (fault == "hang"))
            raise ValueError("bad batch")
    time.sleep(0.05)


root, host = pathlib.Path(sys.argv[1]), socket.gethostname()
runtime.initialize()
mesh = Mesh(np.array(jax.devices()), "x")
split, whole = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ("x", ""))
state = jax.make_array_from_callback((120,), split, lambda part: np.arange(120)[part])
train = jax.jit(lambda x: (x + 1, x.sum()), out_shardings=(split, whole))
local = checkpointing.LocalCheckpointOptions(**json.loads(os.environ.get("LOCAL", "{}")))
options = checkpointing.CheckpointManagerOptions(local=local)
with contextlib.ExitStack() as stack:
    manager = stack.enter_context(
        checkpointing.CheckpointManager(root / host / "ram", root / "store", options=options)
    )
    restored = manager.restore({"x": state})
    state, step = (restored.state["x"], restored.step) if restored else (state, 0)
    report("restored", step=step, attempt=os.environ.get("MUSTER_RESTART_COUNT"))
    if seconds := os.environ.get("WATCHDOG"):  # For launchers with no --hang-timeout.
        stack.enter_context(barrier.watchdog(float(seconds)))
    while step < float(os.environ.get("STEPS", "inf")):
        step += 1
        next_batch(root / host)
        state, total = train(state)
        if int(total) != sum(range(120)) + 120 * (step - 1):
            report("wrong")
        manager.save(step, {"x": state})
        report("step", step=step, process=jax.process_index(), size=jax.process_count())
        if manager.reached_preemption(step):
            break
report("published")
