"""Faults while saves and restores are in flight."""

import contextlib
import os
import signal
import subprocess
import threading
import time

import jax
import numpy as np
import pytest

from muster import barrier, checkpointing, testing
from muster.checkpointing import CheckpointError
from tests.checkpointing import scenario as s
from tests.checkpointing import seams
from tests.helpers import SOAK, logs, need, run_to_the_end, until, write_script

on_two = testing.multiprocess(processes=2)


def on(process, patch):
    return patch if jax.process_index() == process else contextlib.nullcontext()


@on_two
@pytest.mark.parametrize("asynchronous", [True, False])
@pytest.mark.parametrize("where", ["reserve", "write", "commit"])
def test_a_write_error_on_one_process_raises_on_all_and_spares_the_last_save(
    tmp_path, asynchronous, where
):
    broken = seams.before_slot(where, seams.raises(OSError("the disk is on fire")))
    failure = pytest.raises(
        CheckpointError, match=r"step 2: process 1: OSError: the disk is on fire"
    )
    with s.manager(tmp_path, keep=1, asynchronous=asynchronous) as manager:
        s.save(manager, [1])
        manager.wait_until_finished()
        with on(1, broken):
            if asynchronous:
                s.save(manager, [2])
                for local_call in (manager.wait_until_finished, manager.check_for_errors):
                    with failure:
                        local_call()
            with failure:
                s.save(manager, [3 if asynchronous else 2])
        assert manager.all_steps() == [1]
        s.check(manager, 1)
        s.save(manager, [2, 3])
        s.check(manager, 3)


@on_two
def test_close_raises_a_failed_save_but_persists_the_one_before(tmp_path):
    manager = s.manager(tmp_path)
    s.save(manager, [1])
    manager.wait_until_finished()
    with on(0, seams.before_slot("write", seams.raises(OSError("no")))):
        s.save(manager, [2])
        with pytest.raises(CheckpointError, match="step 2"):
            manager.close()
    assert s.stored_steps(tmp_path) == [1]


def fill_and_clear(root):
    state = {"x": np.ones(1 << 17)}
    hog = s.host(root, 1) / "hog"
    with s.crashing(root) as manager:
        manager.save(1, state)
        manager.wait_until_finished()
        s.once(
            lambda: subprocess.run(
                ["dd", "if=/dev/zero", f"of={hog}", "bs=4k"], capture_output=True
            )
        )
        for step in (2, 3):
            manager.save(step, state)
            with pytest.raises(CheckpointError, match=r"process 1: OSError.*No space left"):
                manager.save(step + 1, state)
        assert manager.restore(state).step == 1
        s.once(hog.unlink)
        for step in range(2, 8):
            manager.save(step, state)
        assert manager.restore(state).step == 7


def test_a_full_disk_raises_everywhere_and_saving_resumes_once_there_is_room(tmp_path):
    disk = s.host(tmp_path, 1)
    disk.mkdir()
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], check=False)
    need(mount.returncode == 0, "root, to mount a small disk")
    try:
        testing.run(fill_and_clear, tmp_path)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@on_two
def test_differences_between_processes_are_shown(tmp_path):
    me = jax.process_index()
    with pytest.raises(ValueError, match=r"local.copies is 1 on process 0, but 2 on process 1"):
        s.manager(tmp_path, copies=1 + me)
    with s.manager(tmp_path, asynchronous=False) as manager:
        with pytest.raises(
            CheckpointError, match="process 0 passed step=1, but process 1 passed step=2"
        ):
            manager.save(1 + me, s.state(1))
        with pytest.raises(
            CheckpointError, match="extra is absent on process 0, but host-local on"
        ):
            manager.save(1, s.state(1) | ({"extra": 1} if me else {}))
        with pytest.raises(CheckpointError, match=r"rows is float32\[24, 5\].*but int32\[3, 48\]"):
            manager.save(1, {"rows": s.state(1)["columns" if me else "rows"]})
        with pytest.raises(TypeError if me else CheckpointError, match="Cannot save odd"):
            manager.save(1, {"odd": object() if me else 1})
        s.save(manager, [1])
        with pytest.raises(ValueError, match="different steps"):
            manager.restore(s.state(0), step=me)
        with pytest.raises(ValueError, match="rows is float32"):
            manager.restore(s.state(0) | ({"rows": 0} if me else {}))
        s.check(manager, 1)


@on_two
def test_getters_are_local_and_agree_while_a_peer_lags(tmp_path):
    answers = []
    with s.manager(tmp_path, every=3) as manager:
        for step in range(1, 12):
            time.sleep(0.05 * (step % 2 == jax.process_index()))
            s.save(manager, [step])
            if jax.process_index() == 0:
                manager.wait_until_finished()
            answers.append(
                (manager.latest_step(), manager.all_steps(), manager.should_save(step + 1))
            )
    assert barrier.all_gather(answers) == {0: answers, 1: answers}


