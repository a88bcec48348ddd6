import jax
import pytest

from muster import checkpointing, testing


def train(root):
    with checkpointing.CheckpointManager(root / f"host-{jax.process_index()}") as manager:
        restored = manager.restore({"total": 0})
        state, start = (restored.state, restored.step + 1) if restored else ({"total": 0}, 0)
        for step in range(start, 10):
            state = {"total": state["total"] + step}
            manager.save(step, state)
    return start, state


def test_training_survives_a_lost_host(tmp_path):
    with pytest.raises(testing.Killed):
        testing.run(train, tmp_path, processes=2, faults=[testing.Kill(process=1, step=5)])
    testing.wipe_host(tmp_path / "host-1")
    assert testing.run(train, tmp_path, processes=2) == [(5, {"total": 45})] * 2
