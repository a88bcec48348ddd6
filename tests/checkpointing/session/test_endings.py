"""Exits without `close`, errors after a SIGTERM, Ctrl-C and forks, in real processes."""

import contextvars
import os
import signal
import sys
import threading

import jax
import pytest

from muster import barrier, testing
from muster.checkpointing import CheckpointError
from tests.checkpointing import scenario as s
from tests.checkpointing import seams
from tests.helpers import ROOT, logs, run_to_the_end, until, write_script

PRELUDE = """
        import contextlib, multiprocessing, os, pathlib, signal, sys, threading, time, jax
        from muster import barrier, runtime
        from tests.checkpointing import scenario as s

        if os.environ["MUSTER_NUM_PROCESSES"] != "1":
            runtime.initialize()
        root, me = pathlib.Path(__file__).parent, jax.process_index()
"""


def run(tmp_path, processes, source):
    script = write_script(tmp_path, PRELUDE + source)
    return run_to_the_end(script, processes, timeout=60, PYTHONPATH=str(ROOT))


def stored(root, name="store"):
    return sorted(s.stored_values(root / name).values())


@pytest.mark.compat
@pytest.mark.parametrize("processes", [1, 3])
def test_a_clean_exit_makes_the_newest_step_persistent(tmp_path, processes):
    statuses, outputs = run(
        tmp_path,
        processes,
        """
        def train(name, **settings):
            manager = s.manager(root / name, keep=1, **settings)
            s.save(manager, range(1, 6))
            return manager

        train("dropped")
        due, not_due = train("due", every=5), train("not due")
        closed_by_one = train("closed by one")
        last = s.manager(root / "saved last", keep=1, every=5)
        time.sleep(1 if me == 1 else 0)  # The others are exiting before their save is agreed on.
        s.save(last, [5])
        if me == 0:
            closed_by_one.close()
        """,
    )
    assert statuses == [0] * processes and "ERROR" not in "".join(outputs), outputs
    for name in ("dropped", "due", "not due", "closed by one", "saved last"):
        assert stored(tmp_path / name) == [5], (name, outputs)
    with s.crashing(tmp_path / "due", hosts=["empty"]) as manager:
        s.check(manager, 5)


@pytest.mark.compat
def test_an_exit_after_jax_has_been_shut_down_makes_the_newest_step_persistent(tmp_path):
    statuses, outputs = run(
        tmp_path,
        2,
        """
        manager = s.manager(root)
        s.save(manager, [1, 2])
        manager.wait_until_finished()
        jax.distributed.shutdown()
        """,
    )
    assert (statuses, stored(tmp_path)) == ([0, 0], [2]), outputs


def test_a_trainer_that_multiprocessing_has_forked_makes_the_newest_step_persistent(tmp_path):
    """Such a child runs no exit handlers."""
    source = """
        child = multiprocessing.get_context("fork").Process(
            target=lambda: s.save(s.manager(root), [1, 2, 3])
        )
        child.start()
        child.join()
        sys.exit(child.exitcode)
        """
    statuses, outputs = run(tmp_path, 1, source)
    assert (statuses, stored(tmp_path)) == ([0], [3]), outputs


def test_a_crash_without_with_waits_for_no_upload(tmp_path):
    source = """
        manager = s.manager(root)
        s.save(manager, [1, 2])
        raise KeyError("boom")
        """
    statuses, outputs = run(tmp_path, 1, source)
    assert (statuses, stored(tmp_path)) == ([1], []) and "KeyError: 'boom'" in outputs[0]
    s.recover(tmp_path, 2)


@pytest.mark.parametrize(
    ("processes", "signalled", "guard"),
    [(1, [0], "with"), (1, [0], None), (2, [0, 1], None), (2, [0], "finally"), (3, [1], "with")],
)
def test_an_error_after_sigterm_gets_the_newest_step_to_the_store_and_surfaces(
    tmp_path, processes, signalled, guard
):
    """With three, one process is stuck, as in a collective, and one goes on saving."""
    statuses, outputs = run(
        tmp_path,
        processes,
        f"""
        def train(manager):
            loader = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
            loader.daemon = True
            loader.start()
            s.save(manager, [1, 2, 3])
            manager.wait_until_finished()
            barrier.wait()
            if me in {signalled}:
                for pid in (os.getpid(), loader.pid):
                    os.kill(pid, signal.SIGTERM)
                loader.join(30)
                raise EOFError(f"the loader ended with {{loader.exitcode}}")
            if me == 2:
                s.save(manager, [4, 5])
            while not (root / "store" / "3").exists():
                time.sleep(0.01)
            raise KeyError("unstuck")

        manager = s.manager(root, timeout=1000)
        with manager if {guard == "with"} else contextlib.nullcontext():
            try:
                train(manager)
            finally:
                if {guard == "finally"}:
                    manager.close()
        """,
    )
    assert (statuses, stored(tmp_path)) == ([1] * processes, [3]), outputs
    for process in signalled:
        assert "\nEOFError: the loader ended with -15" in outputs[process]