@on_two
def test_leaving_by_an_exception_keeps_it_and_fails_the_peers(tmp_path):
    expected = (KeyError, "boom") if jax.process_index() else (CheckpointError, "raised KeyError")
    with (
        pytest.raises(expected[0], match=expected[1]),
        s.manager(tmp_path, timeout=1000) as manager,
    ):
        s.save(manager, [1])
        if jax.process_index() == 1:
            raise KeyError("boom")
        s.save(manager, [2, 3])
    barrier.wait()
    s.recover(tmp_path, 1)


@on_two
def test_a_process_that_comes_too_late_is_named_and_saving_goes_on(tmp_path):
    with s.manager(tmp_path, timeout=2, asynchronous=False) as manager:
        if jax.process_index() == 1:
            until((tmp_path / "gave up").exists)
        with pytest.raises(CheckpointError, match=r"timed out after 2 s(.|\n)*process 1"):
            s.save(manager, [1])
        (tmp_path / "gave up").touch()
        barrier.wait()
        s.save(manager, [1, 2])
        s.check(manager, 2)


@on_two
def test_restore_waits_for_a_late_process_as_long_as_for_the_store(tmp_path):
    with s.manager(tmp_path, timeout=2) as manager:
        time.sleep(3.5 * jax.process_index())
        assert manager.restore(s.state(0)) is None


@on_two
def test_a_commit_stands_if_a_process_goes_missing_just_after_the_vote(tmp_path):
    with s.crashing(tmp_path, keep=1) as manager:
        s.save(manager, [1])
    manager = s.manager(tmp_path, keep=1)
    with on(1, seams.after_slot_commit(lambda: seams.stop_voting(manager))):
        s.save(manager, [2])
        with pytest.raises(CheckpointError, match="step 2"):
            manager.close()
    barrier.wait()
    s.recover(tmp_path, 2)


def test_exiting_without_close_never_hangs(tmp_path):
    script = write_script(
        tmp_path,
        """
        import jax, numpy as np
        from muster import checkpointing, runtime

        runtime.initialize()
        me = jax.process_index()
        manager = checkpointing.CheckpointManager(f"{__file__}.{me}", f"{__file__}.store")
        manager.save(0, np.ones(1 << 22))  # Its upload is in flight at the exit.
        manager.save(1, np.ones(3))
        if me:
            manager.save(2, np.ones(3))  # Its peer never comes.
        """,
    )
    statuses, outputs = run_to_the_end(script, 2, timeout=60)
    assert statuses == [0, 1] and "Cannot save step 2" in outputs[1], outputs


@on_two
def test_a_slow_store_holds_up_no_local_save_and_the_due_upload_moves(tmp_path):
    gate = threading.Event()

    def slow_write(_):
        assert gate.wait(60)

    with s.manager(tmp_path, every=2) as manager:
        s.save(manager, [1])
        manager.wait_until_finished()
        with on(1, seams.store_that(slow_write)):
            s.save(manager, range(2, 13))
            until(lambda: "prune" in manager.save_stats()[-1].seconds)
            assert len(list(s.host(tmp_path).rglob("*.own"))) == 4
            barrier.wait()
            gate.set()
            manager.wait_until_finished()
        barrier.wait()
        s.save(manager, [13])
        manager.wait_until_finished()
        assert s.stored_steps(tmp_path) == [2, 13]
        s.check(manager, 2, step=2)


@on_two
def test_a_failing_store_stops_no_local_save_and_is_retried(tmp_path):
    broken = seams.raises(OSError("the bucket is gone"))
    with logs() as messages, s.manager(tmp_path, every=2) as manager:
        with on(0, seams.store_that(broken)):  # A new run's first save needs no store either.
            s.save(manager, [1])
            manager.wait_until_finished()
        with on(1, seams.store_that(broken)):
            s.save(manager, [2])
            with pytest.raises(CheckpointError, match=r"upload step 2: process 1.*bucket is gone"):
                manager.wait_until_finished()
        barrier.wait()
        s.save(manager, [3])
        manager.wait_until_finished()
        assert sorted(os.listdir(tmp_path / "store")) == ["3", "muster-owner", "muster-run.json"]
    assert jax.process_index() == 1 or any("Trying again" in message for message in messages)


@on_two
def test_an_unreachable_store_raises_instead_of_falling_back(tmp_path):
    s.train(tmp_path, [1])
    with s.crashing(tmp_path) as manager:
        s.once(os.rename, tmp_path / "store", tmp_path / "unmounted")
        with pytest.raises(CheckpointError, match="vanished"):
            manager.restore(s.state(0))


@testing.multiprocess(processes=4)
@pytest.mark.parametrize("copies", [2, 3])
def test_a_stalled_peer_costs_a_bounded_wait_and_never_a_fallback(tmp_path, copies):
    s.train(tmp_path, [5, 6], copies=copies)
    s.once(testing.wipe_host, s.host(tmp_path, 0))
    over = threading.Event()

    with (
        s.crashing(tmp_path, timeout=8) as manager,
        on(1, seams.peer_that(lambda ask: ask == "read" and over.wait(30))),
    ):
        if copies == 3:
            s.check(manager, 6)
        else:
            with pytest.raises(
                CheckpointError, match=r"step 6.*process 1 at .* sent nothing for 2 s"
            ):
                manager.restore(s.state(0))
        over.set()


