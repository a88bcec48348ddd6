"""Where two features meet: looks at earlier steps, outages, late metrics, SIGTERM and the exit."""

import contextlib
import logging
import os
import signal
import sys
import threading
from unittest import mock

import jax
import pytest

from muster import barrier, testing
from muster.checkpointing import CheckpointError, load
from tests.checkpointing import scenario as s
from tests.checkpointing.seams import after_phase, is_down, store_that
from tests.helpers import ROOT, command, until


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


def look_back_while_step_2_waits(manager):
    def refuses_step_2(path):
        if path.startswith("2."):
            is_down(path)

    with store_that(refuses_step_2):
        for step in (1, 2, 3):
            manager.save(step, s.state(step), force=True)
        manager.restore(step=1)


@pytest.mark.parametrize("ending", ["close", "dropped"])
def test_a_look_at_an_earlier_step_drops_no_milestone_that_waits(tmp_path, ending):
    look_back_while_step_2_waits(manager := s.manager(tmp_path))
    if ending == "close":
        manager.close()
    del manager
    s.manager(tmp_path, store=False).close()  # It waits for the one that was dropped.
    assert s.stored_steps(tmp_path) == [1, 2, 3]


def test_deleting_the_step_that_was_looked_at_abandons_no_other(tmp_path):
    with s.manager(tmp_path, every=1, asynchronous=False) as manager:
        s.save(manager, [1, 2, 3])
        s.check(manager, 1, step=1)
        manager.delete(1)
        s.save(manager, [4])
    assert s.stored_steps(tmp_path) == [2, 3, 4]


@pytest.mark.parametrize("force", [False, True])
def test_metrics_for_the_restored_step_do_not_stop_a_rollback(tmp_path, force):
    with s.manager(tmp_path, every=1, keep=3, asynchronous=False) as manager:
        s.save(manager, [1, 2, 3])
        manager.save(1, s.check(manager, 1, step=1).state, metrics={"loss": 1}, force=force)
        assert manager.all_steps() == [1]
        s.save(manager, [2], salt=50)
    assert load(tmp_path / "store", step=1).metrics == {"loss": 1}
    s.recover(tmp_path, 2, salt=50)


@pytest.mark.parametrize("why", ["due", "forced", "forced again"])
def test_a_synchronous_save_raises_if_its_upload_fails(tmp_path, why):
    with s.manager(tmp_path, every=2 if why == "due" else 1000, asynchronous=False) as manager:
        s.save(manager, [1, 2] if why == "forced again" else [1])
        with store_that(is_down):
            with pytest.raises(CheckpointError, match="Cannot upload step 2"):
                manager.save(2, s.state(2), force=why != "due")
            assert manager.latest_step() == 2
            s.save(manager, [3])  # It is due for the local tier alone.
    assert s.stored_steps(tmp_path) == ([3] if why == "due" else [2, 3])


def test_a_step_that_a_sigterm_has_uploaded_gets_the_metrics_of_its_evaluation(tmp_path):
    with s.manager(tmp_path) as manager:
        s.save(manager, [1])
        os.kill(os.getpid(), signal.SIGTERM)
        until((tmp_path / "store" / "1").exists)
        manager.save(1, s.state(1), metrics={"accuracy": 0.5})
        s.save(manager, [2])
    assert load(tmp_path / "store", step=1).metrics == {"accuracy": 0.5}


INTERRUPTED = """
import contextlib, os, pathlib, signal, sys, threading
from tests.checkpointing import scenario as s, seams

root, where = pathlib.Path(sys.argv[1]), sys.argv[2]
sent, caught = threading.Event(), threading.Event()

def interrupt(step):
    if not sent.is_set():
        sent.set()
        os.kill(os.getpid(), signal.SIGINT)
        caught.wait(30)

faults = contextlib.ExitStack()
faults.enter_context(seams.after_phase("upload_start", interrupt))
faults.enter_context(seams.store_that(seams.is_down))
manager = s.manager(root)
manager.save(1, [1])
if where != "exit":
    with contextlib.suppress(KeyboardInterrupt):
        manager.close()
    caught.set()
if where == "close, and again":
    with contextlib.suppress(RuntimeError):
        manager.close()
"""


@pytest.mark.parametrize(("where", "status"), [("exit", 1), ("close", 1), ("close, and again", 0)])
def test_after_ctrl_c_a_last_upload_that_fails_unseen_makes_the_exit_status_1(
    tmp_path, where, status
):
    result = command(sys.executable, "-c", INTERRUPTED, tmp_path, where, PYTHONPATH=str(ROOT))
    assert (result.returncode, s.stored_steps(tmp_path)) == (status, []), result.stderr


def test_a_sigterm_uploads_the_milestones_that_lie_after_a_restored_step(tmp_path):
    with s.manager(tmp_path) as manager:
        look_back_while_step_2_waits(manager)
        os.kill(os.getpid(), signal.SIGTERM)
        until((tmp_path / "store" / "2").exists, timeout=20)


def test_a_second_save_at_the_step_of_a_preemption_keeps_the_metrics_of_the_first(tmp_path):
    with s.manager(tmp_path) as manager:
        os.kill(os.getpid(), signal.SIGTERM)
        manager.save(1, s.state(1), metrics={"loss": 3})
        manager.save(1, s.state(1), metrics={"accuracy": 0.5})
        assert manager.reached_preemption(1)
    assert load(tmp_path / "store").metrics == {"loss": 3, "accuracy": 0.5}


def test_a_late_try_of_a_sigterms_upload_does_not_undo_a_second_save(tmp_path):
    failed, replaced, retried = (threading.Event() for _ in range(3))

    def fails_once(path):
        if not failed.is_set():
            is_down(path)

    def holds_the_next_try(record):
        if "Trying again" in record.getMessage():
            failed.set()
            replaced.wait(60)
        return True

    with (
        store_that(fails_once),
        mock.patch.object(logging.getLogger("absl"), "filters", [holds_the_next_try]),
        s.manager(tmp_path) as manager,
    ):
        s.save(manager, [5])
        os.kill(os.getpid(), signal.SIGTERM)
        assert failed.wait(60)
        manager.save(5, s.state(55), force=True)
        manager.wait_until_finished()
        with after_phase("upload_commit", lambda _: retried.set()):
            replaced.set()
            assert retried.wait(60)
    assert load(tmp_path / "store").state["step"] == 55


HELD_UP = """
import pathlib, sys, time
from muster import barrier
from tests.checkpointing import scenario as s, seams

with s.manager(pathlib.Path(sys.argv[1])) as manager:
    manager.save(0, [0])
    manager.wait_until_finished()
    slow = seams.after_phase("upload", lambda step: time.sleep(4 * (step == 1)))
    with slow, barrier.watchdog(timeout=2):
        for step in (1, 2, 3):
            manager.save(step, [step], force=True)
"""


def test_a_save_that_waits_for_an_upload_is_no_hang(tmp_path):
    result = command(sys.executable, "-c", HELD_UP, tmp_path, PYTHONPATH=str(ROOT))
    assert (result.returncode, s.stored_steps(tmp_path)) == (0, [0, 1, 2, 3]), result.stderr
