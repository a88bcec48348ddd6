"""The places from which a save's bundles can be read: own slots, and those of a peer."""

import collections
import contextlib
import fcntl
import os
import pathlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import msgspec

from muster.checkpointing import _base, _model, _reading
from muster.checkpointing._base import Damage, Unreachable
from muster.checkpointing._local import _files, _transport
from muster.checkpointing._local._files import DataFile
from muster.checkpointing._local._tier import Copy, LocalTier, Place
from muster.checkpointing._local._transport import Reply
from muster.checkpointing._model import Description, Header, Inventory, Piece, Shape


class _Request(msgspec.Struct):
    """What one process asks of another's slots. It names a save and a bundle, never a path."""

    ask: Literal["header", "describe", "read", "spans"]
    save: str
    bundle: int = 0
    spans: Sequence[tuple[int, int]] = ()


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
        return _model.block_shape(piece)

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

    def answer(self, message: dict[str, Any]) -> Reply:
        """Serves a `Peer`."""
        request = msgspec.convert(message, _Request)
        if request.ask == "header":
            header = self._slots.manifest(request.save).encode("metadata")
            return Reply(str(self._slots.path), header)
        copy = self._slots.find(request.save, request.bundle)
        if request.ask == "describe":
            return Reply(copy.name, _base.encode_record(copy.extent.description))
        places = _places(copy, request.spans)
        data = (file.memory[offset : offset + size] for file, offset, size in places)
        checksum = _checksum(data) if request.ask == "spans" else b""
        with contextlib.ExitStack() as stack:
            descriptors = self._open_all(places, stack)
            spans = [(descriptors[file], offset, size) for file, offset, size in places]
            return Reply(_name(copy, places), checksum, spans, stack.pop_all().close)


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

    _transport.fill_buffers(read_on, buffers)


def _checksum(parts: Iterable[memoryview]) -> bytes:
    total = _base.checksummer()
    for part in parts:
        total.update(part)
    return bytes(total.digest())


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


class Peer:
    def __init__(self, client: Callable[[], _transport.Client], tier: str) -> None:
        """`client` is called only once the peer is needed, since it may have to look it up."""
        self._client, self.tier = client, tier

    @property
    def client(self) -> _transport.Client:
        return self._client()

    def header(self, save: str) -> Header:
        return self.client.fetch(_Request("header", save), Header)

    def describe(self, save: str, bundle: int) -> Description:
        return self.client.fetch(_Request("describe", save, bundle), Description)

    def block_shape(self, bundle: int, piece: Piece) -> Shape:
        return _model.block_shape(piece)

    def read(
        self, save: str, bundle: int, pieces: Sequence[Piece], buffers: list[memoryview]
    ) -> str:
        spans = [(offset, size) for offset, size, _ in _reading.adjacent(pieces)]
        return self.client.stream(_Request("read", save, bundle, spans), buffers)

    def read_spans(
        self, save: str, bundle: int, spans: list[tuple[int, int]], buffers: list[memoryview]
    ) -> None:
        """Parts of pieces have no checksums of their own, so the peer takes one for the way."""
        checksum, request = bytearray(8), _Request("spans", save, bundle, spans)
        name = self.client.stream(request, [memoryview(checksum), *buffers])
        if _checksum(buffers) != checksum:
            raise Damage(f"bytes of {name} have changed on their way")


def drop_damaged(slots: LocalTier, inventory: Inventory) -> list[str]:
    """Takes the bundles with a wrong checksum out of `inventory`, and returns the problems."""
    problems = set()
    for holding in inventory.holdings:
        findings = _reading.audit(OwnSlots(slots), holding.save.id, holding.bundles, lambda _: None)
        holding.bundles = sorted(set(holding.bundles) - {f.bundle for f in findings})
        problems |= {finding.problem for finding in findings}
    return sorted(problems)
