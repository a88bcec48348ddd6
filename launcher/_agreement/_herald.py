"""Stores a job's events, and runs `--on-event` once for each, whichever launchers know of it."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import msgspec

from muster.launcher import _events
from muster.launcher._agreement._files import RendezvousError
from muster.launcher._agreement._log import RendezvousLog
from muster.launcher._records import Details, Event, LogEntry, Settings

HOOK_TIMEOUT = 30.0  # Seconds.

_IN_ORDER = 2.0  # Seconds for which a slow command holds up the next.
_MARGIN = 5.0  # Seconds past that timeout, after which a launcher that took an event is dead.
_TRIM_EVERY = 100

# Gets the event as JSON. Gives what went wrong, or "" if nothing did, and the lines it printed.
Hook = Callable[[bytes], Awaitable[tuple[str, list[str]]]]


def _name(index: int, number: int = 0) -> str:
    """Of an event in that entry's term. The entry's own has the number 0."""
    return f"{index:09}-{number:020}"


class Herald:
    """No call blocks or raises. If the store fails, an event is delivered without its word."""

    def __init__(
        self, log: RendezvousLog, settings: Settings, hook: Hook | None, say: Callable[[str], None]
    ) -> None:
        self._log, self._hook, self._say = log, hook, say
        self._period = max(0.25, settings.most / 500)
        self._tasks: set[asyncio.Task[None]] = set()
        self._previous: asyncio.Task[None] | None = None
        self._known: set[str] = set()  # The names of the events of the latest entries.
        self._count = 0

    def publish(self, index: int, event: Event, once_a_term: bool = False) -> None:
        """With `once_a_term`, it is the same event if another leader publishes it too."""
        self._count += 1
        name = _name(index, 1 if once_a_term else time.time_ns() + self._count)
        if name not in self._known:
            self._start(self._store(name, event))
            self._offer(name, event)

    def lead(self, entry: LogEntry, details: Details) -> None:
        """Sees to the entry's own event, and to any that a lost leader has left."""
        self._known = {name for name in self._known if int(name[:9]) >= entry.index - 1}
        if self._hook:
            self._start(self._take_over(entry))
        if event := _events.event_of(entry, details):
            self._offer(_name(entry.index), event)

    async def finish(self, end: LogEntry | None) -> None:
        """Every launcher stays until the end is delivered, since its writer may be lost."""
        if end and self._hook and _name(end.index) not in self._known:
            await asyncio.sleep(self._period)
            details = Details()
            with contextlib.suppress(RendezvousError):
                details = await self._log.details(end.index)
            if event := _events.event_of(end, details):
                self._offer(_name(end.index), event)
        while self._tasks:
            await asyncio.wait(self._tasks)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _offer(self, name: str, event: Event) -> None:
        if self._hook and name not in self._known:
            self._previous = self._start(self._deliver(self._hook, name, event, self._previous))
        self._known.add(name)

    async def _store(self, name: str, event: Event) -> None:
        with contextlib.suppress(RendezvousError):
            await self._log.add_event(name, event)
            if self._count % _TRIM_EVERY == 1:
                await self._log.trim_events()

    async def _take_over(self, entry: LogEntry) -> None:
        with contextlib.suppress(RendezvousError):
            for name in await self._log.event_names(entry.index - 1):
                event = None if name in self._known else await self._log.event(name)
                if event and event.job == entry.job:
                    self._offer(name, event)

    async def _deliver(
        self, hook: Hook, name: str, event: Event, previous: asyncio.Task[None] | None
    ) -> None:
        if previous:
            await asyncio.wait([previous], timeout=_IN_ORDER)
        with contextlib.suppress(RendezvousError):
            if not await self._claim(name):
                return
        problem, lines = await hook(msgspec.json.encode(event) + b"\n")
        if problem:
            output = "".join(f": {line}" for line in lines[-1:])
            self._say(f"--on-event {problem}, for the event {event.event}{output}")
        with contextlib.suppress(RendezvousError):
            await self._log.mark_event(name, "done")

    async def _claim(self, name: str) -> bool:
        turn = 0
        while not await self._log.mark_event(name, str(turn)):
            for _ in range(round((HOOK_TIMEOUT + _MARGIN) / self._period)):
                if await self._log.is_delivered(name):
                    return False
                await asyncio.sleep(self._period)
            turn += 1
        return True
