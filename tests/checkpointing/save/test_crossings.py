"""Where two features meet: looks at earlier steps, outages, late metrics, SIGTERM and the exit."""

import contextlib

import jax
import pytest

from muster import barrier, testing
from muster.checkpointing import CheckpointError
from tests.checkpointing import scenario as s


@testing.multiprocess(processes=2)
@pytest.mark.parametrize("mistake", ["bad input", "force"])
def test_a_mistake_of_one_process_leaves_all_agreed_on_what_to_upload(tmp_path, mistake):
    is_odd = jax.process_index() == 1
    wrong = {"process_state": object()} if mistake == "bad input" else {"force": True}
    every = 2 if mistake == "bad input" else 1000
    with s.manager(tmp_path, every=every, timeout=10, store_timeout=10) as manager:
        s.save(manager, [1])
        with contextlib.suppress(TypeError):
            manager.save(2, s.state(2), **(wrong if is_odd else {}))
        with pytest.raises(CheckpointError, match="Cannot save step 2"):
            s.save(manager, [3])
        s.save(manager, [3])
        manager.wait_until_finished()
        barrier.wait()
        assert s.stored_steps(tmp_path) == [3]
        s.save(manager, [5])
    assert s.stored_steps(tmp_path) == [3, 5]
