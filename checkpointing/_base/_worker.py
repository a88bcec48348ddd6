"""A thread that runs tasks in order, and that Ctrl-C in a caller cannot put out of step.

A manager starts its threads when it opens, because Python 3.12 starts none while it exits. They
use only plain locks and `SimpleQueue`: an exception at the wrong instant can leave the lock inside
a `threading.Event` or a `concurrent.futures.Future` held for good.
"""

import math
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from muster.barrier import _internal as _barrier
from muster.checkpointing._base._errors import CheckpointError

_POLL = 0.2  # A signal that lands just before a lock blocks is only seen at the next wake-up.


class Worker:
    def __init__(self, name: str) -> None:
        self.inbox: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self.ended = False  # Not `Thread.is_alive`, which Ctrl-C can turn false for good.
        _barrier.start_thread(self._serve, name)

    def _serve(self) -> None:
        while task := self.inbox.get():
            task.run()
        self.ended = True

    def stop(self) -> None:
        """Ends the thread after the tasks that it has."""
        self.inbox.put(None)


class Task:
    """Work that runs once. `wait` also starts it, in case Ctrl-C came before `start`."""

    def __init__(self, worker: Worker, work: Callable[[], Any]) -> None:
        self._worker = worker
        self._work: Callable[[], Any] | None = work
        self._gate = threading.Lock()
        self._gate.acquire()
        self.started = self._finished = False
        self.result: Any = None
        self.error: BaseException | None = None

    def start(self) -> None:
        if not self.started:
            self._worker.inbox.put(self)
            self.started = True

    def run(self) -> None:
        """Does the work, unless it has been done. Only the worker's thread may call this."""
        work, self._work = self._work, None
        if work:
            try:
                self.result = work()
            except BaseException as error:
                self.error = error
            self._finished = True
            self._gate.release()

    def wait(self, timeout: float = math.inf) -> bool:
        """Whether it has ended within `timeout`."""
        self.start()
        deadline = time.monotonic() + timeout
        while not self._finished:
            if self._worker.ended and not self._finished:
                self.error, self._finished = CheckpointError("the manager is closed"), True
            elif (left := deadline - time.monotonic()) <= 0:
                return False
            elif self._gate.acquire(timeout=min(left, _POLL)):
                self._gate.release()
        return True
