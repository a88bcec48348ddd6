"""A manifest: what one process has of one save, and where its bytes lie. See docs/format.md."""

import bisect
import collections
import functools
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from muster.checkpointing import _base
from muster.checkpointing._history import SaveInfo, Timeline, UploadMark
from muster.checkpointing._layout import (
    Description,
    Encoded,
    Header,
    Layout,
    ParityGroup,
    PieceMap,
    PieceOffsets,
    Segment,
    Size,
    Spans,
)

Kind = Literal["own", "copies"]
KINDS: tuple[Kind, ...] = ("own", "copies")
Usage = dict[tuple[int, Kind], Spans]  # By the number of the slot, and the kind of its file.


class Extent(msgspec.Struct, omit_defaults=True):
    """Where a copy of a bundle lies: in a file of the manifest's own slot, but for some runs."""

    file: Kind
    offset: Size
    size: Size
    description: Description
    elsewhere: list[Segment] = []

    def __post_init__(self) -> None:
        edges = [edge for start, size, *_ in self.elsewhere for edge in (start, start + size)]
        if edges and [*edges, self.size] != sorted([*edges, self.size]):
            raise ValueError("its runs overlap, or reach outside the bundle")

    def runs(self, slot: int, start: int, stop: int) -> Iterator[Segment]:
        """Where some bytes of the bundle lie, in order. `slot` is the manifest's own."""
        away = self.elsewhere
        number = bisect.bisect_right(away, start, key=lambda run: run.start + run.size)
        while start < stop:
            run = away[number] if number < len(away) else Segment(stop, 0, slot, 0)
            if start < run.start:
                run = Segment(start, run.start - start, slot, self.offset + start)
            else:
                number += 1
            end = min(stop, run.start + run.size)
            yield Segment(start, end - start, run.slot, run.offset + start - run.start)
            start = end


class Manifest(msgspec.Struct, dict=True):
    save: SaveInfo
    timeline: Timeline
    metadata: Encoded | None
    table: Any  # JSON bytes if this process made it, else plain values. Few callers need it parsed.
    bundles: dict[int, Extent]
    upload: UploadMark = None
    group: ParityGroup | None = None

    def encode(self, *names: str) -> bytes:
        """A record of the table and of the named fields, by default all."""
        fields = {n: getattr(self, n) for n in names or self.__struct_fields__ if n != "table"}
        table = self.table if isinstance(self.table, bytes) else _base.dump_json(self.table)
        return _base.encode_record(fields, table=table)

    @functools.cached_property
    def header(self) -> Header:
        """Raises as `_base.parsing` expects. Only for a save that has been agreed on."""
        if isinstance(self.table, bytes):
            return _base.decode_record(self.encode("metadata"), "a manifest", Header)
        return msgspec.convert(self, Header, from_attributes=True)

    def usage(self, slot: int) -> Usage:
        """The bytes that the save needs. `slot` is the manifest's own."""
        ranges = collections.defaultdict(list)
        for extent in self.bundles.values():
            for run in extent.runs(slot, 0, extent.size):
                ranges[run.slot, extent.file].append((run.offset, run.offset + run.size))
        return {file: Spans(*zip(*found, strict=True)) for file, found in ranges.items()}

    def piece_maps(self, slot: int) -> dict[Kind, PieceMap]:
        """What a later save could share with this one."""
        layout, found = Layout(self.header.table), {}
        for kind in KINDS:
            extents = {b: extent for b, extent in self.bundles.items() if extent.file == kind}
            pieces = {b: layout.pieces(b, extent.description) for b, extent in extents.items()}
            piece_map = found[kind] = PieceMap.empty(PieceOffsets(layout, pieces))
            piece_map.checked = False
            for bundle, extent in extents.items():
                runs = list(extent.runs(slot, 0, extent.size))
                piece_map.enter(bundle, extent.description["checksums"], runs, extent.elsewhere)
        return found
