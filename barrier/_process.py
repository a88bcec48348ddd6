"""Ties the one `Member` of this process to its start, its crash and its exit."""

import contextlib
import os
import threading
import time

import jax

from muster.barrier import _threads
from muster.barrier._member import Member
from muster.barrier._naming import Scope
from muster.runtime import _internal as _runtime

_EXIT_PATIENCE = 3.0

_lock = threading.Lock()
_member: Member | None = None
_exiting = threading.Event()
_pid = os.getpid()


def member() -> Member:
    global _member
    coordinator = _runtime.coordinator()
    if _member is None or _member.coordinator is not coordinator:
        index = _runtime.process_index()
        with _lock:
            if _member is None or _member.coordinator is not coordinator:
                _member = Member(coordinator, index)
    return _member


def abandon_scope(scope: Scope, error: BaseException | None) -> None:
    """Fails the waits in `scope` on every process. It waits for no peer and raises nothing."""
    with contextlib.suppress(_runtime.ServiceError):
        member().abandon(scope, error)


def _can_join() -> bool:
    """Whether there is a job, and this process can tell its index without starting a back end."""
    joinable = _runtime.is_connected() and (
        _runtime.backend_started() or not _runtime.may_use_tpu()
    )
    return joinable and os.getpid() == _pid


def _join_early() -> None:
    """A process must be able to say where it is before it has reached its first barrier."""
    while not _exiting.wait(0.2):
        started = _runtime.backend_started()  # After that, no distributed system can start.
        if _can_join():
            with contextlib.suppress(_runtime.ServiceError):
                member()
            return
        if started:
            return


@_runtime.on("crash printed", "barriers")
def _on_crash(error: BaseException) -> None:
    if _can_join():
        with contextlib.suppress(_runtime.ServiceError):
            if responder := member().responder:
                responder.depart((), error)


@_runtime.on("exit", "barriers")
def _on_exit() -> None:
    _exiting.set()
    _starter.join(_EXIT_PATIENCE)
    if not _can_join():
        if _member and _member.responder:
            _member.responder.join()
        return
    with contextlib.suppress(_runtime.ServiceError):
        leaving = member()
        # An async wait counts even if its process exits, so give it time to sign the roll.
        _linger(leaving, until_signed=True)
        if leaving.responder:
            leaving.responder.depart((), None)
            leaving.responder.stop()
        if leaving.open_meetings():
            # Shutting down wakes their threads, which would abort a finalising interpreter.
            jax.distributed.shutdown()
            _linger(leaving, until_signed=False)


def _linger(leaving: Member, until_signed: bool) -> None:
    deadline = time.monotonic() + _EXIT_PATIENCE
    while time.monotonic() < deadline:
        if all(until_signed and meeting.on_roll for meeting in leaving.open_meetings()):
            return
        time.sleep(0.01)


_starter = _threads.start_thread(_join_early, "start")
