"""What a real job asks of the coordinator, and of its own tree of votes."""

import contextlib
import time

import jax
import pytest

from muster import barrier, testing
from muster.checkpointing import CheckpointError
from tests.checkpointing import scenario as s
from tests.checkpointing import seams


@testing.multiprocess(processes=4)
@pytest.mark.parametrize("parity", [None, 4])
def test_a_steady_save_makes_two_requests_to_the_coordinator(tmp_path, parity):
    with s.manager(tmp_path, parity=parity, asynchronous=False) as manager:
        s.save(manager, [1, 2])
        counts = []
        for step in range(3, 12):
            with seams.coordinator_requests() as requests:
                s.save(manager, [step])
            counts.append(len(requests))
    # A process that is late by a quarter of a second causes a roll call, which takes more.
    assert min(counts) == 2


@testing.multiprocess(processes=4)
def test_a_process_that_is_late_for_the_last_vote_is_named_and_the_commit_stands(tmp_path):
    late = seams.before_slot("commit", lambda: time.sleep(4 * (jax.process_index() == 3)))

    with (
        seams.narrow_vote_tree(2),
        contextlib.suppress(s.Crash),
        s.manager(tmp_path, timeout=2, asynchronous=False) as manager,
    ):
        with late, pytest.raises(CheckpointError) as caught:
            s.save(manager, [1])
        assert "process 3 did not vote within 2 s" in barrier.all_gather(str(caught.value))[1]
        raise s.Crash
    barrier.wait()
    s.recover(tmp_path, 1)


@testing.multiprocess(processes=4)
def test_without_the_coordinator_process_0_gives_the_addresses(tmp_path):
    with s.manager(tmp_path) as manager:
        ports = barrier.all_gather(seams.address_of(manager, jax.process_index()).port)
        with seams.without_the_coordinator(manager):
            found = {process: seams.address_of(manager, process).port for process in range(4)}
        assert found == ports
        barrier.wait()
