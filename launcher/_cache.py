"""JAX's compilation cache: a private folder on each host, mirrored in the rendezvous directory.

An entry is code, and JAX runs whatever it finds. So JAX never sees the shared directory, whose
files are encrypted and authenticated with the job's secret. See docs/format.md.
"""

import asyncio
import collections
import contextlib
import hmac
import os
import pathlib
import random
import re
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

from muster.launcher._agreement import Cipher, RendezvousFiles
from muster.runtime._internal import is_whole_program

MOST_BYTES, MOST_ENTRIES = 2 << 30, 2048

_PART = 32 << 20  # Bytes in one file, so that no request to the store takes long.
_NAME = re.compile(r"([0-9]{12})-([0-9a-f]{32})-([0-9]{1,12})-([0-9]{1,4})")
_AT_ONCE = 8
# All in seconds.
_TO_PUBLISH = 1.0
_TO_FETCH = 30.0
_TO_LIST, _TO_DOWNLOAD = 2.0, 60.0  # What an attempt waits for.


class CacheEntry(NamedTuple):
    time: int
    id: str
    size: int

    @property
    def paths(self) -> list[str]:
        parts = range(-(-self.size // _PART))
        return [f"cache/{self.time:012}-{self.id}-{self.size}-{part}" for part in parts]


def surplus(entries: Iterable[CacheEntry]) -> list[CacheEntry]:
    """Of too many entries the smallest go, since they compile fastest. Of too large, the oldest."""
    ranked = sorted(entries, key=lambda entry: (entry.size, entry.time), reverse=True)
    dropped, room = ranked[MOST_ENTRIES:], MOST_BYTES
    for entry in sorted(ranked[:MOST_ENTRIES], reverse=True):
        if entry.size > room:
            dropped.append(entry)
        else:
            room -= entry.size
    return dropped


class CompilationCache:
    """Whatever fails here costs a compile and nothing else."""

    def __init__(
        self,
        folder: pathlib.Path,
        shared: RendezvousFiles | None,
        secret: bytes,
        say: Callable[[str], None],
    ) -> None:
        self._folder, self._shared, self._secret, self._say = folder, shared, secret, say
        self._cipher = Cipher(secret, b"compilation cache")
        self._whole: set[str] = set()  # The local files that need no more looking at.
        self._seen: dict[str, int] = {}  # The sizes of the others, at the last look.
        self._useless: set[CacheEntry] = set()  # Damaged, or made with another secret.
        self._lock, self._tasks = asyncio.Lock(), set[asyncio.Task[None]]()
        self._has_failed = False

    def _id(self, name: str) -> str:
        return hmac.new(self._secret, b"program " + os.fsencode(name), "sha256").hexdigest()[:32]

    async def serve(self, hosts: int) -> None:
        """All hosts together list the shared directory 20 times a second at most."""
        due = 0.0
        while True:
            await self._guarded(self._publish(is_idle=False))
            if self._shared and time.monotonic() >= due:
                due = time.monotonic() + max(_TO_FETCH, hosts / 20) * random.uniform(1, 1.5)
                await self._guarded(self._fetch(asyncio.Event()))
            await asyncio.sleep(_TO_PUBLISH)

    async def prepare(self) -> None:
        """Before an attempt, while no process is writing."""
        listed = asyncio.Event()
        with contextlib.suppress(OSError):
            await asyncio.to_thread(self._new_files, is_idle=True)
        if self._shared:
            self._tasks.add(task := asyncio.create_task(self._guarded(self._fetch(listed))))
            task.add_done_callback(self._tasks.discard)
            task.add_done_callback(lambda _: listed.set())
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(listed.wait(), _TO_LIST)
                await asyncio.wait([task], timeout=_TO_DOWNLOAD)

    async def finish(self) -> None:
        """For later launches."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._guarded(self._publish(is_idle=True)), _TO_DOWNLOAD)

    async def _guarded(self, work: Awaitable[None]) -> None:
        try:
            await work
        except OSError as error:
            if not self._has_failed:
                self._say(f"cannot share the compilation cache, for now: {error}")
            self._has_failed = True

    def _new_files(self, is_idle: bool) -> dict[str, bytes]:
        """Those that JAX has finished writing. If it is idle, the rest are damaged, and go."""
        found = {}
        sizes = {
            p.name: p.stat().st_size
            for p in self._folder.glob("*-cache")
            if p.name not in self._whole
        }
        for name, size in sizes.items():
            if is_idle or self._seen.get(name) == size:
                if is_whole_program(data := (self._folder / name).read_bytes()):
                    found[name] = data
                elif is_idle:
                    (self._folder / name).unlink(missing_ok=True)
        self._seen = sizes
        return found

    async def _publish(self, is_idle: bool) -> None:
        if not (found := await asyncio.to_thread(self._new_files, is_idle)):
            return
        if shared := self._shared:
            entries = await self._list(shared)
            known = {e.id for e, whole in entries.items() if whole and e not in self._useless}
            for name, data in found.items():
                if self._id(name) not in known and len(data) < MOST_BYTES:
                    entries[await self._store(shared, name, data)] = True
            for path in (path for entry in surplus(entries) for path in entry.paths):
                await shared.delete(path)
        self._whole |= found.keys()
        await asyncio.to_thread(self._trim)

    async def _store(self, shared: RendezvousFiles, name: str, data: bytes) -> CacheEntry:
        data = os.fsencode(name) + b"\0" + data
        entry = CacheEntry(int(time.time()), self._id(name), len(data))
        for part, path in enumerate(entry.paths):
            plain = data[part * _PART : (part + 1) * _PART]
            await shared.write(path, await asyncio.to_thread(self._cipher.encrypt, plain, path))
        return entry

    def _trim(self) -> None:
        found = {path.name: path.stat() for path in self._folder.glob("*-cache")}
        for entry in surplus(
            CacheEntry(s.st_mtime_ns, name, s.st_size) for name, s in found.items()
        ):
            (self._folder / entry.id).unlink(missing_ok=True)
            self._whole.discard(entry.id)

    async def _list(self, shared: RendezvousFiles) -> dict[CacheEntry, bool]:
        """Each entry, and whether all its parts are there."""
        matches = filter(None, map(_NAME.fullmatch, await shared.names("cache")))
        counts = collections.Counter(CacheEntry(int(m[1]), m[2], int(m[3])) for m in matches)
        return {e: count == len(e.paths) for e, count in counts.items() if e.size <= MOST_BYTES}

    async def _fetch(self, listed: asyncio.Event) -> None:
        shared = self._shared
        assert shared
        entries = await self._list(shared)
        listed.set()
        async with self._lock:
            unwanted = self._useless.union(surplus(entries))
            here = {self._id(path.name) for path in self._folder.glob("*-cache")}
            wanted = [e for e, whole in entries.items() if whole and e not in unwanted]
            wanted = sorted((e for e in wanted if e.id not in here), reverse=True)
            for start in range(0, len(wanted), _AT_ONCE):
                batch = wanted[start : start + _AT_ONCE]
                await asyncio.gather(*(self._download(shared, entry) for entry in batch))
            if wanted:
                await asyncio.to_thread(self._trim)

    async def _download(self, shared: RendezvousFiles, entry: CacheEntry) -> None:
        parts = []
        for path in entry.paths:
            sealed = await shared.read(path) or b""
            if not (part := await asyncio.to_thread(self._cipher.decrypt, sealed, path)):
                return self._useless.add(entry)
            parts.append(part)
        name, _, data = b"".join(parts).partition(b"\0")
        scratch = self._folder / entry.id
        await asyncio.to_thread(scratch.write_bytes, data)
        self._whole.add(os.fsdecode(name))
        scratch.rename(self._folder / os.fsdecode(name))
