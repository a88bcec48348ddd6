"""A RAM disk that is emptied under a live job, as by systemd's RemoveIPC."""

import shutil
from unittest import mock

import pytest

from muster import barrier, checkpointing, testing
from muster.checkpointing import CheckpointError
from tests.checkpointing import scenario as s
from tests.checkpointing import seams
from tests.checkpointing.seams import PHASES
from tests.helpers import logs


@testing.multiprocess(processes=2)
def test_a_job_survives_the_loss_of_every_hosts_files_at_each_phase_of_a_save(tmp_path):
    def wipe(phase, step):
        if step in range(len(PHASES)) and phase == PHASES[step]:
            shutil.rmtree(s.host(tmp_path), ignore_errors=True)

    with (
        seams.after_each_phase(wipe),
        logs() as messages,
        s.crashing(tmp_path, every=1, keep_period=1) as manager,
    ):
        s.save(manager, range(len(PHASES)))
        manager.wait_until_finished()
        s.save(manager, [last := len(PHASES)])
        manager.wait_until_finished()
        with pytest.raises(CheckpointError, match="in use by another live job"):
            s.manager(tmp_path)
    assert s.stored_steps(tmp_path) == list(range(last + 1))
    assert all(message.startswith("Files vanished") for message in messages), messages
    with s.crashing(tmp_path) as manager:
        for step in (last, last - 1):
            assert not s.check(manager, step, step=step).sources["persistent"]


@testing.multiprocess(processes=2)
@pytest.mark.parametrize("restores", [False, True])
def test_the_last_step_is_uploaded_although_its_files_have_vanished(tmp_path, restores):
    with s.manager(tmp_path) as manager:
        s.save(manager, [1, 2])
        manager.wait_until_finished()
        shutil.rmtree(s.host(tmp_path))
        barrier.wait()
        if restores:
            s.check(manager, 2)
    s.assert_same(checkpointing.load(tmp_path / "store", s.state(0)).state, s.state(2))


def test_steps_that_cannot_be_put_back_are_still_restored(tmp_path):
    with s.manager(tmp_path, store=False, asynchronous=False) as manager:
        s.save(manager, [1, 2, 3])
        shutil.rmtree(s.host(tmp_path))
        with mock.patch("os.posix_fallocate", side_effect=OSError(28, "full")), logs() as messages:
            s.check(manager, 2, step=2)
        assert any("cannot be put back: [Errno 28] Cannot allocate" in text for text in messages)
        s.check(manager, 3)
    s.recover(tmp_path, 3, store=False)
