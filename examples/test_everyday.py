"""The short recipes of docs/everyday.md and docs/checkpointing.md."""

import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from muster import checkpointing, testing


@pytest.fixture
def run(tmp_path):
    """The persistent directory of a finished run."""
    params = {"encoder": {"w": jnp.ones((4, 4))}, "head": {"w": jnp.ones((4, 1000))}}
    with checkpointing.CheckpointManager(tmp_path / "local", tmp_path / "run") as manager:
        for step in (1000, 2000):
            manager.save(step, {"params": params, "opt_state": [params, params]})
    return tmp_path / "run"


def test_load_weights(run):
    restored = checkpointing.load(run, rename={"opt_state": None})
    weights = restored.state["params"]["encoder"]["w"]  # a NumPy array

    assert restored.step == 2000 and type(weights) is np.ndarray and (weights == 1).all()


def test_keep_the_best(tmp_path):
    local, persistent, state = tmp_path / "local", tmp_path / "run", {"w": jnp.ones(2)}

    def evaluate(step):
        return jnp.float32(abs(step - 24))

    best_two = ocp.checkpoint_managers.BestN(get_metric_fn=lambda m: m["loss"], reverse=True, n=2)
    options = checkpointing.CheckpointManagerOptions(
        persistent=checkpointing.PersistentCheckpointOptions(
            save_interval_steps=10, preservation_policy=best_two
        )
    )
    with checkpointing.CheckpointManager(local, persistent, options=options) as manager:
        for step in range(51):
            metrics = {"loss": evaluate(step)} if step % 10 == 0 else None
            manager.save(step, state, metrics=metrics)
        best = manager.best_step()
    best_state = checkpointing.load(persistent, state, step=best).state

    assert best == 20 and best_state["w"].sum() == 2
    assert checkpointing.load(persistent, step=30).metrics == {"loss": 6}


def test_save_by_the_clock_or_on_request(tmp_path):
    local, persistent, state = tmp_path / "local", tmp_path / "run", {"w": jnp.ones(2)}
    command = [sys.executable, "-m", "muster.cli", "save", persistent, "--stop"]

    options = checkpointing.CheckpointManagerOptions(
        persistent=checkpointing.PersistentCheckpointOptions(save_interval_seconds=600)
    )
    with checkpointing.CheckpointManager(local, persistent, options=options) as manager:
        operator = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        for step in range(999):
            time.sleep(0.1)
            manager.save(step, state)
            if manager.reached_preemption(step):  # also true after `muster save --stop`
                break

    assert operator.communicate(timeout=60)[0] == f"Step {step} is persistent.\n"


@testing.multiprocess(processes=2)
def test_catch_replicas_that_differ(tmp_path):
    local = tmp_path / f"host-{jax.process_index()}"

    replicated = NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec())
    noise = np.random.default_rng(jax.process_index()).random(8, np.float32)  # The mistake.
    state = {"w": jax.make_array_from_process_local_data(replicated, noise)}
    with (
        pytest.raises(checkpointing.CheckpointError, match="the replicas of w differ between"),
        checkpointing.CheckpointManager(local) as manager,
    ):
        manager.save(0, state)

    options = checkpointing.CheckpointManagerOptions(check_replicas="warn")
    with checkpointing.CheckpointManager(local, options=options) as manager:
        assert manager.save(0, state)
