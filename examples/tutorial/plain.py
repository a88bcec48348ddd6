import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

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
for step in range(int(sys.argv[1])):
    state, loss = train_step(state, batch_at(step))
    if step % 20 == 0:
        print(f"step {step}: loss {loss:.3f}")
