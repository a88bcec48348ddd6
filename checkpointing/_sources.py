"""The places from which a save's bundles can be read: own slots, and those of a peer."""

import os
from collections.abc import Sequence
from typing import Any, Protocol

from muster.checkpointing import _records, _slot, _transport
from muster.checkpointing._errors import Damage, Unreachable
from muster.checkpointing._layout import Piece
from muster.checkpointing._local import LocalTier
from muster.checkpointing._transport import Reply


class Source(Protocol):
    """Each call raises `Damage` or `Unreachable` if it cannot deliver."""

    tier: str

    def header(self, save: str) -> dict[str, Any]:
        """The save's "table" and "metadata"."""

    def describe(self, save: str, bundle: int) -> dict[str, Any]: ...

    def read(
        self, save: str, bundle: int, pieces: Sequence[Piece], buffers: list[memoryview]
    ) -> str:
        """Fills a padded buffer for each piece, unverified, and returns the name of the file."""


def _spans(pieces: Sequence[Piece]) -> list[list[int]]:
    """The pieces as [offset, size, count] runs of adjacent bytes."""
    spans: list[list[int]] = []
    for piece in pieces:
        if not spans or spans[-1][0] + spans[-1][1] != piece.offset:
            spans.append([piece.offset, 0, 0])
        spans[-1][1] += piece.padded
        spans[-1][2] += 1
    return spans


class OwnSlots:
    tier = "local"

    def __init__(self, slots: LocalTier) -> None:
        self._slots = slots

    def header(self, save: str) -> dict[str, Any]:
        manifest = self._slots.manifest(save)
        if isinstance(manifest.table, dict):
            return {"metadata": manifest.metadata, "table": manifest.table}
        return _records.decode(self._header_record(save), str(self._slots.path))

    def _header_record(self, save: str) -> bytes:
        manifest = self._slots.manifest(save)
        return _records.encode({"metadata": manifest.metadata}, table=manifest.encoded_table())

    def describe(self, save: str, bundle: int) -> dict[str, Any]:
        return self._slots.find(save, bundle)[1].description

    def read(
        self, save: str, bundle: int, pieces: Sequence[Piece], buffers: list[memoryview]
    ) -> str:
        path, extent = self._slots.find(save, bundle)
        try:
            with open(_slot.open_for_reading(path), "rb", buffering=0) as file:
                done = 0
                for offset, _, count in _spans(pieces):
                    file.seek(extent.offset + offset)
                    part, done = buffers[done : done + count], done + count
                    _transport.fill(lambda some: os.readv(file.fileno(), some), part)
        except EOFError:
            raise Damage(f"{path} is truncated") from None
        except OSError as error:
            raise Unreachable(f"{path} cannot be read: {error}") from error
        return str(path)

    def answer(self, request: dict[str, Any]) -> Reply:
        """Serves a `Peer`. A request names a save and a bundle, never a path."""
        save = request["save"]
        if request["ask"] == "header":
            return Reply(str(self._slots.path), self._header_record(save))
        path, extent = self._slots.find(save, request["bundle"])
        if request["ask"] == "describe":
            return Reply(str(path), _records.encode({"description": extent.description}))
        spans = [(int(offset), int(size)) for offset, size in request["spans"]]
        if not all(0 <= offset <= offset + size <= extent.size for offset, size in spans):
            raise ValueError("the request reaches outside the bundle")
        absolute = tuple((extent.offset + offset, size) for offset, size in spans)
        return Reply(str(path), descriptor=_slot.open_for_reading(path), spans=absolute)


class Peer:
    def __init__(self, client: _transport.Client, tier: str) -> None:
        self.client, self.tier = client, tier

    def header(self, save: str) -> dict[str, Any]:
        return self.client.fetch({"ask": "header", "save": save})

    def describe(self, save: str, bundle: int) -> dict[str, Any]:
        record = self.client.fetch({"ask": "describe", "save": save, "bundle": bundle})
        return dict(record["description"])

    def read(
        self, save: str, bundle: int, pieces: Sequence[Piece], buffers: list[memoryview]
    ) -> str:
        spans = [span[:2] for span in _spans(pieces)]
        request = {"ask": "read", "save": save, "bundle": bundle, "spans": spans}
        return self.client.stream(request, buffers)
