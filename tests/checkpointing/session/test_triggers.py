"""Saves by the clock, and by `muster save`."""

import itertools
import random
import subprocess
import threading
import time
from unittest import mock

import jax
import numpy as np
import pytest

from muster import barrier, checkpointing, testing
from tests.checkpointing import scenario as s
from tests.checkpointing import seams
from tests.checkpointing.seams import is_down, store_that
from tests.helpers import MUSTER, command, until

NEVER = 10**9
BAD = {"save": np.nan, "upload": 0}


def rarely_saving(root, store=None, **persistent):
    options = checkpointing.CheckpointManagerOptions(
        local=checkpointing.LocalCheckpointOptions(save_interval_steps=NEVER),
        persistent=checkpointing.PersistentCheckpointOptions(
            save_interval_steps=NEVER, **persistent
        ),
        timeout=60,
    )
    return checkpointing.CheckpointManager(s.host(root), store or root / "store", options=options)


def threads_that_use_the_store(threads):
    return seams.before_each_store_request(lambda: threads.add(threading.current_thread()))


@testing.multiprocess(processes=4)
def test_processes_that_never_wait_for_each_other_save_the_same_steps_by_the_clock(tmp_path):
    rng, saved, threads = random.Random(jax.process_index()), [], set()
    with rarely_saving(tmp_path, save_interval_seconds=0.3) as manager:
        start = time.time()
        with threads_that_use_the_store(threads):
            for step in itertools.count(10, 10):
                time.sleep(0.004 * rng.random())
                assert not manager.reached_preemption(step)
                due = manager.should_save(step)
                assert manager.save(step, {"step": step}) == due
                saved += [step] * due
                if len(saved) == 5:
                    break
        assert barrier.broadcast(time.time() - start) >= 1.4
    assert list(barrier.all_gather(saved).values()) == [saved] * 4
    assert saved[0] in s.stored_steps(tmp_path) and set(s.stored_steps(tmp_path)) <= set(saved)
    assert threads and threading.current_thread() not in threads


def test_the_clock_runs_on_through_a_restart(tmp_path):
    with mock.patch("time.time", lambda now=time.time: now() - 3600):
        s.train(tmp_path, [0])
    with rarely_saving(tmp_path, save_interval_seconds=3000) as manager:
        steps = itertools.count(1)
        until(lambda: manager.save(next(steps), {}), 30)
        assert not any(manager.save(next(steps), {}) or time.sleep(0.01) for _ in range(80))


def train_until_stopped(root, store):
    """Process 0 runs `muster save` twice, the second time with `--stop`."""
    results, saved, threads = [], [], set()

    def ask():
        for flags in ([], ["--stop"]):
            results.append(command(*MUSTER, "save", store, *flags))

    asker = threading.Thread(target=ask if jax.process_index() == 0 else None)
    with rarely_saving(root, store) as manager, threads_that_use_the_store(threads):
        asker.start()
        for step in range(1, 10_000):
            time.sleep(0.01)
            saved += [step] * manager.save(step, {"step": step})
            if manager.reached_preemption(step):
                break
        assert threading.current_thread() not in threads
    asker.join(60)
    assert len(saved) == 2 and saved[-1] == step
    assert [checkpointing.load(store, step=step).state["step"] for step in saved] == saved
    with pytest.raises(TimeoutError):  # To a follower it is a preemption, and not the end.
        list(checkpointing.follow(store, timeout=0.2))
    expected = [(0, f"Step {step} is persistent.\n") for step in saved]
    assert [(r.returncode, r.stdout) for r in results] == expected[: len(results)], results
    return saved


def test_muster_save_and_stop(tmp_path):
    first, second = testing.run(train_until_stopped, tmp_path, f"{tmp_path}/my run/")
    assert first == second


def test_muster_save_and_stop_through_a_bucket(tmp_path, bucket):
    testing.run(train_until_stopped, tmp_path, bucket, processes=1)


def test_without_a_live_job_it_says_so_and_stops_no_later_one(tmp_path):
    result = command(*MUSTER, "save", tmp_path / "stroe")
    assert result.returncode == 2 and "not the persistent directory of a run" in result.stderr
    assert not (tmp_path / "stroe").exists()
    s.train(tmp_path, [0])
    with s.crashing(tmp_path) as reader:  # It only restores, so it is not the job.
        s.check(reader, 0)
        result = command(*MUSTER, "save", tmp_path / "store", "--stop")
    assert result.returncode == 2 and "No live job is saving to" in result.stderr
    assert not seams.requests_in(tmp_path / "store")
    seams.leave_a_request_to_stop(tmp_path / "store")
    with s.manager(tmp_path) as manager:
        for step in range(1, 40):
            assert not manager.reached_preemption(step)
            time.sleep(0.1)


@pytest.mark.parametrize("failure", ["save", "upload"])
def test_a_request_to_stop_fails_with_the_step_that_it_asked_for(tmp_path, failure):
    arguments = [*MUSTER, "save", tmp_path / "store", "--stop"]
    outage = store_that(lambda path: "bundle" in path and failure == "upload" and is_down(path))
    manager = rarely_saving(tmp_path)
    manager.save(0, [np.ones(2)], force=True)
    manager.wait_until_finished()
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as asker:
        with outage, pytest.raises(checkpointing.CheckpointError), manager:
            steps = itertools.count(1)
            until(lambda: manager.save(next(steps), [np.full(2, BAD[failure])]))
        assert "The job has failed to save" in asker.communicate(timeout=60)[1]
    assert (asker.returncode, s.stored_steps(tmp_path)) == (2, [0])


def test_a_failed_save_reaches_the_command(tmp_path):
    with s.crashing(tmp_path, reject_nan=True) as manager:
        manager.save(0, [0.0])
        with subprocess.Popen(
            [*MUSTER, "save", tmp_path / "store"], stderr=subprocess.PIPE
        ) as asker:
            for step in range(1, 6000):
                with pytest.raises(checkpointing.CheckpointError):
                    manager.save(2 * step, [float("nan")])
                    manager.save(2 * step + 1, [float("nan")])
                if asker.poll() is not None:
                    break
                time.sleep(0.01)
            asker.kill()
            assert b"The job has failed to save: Cannot save step" in asker.stderr.read()
