"""How an adapter ends: by `close`, an exception, a SIGTERM, or the end of the script.

The core's `decide_ending` says what to do. Orbax writes only from the trainers' threads, so for a
flush and for a last upload alike the processes must meet. If they cannot, only the early upload can
store the step.
"""

import contextlib
import os
import pathlib
import signal

from absl import logging

from muster.checkpointing._adapters._delivery import PATIENCE, Delivery, log_unstored
from muster.checkpointing._adapters._orbax import OrbaxManager
from muster.checkpointing._adapters._steps import RamSteps, warn
from muster.checkpointing._session import Cause
from muster.runtime import _internal as _runtime

Places = tuple[pathlib.Path, str]  # The local directory, and Orbax's.

_open: dict[Places, "Closer"] = {}


def is_sigterm_fatal() -> bool:
    """Whether this is a lone process without a handler."""
    return not _runtime.coordinator() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def take_over(places: Places) -> None:
    """Orbax lets a script open a directory again without closing it, but RAM has one user."""
    if earlier := _open.get(places):
        earlier.give_way()


class Closer:
    """Ends one adapter's use of RAM, once. In a forked child it does nothing."""

    def __init__(
        self,
        places: Places,
        orbax: OrbaxManager,
        ram: RamSteps,
        delivery: Delivery,
        was_sigterm_fatal: bool,
    ) -> None:
        self._places, self._orbax, self._ram, self._delivery = places, orbax, ram, delivery
        self._in_place_of_default = signal.getsignal(signal.SIGTERM) if was_sigterm_fatal else None
        self._pid, _open[places] = os.getpid(), self

    @property
    def is_open(self) -> bool:
        return _open.get(self._places) is self

    @property
    def _may_end(self) -> bool:
        return self.is_open and os.getpid() == self._pid

    def end(self, cause: Cause, error: BaseException | None = None) -> None:
        """`error` is the exception that is unwinding. Only a `close` raises over it."""
        if not self._may_end:
            return
        manager = self._ram.manager
        ending = manager.ending(cause)
        if ending.action == "abandon":
            assert error
            return self._abandon(error)
        if ending.action == "hand over":
            return self._hand_over()
        try:
            with _runtime.kept_alive() if ending.stays_alive else contextlib.nullcontext():
                self._meet(PATIENCE if error else None, ending.deadline)
                failure = self._ram.settle()
                self._delivery.store_newest()
            self._delivery.empty_ram()
            self._delivery.tell_launcher(is_over=True)
            self._release()
            manager.close()
        except BaseException as problem:
            self._abandon(problem)
            if cause != "error" or not isinstance(problem, Exception):
                raise
            log_unstored(problem)
        else:
            if failure and cause != "error":
                raise failure

    def _hand_over(self) -> None:
        """It returns only by an error. The next job writes what Orbax has left unfinished."""
        try:
            if self._orbax.latest not in self._ram.manager.pinned:
                self._orbax.wait()  # RAM could not take that step.
        finally:
            self._release()
        self._ram.manager.close()

    def end_in_crash(self, error: BaseException) -> None:
        """With nothing to store, it leaves that to the core, which lets the traceback out first."""
        if self._may_end and self._ram.manager.ending("error").action != "abandon":
            self.end("error", error)

    def _meet(self, patience: float | None, deadline: float) -> None:
        try:
            self._ram.manager.meet_to_end(patience)
        except Exception:
            self._delivery.early.wait(deadline)
            raise

    def die_if_overdue(self, step: int) -> None:
        """A SIGTERM ends a lone process that has no handler. Muster only puts that off."""
        agreed, handler = self._delivery.preempted_at, self._in_place_of_default
        is_overdue = agreed is not None and step > agreed
        if is_overdue and handler and signal.getsignal(signal.SIGTERM) is handler:
            self.end("close")
            signal.raise_signal(signal.SIGTERM)

    def give_way(self) -> None:
        if self._may_end:
            warn("%s was opened again. Only the new manager keeps steps in RAM.", self._places[1])
            with self._delivery.without_early_upload():
                self._orbax.wait()
                self._release()
            self._ram.manager.close()

    def _abandon(self, error: BaseException) -> None:
        if self.is_open:
            self._release()
            self._ram.manager.abandon(error)

    def _release(self) -> None:
        del _open[self._places]
        self._delivery.early.stop()
        self._ram.release()


@_runtime.on("script ended", "adapters")
def _finish_at_exit() -> None:
    for places, closer in [] if _runtime.uncaught_error() else list(_open.items()):
        try:
            closer.end("exit")
        except Exception as error:
            message = "The manager was not closed, and its newest step may be in RAM only: %s"
            logging.error(message, _runtime.describe_error(error))
            _runtime.fail_at_exit(places, True)


@_runtime.on("crash", "adapters")
def _on_crash(error: BaseException) -> None:
    """Comes before the open managers are abandoned, which would upload nothing."""
    for closer in list(_open.values()):
        closer.end_in_crash(error)
