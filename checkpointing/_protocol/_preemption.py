"""Turns a SIGTERM to any process into one step that all agree on."""

import contextlib
import ctypes
import os
import signal
import threading
import types
from typing import Any

from jax.experimental import multihost_utils

from muster.runtime import _internal as _runtime


class _Poller:
    """JAX's service must see consecutive numbers, each once, however the steps are spaced."""

    def __init__(self) -> None:
        self.notices = 0
        self._step: int | None = None
        self._tick = 0

    def poll(self, step: int) -> None:
        if step != self._step:
            # Start at the step's own number, so that a script which also asks JAX passes the same
            # numbers.
            self._tick = step if self._step is None else self._tick + 1
            self._step = step
            self.notices += multihost_utils.reached_preemption_sync_point(self._tick)


_poller = _Poller()


class Watch:
    """While one is open, a SIGTERM is noted and does not end the process."""

    def __init__(self) -> None:
        self.step: int | None = None  # The agreed step.
        self._latest: int | None = None
        self._notices = _poller.notices
        self._signalled = self._closed = False
        self._alone = _runtime.coordinator() is None
        self._previous: Any = None
        # JAX installs its handler in C, where `signal` cannot see it. This holds a `sigaction`.
        self._previous_action = ctypes.create_string_buffer(256)
        if _in_main_thread() and (self._alone or _runtime.has_preemption_service()):
            _libc.sigaction(signal.SIGTERM, None, self._previous_action)
            self._previous = signal.signal(signal.SIGTERM, self._on_signal) or signal.SIG_DFL

    def _on_signal(self, number: int, frame: types.FrameType | None) -> None:
        self._signalled = True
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

    @property
    def signalled(self) -> bool:
        """Whether any process is known to have got a SIGTERM."""
        with contextlib.suppress(_runtime.ServiceError):
            return self._signalled or _runtime.preemption_noticed()
        return False

    def reached(self, step: int) -> bool:
        """All calls for one step get the same answer."""
        if self.step is None and step != self._latest:
            if _runtime.has_preemption_service():
                _poller.poll(step)
            noticed = (self._alone and self._signalled) or _poller.notices > self._notices
            self._latest, self.step = step, step if noticed else None
        return self.step is not None and step >= self.step

    def close(self) -> None:
        """Stops watching, and may be repeated.

        Only the main thread can remove the signal handler. From another thread it stays, and passes
        signals on.
        """
        self._closed = True
        while _in_main_thread() and (watch := _installed()) and watch._closed:
            watch._uninstall()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _installed() -> Watch | None:
    watch = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    return watch if isinstance(watch, Watch) else None


_libc = ctypes.CDLL(None)
_forking = threading.local()


def _before_fork() -> None:
    """Holds SIGTERM back, since Python drops a signal that a child gets before it runs again."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    """Gives a forked child the usual SIGTERM back, so that a data loader can end its workers."""
    while watch := _installed():
        signal.signal(signal.SIGTERM, watch._previous)
    if _runtime.has_preemption_service():  # Replace JAX's handler by the one that Python knows.
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
