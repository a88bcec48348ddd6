"""Turns a SIGTERM to any process into one step that all agree on."""

import signal
import threading
import types
from typing import Any

from jax.experimental import multihost_utils

from muster.runtime import _jax


class _Poller:
    """JAX's service must see consecutive numbers, each once, however the steps are spaced."""

    def __init__(self) -> None:
        self.notices = 0
        self._step: int | None = None
        self._tick = 0

    def poll(self, step: int) -> None:
        if step != self._step:
            # Starting from the step keeps the count right for code that asks JAX itself too.
            self._tick = step if self._step is None else self._tick + 1
            self._step = step
            self.notices += multihost_utils.reached_preemption_sync_point(self._tick)


_poller = _Poller()


class Watch:
    def __init__(self) -> None:
        self.step: int | None = None  # The agreed step.
        self._latest: int | None = None
        self._notices = _poller.notices
        self._signalled = False
        self._previous: Any = None
        # Without a distributed runtime, nobody else catches the signal.
        if _jax.coordinator() is None and threading.current_thread() is threading.main_thread():
            self._previous = signal.signal(signal.SIGTERM, self._on_signal)

    def _on_signal(self, number: int, frame: types.FrameType | None) -> None:
        self._signalled = True
        if callable(self._previous):
            self._previous(number, frame)

    def reached(self, step: int) -> bool:
        """All calls for one step get the same answer."""
        if self.step is None and step != self._latest:
            self._latest = step
            if _jax.has_preemption_service():
                _poller.poll(step)
            if self._signalled or _poller.notices > self._notices:
                self.step = step
        return self.step is not None and step >= self.step

    def close(self) -> None:
        ours = self._previous is not None and signal.getsignal(signal.SIGTERM) == self._on_signal
        if ours and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._previous)