@pytest.mark.compat
@pytest.mark.parametrize(("processes", "signalled"), [(1, 0), (3, 1)])
def test_a_sigterm_gets_the_newest_step_to_the_store_while_the_trainer_is_away(
    tmp_path, processes, signalled
):
    """One process waits in C, where Python runs no signal handler. The job then goes on."""
    statuses, outputs = run(
        tmp_path,
        processes,
        f"""
        import ctypes
        libc, gate = ctypes.CDLL(None), ctypes.create_string_buffer(64)

        def scheduler():
            time.sleep(0.2)
            if me == {signalled}:
                signal.pthread_kill(threading.get_ident(), signal.SIGTERM)
            deadline = time.monotonic() + 30
            while not (root / "store" / "3").exists() and time.monotonic() < deadline:
                time.sleep(0.01)
            print("stored in time:", s.stored_steps(root))
            libc.pthread_mutex_unlock(gate)

        with s.manager(root, keep=1) as manager:
            s.save(manager, [1, 2, 3])
            libc.pthread_mutex_lock(gate)
            threading.Thread(target=scheduler).start()
            libc.pthread_mutex_lock(gate)
            for step in range(4, 1000):
                s.save(manager, [step])
                if manager.reached_preemption(step):
                    break
                time.sleep(0.05)
        assert s.stored_steps(root) == [3, step] and manager.all_steps()[-1] == step
        """,
    )
    assert statuses == [0] * processes and "ERROR" not in "".join(outputs), outputs
    assert all("stored in time: [3]" in output for output in outputs), outputs


@pytest.mark.parametrize(
    ("processes", "ending"),
    [(2, "exit"), (1, "dropped"), (1, "worker"), (1, "bad numbers"), (1, "taken over")],
)
def test_a_failure_that_no_call_can_raise_makes_the_exit_status_1(tmp_path, processes, ending):
    statuses, outputs = run(
        tmp_path,
        processes,
        f"""
        import numpy
        from tests.checkpointing import seams

        def train():
            manager = s.manager(root)
            manager.save(1, [numpy.ones(2)])
            manager.save(2, [numpy.full(2, numpy.inf if ending == "bad numbers" else 2)])
            return manager

        ending, outage = {ending!r}, contextlib.ExitStack()
        if ending != "bad numbers":
            outage.enter_context(seams.store_that(seams.is_down))
        if ending == "worker":
            (child := multiprocessing.get_context("fork").Process(target=train)).start()
            child.join()
            os._exit(child.exitcode)
        manager = train()
        if ending in ("dropped", "taken over"):
            del manager
        if ending == "taken over":
            with s.manager(root):
                outage.close()
        """,
    )
    assert statuses == [int(ending != "taken over")] * processes, outputs
    assert "The manager was not closed, and cannot raise this" in outputs[0]
    assert s.stored_steps(tmp_path) == {"bad numbers": [1], "taken over": [2]}.get(ending, [])


@pytest.mark.compat
@pytest.mark.parametrize("processes", [1, 2])
def test_forked_children_end_on_sigterm_and_leave_the_manager_alone(tmp_path, processes):
    statuses, outputs = run(
        tmp_path,
        processes,
        """
        context = multiprocessing.get_context("fork")
        with s.manager(root) as manager:
            s.save(manager, [1])
            for _ in range(3):
                with context.Pool(2) as pool:  # It ends with `terminate`.
                    pool.map_async(time.sleep, [600, 600])
                    time.sleep(0.1)
            for status in (0, 3):
                if not (child := os.fork()):
                    try:
                        manager.save(9, {})
                    except RuntimeError as error:
                        print(error)
                    sys.exit(status)
                assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status
                assert len(list(s.host(root).rglob("*.lease"))) == 1
            s.save(manager, [2, 3])
            lingering = context.Pool(1)  # It has the manager's sockets open during `close`.
        lingering.terminate()
        """,
    )
    assert (statuses, stored(tmp_path)) == ([0] * processes, [3]), outputs
    assert all(output.count("cannot be used in a forked child") == 2 for output in outputs)


