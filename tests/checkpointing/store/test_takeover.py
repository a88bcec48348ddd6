"""A job that was replaced, however long it was paused, changes nothing of its successor's."""

import contextlib
import itertools
import logging
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from muster import testing
from muster.checkpointing import CheckpointError
from tests.checkpointing import scenario as s
from tests.checkpointing import seams
from tests.helpers import ONE_DEVICE, ROOT, SOAK, until, write_script


class Pause:
    """Holds up every change that one job makes to the store, from its `point`th on."""

    def __init__(self, point):
        self.point, self.store, self.seen = point, None, []
        self.reached, self.over = threading.Event(), threading.Event()

    @contextlib.contextmanager
    def before(self, store, kind, path):
        if store is self.store:
            self.seen.append(f"{kind} {path}")
            if len(self.seen) > self.point:
                self.reached.set()
                assert self.over.wait(120)
        yield


def saves_in(url):
    """The step and the value of each save that verifies, with whether it counts."""
    run = seams.open_run(url)
    assert not run.problems
    found = set()
    for entry in run.catalog.known:
        assert not list(run.verify(entry, lambda _: None)), entry
        value = next(leaf.value for leaf in run.leaves(entry).values() if leaf.value is not None)
        found.add((entry.save.step, value, run.status(entry) == "recoverable"))
    return found


def save(manager, step, value, force=True):
    manager.save(step, {"array": s.values(value, (3,)), "value": value}, force=force)


def restore(manager, step=None):
    return manager.restore({"array": s.values(0, (3,)), "value": 0}, step=step)


def replace_a_job_paused_at(root, url, point, same_step):
    """The job rolls back, sets step 4 aside, uploads its own and deletes step 2."""
    with s.manager(root, store=url, hosts=["first"]) as manager:
        save(manager, 2, 2)
        save(manager, 4, 4)
    pause = Pause(point)
    with seams.around_store_changes(pause.before), seams.around_array_writes(pause.before):
        stale = s.manager(root, store=url, hosts=["stale"], every=2, max_to_keep=1)
        restore(stale, 2)
        pause.store = seams.store_of(stale)
        save(stale, 4, 104, force=False)

        def close():
            with contextlib.suppress(CheckpointError):
                stale.close()

        closing = threading.Thread(target=close, daemon=True)
        closing.start()
        until(lambda: pause.reached.is_set() or not closing.is_alive())
        with s.crashing(root, store=url, hosts=["successor"], every=2) as successor:
            if restore(successor).step == 4 and 2 in successor.all_steps():
                restore(successor, 2)
            if same_step:
                save(successor, 4, 204, force=successor.latest_step() == 4)
            else:
                successor.save(
                    successor.latest_step() + 1, {}
                )  # It takes over, and uploads nothing.
        before = saves_in(url)
        pause.over.set()
        closing.join(120)
        assert not closing.is_alive()
    place = pause.seen[point : point + 1]
    assert saves_in(url) == before, place
    assert (4, 4, False) in before and ((4, 204, True) in before) == same_step, place
    return pause.seen


def replace_at_each_point(root, url, wanted):
    numbers = itertools.count()

    def trial(point, same_step):
        number = next(numbers)
        return replace_a_job_paused_at(root / str(number), f"{url}/{number}", point, same_step)

    logging.disable()
    try:
        with seams.no_pauses_between_uploads():
            changes = trial(10**6, True)
            points = [i for i, change in enumerate(changes) if not wanted or change in wanted]
            for point, same_step in itertools.product(points, (True, False)):
                if not wanted or same_step in wanted[changes[point]]:
                    trial(point, same_step)
    finally:
        logging.disable(logging.NOTSET)
    return [changes[point] for point in points]


def test_a_job_paused_before_any_change_to_a_directory(tmp_path):
    assert len(replace_at_each_point(tmp_path, tmp_path / "stores", None)) > 20


def test_a_job_paused_before_each_kind_of_change_to_a_bucket(tmp_path, bucket):
    """Each change is listed with whether the successor uploads the same step."""
    wanted = {
        "write muster-run.json": [False],
        "delete_if 4/state/_METADATA": [True],  # The successor writes the same JSON.
        "merge arrays": [True],
        "write 4/commit_success.txt": [False],
        "delete_if 2/commit_success.txt": [False],
    }
    if not SOAK:  # The two kinds of bucket share them, and each has a conditional delete.
        changes = list(wanted.items())
        wanted = dict(changes[3:] if bucket.startswith("s3") else changes[:3])
    arguments = tmp_path, bucket.rstrip("/"), wanted
    (tried,) = testing.run(replace_at_each_point, *arguments, processes=1, timeout=300)
    assert set(tried) == set(wanted)


def test_a_job_that_sigstop_holds_in_an_upload_publishes_and_deletes_nothing(tmp_path):
    script = write_script(
        tmp_path,
        """
        import pathlib, signal, jax
        from tests.checkpointing import scenario as s

        def stop(event, seconds, step=None, **_):
            if event.endswith("/upload") and step == 10:
                signal.raise_signal(signal.SIGSTOP)

        jax.monitoring.register_event_duration_secs_listener(stop)
        with s.manager(pathlib.Path(__file__).parent, every=2, max_to_keep=1) as manager:
            s.save(manager, [2])
            manager.wait_until_finished()
            s.save(manager, [10])
        """,
    )
    environment = {**ONE_DEVICE, "PYTHONPATH": str(ROOT)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, script], env=environment, **pipes) as stale:
        try:
            until(lambda: psutil.Process(stale.pid).status() == psutil.STATUS_STOPPED)
            with s.manager(tmp_path, hosts=[1]) as manager:
                s.check(manager, 2)
                s.save(manager, [3], salt=50)
            stale.send_signal(signal.SIGCONT)
            assert "Another job has started saving" in stale.communicate(timeout=60)[1]
        finally:
            stale.kill()
    assert s.stored_steps(tmp_path) == [2, 3]
    s.recover(tmp_path, 3, salt=50, hosts=[2])


def test_a_replaced_job_cannot_take_over_again_nor_abandon_steps_through_its_hosts(tmp_path):
    stale = s.manager(tmp_path)
    s.save(stale, [1])
    stale.wait_until_finished()
    with s.manager(tmp_path, hosts=[1], every=2, keep_period=2) as successor:
        s.save(successor, [2, 4], salt=50)
    s.check(stale, 2, salt=50, step=2)
    s.save(stale, [3])
    with pytest.raises(CheckpointError, match="Another job has started saving"):
        stale.close()
    s.recover(tmp_path, 4, salt=50)
