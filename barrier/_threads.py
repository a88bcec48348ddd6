"""Muster's own threads, and a record of the user's threads that might reach a barrier."""

import contextlib
import contextvars
import queue
import threading
import weakref
from collections.abc import Callable, Iterable

from muster.runtime import _internal as _runtime

_MOST_IDLE = 4
_LANES = 16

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


def for_each(request: Callable[[int], object], processes: Iterable[int]) -> None:
    """Makes a request for each process, several at a time. Raises the first error."""
    listed, errors = list(processes), []
    remaining = iter(listed)

    def drain() -> None:
        try:
            for process in remaining:
                request(process)
        except Exception as error:
            errors.append(error)

    lanes = []
    with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread while it exits.
        for _ in listed[1:_LANES]:
            lanes.append(start_thread(drain, "ask"))
    drain()
    for lane in lanes:
        lane.join()
    if errors:
        raise errors[0]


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