@pytest.mark.parametrize("again", [True, False])
def test_ctrl_c_in_close_lets_the_upload_end_and_the_next_manager_open(tmp_path, again):
    over, first = threading.Event(), threading.Lock()

    def interrupting(_):
        if first.acquire(blocking=False):  # An upload writes several files at once.
            os.kill(os.getpid(), signal.SIGINT)
        assert over.wait(60)

    manager = s.manager(tmp_path)
    s.save(manager, [1, 2])
    with seams.store_that(interrupting):
        with pytest.raises(KeyboardInterrupt):
            manager.close()
        threading.Timer(0.2, over.set).start()
        manager.close() if again else s.recover(tmp_path, 2)
        assert stored(tmp_path) == [2]


@testing.multiprocess(processes=2)
def test_a_vote_never_changes_the_callers_barrier_scope(tmp_path):
    """Ctrl-C could then stop it from changing the scope back."""
    seen, before = set(), seams.barrier_scope()
    with s.manager(tmp_path) as manager:

        def restore():
            sys.setprofile(lambda *_: seen.add(seams.barrier_scope(caller)))
            try:
                manager.restore(s.state(0))
            finally:
                sys.setprofile(None)

        caller = contextvars.copy_context()
        caller.run(restore)
    assert seen == {before}


@testing.multiprocess(processes=2)
def test_close_meets_a_process_that_ctrl_c_has_stopped_one_save_later(tmp_path):
    manager = s.manager(tmp_path, timeout=1000)
    s.save(manager, [1, 2][: 1 + jax.process_index()])
    if jax.process_index():
        with pytest.raises(CheckpointError, match="step 2: process 0 called close instead"):
            manager.close()
    else:
        manager.close()
    barrier.wait()
    assert stored(tmp_path) == [1]


@testing.multiprocess(processes=2)
def test_an_error_just_before_close_starts_its_work_leaves_no_peer_waiting(tmp_path):
    manager = s.manager(tmp_path, timeout=10)
    s.save(manager, [1])
    manager.wait_until_finished()

    if jax.process_index():
        manager.close()
        assert stored(tmp_path) == [1]
    else:
        with (
            pytest.raises(KeyboardInterrupt),
            manager,
            seams.before_close_starts_its_work(manager, seams.raises(KeyboardInterrupt())),
        ):
            manager.close()
    barrier.wait(timeout=60)
    manager.close()


@pytest.mark.parametrize("lost", [5, 6], ids=["a save's last vote", "the vote of close"])
@testing.multiprocess(processes=2)
def test_an_answer_that_one_process_misses_leaves_no_upload_waiting_for_it(tmp_path, lost):
    with seams.lose_the_answer_to_vote(lost), logs() as messages:
        manager = s.manager(tmp_path, timeout=10, every=1 if lost == 5 else 100)
        s.save(manager, [1])
        try:
            manager.close()
        except (CheckpointError, barrier.BarrierError) as error:
            messages.append(str(error))
    barrier.wait()
    assert not [message for message in messages if "timed out" in message]
    assert stored(tmp_path) == [1]


def raise_in_every_phase(root):
    def listener(phase, step):
        if jax.process_index() == 0:
            raise ZeroDivisionError

    with seams.after_each_phase(listener), s.manager(root, keep=1) as manager:
        s.save(manager, [1, 2, 3])
        s.check(manager, 3)
    assert stored(root) == [3]


def test_a_listener_that_raises_fails_no_save(tmp_path):
    with logs() as messages:
        raise_in_every_phase(tmp_path / "one")
    assert sum("listener: ZeroDivisionError" in message for message in messages) == 1
    testing.run(raise_in_every_phase, tmp_path / "two")


def test_a_dropped_manager_uploads_and_gives_sigterm_back(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    first, second = s.manager(tmp_path / "a"), s.manager(tmp_path / "b")
    s.save(first, [1])
    del first
    second.close()
    assert signal.getsignal(signal.SIGTERM) == before
    until((tmp_path / "a" / "store" / "1").exists)
    assert stored(tmp_path / "a") == [1]
