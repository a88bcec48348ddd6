"""The calls that wait."""

import asyncio
import concurrent.futures
import contextvars
from collections.abc import Callable, Generator, Iterable
from typing import Any

from absl import logging

from muster.barrier import _naming, _process, _threads
from muster.barrier._meeting import Meeting
from muster.barrier._member import Member
from muster.barrier._naming import CallSite, Name
from muster.runtime._internal import check_seconds


def resolve(
    name: str | None, processes: Iterable[int] | None, stacklevel: int
) -> tuple[Member, Name, CallSite]:
    """Checks the arguments of the public function that calls this, and works out the name."""
    member = _process.member()
    site = _naming.call_site(stacklevel, depth=2)
    text = site.identity if name is None else _naming.checked("A barrier's name", name)
    members = None if processes is None else _naming.members(processes, member.index, member.size)
    return member, Name(_naming.current_scope.get(), text, name is not None, members), site


def wait(
    name: str | None = None,
    *,
    processes: Iterable[int] | None = None,
    timeout: float = 300,
    stacklevel: int = 1,
) -> None:
    """Blocks until every member has arrived. All members get the same outcome.

    Args:
        name: Any text. It replaces the call site, so that different lines can meet.
        processes: The members, as process indices. None is all. Only members may call.
        timeout: Seconds until all members give up.
        stacklevel: Which caller is the call site, as for `warnings.warn`.

    Raises:
        BarrierTimeout: Says who is missing, and where they are.
        BarrierError: A member raised, exited, or is stuck at another barrier.
    """
    member, full_name, site = resolve(name, processes, stacklevel)
    member.call(full_name, site, check_seconds("timeout", timeout), member.meet)


class BarrierFuture(concurrent.futures.Future[None]):
    """A `concurrent.futures.Future` that can also be awaited."""

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        def call(future: Any) -> None:
            try:
                fn(future)
            finally:
                _threads.callbacks.discard(call)

        _threads.callbacks.add(call)  # It may wait at a barrier, so no cycle is certain till then.
        super().add_done_callback(call)

    def __await__(self) -> Generator[Any, None, None]:
        yield from asyncio.wrap_future(self).__await__()


def wait_async(
    name: str | None = None,
    *,
    processes: Iterable[int] | None = None,
    timeout: float = 300,
    stacklevel: int = 1,
) -> BarrierFuture:
    """Arrives at a barrier, and returns a future of the outcome. The arguments are `wait`'s.

    An arrival cannot be withdrawn, so the future's `cancel` returns False. A failure is logged
    as well, in case the future was dropped.
    """
    member, full_name, site = resolve(name, processes, stacklevel)
    future = BarrierFuture()
    future.set_running_or_notify_cancel()
    context = contextvars.copy_context()  # Callbacks run in the caller's scope.

    def finish(meeting: Meeting) -> None:
        if meeting.error is None:
            context.run(future.set_result, None)
        else:
            logging.warning("An async wait failed: %s", meeting.error)
            context.run(future.set_exception, meeting.error)

    seconds = check_seconds("timeout", timeout)
    member.enter(full_name, site, seconds, member.meet, finish, blocking=False)
    return future


def unique_name(
    name: str | None = None, *, processes: Iterable[int] | None = None, stacklevel: int = 1
) -> str:
    """Uses up the next name without waiting, and returns it for any other API that wants one.

    It is the same on every member, never repeats, and holds only letters, digits and dashes.
    """
    member, full_name, site = resolve(name, processes, stacklevel)
    return member.take_name(full_name, site)


def barrier_sync_fn(*, key: str, timeout_ms: int, processes: Iterable[int] | None = None) -> None:
    """A wait in the form that Orbax takes: `ocp.AsyncOptions(barrier_sync_fn=barrier_sync_fn)`.

    For a subset, bind `processes` with `functools.partial`.
    """
    wait(key, processes=processes, timeout=timeout_ms / 1000, stacklevel=2)
