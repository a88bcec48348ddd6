"""Neither bad numbers nor differing replicas reach Orbax, or push a good step out."""

import time

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from muster.checkpointing import BadNumbers, CheckpointError
from tests.checkpointing import scenario as s
from tests.checkpointing.adapters.both import V0, V1, crashing, either
from tests.checkpointing.adapters.test_items import Note

LAST_ONLY = ocp.checkpoint_managers.LatestN(1)
EVERYWHERE = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("x",)), jax.P())


def state(value):
    """The mask has always had an infinity, and the scalar is a metric."""
    weights = jax.device_put(np.full(2, value, np.float32), EVERYWHERE)
    return {"layers": [{"w": weights}], "mask": np.array([0, -np.inf]), "best": np.nan}


def stored(root):
    """The weight in each of Orbax's steps."""
    with ocp.StandardCheckpointer() as orbax:
        paths = {step: root / f"store/{step}/state" for step in s.stored_steps(root)}
        return {n: orbax.restore(path, state(0))["layers"][0]["w"][0] for n, path in paths.items()}


@pytest.mark.parametrize(
    ("kind", "first_bad", "bad"),
    [(V0, 3, np.nan), (V0, 4, np.inf), (V1, 3, np.inf), (V1, 4, np.nan)],
)
def test_the_last_good_step_goes_to_orbax_and_a_restart_checks_against_it(
    tmp_path, kind, first_bad, bad
):
    good = first_bad - 1
    with kind(tmp_path, keep=LAST_ONLY) as trainer:
        with pytest.raises(BadNumbers, match=rf"step {first_bad}: state.layers.*w holds"):
            for step in range(1, 9):
                trainer.save(step, state=state(step if step <= good else bad))
        assert trainer.steps() == s.stored_steps(tmp_path) == [good]
    with kind(tmp_path, keep=LAST_ONLY) as trainer:  # RAM is empty now.
        with pytest.raises(BadNumbers, match=r"step 4: state.layers.*w holds"):
            trainer.save(4, state=state(bad))
        assert stored(tmp_path) == {good: good}
        assert trainer.save(5, state=state(5)) and trainer.save(6, state=state(6))
        trainer.wait()
        assert s.stored_steps(tmp_path) == [5]  # It takes the place of step 4.


@either
def test_a_bad_replacement_leaves_the_step_as_it_was(tmp_path, kind):
    with kind(tmp_path, max_to_keep=1) as trainer:
        trainer.save(1, state=state(1))
        with pytest.raises(BadNumbers):
            trainer.save(1, state=state(np.nan), force=True)
    assert stored(tmp_path) == {1: 1}


def test_a_restore_deals_with_a_bad_step_and_the_check_can_be_off(tmp_path):
    with crashing(V1(tmp_path)) as trainer:
        trainer.save(4, state=state(4)), trainer.save(5, state=state(np.nan))
        s.assert_same(trainer.manager.load(None, state(0))["layers"], state(4)["layers"])
        assert trainer.save(5, state=state(5))
    with V1(tmp_path, more={"reject_nan": False}) as trainer:
        assert trainer.steps() == [4, 5] and trainer.save(6, state=state(np.inf))
    assert stored(tmp_path) == {4: 4, 6: np.inf}


def test_a_step_whose_items_do_not_fit_into_ram_is_checked_too(tmp_path):
    large = Note("x" * (9 << 20))
    with V1(tmp_path, keep=LAST_ONLY) as trainer:
        assert trainer.manager.save_checkpointables(4, {"state": state(4), "large": large})
        with pytest.raises(BadNumbers):
            trainer.manager.save_checkpointables(8, {"state": state(np.nan), "large": large})
        assert trainer.steps() == [4]
    assert stored(tmp_path) == {4: 4} and (tmp_path / "store/4/large").exists()


def test_so_is_one_that_follows_a_step_in_ram_and_that_step_stays(tmp_path):
    def save(step, value):
        return trainer.manager.save_checkpointables(step, {"state": state(value), "large": large})

    large = Note("x" * (9 << 20))
    with V1(tmp_path, max_to_keep=1) as trainer:
        trainer.save(3, state=state(3))
        with pytest.raises(BadNumbers, match="step 4"):
            save(4, np.nan)
        assert stored(tmp_path) == {3: 3}
        trainer.save(5, state=state(5)), trainer.save(6, state=state(6))
        assert save(8, 8) and trainer.save(9, state=state(9))
    assert stored(tmp_path) == {3: 3, 5: 5, 8: 8, 9: 9}


@pytest.fixture
def slow_commits():
    def delay(event, *_, **__):
        time.sleep(0.5 * (event == "/muster/checkpointing/agree"))

    jax.monitoring.register_event_duration_secs_listener(delay)
    yield
    jax.monitoring.unregister_event_duration_listener(delay)


def test_a_forced_save_of_an_earlier_step_is_checked_too(tmp_path, slow_commits):
    with crashing(V0(tmp_path, max_to_keep=1)) as trainer:
        trainer.save(4, state=state(4)), trainer.save(5, state=state(5))
        assert trainer.save(2, state=state(2), force=True) and trainer.steps() == [4, 2, 5]
    with V0(tmp_path, max_to_keep=1) as trainer:
        with pytest.raises(BadNumbers, match="step 3"):
            trainer.save(3, state=state(np.nan), force=True)
        assert stored(tmp_path) == {2: 2, 4: 4, 5: 5}


class Word(str):
    """Orbax stores it, and RAM does not."""


def test_the_arrays_beside_a_leaf_of_the_users_own_type_are_checked_too(tmp_path):
    def save(step, value):
        return trainer.manager.save(step, args=ocp.args.PyTreeSave(state(value) | {"a": Word("a")}))

    with V0(tmp_path, keep=LAST_ONLY) as trainer:
        assert save(4, 4) and not save(5, 5)
        with pytest.raises(BadNumbers, match="step 8"):
            save(8, np.nan)
    assert s.stored_steps(tmp_path) == [4]


@pytest.mark.parametrize(("kind", "step"), [(V0, 4), (V1, 3)], ids=["due", "last"])
def test_every_replica_is_compared_before_orbax_gets_a_step(tmp_path, kind, step):
    """The array is larger than what an ordinary save compares."""
    parts = [
        jax.device_put(np.full(1 << 20, device.id == 2, np.float32), device)
        for device in jax.devices()
    ]
    odd = jax.make_array_from_single_device_arrays((1 << 20,), EVERYWHERE, parts)
    with (
        pytest.raises(CheckpointError, match=r"replicas of state\.w differ"),
        kind(tmp_path) as run,
    ):
        assert run.save(step, state={"w": odd})
    assert s.stored_steps(tmp_path) == []
