"""The log and the beacons in the rendezvous directory, and how a launcher finds its job there.

See docs/format.md.
"""

import asyncio
import dataclasses
import re
import secrets
import time
from collections.abc import Callable

from muster.launcher._agreement._files import RendezvousError, RendezvousFiles
from muster.launcher._records import FORMAT, Beacon, Details, Host, LogEntry, Settings, seal, unseal

BEACON_SECONDS = 1.5  # GCS allows one write a second to an object.

_HEAD = 8192  # Bytes. The head has a fixed size, so that it can be read without the details.
_MOST_BEACONS = 16
_LOOK = 1.0  # Seconds between looks at another job's beacons.
_BEACON = re.compile(r"([0-9]{9})-[0-9a-f]{16}")


@dataclasses.dataclass(frozen=True)
class FoundEntry:
    index: int
    entry: LogEntry | None  # None if it is damaged, or of another format.
    trusted: bool  # Whether it was written with this job's secret and shape.


class RendezvousLog:
    def __init__(self, files: RendezvousFiles, key: bytes | None) -> None:
        """Without a key it believes whatever it reads."""
        self._files, self._key, self.root = files, key, files.root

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

    async def details(self, index: int) -> Details:
        data = await self._files.read(_entry_path(index)) or b""
        if not (details := unseal(self._key, data[_HEAD:], Details)):
            raise RendezvousError(f"{self.root}/{_entry_path(index)} is missing or damaged")
        return details

    async def append(self, entry: LogEntry, details: Details) -> bool:
        """The one write that decides. False means that the entry's place in the log is taken."""
        assert self._key
        data = seal(self._key, entry).ljust(_HEAD) + seal(self._key, details)
        return await self._files.write(_entry_path(entry.index), data, once=True)

    async def show(self, index: int, beacon: Beacon) -> None:
        assert self._key
        await self._files.write(_beacon_path(index, beacon.host.id), seal(self._key, beacon))

    async def _beacon_paths(self) -> list[tuple[int, str]]:
        found = (_BEACON.fullmatch(name) for name in await self._files.names("live"))
        return [(int(match[1]), f"live/{match[0]}") for match in found if match]

    async def sealed_beacons(self, index: int) -> list[bytes]:
        paths = [path for at, path in await self._beacon_paths() if at == index]
        found = await asyncio.gather(*map(self._files.read, paths[:_MOST_BEACONS]))
        return list(filter(None, found))

    async def beacons(self, index: int) -> list[Beacon]:
        """The newest comes last."""
        beacons = [unseal(self._key, data, Beacon) for data in await self.sealed_beacons(index)]
        return sorted(filter(None, beacons), key=lambda beacon: beacon.time)

    async def withdraw(self, index: int, host: str) -> None:
        await self._files.delete(_beacon_path(index, host))

    async def clear_beacons(self, before: int) -> None:
        old = [path for index, path in await self._beacon_paths() if index < before]
        await asyncio.gather(*map(self._files.delete, old))


def _beacon_path(index: int, host: str) -> str:
    return f"live/{index:09}-{host}"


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
            if not first or (entry.launch and entry.launch == settings.launch):
                say(f"the job has already ended, with status {entry.status}.")
                return entry
        elif found and not (entry and entry.kind == "end"):
            say(f"{log.root} was left by another job. Checking that it is dead.")
            await _refuse_if_live(log, settings, found)
        index, first = found.index if found else -1, False
        await asyncio.sleep(settings.jitter())
        if not await log.head(index + 1):
            await open_job(log, settings, me, index, bool(found and found.trusted))
        found = await log.latest(index)


async def open_job(
    log: RendezvousLog, settings: Settings, me: Host, after: int, trusted: bool
) -> None:
    """Tries to. Another launcher may be first."""
    entry = LogEntry(
        FORMAT, secrets.token_hex(8), after + 1, "open", time.time(), settings.shape, me,
        settings.launch,
    )  # fmt: skip
    members = (await log.details(after)).members if trusted else ()
    await log.append(entry, Details(members))


async def _refuse_if_live(log: RendezvousLog, settings: Settings, found: FoundEntry) -> None:
    before = set(await log.sealed_beacons(found.index))
    for _ in range(round(max(settings.lease, Settings(least=1, most=1).lease) / _LOOK)):
        await asyncio.sleep(_LOOK)
        newer = await log.head(found.index + 1)
        if newer and (newer.trusted or (newer.entry and newer.entry.kind == "end")):
            return
        if newer or set(await log.sealed_beacons(found.index)) - before:
            theirs = found.entry.shape if found.entry else "another release of Muster"
            if theirs == settings.shape:
                difference = "It has another secret. Give every host the same MUSTER_SECRET"
            else:
                difference = f"It runs with {theirs}, and this host with {settings.shape}. Match it"
            raise ValueError(
                f"{log.root} belongs to a job that is running. {difference}, or give this job "
                "a directory of its own."
            )
