"""How one process reads the slots of another: the request, its answer, and the asking side."""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from muster.checkpointing import _base, _layout, _reading
from muster.checkpointing._base import Damage
from muster.checkpointing._layout import Box, Description, Header, Piece, Shape
from muster.checkpointing._local import LocalTier, OwnSlots
from muster.checkpointing._peers._transport import Client, Reply


class _Part(NamedTuple):
    """A box of a piece. Both are in bytes, with an item's own as the last axis."""

    number: int
    offset: int
    shape: Shape
    box: Box


class _SlotRequest(msgspec.Struct):
    """What one process asks of another's slots. It names a save and a bundle, never a path."""

    ask: Literal["header", "describe", "read", "spans", "parts"]
    save: str
    bundle: int = 0
    spans: Sequence[tuple[int, int]] = ()
    parts: Sequence[_Part] = ()


def answer(tier: LocalTier, message: dict[str, Any]) -> Reply:
    """Serves a `Peer`."""
    request = msgspec.convert(message, _SlotRequest)
    if request.ask == "header":
        return Reply(str(tier.path), tier.manifest(request.save).encode("metadata"))
    if request.ask == "describe":
        copy = tier.find(request.save, request.bundle)
        return Reply(copy.name, _base.encode_record(copy.extent.description))
    if request.ask == "parts":
        return _cut_out(tier, request)
    with contextlib.ExitStack() as stack:
        wanted = request.save, request.bundle, request.spans
        name, places, descriptors = OwnSlots(tier).open_spans(*wanted, stack)
        data = (file.memory[offset : offset + size] for file, offset, size in places)
        checksum = _checksum(data) if request.ask == "spans" else b""
        spans = [(descriptors[file], offset, size) for file, offset, size in places]
        return Reply(name, checksum, spans, stack.pop_all().close)


def _cut_out(tier: LocalTier, request: _SlotRequest) -> Reply:
    """A checksum covers a whole piece, so the holder checks it, once for all who ask."""
    copy = tier.find(request.save, request.bundle)
    sizes = [math.prod(_layout.box_shape(part.box)) for part in request.parts]
    reply, start = bytearray(8 + sum(sizes)), 8
    for (number, offset, shape, box), size in zip(request.parts, sizes, strict=True):
        whole = tier.verified(request.save, request.bundle, number, offset, math.prod(shape))
        part = np.ndarray(shape, np.uint8, whole)[_layout.box_slices(box)]
        np.ndarray(part.shape, np.uint8, reply, start)[...] = part
        start += size
    reply[:8] = _checksum([memoryview(reply)[8:]])
    return Reply(copy.name, reply)


class Peer:
    def __init__(self, client: Callable[[], Client], tier: str) -> None:
        """`client` is called only once the peer is needed, since it may have to look it up."""
        self._client, self.tier = client, tier

    @property
    def client(self) -> Client:
        return self._client()

    def header(self, save: str) -> Header:
        return self.client.fetch(_SlotRequest("header", save), Header)

    def describe(self, save: str, bundle: int) -> Description:
        return self.client.fetch(_SlotRequest("describe", save, bundle), Description)

    def block_shape(self, bundle: int, piece: Piece) -> Shape:
        return _layout.block_shape(piece)

    def read(
        self, save: str, bundle: int, pieces: Sequence[Piece], buffers: list[memoryview]
    ) -> str:
        spans = [(offset, size) for offset, size, _ in _reading.adjacent(pieces)]
        return self.client.stream(_SlotRequest("read", save, bundle, spans), buffers)

    def read_spans(
        self, save: str, bundle: int, spans: list[tuple[int, int]], buffers: list[memoryview]
    ) -> None:
        self._stream_checked(_SlotRequest("spans", save, bundle, spans), buffers)

    def read_parts(
        self, save: str, bundle: int, parts: Sequence[tuple[Piece, Box]], buffers: list[memoryview]
    ) -> None:
        request = _SlotRequest("parts", save, bundle, parts=[_part(*pair) for pair in parts])
        self._stream_checked(request, buffers)

    def _stream_checked(self, request: _SlotRequest, buffers: list[memoryview]) -> None:
        """Parts of pieces have no checksums of their own, so the peer takes one for the way."""
        checksum = bytearray(8)
        name = self.client.stream(request, [memoryview(checksum), *buffers])
        if _checksum(buffers) != checksum:
            raise Damage(f"bytes of {name} have changed on their way")


def _part(piece: Piece, box: Box) -> _Part:
    item = _layout.dtype_from(piece.dtype).itemsize
    within = [(part.start, part.stop) for part in _layout.box_slices(box, piece.box)[: len(box)]]
    shape = *_layout.box_shape(piece.box), item
    return _Part(piece.number, piece.offset, shape, (*within, (0, item)))


def _checksum(parts: Iterable[memoryview]) -> bytes:
    total = _base.checksummer()
    for part in parts:
        total.update(part)
    return bytes(total.digest())
