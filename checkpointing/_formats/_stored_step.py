"""One step of Muster's own in the persistent tier, and how to read it. See docs/format.md."""

import bisect
import functools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from muster.checkpointing import _base, _layout, _reading
from muster.checkpointing._base import Damage, Store
from muster.checkpointing._formats import _orbax_item, _orbax_metadata, _zarr
from muster.checkpointing._formats._orbax_item import Item
from muster.checkpointing._formats._orbax_metadata import OWN_ITEM
from muster.checkpointing._history import SaveInfo, Timeline
from muster.checkpointing._layout import Description, Header, Layout, Path, Piece
from muster.checkpointing._reading import Finding

SUMMARY = f"{OWN_ITEM}/metadata"  # The name under which Orbax's JSON handler looks.
HEADER = f"{OWN_ITEM}/header.json"
_SUB_BYTE_MASKS = {"int4": 0x0F, "int2": 0x03}


T = TypeVar("T")


class Summary(msgspec.Struct):
    run: str
    save: SaveInfo
    timeline: Timeline


ItemName = Annotated[str, msgspec.Meta(pattern=r"\A[^./][^/]*\Z")]  # It lies within the step.


class StepHeader(Header):
    save: str
    item: ItemName
    more_items: tuple[ItemName, ...] = ()  # With these, each top-level key of the state is an item.
    # The checksums of the items' JSON files, which only Orbax reads.
    files: dict[str, str] = msgspec.field(default_factory=dict)
    format: int = _base.FORMAT

    @property
    def items(self) -> list[str]:
        return [self.item, *self.more_items]


def locate(items: Sequence[str], path: Path) -> tuple[str, Path]:
    """The item that has a node of the state, and the node's path in it."""
    return (items[0], path) if len(items) == 1 else (str(path[0]), path[1:])


class BundleRecord(msgspec.Struct):
    save: str
    description: Description
    parts: Sequence[int] = (0,)  # For a private bundle, the offset at which each data file starts.


def read_record(store: Store, path: str, kind: type[T]) -> T:
    data = store.read(path)
    if data is None:
        raise Damage(f"{store.url(path)} is missing")
    _base.check_record_size(len(data), store.url(path))
    return _base.decode_record(data, store.url(path), kind)


def data_file(step: str, bundle: int, offset: int) -> str:
    return f"{step}/{OWN_ITEM}/bundle-{bundle}{f'.{offset}' if offset else ''}.data"


def is_own_file(path: str, items: Sequence[str]) -> bool:
    """Whether a path within a step is one that a `StepWriter` makes."""
    in_step = (_orbax_metadata.STEP_METADATA, _orbax_metadata.COMMIT, _orbax_metadata.METRICS)
    in_item = (
        *(_orbax_metadata.TREE_METADATA, _orbax_metadata.STRINGS, _orbax_metadata.SHARDINGS),
        *(_orbax_metadata.ARRAYS, _orbax_metadata.COMMIT, _orbax_item.MANIFEST),
    )
    folder, _, rest = path.partition("/")
    if folder in items and (rest in in_item or re.match(r"ocdbt\.process_|d/[0-9a-f]+$", rest)):
        return True
    return folder == OWN_ITEM or path in in_step


def own_items_of(store: Store, step: str) -> list[str]:
    return read_record(store, f"{step}/{HEADER}", StepHeader).items


