"""Small files and directories in the persistent tier, on a file system or an object store."""

import contextlib
import os
import posixpath
import re
import shutil
from collections.abc import Iterator
from typing import Any

import fsspec
import tensorstore as ts
from etils import epath

from muster.checkpointing._errors import Damage, Unreachable

_DRIVERS = {"gs": "gcs", "s3": "s3"}
# What tensorstore says when it has reached the data, and found it absent or undecodable. It has
# only ValueError, and gives a bad request the same code as bad data.
_PROVEN = re.compile(r"^(NOT_FOUND|DATA_LOSS|OUT_OF_RANGE)|Error decoding|(?i:zstd)|; at byte \d")
_SYSTEM_ERROR = re.compile(r"os_error_code='(?!2')")  # Any but ENOENT.
_ANNOTATIONS = re.compile(r" \[[a-z_ ]+=.*", re.DOTALL)


def normalise(directory: str | os.PathLike[str]) -> str:
    text = os.fspath(directory)
    scheme, is_url, rest = text.partition("://")
    if scheme in _DRIVERS and is_url and rest.strip("/"):
        return str(epath.Path(text))
    if is_url or not text.strip() or scheme.startswith(("gs:/", "s3:/")):
        raise ValueError(
            "The persistent directory must be a path, gs://BUCKET/... or s3://BUCKET/..., but is "
            f"{text!r}. Pass a URL as a str or an epath.Path: pathlib drops its second slash."
        )
    return os.path.abspath(os.path.expanduser(text))


class Store:
    """Paths are relative to the root. Data goes through tensorstore, as Orbax's does."""

    def __init__(self, root: str, timeout: float) -> None:
        self.root, self.timeout = root, min(timeout, 1e9)
        self.is_remote = "://" in root

    def url(self, path: str) -> str:
        return posixpath.join(self.root, path).rstrip("/")

    def spec(self, directory: str) -> dict[str, Any]:
        if not self.is_remote:
            return {"driver": "file", "path": f"{self.url(directory)}/"}
        scheme, _, rest = self.url(directory).partition("://")
        bucket, _, path = f"{rest}/".partition("/")
        spec = {"driver": _DRIVERS[scheme], "bucket": bucket, "path": path}
        if scheme == "s3" and (endpoint := os.environ.get("AWS_ENDPOINT_URL")):
            spec["endpoint"] = endpoint
        return spec

    @contextlib.contextmanager
    def errors(self, path: str) -> Iterator[None]:
        try:
            yield
        except (Damage, Unreachable):
            raise
        except Exception as error:
            text = _ANNOTATIONS.sub("", str(error)) or type(error).__name__
            said = re.sub(r'"[^"]*"', "", text)  # Without the paths, which are the user's text.
            proven = _PROVEN.search(said) and not _SYSTEM_ERROR.search(str(error))
            raise (Damage if proven else Unreachable)(f"{self.url(path)}: {text}") from error

    def wait(self, future: Any) -> Any:
        try:
            return future.result(timeout=self.timeout)
        except TimeoutError:
            future.cancel()
            raise TimeoutError(f"no answer within {self.timeout:g} s") from None

    def _files(self) -> Any:
        return self.wait(ts.KvStore.open(self.spec("")))

    def read(self, path: str, part: slice | None = None) -> bytes | None:
        with self.errors(path):
            result = self.wait(self._files().read(path, byte_range=part))
        return bytes(result.value) if result.state == "value" else None

    def files(self, path: str) -> set[str]:
        """Everything below a directory."""
        filesystem, root = self._filesystem()
        prefix = posixpath.join(root, path, "")
        with self.errors(path):
            names = filesystem.find(prefix, timeout=self.timeout)
        return {name.removeprefix(prefix) for name in names if name.startswith(prefix)}

    def size(self, path: str) -> int:
        with self.errors(path):
            return int(self._filesystem()[0].du(self.url(path)))

    def write(self, path: str, data: bytes) -> None:
        """Atomic and durable."""
        with self.errors(path):
            self.wait(self._files().write(path, data))

    def _filesystem(self) -> Any:
        """The fsspec file system, and the root as it spells it."""
        # Not epath: its listings are cached, and so would miss what tensorstore has written.
        return fsspec.core.url_to_fs(self.root, use_listings_cache=False)

    def directories(self, path: str = "") -> list[str]:
        with self.errors(path):
            try:
                if not self.is_remote:
                    return sorted(e.name for e in os.scandir(self.url(path)) if e.is_dir())
                entries = self._filesystem()[0].ls(
                    self.url(path), detail=True, timeout=self.timeout
                )
            except FileNotFoundError:
                return []
        names = (entry["name"].rstrip("/") for entry in entries if entry["type"] == "directory")
        return sorted(posixpath.basename(name) for name in names)

    def delete_file(self, path: str) -> None:
        with self.errors(path):
            self.wait(self._files().write(path, None))

    def delete(self, path: str) -> None:
        with self.errors(path):
            if self.is_remote:
                files = self._files()
                for future in [files.write(f"{path}/{name}", None) for name in self.files(path)]:
                    self.wait(future)
            elif os.path.islink(self.url(path)):
                os.unlink(self.url(path))
            elif os.path.exists(self.url(path)):
                shutil.rmtree(self.url(path))

    def rename(self, old: str, new: str) -> None:
        """On a file system only."""
        with self.errors(old):
            os.rename(self.url(old), self.url(new))
            parent = os.open(self.root, os.O_RDONLY)
            try:
                os.fsync(parent)
            finally:
                os.close(parent)
