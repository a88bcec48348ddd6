"""The soak's job: a small transformer in plain JAX, which starts fast, with a way in for faults.

muster run soak_trainer.py ROOT [clean]
"""

import contextlib
import functools
import json
import os
import pathlib
import signal
import socket
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from muster import checkpointing, runtime, training

CONTEXT, WIDTH, HEADS, ROWS = 16, 24, 2, 12  # Three hosts divide them, and so do four.
MOST_BATCHES = 12_000
IDLE = 0.1  # The host waits this long for the accelerator at each step.
SHAPES = {
    "embed": (WIDTH, 256),
    "places": (WIDTH, CONTEXT),
    "attend": (WIDTH, 3 * WIDTH),
    "mix": (WIDTH, WIDTH),
    "up": (WIDTH, 4 * WIDTH),
    "down": (4 * WIDTH, WIDTH),
}


def loss_of(params, tokens, weights):
    def norm(x):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)

    x = params["embed"].T[tokens[:, :-1]] + params["places"].T
    q, k, v = jnp.split((norm(x) @ params["attend"]).reshape(ROWS, CONTEXT, 3 * HEADS, -1), 3, 2)
    x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ params["mix"]
    x += jax.nn.relu(norm(x) @ params["up"]) @ params["down"]
    scores = jax.nn.log_softmax(norm(x) @ params["embed"]) * jax.nn.one_hot(tokens[:, 1:], 256)
    return -(scores.sum(-1) * weights[:, None]).mean()


def unpacked(flat):
    edges = np.cumsum([rows * columns for rows, columns in SHAPES.values()])
    parts = zip(SHAPES.items(), jnp.split(flat, edges[:-1]), strict=True)
    return {name: part.reshape(shape) for (name, shape), part in parts}


def train_step(everywhere, state, tokens, weights, examples):
    """Adam. The weights are replicated, and the moments are sharded, so only one host has each."""
    loss, grads = jax.value_and_grad(lambda w: loss_of(unpacked(w), tokens, weights))(state["w"])
    mean, square = 0.9 * state["mean"] + 0.1 * grads, 0.99 * state["square"] + 0.01 * grads**2
    # Each replica updates its own weights, so one that has gone wrong stays wrong.
    update = jax.lax.with_sharding_constraint(mean / (jnp.sqrt(square) + 1e-8), everywhere)
    w = state["w"] - 1e-3 * update
    # Spread over all the shards, or most would pass for frozen and take no room.
    seen = state["seen"].at[examples % ROWS * MOST_BATCHES + examples // ROWS].add(1)
    return {"w": w, "mean": mean, "square": square, "seen": seen}, loss


def place(mesh, values, *axes):
    sharding = NamedSharding(mesh, PartitionSpec(*axes))
    return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)


def first_state(mesh):
    size = sum(rows * columns for rows, columns in SHAPES.values())
    w = np.random.default_rng(0).normal(0, 0.05, size).astype(np.float32)
    seen = np.zeros(MOST_BATCHES * ROWS, np.uint8)  # How often each example has been used.
    sharded = {"mean": np.zeros_like(w), "square": np.zeros_like(w), "seen": seen}
    return {"w": place(mesh, w)} | {name: place(mesh, x, "x") for name, x in sharded.items()}


def batch_at(root, mesh, index):
    text = np.fromfile(root / "text", np.uint8)
    examples = np.arange(ROWS, dtype=np.int32) + ROWS * index
    tokens = text[(examples[:, None] * 131 + np.arange(CONTEXT + 1)) % len(text)].astype(np.int32)
    return index, place(mesh, tokens, "x"), place(mesh, examples)


def report(event, **details):
    own = {"pid": os.getpid(), "process": jax.process_index(), "size": jax.process_count()}
    print(json.dumps({"event": event, **own, **details}) + "\n", end="", flush=True)


def fault_at(root, index, is_new):
    """An order to this process takes the next new batch. What is the batch's own fault stays."""
    own = root / "faults" / f"{index}-{jax.process_index()}"
    with contextlib.suppress(FileNotFoundError):
        if is_new and not own.exists():
            (root / f"order-{jax.process_index()}").rename(own)
    if not own.exists():
        return None
    if (fault := own.read_text()) not in ("bad batch", "poison batch"):
        own.unlink()
    return fault


def train(root, mesh, state, step_fn, steps):
    local, slow = root / socket.gethostname() / "ram", root / f"slow-{jax.process_index()}"
    with checkpointing.CheckpointManager(local, root / "filer" / "store") as manager:
        if not steps:  # The job is to end soon.
            steps = manager.latest_step() + 6
            (root / "steps-made").write_text(str(steps))
        loop = training.Loop(manager, state, functools.partial(batch_at, root, mesh), steps=steps)
        for step, (index, tokens, examples) in loop:
            fault = fault_at(root, index, not loop.repeating)
            if fault == "poison batch":
                os.kill(os.getpid(), signal.SIGKILL) if index % 2 else 1 / 0
            time.sleep(3600 if fault == "hang" else IDLE + 0.3 * slow.exists())
            weights = np.full(ROWS, np.nan if fault in ("NaN", "bad batch") else 1, np.float32)
            loop.state, loss = step_fn(loop.state, tokens, place(mesh, weights, "x"), examples)
            w = np.array(loop.state["w"])
            if fault == "corrupt replica":
                w[index % len(w)] += 1
                loop.state["w"] = place(mesh, w)
            loop.report(loss=loss)
            if jax.process_index() == 0:
                report("step", step=step, loss=float(loss))
    return loop.state if loop.finished else None, loop.skipped


def train_cleanly(root, mesh, state, step_fn, steps):
    """With no Muster, and without the bad batches."""
    steps = steps or int((root / "steps-made").read_text())
    bad = {int(path.name.split("-")[0]) for path in (root / "faults").iterdir()}
    weights = place(mesh, np.ones(ROWS, np.float32), "x")
    for index in [index for index in range(steps + len(bad)) if index not in bad][:steps]:
        _, tokens, examples = batch_at(root, mesh, index)
        state, _ = jax.block_until_ready(step_fn(state, tokens, weights, examples))
    return state, sorted(bad)


def main(root, mode="soaked"):
    runtime.initialize()
    report("started")
    root, mesh = pathlib.Path(root), Mesh(np.array(jax.devices()), "x")
    state, steps = first_state(mesh), int((root / "steps").read_text())
    shardings = jax.tree.map(lambda x: x.sharding, state), NamedSharding(mesh, PartitionSpec())
    step_fn = jax.jit(
        functools.partial(train_step, shardings[1]), donate_argnums=0, out_shardings=shardings
    )
    run = train_cleanly if mode == "clean" else train
    state, skipped = run(root, mesh, state, step_fn, steps)
    if state:
        arrays = multihost_utils.process_allgather(state, tiled=True)
        if jax.process_index() == 0:
            np.savez(root / mode, skipped=np.array(skipped, int), **arrays)


if __name__ == "__main__":
    main(*sys.argv[1:])
