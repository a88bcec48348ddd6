"""How one process reads the slots of another: the request, its answer, and the asking side."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import msgspec

from muster.checkpointing import _base, _layout, _reading
from muster.checkpointing._base import Damage
from muster.checkpointing._layout import Description, Header, Piece, Shape
from muster.checkpointing._local import LocalTier, OwnSlots
from muster.checkpointing._peers._transport import Client, Reply


class _SlotRequest(msgspec.Struct):
    """What one process asks of another's slots. It names a save and a bundle, never a path."""

    ask: Literal["header", "describe", "read", "spans"]
    save: str
    bundle: int = 0
    spans: Sequence[tuple[int, int]] = ()


def answer(tier: LocalTier, message: dict[str, Any]) -> Reply:
    """Serves a `Peer`."""
    request = msgspec.convert(message, _SlotRequest)
    if request.ask == "header":
        return Reply(str(tier.path), tier.manifest(request.save).encode("metadata"))
    if request.ask == "describe":
        copy = tier.find(request.save, request.bundle)
        return Reply(copy.name, _base.encode_record(copy.extent.description))
    with contextlib.ExitStack() as stack:
        wanted = request.save, request.bundle, request.spans
        name, places, descriptors = OwnSlots(tier).open_spans(*wanted, stack)
        data = (file.memory[offset : offset + size] for file, offset, size in places)
        checksum = _checksum(data) if request.ask == "spans" else b""
        spans = [(descriptors[file], offset, size) for file, offset, size in places]
        return Reply(name, checksum, spans, stack.pop_all().close)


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
        """Parts of pieces have no checksums of their own, so the peer takes one for the way."""
        checksum, request = bytearray(8), _SlotRequest("spans", save, bundle, spans)
        name = self.client.stream(request, [memoryview(checksum), *buffers])
        if _checksum(buffers) != checksum:
            raise Damage(f"bytes of {name} have changed on their way")


def _checksum(parts: Iterable[memoryview]) -> bytes:
    total = _base.checksummer()
    for part in parts:
        total.update(part)
    return bytes(total.digest())