def test_a_peer_that_dies_in_mid_transfer_fails_the_save_for_the_survivor(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, signal, jax, numpy as np
        from muster import checkpointing, runtime

        runtime.initialize()
        settings = {"timeout": 4, "enable_async_checkpointing": False}
        options = checkpointing.CheckpointManagerOptions(**settings)
        local = f"{__file__}.{jax.process_index()}"
        manager = checkpointing.CheckpointManager(local, options=options)
        manager.save(1, np.ones(1 << 20))
        if jax.process_index() == 1:
            send, me = os.sendfile, os.getpid()
            os.sendfile = lambda *args: (send(*args[:3], 1000), os.kill(me, signal.SIGKILL))
        try:
            manager.save(2, np.zeros(1 << 20))
        except checkpointing.CheckpointError as error:
            print(manager.all_steps(), error)
        os._exit(0)
        """,
    )
    statuses, outputs = run_to_the_end(script, 2, timeout=60)
    assert statuses == [0, -signal.SIGKILL]
    assert "[1] Cannot save step 2" in outputs[0] and "process 1" in outputs[0]


def resume_and_save(root, allowed, last):
    """Checks what the last kill left, and saves on until the next one."""
    with s.manager(root, keep=1, every=3, max_to_keep=1) as manager:
        step = manager.latest_step()
        assert step in allowed, (step, allowed)
        if step is not None:
            s.check(manager, step)
            manager.wait_until_finished()  # For the upload that the kill may have cut short.
            barrier.wait()
            assert step % 3 or s.stored_steps(root) == [step]
        for step in range(last - 1, last + 1):
            s.save(manager, [step])
            assert len(list(s.host(root).rglob("*.own"))) <= 3
        manager.wait_until_finished()
        if last % 3 == 0:
            time.sleep(60)


@pytest.mark.parametrize("victim", [0, 1])
def test_sigkill_at_every_phase_boundary_leaves_the_last_commit_whole(tmp_path, victim):
    """Outside a soak, the two victims share the phases between them."""
    allowed = [None]
    for number, phase in enumerate(seams.PHASES):
        if not SOAK and number // 2 % 2 != victim:
            continue
        last = 3 * (number + 1)
        with pytest.raises(testing.Killed):
            kill = testing.Kill(process=victim, step=last, after=phase)
            testing.run(resume_and_save, tmp_path, allowed, last, faults=[kill])
        vote = seams.PHASES.index("vote")
        allowed = [last - 1] * (number <= vote) + [last] * (number >= vote)
        if phase == "device":  # The save before is still in flight, and it is the run's first.
            allowed.append(None)
        if number > vote + 1 and number % 2:
            testing.wipe_host(s.host(tmp_path, victim))
    testing.run(resume_and_save, tmp_path, allowed, 100)
    assert sorted(os.listdir(tmp_path / "store")) == [
        "100",
        "muster-notes",
        "muster-owner",
        "muster-run.json",
    ]
    assert not list(tmp_path.rglob("*.pending")) and not list(tmp_path.rglob("*.lease"))


def preempted(root, during_evaluation):
    local = checkpointing.LocalCheckpointOptions(save_interval_steps=10**6)
    options = checkpointing.CheckpointManagerOptions(local=local)
    with checkpointing.CheckpointManager(s.host(root), root / "store", options=options) as manager:
        for step in range(7, 20000, 10):  # Steps need not be consecutive.
            barrier.wait()
            if step == 57 and jax.process_index() == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(3 if during_evaluation and step == 57 else 0.01)
            answers = [manager.reached_preemption(step), manager.save(step, s.state(step))]
            assert answers == [manager.reached_preemption(step)] * 2
            if answers[0]:
                manager.wait_until_finished()
                assert s.stored_steps(root) == [step] and list(s.host(root).rglob("slot-*.json"))
                return step


@pytest.mark.compat
@pytest.mark.parametrize("during_evaluation", [False, True])
def test_sigterm_to_one_process_makes_all_save_one_step_to_every_tier(tmp_path, during_evaluation):
    with testing.reuse_processes():  # JAX takes only one notice in a job's life.
        steps = testing.run(preempted, tmp_path, during_evaluation)
    assert steps[0] == steps[1] >= 57
    assert not during_evaluation or steps[0] <= 67


@on_two
def test_max_overhead_picks_the_same_steps_on_every_process(tmp_path):
    local = checkpointing.LocalCheckpointOptions(max_overhead=0.02)
    options = checkpointing.CheckpointManagerOptions(local=local)
    state, saved = np.ones(1 << (21 if jax.process_index() else 3)), []
    with checkpointing.CheckpointManager(s.host(tmp_path), options=options) as manager:
        for step in range(300):
            due = manager.should_save(step)
            assert manager.save(step, state) == due
            saved += [step] * due
    assert barrier.all_gather(saved) == {0: saved, 1: saved}
    assert 3 <= len(saved) < 50  # The steps take no time, so saves must be rare.
