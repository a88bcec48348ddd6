import jax
import jax.numpy as jnp

from muster import checkpointing, runtime

runtime.initialize()
options = checkpointing.CheckpointManagerOptions(
    local=checkpointing.LocalCheckpointOptions(
        save_interval_steps=10,  # A crash repeats about 10 steps.
        max_to_keep=2,  # If the newest step is damaged, there is another.
        copies=2,  # Any one host can be lost.
    ),
    persistent=checkpointing.PersistentCheckpointOptions(
        save_interval_steps=1000,
        save_interval_seconds=1800,  # Also upload after half an hour without an upload.
        max_to_keep=3,  # Keep the newest three steps,
        keep_period=10_000,  # and every 10,000th step for good.
    ),
)

train_step = jax.jit(lambda state: jax.tree.map(lambda x: x + 1, state), donate_argnums=0)
params = {"encoder": jnp.zeros((8, 8)), "head": jnp.zeros((8, 100))}
state, start = {"params": params, "opt_state": jnp.zeros(864)}, 1

# On a cluster, these are paths such as /dev/shm/run and gs://bucket/run.
with checkpointing.CheckpointManager("local", "checkpoints", options=options) as manager:
    if restored := manager.restore(state, donate=True):
        state, start = restored.state, restored.step + 1
    for step in range(start, 3001):
        state = train_step(state)
        manager.save(step, state)
        if manager.reached_preemption(step):
            break

for stats in manager.save_stats()[-1:]:
    blocked = stats.seconds["wait"] + stats.seconds["snapshot"]
    print(f"Saving step {stats.step} held training up for {blocked * 1000:.1f} ms.")
