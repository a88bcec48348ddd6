"""The slots of a local directory, as a place from which to read a save's bundles."""

import collections
import contextlib
import fcntl
import os
import pathlib
from collections.abc import Callable, Sequence

from muster.checkpointing import _base, _layout, _reading
from muster.checkpointing._base import Damage, Unreachable
from muster.checkpointing._history import Inventory
from muster.checkpointing._layout import Description, Header, Piece, Shape
from muster.checkpointing._local import _files
from muster.checkpointing._local._files import DataFile
from muster.checkpointing._local._tier import Copy, LocalTier, Place

_MOST_BUFFERS = 1024  # IOV_MAX.


class OwnSlots:
    tier = "local"

    def __init__(self, slots: LocalTier) -> None:
        self._slots = slots

    def header(self, save: str) -> Header:
        with _base.parsing(str(self._slots.path)):
            return self._slots.manifest(save).header

    def describe(self, save: str, bundle: int) -> Description:
        return self._find(save, bundle).extent.description

    def _find(self, save: str, bundle: int) -> Copy:
        return self._slots.find(save, bundle)

    def _open(self, file: DataFile) -> int:
        return file.open()

    def _open_all(self, places: list[Place], stack: contextlib.ExitStack) -> dict[DataFile, int]:
        descriptors = {}
        for file in dict.fromkeys(file for file, _, _ in places):
            descriptors[file] = self._open(file)
            stack.callback(os.close, descriptors[file])
        return descriptors

    def block_shape(self, bundle: int, piece: Piece) -> Shape:
        return _layout.block_shape(piece)

    def read(
        self, save: str, bundle: int, pieces: Sequence[Piece], buffers: list[memoryview]
    ) -> str:
        copy = self._find(save, bundle)
        with _base.parsing(f"the manifest of {copy.name}"):
            places = _places(copy, [run[:2] for run in _reading.adjacent(pieces)])
        name = _name(copy, places)
        left = collections.deque(buffers)
        try:
            with contextlib.ExitStack() as stack:
                descriptors = self._open_all(places, stack)
                for file, offset, size in places:
                    _read_at(descriptors[file], offset, _take(left, size))
        except EOFError:
            raise Damage(f"{name} is truncated") from None
        except OSError as error:
            raise Unreachable(f"{name} cannot be read: {error}") from error
        return name

    def open_spans(
        self, save: str, bundle: int, spans: Sequence[tuple[int, int]], stack: contextlib.ExitStack
    ) -> tuple[str, list[Place], dict[DataFile, int]]:
        """For some bytes of a bundle: the name of their files, their places, and descriptors."""
        copy = self._find(save, bundle)
        places = _places(copy, spans)
        return _name(copy, places), places, self._open_all(places, stack)


def _places(copy: Copy, spans: Sequence[tuple[int, int]]) -> list[Place]:
    if not all(0 <= start <= start + size <= copy.extent.size for start, size in spans):
        raise ValueError("the request reaches outside the bundle")
    return [place for span in spans for place in copy.places(*span)]


def _name(copy: Copy, places: list[Place]) -> str:
    return " or ".join(str(file.path) for file in dict.fromkeys(p[0] for p in places)) or copy.name


def _take(buffers: collections.deque[memoryview], size: int) -> list[memoryview]:
    """Removes `size` bytes from the front of `buffers`."""
    taken = []
    while size > 0:
        taken.append(buffers.popleft())
        size -= len(taken[-1])
    if size:
        buffers.appendleft(taken[-1][size:])
        taken[-1] = taken[-1][:size]
    return taken


def _read_at(descriptor: int, offset: int, buffers: list[memoryview]) -> None:
    def read_on(some: list[memoryview]) -> int:
        nonlocal offset
        offset += (count := os.preadv(descriptor, some, offset))
        return count

    fill_buffers(read_on, buffers)


def fill_buffers(read: Callable[[list[memoryview]], int], buffers: list[memoryview]) -> None:
    """Fills `buffers` in order with as few calls as can be, since each gives up the GIL."""
    buffers = [buffer for buffer in buffers if len(buffer)]
    done = 0
    while done < len(buffers):
        count = read(buffers[done : done + _MOST_BUFFERS])
        if count == 0:
            raise EOFError("the data ended early")
        while done < len(buffers) and count >= len(buffers[done]):
            count -= len(buffers[done])
            done += 1
        if count:
            buffers[done] = buffers[done][count:]


class PinnedSlots(OwnSlots):
    """One save in a directory that a live job may be using, for one thread outside that job.

    It locks the save's data files. A job that needs such a file writes to another.
    """

    def __init__(self, slots: LocalTier, save: str, stack: contextlib.ExitStack) -> None:
        super().__init__(slots)
        self._bundles: dict[int, Copy] = {}
        self._descriptors: dict[pathlib.Path, int] = {}
        for slot in slots.holding(save):
            assert slot.manifest
            for bundle, extent in slot.manifest.bundles.items():
                if not (copy := Copy(slots, slot, extent)).shortfall:
                    self._bundles.setdefault(bundle, copy)
        for path in {file.path for copy in self._bundles.values() for file in copy.files.values()}:
            with contextlib.suppress(Damage, OSError):  # `read` reports the problem later.
                self._descriptors[path] = descriptor = _files.open_for_reading(path)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def _find(self, save: str, bundle: int) -> Copy:
        return self._bundles.get(bundle) or super()._find(save, bundle)

    def _open(self, file: DataFile) -> int:
        pinned = self._descriptors.get(file.path)
        return file.open() if pinned is None else os.dup(pinned)


def drop_damaged(slots: LocalTier, inventory: Inventory) -> list[str]:
    """Takes the bundles with a wrong checksum out of `inventory`, and returns the problems."""
    problems = set()
    for holding in inventory.holdings:
        findings = _reading.audit(OwnSlots(slots), holding.save.id, holding.bundles, lambda _: None)
        holding.bundles = sorted(set(holding.bundles) - {f.bundle for f in findings})
        problems |= {finding.problem for finding in findings}
    return sorted(problems)
