"""A trainer whose state tells which batches it has seen, in which order, and ways to spoil it."""

import collections
import dataclasses
import os
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from muster import checkpointing, training


def sharding(*axes):
    return NamedSharding(Mesh(np.array(jax.devices()), "x"), PartitionSpec(*axes))


def first_state():
    def array(*axes):
        values = np.linspace(0, 1, 12, dtype=np.float32)
        return jax.make_array_from_callback((12,), sharding(*axes), values.__getitem__)

    return {"w": array("x"), "shared": array(), "key": jax.random.key(1), "count": 0}


@jax.jit(donate_argnums=0)
def update(arrays, value, hidden):
    w = jnp.sin(3 * arrays["w"] + value) + hidden
    return {"w": w, "shared": arrays["shared"] + value}, 2 + 0.01 * jnp.sin(value)


def train_step(state, value, hidden=0.0):
    """`hidden` reaches the weights, but not the loss."""
    arrays = {name: state[name] for name in ("w", "shared")}
    arrays, loss = update(arrays, np.float32(value), np.float32(hidden))
    key = jax.random.fold_in(state["key"], 1) if state["count"] < 3 else state["key"]
    return arrays | {"key": key, "count": state["count"] + 1}, loss


def bits(state):
    arrays = state["w"], state["shared"], jax.random.key_data(state["key"])
    shards = [shard.data for array in arrays for shard in array.addressable_shards]
    return [state["count"], *(np.asarray(shard).tobytes() for shard in shards)]


def clean(steps, without=()):
    state = first_state()
    for batch in [b for b in range(steps + len(without)) if b not in without][:steps]:
        state, _ = train_step(state, batch)
    return bits(state)


def manager(root, store=True, asynchronous=True, persistent=(), **local):
    options = checkpointing.CheckpointManagerOptions(
        local=checkpointing.LocalCheckpointOptions(**local),
        persistent=checkpointing.PersistentCheckpointOptions(**dict(persistent)),
        enable_async_checkpointing=asynchronous,
        timeout=60,
    )
    place = root / f"host-{jax.process_index()}", root / "store" if store else None
    return checkpointing.CheckpointManager(*place, options=options)


def nudged(array, process):
    """One process's shards go wrong, as on a faulty device."""
    wrong = jax.process_index() == process
    shards = [shard.data + 1 if wrong else shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


def spoil(fault, loop, batch, process):
    """The body of the loop."""
    here = process in (None, jax.process_index())
    if fault == "raise" and here:
        raise OSError(f"batch {batch} is unreadable")
    if fault == "kill" and here:
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "hang" and here:
        time.sleep(3600)
    value = np.nan if fault == "nan" else batch
    loop.state, loss = train_step(loop.state, value, np.nan if fault == "hidden" else 0.0)
    if fault in ("shared", "w"):
        loop.state[fault] = nudged(loop.state[fault], process or 0)
    if here and fault in ("spike", "report"):
        loss = 50.0 if fault == "spike" else np.inf
    loop.report(loss=loss)


@dataclasses.dataclass
class Run:
    bits: list
    skipped: tuple
    turns: list  # Of (step, batch, whether it was a repeat).
    events: list


def train(root, steps, once=(), always=(), process=None, data=int, options=(), **arguments):
    """`once` and `always` give a batch its fault."""
    once, always, turns, events = dict(once), dict(always), [], []
    seen = collections.Counter()

    def listen(event, **details):
        if event.startswith("/muster/events/"):
            events.append({"event": event.rpartition("/")[2], **details})

    jax.monitoring.register_event_listener(listen)
    try:
        with manager(root, **dict(options)) as opened:
            loop = training.Loop(opened, first_state(), data, steps=steps, **arguments)
            for step, batch in loop:
                turns.append((step, batch, loop.repeating))
                seen[batch] += 1
                fault = always.get(batch) or (seen[batch] == 1 and once.get(batch))
                spoil(fault, loop, batch, process)
    finally:
        jax.monitoring.unregister_event_listener(listen)
    assert loop.finished
    return Run(bits(loop.state), loop.skipped, turns, events)
