"""The one owner of a process's hooks: for its crash, its exit, its forks and SIGTERM."""

import atexit
import contextlib
import ctypes
import functools
import json
import logging
import multiprocessing.util
import os
import shlex
import signal
import sys
import threading
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from muster.runtime import _jax

# For each event, who hears of it, in order.
_ORDER = {
    # With the error, before its traceback is printed. A launcher may kill the job at that point.
    "crash": ("adapters", "managers"),
    # With the error. The peers learn of it first, since a manager may then wait for its upload.
    "crash printed": ("barriers", "managers"),
    # Python's thread pools still take work, and Orbax cannot save without them.
    "script ended": ("adapters",),
    # A last upload needs the barriers, and the monitor must watch until the end. JAX's own handler
    # comes after these, and waits for the other processes.
    "exit": ("managers", "barriers", "monitor"),
    # In the child, which has no part in its parent's job.
    "forked": ("monitor", "threads", "watchdog", "leases", "managers"),
}
# It starts the programs that run after a success. Its input is the exit status, as one byte.
_AFTER_SUCCESS = """
import json, sys
if sys.stdin.buffer.read() == b"\\0":
    sys.path[:], programs = json.loads(sys.argv[1])
    for program, argument in programs:
        exec(program, {"argument": argument})
"""

F = TypeVar("F", bound=Callable[..., object])

_subscribers: dict[tuple[str, str], Callable[..., object]] = {}
_failures: set[Hashable] = set()
_programs: dict[Hashable, tuple[str, Any]] = {}
_libc = ctypes.CDLL(None)
_libc.popen.restype = ctypes.c_void_p


def on(event: str, part: str) -> Callable[[F], F]:
    """Subscribes the decorated function, at the place that `_ORDER` gives to `part`."""
    assert part in _ORDER[event]

    def subscribe(function: F) -> F:
        _subscribers[event, part] = function
        # Python runs the last handler first. Ours must come before those of the libraries that the
        # subscriber has imported: they stop thread pools and close connections.
        if event == "script ended":
            threading._register_atexit(_announce_end, event)  # type: ignore[attr-defined]
        elif event == "exit":
            weakref.finalize(function, int).detach()  # `weakref` registers its own on first use.
            atexit.unregister(_on_exit)
            atexit.register(_on_exit)
        return function

    return subscribe


def _announce(event: str, *arguments: object, but: str = "") -> None:
    """Calls every subscriber, even if an earlier one raises."""
    with contextlib.ExitStack() as stack:
        for part in reversed(_ORDER[event]):
            if part != but and (function := _subscribers.get((event, part))):
                stack.callback(function, *arguments)


def _announce_end(event: str) -> None:
    """Python ignores an error in an exit handler, such as Ctrl-C during a last upload."""
    try:
        _announce(event)
    except BaseException:
        _failures.add(event)
        raise


def is_interactive() -> bool:
    """Whether the process lives on at a prompt after an uncaught exception."""
    return hasattr(sys, "ps1") or bool(sys.flags.inspect)


def is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and not error.code


def uncaught_error() -> BaseException | None:
    """During the exit, the error that has caused it. Another hook may have hidden it from ours."""
    error = None if is_interactive() else sys.exception() or getattr(sys, "last_value", None)
    return None if isinstance(error, SystemExit) else error


def fail_at_exit(key: Hashable, failed: bool) -> None:
    """While any key has `failed`, the process exits with status 1. For errors nobody can catch."""
    (_failures.add if failed else _failures.discard)(key)


def run_after_success(key: Hashable, program: str, argument: Any) -> None:
    """Has another Python run `program`, with the JSON value `argument`, if this one exits with 0.

    No Python code can learn the exit status of its own process, so the C library passes it on.
    """
    _programs[key] = program, argument


def flush_output() -> None:
    """For a process that is about to end without its exit handlers."""
    with contextlib.suppress(Exception):
        sys.stdout.flush()
        sys.stderr.flush()
        logging.shutdown()


def exit_now(status: int) -> None:
    flush_output()
    os._exit(status)


def _on_crash(
    kind: type[BaseException], error: BaseException, traceback: types.TracebackType | None
) -> None:
    try:
        if not is_interactive():
            _announce("crash", error)
    finally:
        _previous_hook(kind, error, traceback)
    if not is_interactive():
        _announce("crash printed", error)


def _on_exit() -> None:
    has_crashed = uncaught_error() is not None
    try:
        _announce_end("exit")
    finally:
        if not has_crashed:
            _see_to_status()


def _see_to_status() -> None:
    """Through C's exit handlers, which run once Python has ended, the last first."""
    at_exit = _libc["__cxa_atexit"]
    if _failures:
        at_exit(_libc._exit, ctypes.c_void_p(1), None)
    elif stream := _start_programs():
        at_exit(_libc.pclose, stream, None)
        _libc.on_exit(_libc.fputc, stream)


def _on_worker_exit() -> None:
    """The worker's other threads may still use barriers."""
    _announce("exit", but="barriers")
    if (error := sys.exception()) and not is_clean_exit(error):
        return
    if _failures:
        exit_now(1)
    if stream := _start_programs():
        _libc.fputc(0, stream)
        _libc.pclose(stream)


