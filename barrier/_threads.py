"""Muster's own threads, and a record of the user's threads that might reach a barrier."""

import collections
import contextlib
import contextvars
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

from muster.runtime import _internal as _runtime

_MOST_IDLE = 4

T = TypeVar("T")

_users: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_users_lock = threading.Lock()
_noted = threading.local()
callbacks: set[object] = set()  # One token for each callback of a future that has yet to end.
_idle: list[queue.SimpleQueue[Callable[[], None]]] = []


class Background(threading.Thread):
    """A daemon thread that keeps its creator's barrier scope."""

    def __init__(self, target: Callable[[], object], name: str) -> None:
        context = contextvars.copy_context()
        super().__init__(target=context.run, args=(target,), name=f"muster-{name}", daemon=True)


def start_thread(target: Callable[[], object], name: str) -> Background:
    thread = Background(target, name)
    thread.start()
    return thread


def in_parallel(
    work: Callable[[T], object],
    items: Sequence[T],
    threads: int,
    rank: Callable[[Exception], int] = lambda _: 0,
) -> None:
    """Works on several items at once. If some fail, raises the first error of the lowest `rank`."""
    if threads == 1:
        for item in items:
            work(item)
        return
    left = collections.deque(items)
    done: list[T] = []
    errors: list[Exception] = []

    def drain() -> None:
        with contextlib.suppress(IndexError):
            while not errors:
                item = left.popleft()
                try:
                    work(item)
                    done.append(item)
                except Exception as error:
                    errors.append(error)

    # Not an executor, which refuses work once the interpreter has begun to exit.
    started = []
    try:
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread while it exits.
            for _ in items[1:threads]:
                started.append(start_thread(drain, "read"))
        drain()
    finally:
        left.clear()
    for thread in started:
        thread.join()
    if errors:
        raise min(errors, key=rank)
    if len(done) < len(items):
        raise RuntimeError("a thread died before it had done its part")


def submit(task: Callable[[], None]) -> None:
    """Runs a task at once on a reused thread.

    `ThreadPoolExecutor` will not do: it queues tasks behind blocked ones, and joins them at exit.
    """
    try:
        _idle.pop().put(task)
    except IndexError:
        inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        inbox.put(task)
        start_thread(lambda: _serve(inbox), "wait")


def _serve(inbox: queue.SimpleQueue[Callable[[], None]]) -> None:
    while True:
        inbox.get()()
        if len(_idle) >= _MOST_IDLE:
            return
        _idle.append(inbox)


@_runtime.on("forked", "threads")
def _forget_threads() -> None:
    """A child has none of them, so a task that it gave to one would never run."""
    global _users_lock
    _users_lock = threading.Lock()
    _idle.clear()
    callbacks.clear()


def note_use(thread: threading.Thread) -> None:
    """Each thread calls this for itself."""
    if not hasattr(_noted, "already"):
        _noted.already = True
        if thread is threading.main_thread() or isinstance(thread, Background):
            return
        with _users_lock:
            _users.add(thread)


def others_may_arrive() -> bool:
    """Whether a callback, or a live thread that has used a barrier or a scope, still could."""
    with _users_lock:
        return bool(callbacks) or any(thread.is_alive() for thread in _users)
