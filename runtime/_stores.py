"""Small files in a directory or a bucket that all hosts see, through tensorstore."""

import asyncio
import contextlib
import functools
import os
import pathlib
import re
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from muster.runtime._buckets import s3_settings

_DRIVERS = {"gs": "gcs", "s3": "s3"}
_ANNOTATIONS = re.compile(r" \[[a-z_ ]+=.*", re.DOTALL)

T = TypeVar("T")


def store_root(what: str, directory: str | os.PathLike[str]) -> str:
    """An absolute path or a URL, with no slash at its end."""
    text = os.fspath(directory)
    scheme, is_url, rest = text.partition("://")
    if scheme in _DRIVERS and is_url and rest.strip("/"):
        from etils import epath

        return str(epath.Path(text))
    if is_url or not text.strip() or scheme.startswith(("gs:/", "s3:/")):
        raise ValueError(
            f"{what} must be a path, gs://BUCKET/... or s3://BUCKET/..., but is {text!r}. "
            "Pass a URL as a str or an epath.Path: pathlib drops its second slash."
        )
    path = os.path.abspath(os.path.expanduser(text))
    # Tensorstore reads a backslash as a slash, reserves names of locks, and takes only UTF-8.
    if found := re.search(r"\\|\.__lock(?=/|$)|[\0\ud800-\udfff]", path):
        raise ValueError(
            f"{what} {path!r} has {found[0]!r} in its path, which tensorstore, "
            "the library behind Orbax's format, cannot address. Rename it, or pass a link to it."
        )
    return path


def store_spec(url: str, zonal: bool = False) -> dict[str, Any]:
    scheme, is_url, rest = url.partition("://")
    if not is_url:
        return {"driver": "file", "path": f"{url}/"}
    bucket, _, path = f"{rest}/".partition("/")
    spec = {"driver": _DRIVERS[scheme], "bucket": bucket, "path": path}
    if scheme == "gs":  # Orbax reads the same variable.
        spec["driver"] = os.environ.get("TENSORSTORE_GCS_BACKEND") or (
            "gcs_grpc" if zonal else "gcs"
        )
    if scheme == "s3" and (settings := s3_settings()).endpoint:
        spec |= {"endpoint": settings.endpoint, "aws_region": settings.region}
    return spec


def is_there_after_all(root: str, path: str) -> bool:
    """For a name that a file system has just reported missing.

    An NFS client remembers that for up to a minute, unless it sees that the folder has changed. It
    asks the server about a folder whenever one is opened.
    """
    whole = pathlib.Path(root, path)
    with contextlib.suppress(OSError):
        for folder in whole.parents[: path.count("/") + 2][::-1]:
            with contextlib.suppress(PermissionError):
                os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    return os.path.exists(whole)


class StoreRequest(Generic[T]):
    """One that is on its way. Call `result`, or await it. Tensorstore's errors are `ValueError`."""

    def __init__(self, future: Any, timeout: float, convert: Callable[[Any], T]) -> None:
        self._future, self._timeout, self._convert = future, timeout, convert

    def result(self) -> T:
        try:
            return self._convert(self._future.result(timeout=self._timeout))
        except TimeoutError:
            self._future.cancel()
            raise TimeoutError(f"no answer within {self._timeout:g} s") from None

    def __await__(self) -> Generator[Any, None, T]:
        return self._convert((yield from asyncio.wait_for(self._future, self._timeout).__await__()))


class KeyValueStore:
    def __init__(self, spec: dict[str, Any], timeout: float) -> None:
        import tensorstore  # Here, since a training process that saves nothing does not need it.

        if spec["driver"] == "s3":  # Left to itself, tensorstore does not count on it off AWS.
            spec = spec | {"use_conditional_write": True}
        self._timeout = timeout
        self._store: Any = StoreRequest(
            tensorstore.KvStore.open(spec), timeout, lambda s: s
        ).result()

    def read(
        self, path: str, part: slice | None = None
    ) -> StoreRequest[tuple[bytes | None, bytes]]:
        """Gives the content, and a version to pass to `write`."""

        def convert(found: Any) -> tuple[bytes | None, bytes]:
            return bytes(found.value) if found.state == "value" else None, found.stamp.generation

        return StoreRequest(self._store.read(path, byte_range=part), self._timeout, convert)

    def write(
        self, path: str, data: bytes | None, version: bytes | None = None
    ) -> StoreRequest[bool]:
        """Atomic and durable. None deletes. Gives False unless the file still has `version`."""
        future = self._store.write(path, data, if_equal=version)
        return StoreRequest(future, self._timeout, lambda stamp: bool(stamp.generation))

    def keys(self, directory: str) -> StoreRequest[list[str]]:
        """Gives the paths of all files below a directory, relative to it and in order."""

        def convert(keys: list[bytes]) -> list[str]:
            return sorted(key.decode(errors="replace") for key in keys)

        future = (self._store / f"{directory.rstrip('/')}/").list()
        return StoreRequest(future, self._timeout, convert)


@functools.cache
def absent_version() -> bytes:
    """The version of a file that does not exist."""
    return KeyValueStore({"driver": "memory"}, 60).read("absent").result()[1]


def describe_store_error(error: BaseException) -> str:
    """Without the pages of details that tensorstore appends."""
    return _ANNOTATIONS.sub("", str(error)) or type(error).__name__
