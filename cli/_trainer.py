"""Trains a small transformer on the bytes of a text file, and survives the loss of a host.

    muster run -n 4 --restarts 3 --spare setup train_transformer.py --text book.txt \
        --local '/dev/shm/run/host-{process}' --persistent checkpoints

On a cluster, every host has its own /dev/shm, so `--local` needs no `{process}`.
"""

import argparse
import functools
import json
import pathlib
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from muster import checkpointing, runtime, training

CONTEXT, WIDTH, LAYERS, ROWS = 64, 64, 2, 16

State = dict[str, Any]


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        positions = self.param("positions", nn.initializers.normal(0.02), (CONTEXT, WIDTH))
        x = nn.Embed(256, WIDTH)(tokens) + positions
        mask = nn.make_causal_mask(tokens)
        dense = functools.partial(nn.Dense, use_bias=False)
        norm = functools.partial(nn.RMSNorm, use_scale=False)
        for _ in range(LAYERS):
            x += nn.MultiHeadAttention(num_heads=4, use_bias=False)(norm()(x), mask=mask)
            x += dense(WIDTH)(nn.gelu(dense(4 * WIDTH)(norm()(x))))
        return dense(256)(norm()(x))


model = Transformer()
optimizer = optax.adamw(3e-3)


def initial_state() -> State:
    params = model.init(jax.random.key(0, impl="unsafe_rbg"), np.zeros((1, CONTEXT), np.int32))
    return {"params": params, "optimizer": optimizer.init(params)}


def train_step(mesh: Mesh, state: State, batch: jax.Array) -> tuple[State, jax.Array]:
    def loss_of(params: Any) -> Any:
        logits = model.apply(params, batch[:, :-1])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:])
        return losses.mean(where=np.arange(len(batch))[:, None] < ROWS)  # The rest is padding.

    gathered = jax.lax.with_sharding_constraint(
        state["params"], NamedSharding(mesh, PartitionSpec())
    )
    loss, grads = jax.value_and_grad(loss_of)(gathered)
    updates, optimizer_state = optimizer.update(grads, state["optimizer"], state["params"])
    params = optax.apply_updates(state["params"], updates)
    return {"params": params, "optimizer": optimizer_state}, loss


def place(mesh: Mesh, leaf: Any) -> jax.ShapeDtypeStruct:
    """Shards matrices over the fsdp axis. Everything is replicated over the replica axis."""
    sharded = leaf.ndim > 1 and leaf.shape[0] % mesh.shape["fsdp"] == 0
    spec = PartitionSpec("fsdp") if sharded else PartitionSpec()
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec))


def batch_at(text: np.ndarray[Any, Any], mesh: Mesh, index: int) -> jax.Array:
    """The same examples on any mesh, so that a resize neither repeats nor drops one."""
    rows = np.arange(ROWS + -ROWS % mesh.size)  # Padded, to divide among the devices.
    starts = rows * len(text) // ROWS + index * CONTEXT
    tokens = text[(starts[:, None] + np.arange(CONTEXT + 1)) % len(text)].astype(np.int32)
    sharding = NamedSharding(mesh, PartitionSpec(("replica", "fsdp")))
    return jax.make_array_from_callback(tokens.shape, sharding, tokens.__getitem__)


def report(event: str, **details: Any) -> None:
    # With its newline in the same write, so that no other thread's log gets into the line.
    print(json.dumps({"event": event, **details}) + "\n", end="", flush=True)


def train(args: argparse.Namespace) -> None:
    runtime.initialize()
    process = jax.process_index()
    report("started")
    replicas = 2 if jax.device_count() % 2 == 0 else 1
    mesh = Mesh(np.array(jax.devices()).reshape(replicas, -1), ("replica", "fsdp"))
    target = jax.tree.map(functools.partial(place, mesh), jax.eval_shape(initial_state))
    shardings = jax.tree.map(lambda leaf: leaf.sharding, target)
    batches = functools.partial(batch_at, np.fromfile(args.text, np.uint8), mesh)
    # Compiled before the manager opens, so that a spare job has done it before it is needed.
    jitted = jax.jit(
        functools.partial(train_step, mesh), donate_argnums=0, out_shardings=(shardings, None)
    )
    step_fn = jitted.lower(target, batches(0)).compile()
    state = jax.jit(initial_state, out_shardings=shardings)()
    report("compiled")

    local = args.local.replace("{process}", str(process))
    with checkpointing.CheckpointManager(local, args.persistent) as manager:
        loop = training.Loop(manager, state, batches, steps=args.steps, spike_sigmas=6)
        if restored := loop.restored:
            report("restored", step=restored.step, sources=restored.sources)
        for step, batch in loop:
            loop.state, loss = step_fn(loop.state, batch)
            if step == args.fault and not loop.repeating:
                loop.state["params"] = jax.tree.map(lambda x: x * np.nan, loop.state["params"])
            loop.report(loss=loss)
            report("step", step=step, loss=float(loss))

    if loop.finished and args.weights:
        params = multihost_utils.process_allgather(loop.state["params"], tiled=True)
        if process == 0:
            args.weights.write_bytes(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(params)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a small transformer on a text file.")
    parser.add_argument("--text", type=pathlib.Path, required=True)
    parser.add_argument("--local", required=True, help="this host's checkpoint directory")
    parser.add_argument("--persistent", help="the checkpoint directory that all hosts see")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--weights", type=pathlib.Path, help="a file for the final weights")
    parser.add_argument("--fault", type=int, help="a step whose result turns to NaN, once")
    train(parser.parse_args())
