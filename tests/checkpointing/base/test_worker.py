"""The thread that runs a manager's tasks."""

import contextlib
import signal
import threading

from muster.checkpointing._base import _worker


def test_ctrl_c_never_makes_a_running_task_look_finished():
    """An interrupt inside `Thread.is_alive` can mark a live thread as ended."""
    over, worker = threading.Event(), _worker.Worker("test")
    task = _worker.Task(worker, lambda: over.wait(60))
    task.start()
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for _ in range(100):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 1e-4)
                assert not any(task.wait(0) for _ in range(10**6))
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
        over.set()
        worker.stop()
    assert task.wait(60) and task.result