def _start_programs() -> ctypes.c_void_p | None:
    """Returns the pipe that takes the exit status, if there are any programs."""
    if not _programs:
        return None
    work = json.dumps([list(map(str, sys.path)), list(_programs.values())])
    _programs.clear()
    command = shlex.join(["exec", sys.executable, "-c", _AFTER_SUCCESS, work])
    return ctypes.c_void_p(_libc.popen(os.fsencode(command), b"we"))


@functools.cache
def cover_worker(pid: int) -> None:
    """A worker that `multiprocessing` has forked runs its finalisers, but no exit handlers."""
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, _on_worker_exit, exitpriority=0)


class SigtermCatcher:
    """While one is open, a SIGTERM is noted and does not end the process."""

    def __init__(self) -> None:
        self.handled = False  # Whether the main thread has run this handler.
        self._closed = False
        self._alone = _jax.coordinator() is None
        self._previous: Any = None
        # JAX installs its handler in C, where `signal` cannot see it.
        self._previous_action = _new_action()
        self._count = _arrivals.count()
        if _in_main_thread() and (self._alone or _jax.has_preemption_service()):
            _libc.sigaction(signal.SIGTERM, None, self._previous_action)
            self._previous = signal.signal(signal.SIGTERM, self._on_signal) or signal.SIG_DFL
            _arrivals.listen()

    @property
    def caught(self) -> bool:
        """In any thread. It is true even while the main thread is stuck in C."""
        return self.handled or _arrivals.count() > self._count

    def _on_signal(self, number: int, frame: types.FrameType | None) -> None:
        self.handled = True
        if self._alone and not self._closed:
            if callable(self._previous):
                self._previous(number, frame)
        elif _installed() is self:
            # JAX tells the other processes, but takes up to a second to notice. By then a data
            # loader that got the same signal has made the training loop raise.
            self._uninstall()
            signal.raise_signal(number)
        elif self._alone and callable(self._previous):  # A later handler has called this one.
            self._previous(number, frame)

    def _uninstall(self) -> None:
        signal.signal(signal.SIGTERM, self._previous)
        _libc.sigaction(signal.SIGTERM, self._previous_action, None)
        if not _installed():
            _arrivals.stop()

    def close(self) -> None:
        """May be repeated.

        Only the main thread can remove the signal handler. From another thread it stays, and passes
        signals on.
        """
        self._closed = True
        while _in_main_thread() and (catcher := _installed()) and catcher._closed:
            catcher._uninstall()


class _Arrivals:
    """Python runs a handler only in the main thread, but writes each signal to a pipe at once."""

    def __init__(self) -> None:
        self._pipe: tuple[int, int] | None = None
        self._count = 0

    def listen(self) -> None:
        self._pipe = self._pipe or os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._offer(self._pipe[1])

    def stop(self) -> None:
        self._offer(-1)

    def _offer(self, descriptor: int) -> None:
        """An event loop keeps its own pipe. Its main thread then answers signals soon enough."""
        previous = signal.set_wakeup_fd(descriptor, warn_on_full_buffer=False)
        if previous not in (-1, *(self._pipe or ())):
            signal.set_wakeup_fd(previous)

    def count(self) -> int:
        """Of SIGTERMs so far."""
        with contextlib.suppress(BlockingIOError):
            if self._pipe and signal.SIGTERM in os.read(self._pipe[0], 1 << 16):
                self._count += 1
        return self._count


_arrivals = _Arrivals()
_set_aside: list[Any] = []  # The handler of SIGTERM, while `let_sigterm_end` has removed it.
_forking = threading.local()


def _new_action() -> Any:
    """Holds a `sigaction`, which starts as the default one."""
    return ctypes.create_string_buffer(256)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _installed() -> SigtermCatcher | None:
    catcher = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    return catcher if isinstance(catcher, SigtermCatcher) else None


def let_sigterm_end(ends: bool) -> None:
    """Sets any handler of SIGTERM aside, or puts it back. For one thread, not the main one."""
    if ends and not _set_aside:
        _set_aside.append(_new_action())
        _libc.sigaction(signal.SIGTERM, _new_action(), _set_aside[0])
    elif _set_aside and not ends:
        _libc.sigaction(signal.SIGTERM, _set_aside.pop(), None)


def let_sighup_end() -> None:
    """No thread runs in a finalising interpreter. SIGHUP is 1, so its handler is `_exit(1)`."""
    _libc.signal(signal.SIGHUP, _libc._exit)


def _before_fork() -> None:
    """Holds SIGTERM back, since Python drops a signal that a child gets before it runs again."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    """Gives a forked child the usual SIGTERM back, so that a data loader can end its workers."""
    global _arrivals
    while catcher := _installed():
        signal.signal(signal.SIGTERM, catcher._previous)
    if _jax.has_preemption_service():  # Replace JAX's handler by the one that Python knows.
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
    _arrivals.stop()  # Otherwise the parent would take the child's signals for its own.
    _arrivals = _Arrivals()
    for inherited in _failures, _programs, _set_aside:
        inherited.clear()
    _after_fork()
    _announce("forked")


_previous_hook, sys.excepthook = sys.excepthook, _on_crash
os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
