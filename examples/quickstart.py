import sys

import jax
import jax.numpy as jnp

from muster import checkpointing, runtime, training

runtime.initialize()  # under mpirun, srun, torchrun, `muster run`, or alone
local, persistent = sys.argv[1:]  # such as /dev/shm/run and gs://bucket/run


@jax.jit(donate_argnums=0)
def train_step(state, batch):
    return {"w": 0.9 * state["w"] + batch}, jnp.mean(state["w"])


with checkpointing.CheckpointManager(local, persistent) as manager:
    state, batch_at = {"w": jnp.zeros(1024)}, lambda index: index % 7
    loop = training.Loop(manager, state, batch_at, steps=100)  # resumes, if it can
    for _step, batch in loop:  # saves every step, and stops at a preemption
        loop.state, loss = train_step(loop.state, batch)
        loop.report(loss=loss)  # a step with a NaN is replayed, and then skipped
print(f"Finished: {loop.finished}, at step {manager.latest_step()}.")
