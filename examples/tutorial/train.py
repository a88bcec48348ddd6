import os
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from muster import checkpointing, runtime, training

runtime.initialize()  # 1. Join the other processes.
sharding = NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec("data"))


@jax.jit(out_shardings=(sharding, None), donate_argnums=0)
def train_step(state, x):
    y = x @ jnp.arange(12.0)  # The weights to learn are 0, 1, ..., 11.
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean((x @ w - y) ** 2))(state["w"])
    return {"w": state["w"] - 0.01 * gradient}, loss


def batch_at(index):
    time.sleep(0.1)  # As if the data were large.
    return np.random.default_rng(index).normal(size=(64, 12))


state = {"w": jnp.zeros(12, device=sharding)}
local = f"local/host-{jax.process_index()}"
with checkpointing.CheckpointManager(local, "checkpoints") as manager:  # 2. Open a manager.
    loop = training.Loop(manager, state, batch_at, steps=int(sys.argv[1]))  # 3. Make a loop.
    if restored := loop.restored:
        print(f"restored step {restored.step}, with bytes from {restored.sources}")
    print(f"my pid is {os.getpid()}")
    for step, batch in loop:
        loop.state, loss = train_step(loop.state, batch)
        loop.report(loss=loss)  # 4. Report what must stay finite.
        if step % 20 == 0 and jax.process_index() == 0 and not loop.repeating:
            print(f"step {step}: loss {loss:.3f}")
