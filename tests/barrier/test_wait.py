import asyncio
import concurrent.futures
import contextvars
import threading
import time

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils

from muster import barrier, runtime, testing
from tests.checkpointing import seams
from tests.helpers import until

pytestmark = pytest.mark.compat
on_four = testing.multiprocess(processes=4)


@on_four
def test_one_line_makes_a_thousand_barriers_and_nobody_passes_early(tmp_path):
    me = jax.process_index()
    arrivals = np.memmap(tmp_path / str(me), np.int64, "w+", shape=1)
    barrier.wait()
    everyone = [np.memmap(tmp_path / str(p), np.int64, "r", shape=1) for p in range(4)]
    for i in range(1, 1001):
        if i % 100 == me:
            time.sleep(0.01)
        if i == 500 and me == 3:
            time.sleep(2)  # Long enough to leave the fast path.
        arrivals[0] = i
        barrier.wait()
        assert min(int(count[0]) for count in everyone) >= i
    names = [barrier.unique_name() for _ in range(1000)]
    assert len(set(names)) == 1000
    assert all(theirs == names for theirs in barrier.all_gather(names).values())


@on_four
def test_disjoint_subsets_wait_at_one_line_at_their_own_rates():
    me = jax.process_index()
    subset, rounds = ([0, 2], 5) if me % 2 == 0 else ([1, 3], 40)
    for i in range(rounds):
        assert barrier.all_gather(i, processes=subset) == dict.fromkeys(subset, i)
    assert barrier.all_gather(rounds) == {0: 5, 1: 40, 2: 5, 3: 40}


@on_four
def test_extra_waits_under_one_name_shift_no_other():
    for i in range(5):
        if jax.process_index() < 2:
            barrier.wait("extra", processes=[0, 1])
            barrier.wait("main", processes=[0, 1])
        assert set(barrier.all_gather(i, "main").values()) == {i}


@on_four
def test_members_are_a_set_and_a_name_lets_branches_meet():
    spellings = [None, [3, 2, 1, 0, 0], np.arange(4), iter({0, 1, 2, 3})]
    if jax.process_index() % 2:
        got = barrier.broadcast("odd", "meet", source=1, processes=spellings[jax.process_index()])
    else:
        got = barrier.broadcast(None, "meet", source=1, processes=spellings[jax.process_index()])
    assert got == "odd"


@on_four
def test_background_thread_waits_beside_barriers_and_collectives():
    def background():
        return [barrier.all_gather(i)[3] for i in range(30)]

    with concurrent.futures.ThreadPoolExecutor() as pool:
        result = pool.submit(contextvars.copy_context().run, background)
        for i in range(10):
            barrier.wait()
            assert multihost_utils.process_allgather(np.int32(i)).tolist() == [i] * 4
        assert result.result(60) == list(range(30))


@on_four
def test_several_futures_are_outstanding_at_once():
    def start():
        return [barrier.wait_async(name) for name in ("a", "a", "b", "a")]

    if jax.process_index() > 0:
        futures = start()
        assert not concurrent.futures.wait(futures, timeout=0.1).done
        assert not futures[0].cancel()
    barrier.wait("process 0 has not started")
    if jax.process_index() == 0:
        futures = start()
    assert [future.result(60) for future in futures] == [None] * 4

    async def main():
        return await asyncio.gather(barrier.wait_async(), barrier.wait_async())

    assert asyncio.run(main()) == [None, None]


@on_four
@pytest.mark.parametrize("warm_up", [0, 3])
def test_straggler_fails_too_and_the_next_wait_at_the_line_works(tmp_path, warm_up):
    me = jax.process_index()

    def line(timeout):
        barrier.wait(timeout=timeout)

    for _ in range(warm_up):
        line(60)
    barrier.wait()
    if me == 2:
        until(lambda: len(list(tmp_path.iterdir())) == 3)
    with pytest.raises(barrier.BarrierTimeout) as caught:
        line(0.5)
    (tmp_path / str(me)).touch()
    error = caught.value
    assert isinstance(error, TimeoutError) and isinstance(error, barrier.BarrierError)
    assert (error.missing, error.count, error.late) == ((2,), warm_up + 1, me == 2)
    assert ("arrived late" in str(error)) == (me == 2)
    assert error.name.endswith("in line")
    for _ in range(3):
        line(60)


