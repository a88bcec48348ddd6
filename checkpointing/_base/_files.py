"""Small files and directories in the persistent tier, on a file system or an object store."""

import concurrent.futures
import contextlib
import errno
import functools
import os
import posixpath
import re
import shutil
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import fsspec
import fsspec.asyn
from absl import logging

from muster.checkpointing._base import _gcs
from muster.checkpointing._base._errors import CheckpointError, Conflict, Damage, Unreachable
from muster.runtime import _internal as _runtime

T = TypeVar("T")

ABSENT = _runtime.absent_version()

# What tensorstore says when it has reached the data, and found it absent or undecodable. It raises
# only ValueError, and gives a bad request the same code as bad data. A test pins these texts.
_PROVEN = re.compile(r"^(NOT_FOUND|DATA_LOSS|OUT_OF_RANGE)|Error decoding|(?i:zstd)|; at byte \d")
_SYSTEM_ERROR = re.compile(r"os_error_code='(?!2')")  # Any but ENOENT.


def store_root(directory: str | os.PathLike[str]) -> str:
    return _runtime.store_root("The persistent directory", directory)


class _ExecutorForExit(concurrent.futures.ThreadPoolExecutor):
    """Runs a task in the caller's thread once Python's own executors refuse work, at its exit."""

    def submit(self, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().submit(task, *args, **kwargs)
        except RuntimeError:
            future: concurrent.futures.Future[Any] = concurrent.futures.Future()
            future.set_result(task(*args, **kwargs))
            return future


@functools.cache
def _keep_fsspec_working_at_exit() -> None:
    """Its event loop looks host names up in an executor, and the last upload needs them."""
    fsspec.asyn.get_loop().set_default_executor(_ExecutorForExit())


class Store:
    """Paths are relative to the root. Data goes through tensorstore, as Orbax's does."""

    def __init__(self, root: str, timeout: float) -> None:
        self.root, self.timeout = root, min(timeout, 1e9)
        self.is_remote = "://" in root
        self._opened: _runtime.KeyValueStore | None = None
        if self.is_remote:
            _keep_fsspec_working_at_exit()

    def url(self, path: str) -> str:
        return posixpath.join(self.root, path).rstrip("/")

    def spec(self, directory: str) -> dict[str, Any]:
        return _runtime.store_spec(self.url(directory), self.layout.zonal)

    @functools.cached_property
    def layout(self) -> _runtime.BucketLayout:
        return _runtime.layout_of(self.root, self.timeout)

    def remove_empty_folders(self, path: str) -> None:
        """In a hierarchical bucket, they would pile up and slow every listing down."""
        if self.layout.hierarchical:
            _, _, bucket, key = self.url(path).split("/", 3)
            try:
                _gcs.remove_empty_folders(self._filesystem(), bucket, key, self.timeout)
            except Exception as error:  # Such as a grant for objects only. No step depends on it.
                logging.log_first_n(logging.WARNING, "Cannot remove empty folders: %s", 1, error)

    @contextlib.contextmanager
    def errors(self, path: str) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:
            text = _runtime.describe_store_error(error)
            said = re.sub(r'"[^"]*"', "", text)  # Without the paths, which are the user's text.
            proven = _PROVEN.search(said) and not _SYSTEM_ERROR.search(str(error))
            raise (Damage if proven else Unreachable)(f"{self.url(path)}: {text}") from error

    @contextlib.contextmanager
    def changing(self, path: str) -> Iterator[str]:
        """Like `errors`, for a change on a file system that another job can forestall."""
        with self.errors(path):
            try:
                yield self.url(path)
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ESTALE, errno.EEXIST, errno.ENOTEMPTY):
                    raise Conflict(f"{self.url(path)} has just changed: {error}") from error
                raise

    def wait(self, future: Any) -> Any:
        """For any of tensorstore's futures."""
        return _runtime.StoreRequest(future, self.timeout, lambda result: result).result()

    def _kvstore(self) -> _runtime.KeyValueStore:
        self._opened = self._opened or _runtime.KeyValueStore(self.spec(""), self.timeout)
        return self._opened

    def _looking(self, path: str, look: Callable[[], T], is_found: Callable[[T], Any] = bool) -> T:
        with self.errors(path):
            found = look()
            if is_found(found) or self.is_remote:
                return found
            return look() if _runtime.is_there_after_all(self.root, path) else found

    def read(self, path: str, part: slice | None = None) -> bytes | None:
        return self.read_with_version(path, part)[0]

    def read_with_version(self, path: str, part: slice | None = None) -> tuple[bytes | None, bytes]:
        """The content, and a version to pass to `write`."""
        return self._looking(
            path, lambda: self._kvstore().read(path, part).result(), lambda r: r[0] is not None
        )

    def files(self, path: str) -> dict[str, Any]:
        """Everything below a directory. In an object store, each has a stamp for `delete_if`."""
        prefix = f"{self.url(path).partition('://')[2] if self.is_remote else self.url(path)}/"
        with self.errors(path):
            found = self._filesystem().find(prefix, detail=True, timeout=self.timeout)
        return {
            name.removeprefix(prefix): details.get("generation") or details.get("ETag")
            for name, details in found.items()
            if name.startswith(prefix) and name != prefix
        }

    def size(self, path: str) -> int:
        with self.errors(path):
            return int(self._filesystem().du(self.url(path)))

    def write(self, path: str, data: bytes, version: bytes | None = None) -> None:
        """Atomic and durable. With `version`, raises `Conflict` unless the file still has it."""
        with self.errors(path):
            is_written = self._kvstore().write(path, data, version).result()
        if not is_written:
            raise Conflict(f"another job has just written {self.url(path)}")

    def _filesystem(self) -> Any:
        # Not epath: its listings are cached, and so would miss what tensorstore has written. And
        # not by URL, in which fsspec takes "::" for a chain of file systems.
        protocol = self.root.partition("://")[0] if self.is_remote else "file"
        options: dict[str, Any] = {}
        if protocol == "s3":
            region, endpoint = _runtime.s3_settings()
            options = {"endpoint_url": endpoint, "client_kwargs": {"region_name": region}}
        return fsspec.filesystem(protocol, use_listings_cache=False, **options)

    def entries(self, path: str = "") -> dict[str, bool]:
        """The names in a directory, in order, and whether each is a directory too."""
        return self._looking(path, lambda: self._entries(path))

    def _entries(self, path: str) -> dict[str, bool]:
        try:
            if not self.is_remote:
                return dict(sorted((e.name, e.is_dir()) for e in os.scandir(self.url(path))))
            found = self._filesystem().ls(self.url(path), detail=True, timeout=self.timeout)
        except FileNotFoundError:
            return {}
        names = ((entry["name"].rstrip("/"), entry["type"] == "directory") for entry in found)
        return dict(sorted((posixpath.basename(name), is_folder) for name, is_folder in names))

    def directories(self, path: str = "") -> list[str]:
        return [name for name, is_folder in self.entries(path).items() if is_folder]

    def keys(self, path: str) -> list[str]:
        """The files below a directory, in one request."""
        return self._looking(path, lambda: self._kvstore().keys(path).result())

    def remove(self, path: str) -> None:
        """Deletes one file, if it exists."""
        with self.errors(path):
            self._kvstore().write(path, None).result()

    def copy(self, old: str, new: str) -> None:
        """Copies one object within an object store."""
        with self.errors(old):
            if not self.layout.zonal:
                self._filesystem().cp_file(self.url(old), self.url(new), timeout=self.timeout)
            elif (data := self.read(old)) is None:
                raise FileNotFoundError(self.url(old))
            else:
                self.write(new, data)

    def delete_if(self, path: str, stamp: str) -> None:
        """Deletes an object, or raises `Conflict` if it has changed since `files` listed it."""
        # Not through tensorstore, which on S3 checks in one request and deletes in another.
        scheme, _, rest = self.url(path).partition("://")
        bucket, _, key = rest.partition("/")
        filesystem = self._filesystem()
        with self.errors(path), contextlib.suppress(FileNotFoundError):
            try:
                if scheme == "s3":
                    condition = {"Bucket": bucket, "Key": key, "IfMatch": stamp}
                    filesystem.call_s3("delete_object", timeout=self.timeout, **condition)
                else:
                    request = "DELETE", "b/{}/o/{}", bucket, key
                    filesystem.call(*request, ifGenerationMatch=stamp, timeout=self.timeout)
            except OSError as error:
                folder, name = posixpath.split(path)
                if self.files(folder).get(name) not in (stamp, None):
                    raise Conflict(f"another job has just written {self.url(path)}") from error
                raise

    def delete(self, path: str) -> None:
        """Deletes a directory, whoever wrote it."""
        with self.errors(path):
            if self.is_remote:
                kvstore = self._kvstore()
                for request in [kvstore.write(f"{path}/{name}", None) for name in self.files(path)]:
                    request.result()
                self.remove_empty_folders(path)
            elif os.path.islink(self.url(path)) or os.path.isfile(self.url(path)):
                os.unlink(self.url(path))
            elif os.path.exists(self.url(path)):
                shutil.rmtree(self.url(path))

    def rename(self, old: str, new: str) -> None:
        """On a file system only."""
        with self.changing(old) as path:
            try:
                os.rename(path, self.url(new))
            except OSError as error:
                if error.errno != errno.EMFILE:
                    raise
                raise CheckpointError(
                    f"{self.root} cannot rename a folder, which is how gcsfuse answers for a flat "
                    "bucket. Pass the bucket's gs:// URL in place of the mount"
                ) from error
            parent = os.open(os.path.dirname(self.url(new)), os.O_RDONLY)
            try:
                os.fsync(parent)
            finally:
                os.close(parent)
