"""The rendezvous directory, on a file system, in a bucket, or in a lone launcher's memory."""

import asyncio
import contextlib
import os
import pathlib
import re
import secrets
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from muster.runtime import _internal as _runtime
from muster.runtime._internal import KeyValueStore

_PATIENCE = 20.0
_LASTING = re.compile("^(PERMISSION_DENIED|INVALID_ARGUMENT|NOT_FOUND)|Not a directory|botocore")
_SECRET = "private/secret"

T = TypeVar("T")


class RendezvousError(OSError):
    pass


class Outage(RendezvousError):
    """It may pass."""


class RendezvousFiles(Protocol):
    """Every method raises `RendezvousError` if the store fails."""

    root: str

    async def read(self, path: str, length: int | None = None) -> bytes | None: ...

    async def write(self, path: str, data: bytes, *, once: bool = False) -> bool:
        """With `once`, it writes nothing and returns False if the file exists."""

    async def names(self, directory: str) -> list[str]: ...

    async def delete(self, path: str) -> None: ...


class StoredFiles:
    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.root = _runtime.store_root("The rendezvous directory", directory)
        self._store: KeyValueStore | None = None

    def _open(self) -> KeyValueStore:
        is_zonal = False
        with contextlib.suppress(ImportError):  # Any other bucket needs no gcsfs for this.
            is_zonal = _runtime.layout_of(self.root, _PATIENCE).zonal
        return KeyValueStore(_runtime.store_spec(self.root, is_zonal), _PATIENCE)

    async def _ask(self, request: Callable[[KeyValueStore], Awaitable[T]]) -> T:
        try:
            self._store = self._store or await _in_thread(self._open)
            return await request(self._store)
        except TimeoutError:
            raise Outage(f"{self.root} did not answer within {_PATIENCE:g} s") from None
        except Exception as error:  # Tensorstore raises ValueError, and gcsfs what it likes.
            text = _runtime.describe_store_error(error)
            kind = RendezvousError if _LASTING.search(text) else Outage
            raise kind(f"{self.root}: {text}") from error

    async def _may_be_there(self, path: str) -> bool:
        return "://" not in self.root and await self._ask(
            lambda _: _in_thread(lambda: _runtime.is_there_after_all(self.root, path))
        )

    async def read(self, path: str, length: int | None = None) -> bytes | None:
        part = None if length is None else slice(0, length)
        data, _ = await self._ask(lambda store: store.read(path, part))
        if data is None and await self._may_be_there(path):
            data, _ = await self._ask(lambda store: store.read(path, part))
        return data

    async def write(self, path: str, data: bytes, *, once: bool = False) -> bool:
        version = _runtime.absent_version() if once else None
        return await self._ask(lambda store: store.write(path, data, version))

    async def names(self, directory: str) -> list[str]:
        names = await self._ask(lambda store: store.keys(directory))
        if not names and await self._may_be_there(directory):
            names = await self._ask(lambda store: store.keys(directory))
        return names

    async def delete(self, path: str) -> None:
        await self._ask(lambda store: store.write(path, None))


async def _in_thread(work: Callable[[], T]) -> T:
    return await asyncio.wait_for(asyncio.to_thread(work), _PATIENCE)


class MemoryFiles:
    """For a job on one machine, whose only launcher has nobody to share them with."""

    root = "memory://"

    def __init__(self) -> None:
        self._files: dict[str, bytes] = {}

    async def read(self, path: str, length: int | None = None) -> bytes | None:
        data = self._files.get(path)
        return data and data[:length]

    async def write(self, path: str, data: bytes, *, once: bool = False) -> bool:
        if once and path in self._files:
            return False
        self._files[path] = data
        return True

    async def names(self, directory: str) -> list[str]:
        inside = [path for path in self._files if path.startswith(f"{directory}/")]
        return sorted(path.removeprefix(f"{directory}/") for path in inside)

    async def delete(self, path: str) -> None:
        self._files.pop(path, None)


async def job_secret(files: RendezvousFiles, delay: float) -> bytes:
    """`MUSTER_SECRET`, or else a random one that is kept where only this user can read it."""
    if secret := _runtime.secret():
        return secret
    if isinstance(files, StoredFiles):
        if "://" in files.root:
            raise ValueError(
                f"A job that meets in a bucket needs MUSTER_SECRET, since everyone who can read "
                f"{files.root} could read a secret that is kept there. Give every host the same "
                "value, such as one from `openssl rand -hex 32`."
            )
        _make_private_folder(files)
    while not (stored := await files.read(_SECRET)):
        if stored is not None:
            raise RendezvousError(f"{files.root}/{_SECRET} is empty. Delete it.")
        if not delay:
            await files.write(_SECRET, secrets.token_hex(32).encode(), once=True)
        await asyncio.sleep(delay)
        delay = 0
    return stored


async def keep_secret(files: RendezvousFiles, secret: bytes) -> None:
    """Puts back a secret that came from the directory, over any that a newcomer has made up."""
    if not _runtime.secret() and await files.read(_SECRET) != secret:
        if isinstance(files, StoredFiles):
            _make_private_folder(files)
        await files.write(_SECRET, secret)


def _make_private_folder(files: StoredFiles) -> None:
    folder = pathlib.Path(files.root, _SECRET).parent
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        found = folder.stat()
    except OSError as error:
        raise RendezvousError(str(error)) from error
    if found.st_uid != os.getuid() or found.st_mode & 0o007:
        raise RendezvousError(
            f"{folder} holds the job's secret, so it must be yours and closed to others. "
            "Use another directory, or set MUSTER_SECRET on every host."
        )
