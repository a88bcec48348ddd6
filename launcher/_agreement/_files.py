"""The rendezvous directory, on a file system, in a bucket, or in a lone launcher's memory."""

import asyncio
import os
import pathlib
import secrets
from collections.abc import Awaitable
from typing import Protocol, TypeVar

from muster.runtime import _internal as _runtime

_PATIENCE = 20.0
_SECRET = "private/secret"

T = TypeVar("T")


class RendezvousError(OSError):
    pass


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
        self._store = _runtime.KeyValueStore(_runtime.store_spec(self.root), _PATIENCE)

    async def _wait(self, request: Awaitable[T]) -> T:
        try:
            return await request
        except TimeoutError:
            raise RendezvousError(f"{self.root} did not answer within {_PATIENCE:g} s") from None
        except ValueError as error:  # Tensorstore raises nothing else.
            raise RendezvousError(f"{self.root}: {_runtime.describe_store_error(error)}") from error

    async def read(self, path: str, length: int | None = None) -> bytes | None:
        part = None if length is None else slice(0, length)
        return (await self._wait(self._store.read(path, part)))[0]

    async def write(self, path: str, data: bytes, *, once: bool = False) -> bool:
        version = _runtime.absent_version() if once else None
        return await self._wait(self._store.write(path, data, version))

    async def names(self, directory: str) -> list[str]:
        return await self._wait(self._store.keys(directory))

    async def delete(self, path: str) -> None:
        await self._wait(self._store.write(path, None))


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
