"""The files of a local directory, which may be swapped, cut or removed at any time."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import pathlib
import stat
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from muster.checkpointing import _base
from muster.checkpointing._base import Damage
from muster.checkpointing._layout import NOTHING, PieceOffsets, Spans
from muster.checkpointing._local import _memory

_TRIES = 8
_BITE = 64 << 20  # Processes that share a limit allocate at once, so each looks again after this.
_POPULATE_READ, _POPULATE_WRITE = 22, 23  # For `madvise`, from Linux 5.14.
_libc = ctypes.CDLL(None)

T = TypeVar("T")


def _making(path: pathlib.Path, action: Callable[[], T], creates: bool = True) -> T:
    """Makes the folder of `path` and tries again, since a clean-up can remove it at any time."""
    for _ in range(_TRIES if creates else 0):
        try:
            return action()
        except FileNotFoundError:
            with contextlib.suppress(FileNotFoundError, FileExistsError):
                path.parent.mkdir(0o700, parents=True)
    return action()


def open_private(path: pathlib.Path, flags: int) -> int:
    """Opens a regular file, never through a link, and creates it for its owner alone."""
    flags |= os.O_NOFOLLOW | os.O_NONBLOCK
    descriptor = _making(path, lambda: os.open(path, flags, 0o600), bool(flags & os.O_CREAT))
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


def read_undecoded(path: pathlib.Path) -> bytes:
    with open(open_for_reading(path), "rb") as file:
        _base.check_record_size(os.fstat(file.fileno()).st_size, str(path))
        return file.read()


def read_record(path: pathlib.Path, kind: type[T]) -> T:
    return _base.decode_record(read_undecoded(path), str(path), kind)


def write_then_rename(data: bytes, scratch: pathlib.Path, path: pathlib.Path) -> None:
    def attempt() -> None:
        with open(open_private(scratch, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as file:
            file.write(data)
        scratch.rename(path)

    _making(path, attempt)


class _Descriptor:
    """Stays open for as long as any thread refers to it."""

    def __init__(self, number: int) -> None:
        self.number = number
        weakref.finalize(self, os.close, number).atexit = False  # The last upload may need it.


class DataFile:
    """A file that stays mapped from save to save, because fresh memory is several times slower.

    It has holes wherever no save needs it. It also stays open, so its bytes outlive a clean-up of
    the disk, such as systemd's `RemoveIPC`.
    """

    def __init__(self, path: pathlib.Path) -> None:
        self.path = path
        self._lock = threading.RLock()  # The thread that prepares slots calls `back`.
        self.breaks = 0  # How often it has been found cut or replaced.
        self.release()

    def release(self) -> None:
        with self._lock:
            self.memory = memoryview(bytearray())
            self.backed = NOTHING  # What is known to have pages, and to be mapped.
            self._holes = NOTHING
            self._views: tuple[object, list[Any]] = None, []  # The maker, and its arrays.
            self._inode: int | None = None
            self._held: _Descriptor | None = None

    @property
    def has_vanished(self) -> bool:
        return self._held is not None and not os.path.lexists(self.path)

    def open(self) -> int:
        held = self._held  # Now, since another thread may be putting the file back.
        try:
            return open_for_reading(self.path)
        except Damage:
            if held and not os.fstat(held.number).st_nlink:
                return os.dup(held.number)
            raise

    def put_back(self, needed: Spans) -> None:
        """Makes the file again. It appears whole, since other threads may be reading the save."""
        path, new = self.path, DataFile(self.path)
        flags = os.O_TMPFILE | os.O_RDWR
        held = _Descriptor(_making(path, lambda: os.open(path.parent, flags, 0o600)))
        with self._lock:
            assert self._held
            size = min(len(self.memory), os.fstat(self._held.number).st_size)
            os.ftruncate(held.number, size)
            self.breaks += size < len(self.memory)
            new._map(held)
            new.back(needed)
            for start, stop in new.backed:
                new.memory[start:stop] = self.memory[start:stop]
            own = _Descriptor(os.open("/proc/self/fd", os.O_RDONLY))
            _making(path, lambda: os.link(str(held.number), path, src_dir_fd=own.number))
            self._map(held)

    def _map(self, held: _Descriptor) -> None:
        found = os.fstat(held.number)
        memory = memoryview(mmap.mmap(held.number, 0) if found.st_size else bytearray())
        self.backed = self._holes = NOTHING
        self.memory, self._views, self._inode, self._held = memory, (None, []), found.st_ino, held

    def _is_intact(self) -> bool:
        """Whether nobody has deleted, replaced or cut the file under the mapping."""
        try:
            found = self.path.lstat()
        except FileNotFoundError:
            return False
        return found.st_ino == self._inode and found.st_size == len(self.memory)

    def attach(self) -> int:
        """Maps the file as it is now, and returns its size. That is 0 if it cannot be used."""
        if self._is_intact():
            return len(self.memory)
        with self._lock, contextlib.suppress(OSError, Damage):
            held = _Descriptor(open_private(self.path, os.O_RDWR))
            self.breaks += bool(self._held)
            self._map(held)
            return len(self.memory)
        return 0

    def is_being_read(self) -> bool:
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

    def reserve(self, size: int) -> None:
        """Gives the file that size. It takes no memory until `back`."""
        if self.attach() == size:
            return
        with self._lock:
            self.breaks += not self._is_intact()
            if self.path.is_symlink():
                self.path.unlink()
            held = _Descriptor(open_private(self.path, os.O_RDWR | os.O_CREAT))
            os.ftruncate(held.number, size)
            self._map(held)

    def back(self, spans: Spans) -> None:
        """Allocates and maps pages. Without that, a full disk would show as SIGBUS at a write."""
        with self._lock:
            if not (held := self._held):
                return
            missing = (spans - self.backed) & Spans([0], [len(self.memory)])
            self._holes -= missing
            bites = [(n, min(n + _BITE, end)) for at, end in missing for n in range(at, end, _BITE)]
            # Pages that are mapped for writing spare a fault each, but a disk would write them out.
            is_in_ram = bites and _memory.is_in_ram(os.fstat(held.number).st_dev)
            unchecked, advice = _BITE, _POPULATE_WRITE if is_in_ram else _POPULATE_READ
            for start, stop in bites:
                try:
                    if is_in_ram and (unchecked := unchecked + stop - start) > _BITE:
                        self._mind_limits(held, unchecked := stop - start)
                    os.posix_fallocate(held.number, start, stop - start)
                except OSError as error:
                    text = f"Cannot allocate {missing.size} bytes: {error.strerror}"
                    raise OSError(error.errno, text, str(self.path)) from None
                self._advise(start - start % mmap.PAGESIZE, stop, advice)
            self.backed |= missing

    def _mind_limits(self, held: _Descriptor, size: int) -> None:
        """At a cgroup's limit an allocation does not fail. The kernel kills a process instead."""
        found = os.fstat(held.number)
        size = min(size, max(0, found.st_size - 512 * found.st_blocks))
        for pool in _memory.cgroup_pools() if size else ():
            if pool.left - size < min(pool.limit // 10, 4 * found.st_size):
                raise OSError(errno.ENOSPC, f"{pool.name} would leave the trainer no room")

    def trim(self, needed: Spans) -> None:
        """Gives back the memory of all else."""
        with self._lock:
            holes = Spans([0], [len(self.memory)]) - needed
            if not (new := holes - self._holes) or self.is_being_read():
                return
            self.backed, self._holes = self.backed - holes, holes
            which = new.overlaps(holes.starts, holes.stops)
            for start, stop in Spans(holes.starts[which], holes.stops[which]):
                # A page that the hole shares with needed bytes must stay.
                stop += (
                    -stop % mmap.PAGESIZE if stop == len(self.memory) else -(stop % mmap.PAGESIZE)
                )
                self._advise(start + -start % mmap.PAGESIZE, stop, mmap.MADV_REMOVE)

    def _advise(self, start: int, stop: int, advice: int) -> None:
        """Unlike `mmap.madvise`, it lets go of the GIL. Advice that is refused does no harm."""
        if start < stop:
            address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory)) + start
            _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(stop - start), advice)

    def views(self, homes: PieceOffsets) -> list[Any]:
        """An array at the home of each piece. They are reused."""
        if self._views[0] is not homes:
            places = zip(homes.pieces, homes.offsets.tolist(), strict=True)
            self._views = homes, [piece.view(self.memory, offset) for piece, offset in places]
        return self._views[1]