class StoredStep:
    """A step in the persistent tier, as a `Source` for a reader."""

    tier = "persistent"

    def __init__(self, store: Store, step: str) -> None:
        self._store, self._step = store, step
        self._parts: dict[int, Sequence[int]] = {}

    def _check(self, path: str, found: str, save: str) -> None:
        if found != save:
            raise Damage(f"{self._store.url(path)} belongs to another save")

    def header(self, save: str) -> StepHeader:
        self._check(f"{self._step}/{HEADER}", self._header.save, save)
        return self._header

    @functools.cached_property
    def _header(self) -> StepHeader:
        return read_record(self._store, f"{self._step}/{HEADER}", StepHeader)

    @functools.cached_property
    def _contents(self) -> tuple[Layout, dict[str, Item]]:
        items = {name: Item(self._store, f"{self._step}/{name}") for name in self._header.items}
        return Layout(self._header.table), items

    def _array_of(self, piece: Piece) -> tuple[Item, str]:
        layout, items = self._contents
        name, path = locate(list(items), layout.leaves[piece.leaf].path)
        dotted = _layout.dotted(path)
        # Formats 1 and 2 put a slash even after a name that ends in one.
        return items[name], dotted + "/" * (self._header.format < 3 and dotted.endswith("/"))

    def _open(self, item: Item, pieces: dict[str, Piece]) -> list[Any]:
        """The arrays of these names, opened so that they give the bytes that were written."""
        raw = {name: dtype for name, p in pieces.items() if (dtype := _zarr.raw_dtype(p.dtype))}
        return item.open(pieces, dtypes=raw)

    def describe(self, save: str, bundle: int) -> Description:
        path = f"{self._step}/{OWN_ITEM}/bundle-{bundle}.json"
        record = read_record(self._store, path, BundleRecord)
        self._check(path, record.save, save)
        self._parts[bundle] = record.parts
        return record.description

    def block_shape(self, bundle: int, piece: Piece) -> _layout.Shape:
        """Whole chunks, or each block would read those at its edges again."""
        (layout, _), usual = self._contents, _layout.block_shape(piece)
        if bundle >= layout.shared:
            return usual
        item, name = self._array_of(piece)
        (array,) = self._open(item, {name: piece})
        chunk, shard = array.chunk_layout.read_chunk.shape, _layout.box_shape(piece.box)
        axis = next((axis for axis, size in enumerate(chunk) if size > 1), len(chunk) - 1)
        rows = (*chunk[: axis + 1], *shard[axis + 1 :])
        return rows if 4 * math.prod(rows) > math.prod(usual) else usual

    def read(
        self, save: str, bundle: int, pieces: Sequence[Piece], buffers: list[memoryview]
    ) -> str:
        layout, items = self._contents
        wanted = dict(zip(pieces, buffers, strict=True))
        if bundle >= layout.shared:
            return self._read_private(save, bundle, wanted)
        parts = [(*self._array_of(piece), piece) for piece in wanted]
        for item in items.values():
            own = [(name, piece) for home, name, piece in parts if home is item]
            self._open(item, dict(own))
            item.read([(name, piece.box, piece.view(wanted[piece])) for name, piece in own])
        for piece, buffer in wanted.items() if self._header.format == 1 else ():
            if mask := _SUB_BYTE_MASKS.get(piece.dtype):  # Tensorstore wrote those chunks.
                np.frombuffer(buffer, np.uint8)[:] &= mask
        return self._store.url(item.path if len(items) == 1 else self._step)

    def audit_for_orbax(self, save: SaveInfo) -> Iterator[Finding]:
        """Checks what only Orbax reads: the items' JSON files, and their host-local arrays."""
        for name, expected in self._header.files.items():
            data = self._store.read(path := f"{self._step}/{name}") or b""
            if _base.checksum(data.rstrip()) != expected:  # In a bucket it ends in blanks.
                yield Finding(0, f"{self._store.url(path)}, which Orbax reads, is damaged")
        layout, _ = self._contents
        for bundle in save.bundles[save.shared :] if self._header.format >= 3 else ():
            description = self.describe(save.id, bundle)
            for piece in layout.pieces(bundle, description):
                if not layout.speaks_for(bundle, piece.leaf):
                    continue
                if self._is_bad_in_item(piece, _reading.checksum_of(piece, description)):
                    problem = f"{self._store.url(self._step)} has a damaged copy for Orbax"
                    yield Finding(bundle, problem, _layout.dotted(layout.path_of(piece)))

    def _is_bad_in_item(self, piece: Piece, checksum: str) -> bool:
        if (dtype := _zarr.stored_dtype(piece.dtype)) is None:
            return False
        (item, name), values = self._array_of(piece), np.empty(_layout.box_shape(piece.box), dtype)
        try:
            self._open(item, {name: piece._replace(dtype=dtype.name)})
            item.read([(name, piece.box, values)])
        except Damage:
            return True
        values = values.astype(
            _layout.dtype_from(piece.dtype), copy=False
        )  # It may swap the bytes.
        return _base.checksum(values.reshape(-1).view(np.uint8)) != checksum

    def _read_private(self, save: str, bundle: int, wanted: dict[Piece, memoryview]) -> str:
        if bundle not in self._parts:
            self.describe(save, bundle)
        for offset, size, pieces in _reading.adjacent(list(wanted)):
            data = memoryview(b"".join(self._read_span(bundle, offset, offset + size)))
            for piece in pieces:
                wanted[piece][:] = data[piece.offset - offset :][: piece.padded]
        return self._store.url(data_file(self._step, bundle, 0))

    def _read_span(self, bundle: int, start: int, stop: int) -> Iterator[bytes]:
        parts = [*self._parts[bundle], 2**63]
        while start < stop:
            number = bisect.bisect_right(parts, start) - 1
            first, end = parts[number], min(parts[number + 1], stop)
            path = data_file(self._step, bundle, first)
            if (data := self._store.read(path, slice(start - first, end - first))) is None:
                raise Damage(f"{self._store.url(path)} is missing")
            yield data
            start = end
