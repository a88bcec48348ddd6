"""A slot: the files in which one process keeps one save. See docs/format.md."""

import contextlib
import fcntl
import mmap
import os
import pathlib
import shutil
import stat
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import msgspec

from muster.checkpointing import _base
from muster.checkpointing._base import Damage
from muster.checkpointing._model import Description, Encoded, SaveInfo, Size, Timeline, UploadMark

State = Literal["json", "pending", "free"]  # The manifest's suffix. A rename changes the state.
STATES: tuple[State, ...] = ("json", "pending", "free")
DATA = ("own", "copies")

T = TypeVar("T")


def open_private(path: pathlib.Path, flags: int) -> int:
    """Opens a regular file, never through a link, and creates it for its owner alone."""
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise Damage(f"{path} is not a regular file")
    return descriptor


def open_for_reading(path: pathlib.Path) -> int:
    try:
        return open_private(path, os.O_RDONLY)
    except FileNotFoundError:
        raise Damage(f"{path} is missing") from None
    except OSError:
        if path.is_symlink():
            raise Damage(f"{path} is a link") from None
        raise


def read_record(path: pathlib.Path, kind: type[T]) -> T:
    with open(open_for_reading(path), "rb") as file:
        _base.check_record_size(os.fstat(file.fileno()).st_size, str(path))
        return _base.decode_record(file.read(), str(path), kind)


def write_then_rename(data: bytes, scratch: pathlib.Path, path: pathlib.Path) -> None:
    with open(open_private(scratch, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as file:
        file.write(data)
    scratch.rename(path)


class DataFile:
    """A file that stays mapped from save to save, because fresh memory is several times slower."""

    def __init__(self, path: pathlib.Path) -> None:
        self.path = path
        self.memory = memoryview(bytearray())
        self._views: tuple[object, list[Any]] = None, []  # The maker, and its arrays.
        self._inode: int | None = None

    def is_ready(self, size: int) -> bool:
        """Whether the mapping has that size, and nobody has deleted or cut the file under it."""
        try:
            found = self.path.lstat()
        except FileNotFoundError:
            return size == 0
        return found.st_ino == self._inode and found.st_size == len(self.memory) == size

    def _is_being_read(self) -> bool:
        """Whether `muster export` or `muster verify` holds a lock on the file."""
        try:
            descriptor = open_private(self.path, os.O_RDWR)
        except (OSError, Damage):
            return False
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(descriptor)
        return False

    def reserve(self, size: int) -> memoryview:
        # Leave the old file to its reader and make a new one, unless the disk is too full for both.
        if size and self._is_being_read() and shutil.disk_usage(self.path).free > 4 * size:
            self.path.unlink()
        if self.is_ready(size):
            return self.memory
        self.release()
        if size == 0 or self.path.is_symlink():
            self.path.unlink(missing_ok=True)
        if size == 0:
            return self.memory
        descriptor = open_private(self.path, os.O_RDWR | os.O_CREAT)
        try:
            os.ftruncate(descriptor, size)
            # Without this, a full disk would show as SIGBUS at the first write.
            os.posix_fallocate(descriptor, 0, size)
            mapping = mmap.mmap(descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
            self.memory, self._inode = memoryview(mapping), os.fstat(descriptor).st_ino
        except OSError as error:
            self.path.unlink()
            raise OSError(
                error.errno, f"{error.strerror} for {size} bytes", str(self.path)
            ) from None
        finally:
            os.close(descriptor)
        return self.memory

    def views(self, size: int, make: Callable[[memoryview], list[Any]]) -> list[Any]:
        """Reserves the file, and returns the arrays that `make` lays over it. They are reused."""
        memory = self.reserve(size)
        if self._views[0] != make:
            self._views = make, make(memory)
        return self._views[1]

    def release(self) -> None:
        self.memory, self._views, self._inode = memoryview(bytearray()), (None, []), None


class Extent(msgspec.Struct):
    """Where a copy of a bundle lies."""

    file: Literal["own", "copies"]
    offset: Size
    size: Size
    description: Description


class Manifest(msgspec.Struct):
    save: SaveInfo
    timeline: Timeline
    metadata: Encoded | None
    table: Any  # JSON bytes if this process made it, else plain values. Few callers need it parsed.
    bundles: dict[int, Extent]
    upload: UploadMark = None

    def encode(self, *names: str) -> bytes:
        """A record of the table and of the named fields, by default all."""
        fields = {n: getattr(self, n) for n in names or self.__struct_fields__ if n != "table"}
        table = self.table if isinstance(self.table, bytes) else _base.dump_json(self.table)
        return _base.encode_record(fields, table=table)


class Slot:
    def __init__(self, stem: pathlib.Path) -> None:
        self.stem = stem
        self.files = {kind: DataFile(self.path(kind)) for kind in DATA}
        self.state: State = "free"
        self.manifest: Manifest | None = None
        self.damage: str | None = None  # Why there is no manifest, if there should be one.

    def path(self, suffix: str) -> pathlib.Path:
        return self.stem.with_suffix(f".{suffix}")

    def load(self) -> None:
        manifest = damage = None
        state: State = next((s for s in STATES if os.path.lexists(self.path(s))), "json")
        if state != "free":
            try:
                manifest = read_record(self.path(state), Manifest)
            except Damage as error:
                damage = str(error)
        # Assign all at once. After an interrupt between them, a good slot could pass for a damaged
        # one, and be pruned.
        self.state, self.manifest, self.damage = state, manifest, damage

    def shortfall(self, extent: Extent) -> str | None:
        """What is wrong with a bundle's file, as far as its size tells."""
        path = self.path(extent.file)
        if extent.size and not os.path.lexists(path):
            return f"{path} is missing"
        if extent.size and path.lstat().st_size < extent.offset + extent.size:
            return f"{path} is truncated"
        return None

    def prepare(self) -> None:
        """Creates the `.free` marker. Data files without any marker count as a lost manifest."""
        self.stem.parent.mkdir(0o700, parents=True, exist_ok=True)
        os.close(open_private(self.path("free"), os.O_WRONLY | os.O_CREAT))

    def write(self, manifest: Manifest) -> None:
        write_then_rename(manifest.encode(), self.path("free"), self.path("pending"))
        self.state = "pending"

    def commit(self) -> None:
        self.path("pending").rename(self.path("json"))
        self.state = "json"

    def rewrite(self, manifest: Manifest) -> None:
        write_then_rename(manifest.encode(), self.path("free"), self.path(self.state))

    def free(self) -> None:
        if self.state != "free" or self.manifest:
            self.prepare()
            # An interrupt may have left `state` behind the files.
            for state in ("pending", "json"):
                self.path(state).unlink(missing_ok=True)
        self.state, self.manifest, self.damage = "free", None, None

    def delete(self) -> None:
        self.free()
        for file in self.files.values():
            file.release()
        for suffix in (*DATA, "free"):
            with contextlib.suppress(FileNotFoundError):
                self.path(suffix).unlink()
