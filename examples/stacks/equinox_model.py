"""An equinox model. Its functions are leaves too, so only its arrays are saved."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

from muster import checkpointing


def train(directory, steps):
    params, static = eqx.partition(eqx.nn.MLP(3, 1, 8, 1, key=jax.random.key(0)), eqx.is_array)
    optimizer = optax.adam(0.01)
    state = params, optimizer.init(params)

    @jax.jit
    def train_step(params, moments, x):
        grads = jax.grad(lambda params: eqx.combine(params, static)(x).sum() ** 2)(params)
        updates, moments = optimizer.update(grads, moments)
        return eqx.apply_updates(params, updates), moments

    with checkpointing.CheckpointManager(directory) as manager:
        if restored := manager.restore(state):
            state = restored.state
        for step in range(restored.step + 1 if restored else 0, steps):
            state = train_step(*state, jnp.full(3, step / 10))
            manager.save(step, state)
    return restored, state