@on_four
def test_all_members_get_the_same_outcome_when_one_comes_at_the_deadline():
    outcomes = []
    for delay in (0.2, 0.45, 0.9, 1.3, 1.6):
        barrier.wait()
        time.sleep(delay * (jax.process_index() == 1))
        try:
            barrier.wait(timeout=0.4)
            outcomes.append(True)
        except barrier.BarrierTimeout:
            outcomes.append(False)
    assert all(theirs == outcomes for theirs in barrier.all_gather(outcomes).values())


@on_four
def test_bad_arguments_raise_at_once_and_disturb_nobody():
    me = jax.process_index()
    if me == 1:
        for arguments, message in [
            ({"processes": []}, "empty"),
            ({"processes": [1, 4]}, "from 0 to 3, but include 4"),
            ({"processes": [1, -1]}, "include -1"),
            ({"processes": [0, 2]}, "Process 1 is not a member"),
            ({"timeout": 0}, "positive"),
            ({"timeout": float("nan")}, "positive"),
            ({"stacklevel": 10_000}, "not that deep"),
        ]:
            with pytest.raises(ValueError, match=message):
                barrier.wait("shared", **arguments)
        for arguments in ({"processes": 1}, {"processes": [1.0]}, {"timeout": "5"}):
            with pytest.raises(TypeError):
                barrier.wait("shared", **arguments)
        with pytest.raises(ValueError, match="at most 1024 characters"):
            barrier.wait("x" * 1025)
        with pytest.raises(ValueError, match="source must be among processes 1-2"):
            barrier.broadcast(0, "shared", processes=[1, 2])
    assert barrier.all_gather(me, "shared", timeout=np.float32(60)) == {i: i for i in range(4)}
    barrier.wait(timeout=float("inf"))


@on_four
def test_two_threads_under_one_name_raise():
    if jax.process_index() == 0:
        future = barrier.wait_async("contested")
        with concurrent.futures.ThreadPoolExecutor() as pool:
            second = pool.submit(contextvars.copy_context().run, barrier.wait, "contested")
            with pytest.raises(barrier.BarrierError, match=r"its own barrier\.scope"):
                second.result(60)
    barrier.wait()
    if jax.process_index() != 0:
        future = barrier.wait_async("contested")
    future.result(60)


@on_four
def test_coordinator_holds_nothing_more_after_more_waits():
    def keys_after(rounds):
        for i in range(rounds):
            barrier.wait("again")
            barrier.wait(f"once {rounds} {i}")
            barrier.all_gather(i, "gather")
            barrier.broadcast(i, "broadcast")
        for _ in range(2):
            barrier.wait("settle")
        count = seams.barrier_keys_at_the_coordinator()
        barrier.wait("settle")
        return count

    few = keys_after(3)
    assert keys_after(50) <= few + 6  # At most the roll of a "settle" that was slow.


@on_four
def test_every_process_gets_the_map_of_ids():
    assert runtime.initialize_runtime_to_distributed_ids() == {i: i for i in range(4)}


def test_a_single_process_needs_no_runtime():
    barrier.wait(processes=[0])
    assert barrier.wait_async().result(10) is None
    assert barrier.all_gather({"a": b"x"}) == {0: {"a": b"x"}}
    assert barrier.broadcast((1, 2)) == (1, 2)
    assert runtime.initialize_runtime_to_distributed_ids() == {0: 0}


def test_stacklevel_names_a_helpers_caller_and_scopes_count_apart():
    def helper():
        return barrier.unique_name(stacklevel=2)

    assert [name[-2:] for name in (helper(), helper())] == ["-1", "-1"]
    counts = []
    for name in ("one", "two", "one"):
        with barrier.scope(name):
            counts.append(barrier.unique_name("x")[-2:])
    assert counts == ["-1", "-1", "-2"]


def test_a_thread_joins_a_scope_through_its_context():
    names = []
    with barrier.scope("joined"):
        first = barrier.unique_name("x")
        run = contextvars.copy_context().run
        thread = threading.Thread(
            target=run, args=(lambda: names.append(barrier.unique_name("x")),)
        )
    thread.start()
    thread.join(10)
    assert names == [first[:-1] + "2"]
