import asyncio
import contextvars
import threading
import time

import jax
import pytest

from muster import barrier, testing
from tests.checkpointing import seams
from tests.helpers import logs, until

on_four = testing.multiprocess(processes=4)
on_two = testing.multiprocess(processes=2)


def next_batch(flag):
    until(flag.exists)


@on_four
def test_timeout_says_where_each_missing_process_is(tmp_path):
    me, done = jax.process_index(), tmp_path / "done"
    barrier.wait()
    if me == 0:
        with pytest.raises(barrier.BarrierTimeout) as caught:
            barrier.wait("eval", timeout=2)
        done.touch()
        error = caught.value
        assert (error.name, error.missing) == ("eval", (1, 2, 3))
        running, other, same = (error.whereabouts[p] for p in error.missing)
        assert running.state == "running" and "in next_batch" in running.frames[1]
        assert (other.state, other.barrier) == ("other_barrier", "samples")
        assert other.frames[0].startswith("test_diagnosis.py:") and other.seconds > 0
        assert same.state == "same_barrier" and "for processes 1, 3" in same.detail
        assert "timed out after 2 s: 1 of 4 processes arrived" in str(error)
        assert f"process 2 ({other.host}) is waiting at 'samples' #1" in str(error)
    if me == 1:
        next_batch(done)
    if me in (1, 2):
        barrier.wait("samples", processes=[1, 2])
    if me in (1, 3):
        barrier.wait("eval", processes=[1, 3])


@on_two
def test_a_process_deep_in_a_library_shows_its_own_line(tmp_path):
    done = tmp_path / "done"

    async def load():
        while not done.exists():
            await asyncio.sleep(0.5)

    barrier.wait()
    if jax.process_index() == 1:
        asyncio.run(asyncio.wait_for(load(), 60))
        return
    with pytest.raises(barrier.BarrierTimeout) as caught:
        barrier.wait(timeout=1)
    done.touch()
    frames = caught.value.whereabouts[1].frames
    assert any("in test_a_process_deep_in_a_library" in frame for frame in frames), frames


@on_two
def test_another_count_is_reported():
    if jax.process_index() == 1:
        barrier.unique_name("shifted")
    with pytest.raises(barrier.BarrierError) as caught:
        barrier.wait("shifted")
    (place,) = caught.value.whereabouts.values()
    assert place.state == "same_barrier"
    assert f"'shifted' #{2 - jax.process_index()}" in place.detail


@on_four
def test_a_long_wait_is_logged_by_one_process_at_growing_intervals(tmp_path):
    barrier.wait()
    with seams.log_long_waits_after(0.5), logs() as messages:
        if jax.process_index() == 3:
            time.sleep(5)
        barrier.wait("slow")  # And being slow is no divergence.
    everyone = [own for own in barrier.all_gather(messages).values() if own]
    assert len(everyone) == 1
    assert 2 <= len(everyone[0]) <= 4  # A fixed interval would give ten.
    assert all("'slow' #1" in line and "process 3" in line for line in everyone[0])


@on_four
def test_divergence_fails_on_all_and_shows_each_line():
    with pytest.raises(barrier.BarrierError, match="wait for each other") as caught:
        if jax.process_index() == 0:
            barrier.wait()
        else:
            barrier.wait()
    assert not isinstance(caught.value, TimeoutError)
    (theirs,) = {place.frames[0] for place in caught.value.whereabouts.values()}
    assert theirs != caught.value.name
    assert theirs in str(caught.value) and caught.value.name in str(caught.value)


@on_four
def test_a_ring_of_subsets_is_divergence():
    me = jax.process_index()
    with pytest.raises(barrier.BarrierError, match="wait for each other"):
        barrier.wait(processes=[me, (me + 1) % 4])


@on_two
def test_an_async_wait_is_no_divergence():
    mine, theirs = ("a", "b") if jax.process_index() else ("b", "a")
    future = barrier.wait_async(mine)
    time.sleep(3)
    barrier.wait(theirs)
    assert future.result(60) is None


@on_two
def test_a_slow_callback_is_no_divergence():
    if jax.process_index() == 0:
        future = barrier.wait_async("a")
        future.add_done_callback(lambda _: (time.sleep(3), barrier.wait("b")))
        barrier.wait("the callback is added")
    else:
        barrier.wait("the callback is added")
        barrier.wait("a")
        barrier.wait("b")
    assert barrier.all_gather(None, "c") == {0: None, 1: None}


@on_two
def test_a_cycle_that_another_thread_can_break_is_only_logged(tmp_path):
    def rescuer():
        with barrier.scope("shows that this thread uses barriers"):
            ready.set()
        until(lambda: any(tmp_path.iterdir()))
        barrier.wait("a")

    def note(messages):
        until(lambda: any("cycle" in m for m in messages) or any(tmp_path.iterdir()))
        (tmp_path / "logged").touch()

    ready = threading.Event()
    with logs() as messages:
        threads = [threading.Thread(target=note, args=(messages,))]
        if jax.process_index() == 1:
            threads.append(threading.Thread(target=contextvars.copy_context().run, args=(rescuer,)))
        for thread in threads:
            thread.start()
        if jax.process_index() == 0:
            barrier.wait("a")
        else:
            assert ready.wait(10)
        barrier.wait("b")
        for thread in threads:
            thread.join(60)
    assert any("cycle" in m for own in barrier.all_gather(messages).values() for m in own)


@on_two
def test_divergence_can_be_switched_off():
    barrier.detect_divergence(False)
    try:
        barrier.wait()
        with pytest.raises(barrier.BarrierTimeout):
            barrier.wait(f"only {jax.process_index()}", timeout=3)
    finally:
        barrier.wait()
        barrier.detect_divergence(True)


@on_four
def test_the_process_that_comes_last_is_named():
    for _ in range(300):  # Pushes out the waits of earlier cases.
        barrier.wait()
    for _ in range(5):
        time.sleep(0.3 * (jax.process_index() == 2))
        barrier.wait("step")
    (times,) = [entry for entry in barrier.wait_times() if entry.name == "step"]
    assert times.count == 5 and times.total >= times.longest >= times.last > 0
    totals = barrier.all_gather(times.total)
    assert min(totals, key=totals.get) == 2
    assert next(iter(barrier.stragglers())) == 2
