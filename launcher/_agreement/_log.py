"""The log and the beacons in the rendezvous directory, and how a launcher finds its job there.

See docs/format.md.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import os
import re
import secrets
import time
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from muster.launcher._agreement._files import RendezvousError, RendezvousFiles, keep_secret
from muster.launcher._agreement._keys import Keys
from muster.launcher._records import (
    FORMAT,
    Beacon,
    Details,
    Event,
    Host,
    LogEntry,
    Settings,
    seal,
    unseal,
)

BEACON_SECONDS = 1.5  # GCS allows one write a second to an object.

_HEAD = 8192  # Bytes. The head has a fixed size, so that it can be read without the details.
_MOST_BEACONS = 16
_LOOK = 1.0  # Seconds between looks at another job's beacons.
_LIVE = re.compile(r"([0-9]{9})-([0-9a-f]{16}|restart|drain-(?:[0-9a-f]{2})+)")
_EVENT = re.compile(r"[0-9]{9}-[0-9]{20}")
_MOST_EVENTS = 1000
_RESERVE = "reserve"
_RESERVED = 1 << 20  # Bytes.


@dataclasses.dataclass(frozen=True)
class FoundEntry:
    index: int
    entry: LogEntry | None  # None if it is damaged, or of another format.
    trusted: bool  # Whether it was written with this job's secret and shape.


class Live(NamedTuple):
    """The beacons and the requests in the directory, each with the index of its term."""

    files: list[tuple[int, str]]

    @property
    def newest(self) -> int:
        return max((index for index, _ in self.files), default=-1)

    def beacons(self, index: int) -> list[str]:
        return [name for at, name in self.files if at == index and re.fullmatch("[0-9a-f]+", name)]

    def requests(self, index: int) -> tuple[bool, set[str]]:
        """Whether one is for a restart, and the hosts to drain."""
        names = [name for at, name in self.files if at == index]
        hosts = (name.removeprefix("drain-") for name in names if name.startswith("drain-"))
        return "restart" in names, {os.fsdecode(bytes.fromhex(host)) for host in hosts}


class RendezvousLog:
    def __init__(self, files: RendezvousFiles, keys: Keys | None) -> None:
        """Without keys it believes whatever it reads."""
        self._files, self.keys, self.root = files, keys, files.root
        self._key = keys.job if keys else None

    async def indices(self) -> list[int]:
        names = await self._files.names("log")
        return [int(name) for name in names if re.fullmatch(r"[0-9]{9}", name)]

    async def head(self, index: int) -> FoundEntry | None:
        if (data := await self._files.read(_entry_path(index), _HEAD)) is None:
            return None
        entry = unseal(None, data, LogEntry)
        if not entry or entry.format != FORMAT or entry.index != index:
            return FoundEntry(index, None, False)
        return FoundEntry(index, entry, unseal(self._key, data, LogEntry) is not None)

    async def latest(self, after: int | None = None) -> FoundEntry | None:
        """The newest entry after that index, if any. It goes no further than the end of a job."""
        if after is None:
            after = max(await self.indices(), default=0) - 1
        found = None
        while newer := await self.head(after + 1):
            found, after = newer, newer.index
            if newer.entry and newer.entry.kind == "end":
                break
        return found

    async def details(self, index: int, trusted: bool = True) -> Details:
        data = await self._files.read(_entry_path(index)) or b""
        if not (details := unseal(self._key if trusted else None, data[_HEAD:], Details)):
            raise RendezvousError(f"{self.root}/{_entry_path(index)} is missing or damaged")
        return details

    async def append(self, entry: LogEntry, details: Details) -> bool:
        """The one write that decides. False means that the entry's place in the log is taken."""
        assert self._key
        data = seal(self._key, entry).ljust(_HEAD) + seal(self._key, details)
        return await self._files.write(_entry_path(entry.index), data, once=True)

    async def put_back(self, entry: LogEntry, details: Details) -> None:
        assert self.keys
        await keep_secret(self._files, self.keys.secret)
        await self.append(entry, details)

    async def keep_reserve(self) -> None:
        """Room for the next entries, in case the file system fills up."""
        if "://" not in self.root and await self._files.read(_RESERVE, 0) is None:
            await self._files.write(_RESERVE, os.urandom(_RESERVED))

    async def free_reserve(self) -> None:
        await self._files.delete(_RESERVE)

    async def request(self, index: int, host: str | None) -> None:
        """Asks that term's leader to drain a host, or with None for a restart."""
        name = "restart" if host is None else f"drain-{os.fsencode(host).hex()}"
        await self._files.write(_live_path(index, name), b"")

    async def show(self, index: int, beacon: Beacon) -> None:
        assert self._key
        await self._files.write(_live_path(index, beacon.host.id), seal(self._key, beacon))

    async def live(self) -> Live:
        found = (_LIVE.fullmatch(name) for name in await self._files.names("live"))
        return Live([(int(match[1]), match[2]) for match in found if match])

    async def sealed_beacons(self, index: int) -> list[bytes]:
        paths = [_live_path(index, name) for name in (await self.live()).beacons(index)]
        found = await asyncio.gather(*map(self._files.read, paths[:_MOST_BEACONS]))
        return list(filter(None, found))

    async def beacons(self, index: int) -> list[Beacon]:
        """The newest comes last."""
        beacons = [unseal(self._key, data, Beacon) for data in await self.sealed_beacons(index)]
        return sorted(filter(None, beacons), key=lambda beacon: beacon.time)

    async def withdraw(self, index: int, host: str) -> None:
        await self._files.delete(_live_path(index, host))

    async def add_event(self, name: str, event: Event) -> None:
        assert self._key
        await self._files.write(f"events/{name}", seal(self._key, event), once=True)

    async def event_names(self, first: int) -> list[str]:
        """Of the terms from that index on, in order."""
        names = filter(_EVENT.fullmatch, await self._files.names("events"))
        return sorted(name for name in names if int(name[:9]) >= first)

    async def event(self, name: str) -> Event | None:
        return unseal(self._key, await self._files.read(f"events/{name}") or b"", Event)

    async def mark_event(self, name: str, mark: str) -> bool:
        """False if it has that mark already."""
        return await self._files.write(f"events/{name}.{mark}", b"", once=True)

    async def is_delivered(self, name: str) -> bool:
        return await self._files.read(f"events/{name}.done") is not None

    async def trim_events(self) -> None:
        names = await self._files.names("events")
        old = set(sorted({name.partition(".")[0] for name in names})[:-_MOST_EVENTS])
        for name in (name for name in names if name.partition(".")[0] in old):
            await self._files.delete(f"events/{name}")

    async def clear_live(self, before: int) -> None:
        old = [_live_path(*file) for file in (await self.live()).files if file[0] < before]
        await asyncio.gather(*map(self._files.delete, old))


