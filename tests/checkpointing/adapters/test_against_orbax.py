"""Samples of Orbax's own tests and of the differential test. Each file says how to run it all."""

import orbax.checkpoint as ocp
import pytest

from muster.checkpointing import orbax_v0
from tests.checkpointing import scenario as s
from tests.checkpointing.adapters import differential, orbax_suite

SAMPLE = (
    r"test_(save_restore_pytree|overwrites|step_already|load_non|force_save|reload|save_async_result"
    r"|close|preservation[23]|metadata0|custom_checkpointables|context_constructor|load_pytree$)"
)


@pytest.mark.parametrize("mode", ["off", "on"])
def test_orbaxs_own_tests_pass_but_for_the_known_differences(mode):
    outcomes = orbax_suite.run(mode, SAMPLE)
    expected = orbax_suite.DIFFERENCES & outcomes.keys() if mode == "on" else set()
    assert len(outcomes) == 14 and orbax_suite.failed(outcomes) == expected, outcomes


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 5, 7])
def test_random_calls_give_the_same_answers_and_the_same_directory(tmp_path, seed):
    differential.compare(seed, tmp_path)


def test_a_last_step_outlasts_retention_until_the_next_save_even_if_it_is_in_the_trash(tmp_path):
    def manager():
        policy = ocp.checkpoint_managers.EveryNSteps(2)
        options = ocp.CheckpointManagerOptions(preservation_policy=policy, todelete_subdir="trash")
        return orbax_v0.CheckpointManager(
            tmp_path / "store", options=options, local_directory=tmp_path / "local"
        )

    with manager() as first:
        for step in (2, 3):
            first.save(step, args=differential.save_args("lone", step))
    assert s.stored_steps(tmp_path) == [2, 3] and list(tmp_path.glob("store/trash/3.*"))
    with manager() as later:
        assert differential.value_in(later.restore(later.latest_step()), "lone") == 3
        later.save(4, args=differential.save_args("lone", 4))
    assert s.stored_steps(tmp_path) == [2, 4]
