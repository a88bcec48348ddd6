"""Turns a SIGTERM to any process into one step that all agree on."""

import contextlib
import time

from jax.experimental import multihost_utils

from muster.runtime import _internal as _runtime

_TO_AGREE = 0.5  # Seconds from a notice until JAX has taken this process's number.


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
            is_first, self._step = self._step is None, step
            self._tick = step if is_first else self._tick + 1
            self.notices += multihost_utils.reached_preemption_sync_point(self._tick)
            if is_first and step > 1 and _is_noticed():
                # If no process had asked before the signal, JAX has agreed on the number 1, which a
                # resumed job never comes to. If it is only now agreeing, it must not see that 1.
                time.sleep(_TO_AGREE)
                self.notices += multihost_utils.reached_preemption_sync_point(1)
                multihost_utils.reached_preemption_sync_point(step)


_poller = _Poller()


def _is_noticed() -> bool:
    with contextlib.suppress(_runtime.ServiceError):
        return _runtime.preemption_noticed()
    return False


class PreemptionWatch:
    """While one is open, a SIGTERM is noted and does not end the process."""

    def __init__(self) -> None:
        self.step: int | None = None  # The agreed step.
        self._latest: int | None = None
        self._notices = _poller.notices
        self._alone = _runtime.coordinator() is None
        self.catcher = _runtime.SigtermCatcher()
        self._was_noticed = _is_noticed()  # JAX's notice stays after the manager that it was for.

    @property
    def signalled(self) -> bool:
        """Whether any process is known to have got a SIGTERM."""
        return self.catcher.caught or _is_noticed()

    def has_news(self, ask_jax: bool) -> bool:
        """Whether a SIGTERM has come since this was opened. Asking JAX takes a request."""
        return self.catcher.caught or (ask_jax and not self._was_noticed and _is_noticed())

    def reached(self, step: int) -> bool:
        """All calls for one step get the same answer."""
        if self.step is None and step != self._latest:
            if _runtime.has_preemption_service():
                _poller.poll(step)
            noticed = (self._alone and self.catcher.handled) or _poller.notices > self._notices
            self._latest, self.step = step, step if noticed else None
        return self.step is not None and step >= self.step

    def close(self) -> None:
        self.catcher.close()