def _live_path(index: int, name: str) -> str:
    return f"live/{index:09}-{name}"


def _entry_path(index: int) -> str:
    return f"log/{index:09}"


async def join(
    log: RendezvousLog, settings: Settings, me: Host, say: Callable[[str], None]
) -> LogEntry:
    """The latest entry of the job that this launcher belongs to."""
    found, first = await log.latest(), True
    while True:
        entry = found.entry if found else None
        if found and entry and found.trusted:
            if entry.kind != "end":
                return entry
            # An end that was there before this launcher came is usually an earlier job's.
            is_own = not first or (entry.launch and entry.launch == settings.launch)
            if is_own and not entry.preempted:
                say(f"the job has already ended, with status {entry.status}.")
                return entry
        elif found and not (entry and entry.kind == "end"):
            say(f"{log.root} was left by another job. Checking that it is dead.")
            await _refuse_if_live(log, settings, found)
        index, first = found.index if found else -1, False
        await asyncio.sleep(settings.jitter())
        if not await log.head(index + 1):
            await open_job(log, settings, me, index)
        found = await log.latest(index)


async def open_job(log: RendezvousLog, settings: Settings, me: Host, after: int) -> None:
    """Tries to. Another launcher may be first."""
    entry = LogEntry(
        FORMAT, secrets.token_hex(8), after + 1, "open", time.time(), settings.shape, me,
        settings.launch,
    )  # fmt: skip
    assert log.keys
    details = Details(arguments=log.keys.hide(settings.arguments))
    if (last := await log.head(after)) and last.entry:
        # Even with other arguments, the hosts whose RAM has the newest step get their seats back.
        with contextlib.suppress(RendezvousError):
            before = await log.details(after, trusted=False)
            seats = before.sequel.seats if before.sequel else before.members
            goes_on = last.trusted and last.entry.preempted and before.stepped
            details = replace(details, members=seats[: 2 * settings.most], stepped=goes_on)
    await log.append(entry, details)


async def _refuse_if_live(log: RendezvousLog, settings: Settings, found: FoundEntry) -> None:
    before = set(await log.sealed_beacons(found.index))
    for _ in range(round(max(settings.lease, Settings(least=1, most=1).lease) / _LOOK)):
        await asyncio.sleep(_LOOK)
        newer = await log.head(found.index + 1)
        if newer and (newer.trusted or (newer.entry and newer.entry.kind == "end")):
            return
        if newer or set(await log.sealed_beacons(found.index)) - before:
            difference = await _difference(log, settings, found)
            raise ValueError(
                f"{log.root} belongs to a job that is running. {difference}, or give this job "
                "a directory of its own."
            )


async def _difference(log: RendezvousLog, settings: Settings, found: FoundEntry) -> str:
    shape = found.entry.shape if found.entry else "another release of Muster"
    if shape != settings.shape:
        return f"It runs with {shape}, and this host with {settings.shape}. Match it"
    assert log.keys
    theirs = None
    with contextlib.suppress(RendezvousError):
        theirs = log.keys.reveal((await log.details(found.index, trusted=False)).arguments)
    for number, pair in enumerate(itertools.zip_longest(theirs or (), settings.arguments), 1):
        if theirs is not None and pair[0] != pair[1]:
            there, here = ("absent" if text is None else repr(text) for text in pair)
            return (
                f"Its script's argument {number} is {there}, and this host's is {here}. Match it, "
                "or pass one that is meant to differ with --host-arg"
            )
    return "It has another secret. Give every host the same MUSTER_SECRET"
