"""Where each piece of a saved state lies. Pure functions.

A *piece* is one shard of one leaf: a cell of the regular grid that its sharding cuts. A *bundle*
is a set of pieces that are always stored together, so every copy of it has the same bytes. The
*table* lists the leaves and maps their cells to bundles. After these shared bundles comes one
private bundle for each process, with its host-local leaves, which describes itself. With parity,
one parity bundle for each process follows, whose pieces belong to no leaf.
"""

import collections
import contextlib
import functools
import itertools
import mmap
from typing import Any, NamedTuple, Required, TypedDict

import msgspec
import numpy as np

from muster.checkpointing._base import Packed, unpack
from muster.checkpointing._layout._leaves import Path, Shape, Size, Spec, dtype_from
from muster.checkpointing._layout._shardings import ShardingRecord
from muster.checkpointing._layout._values import Encoded

ALIGNMENT = 64
NO_LEAF = -1
_HUGE_PAGE = 2 << 20

Box = tuple[tuple[int, int], ...]  # The start and stop on each axis.
Bytes = np.ndarray[Any, np.dtype[np.uint8]]


class Leaf(NamedTuple):
    path: Path
    spec: Spec | None = None  # None for a host-local leaf.
    shard: Shape = ()
    map: int | None = None  # None if it has no elements.
    holders: tuple[int, ...] | None = None  # The processes that have it, unless all do.

    @property
    def first_holder(self) -> int:
        return self.holders[0] if self.holders else 0


class Table(msgspec.Struct):
    leaves: list[Leaf]
    maps: list[Packed]
    shardings: list[ShardingRecord]
    empties: list[tuple[Path, str]]  # The nodes without leaves, such as None, which Orbax lists.

    def __post_init__(self) -> None:
        for name in {leaf.spec.dtype for leaf in self.leaves if leaf.spec}:
            dtype_from(name)  # Raises for an unknown one.


class Header(msgspec.Struct):
    """What all the bundles of a save have in common."""

    table: Table
    metadata: Encoded | None


class Description(TypedDict, total=False):
    """What is known of a bundle besides its bytes. A shared bundle has only checksums."""

    checksums: Required[str]
    specs: list[Spec]
    shardings: list[ShardingRecord]
    values: list[Encoded | None]
    process_state: Encoded | None
    # Those of a parity bundle. See `_parity.py`.
    cuts: list[Size]
    units: list[tuple[Size, Size]]  # The start of each one's row, and its size.
    covered: dict[int, "Description"]


class Piece(NamedTuple):
    leaf: int
    box: Box
    dtype: str
    number: int  # Its place in the bundle.
    offset: int
    nbytes: int
    padded: int

    def view(self, buffer: Any, offset: int = 0) -> np.ndarray[Any, Any]:
        return np.ndarray(box_shape(self.box), dtype_from(self.dtype), buffer, offset)


class TargetShard(NamedTuple):
    """A box of a leaf that this process needs, and the padded memory for it."""

    leaf: int
    box: Box
    dtype: str
    memory: Bytes

    @property
    def array(self) -> np.ndarray[Any, Any]:
        return np.ndarray(box_shape(self.box), dtype_from(self.dtype), self.memory)


def pad(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def allocate(size: int) -> Bytes:
    """Padded memory that is aligned, so that the CPU back end takes it without a copy."""
    if size >= _HUGE_PAGE:  # Page faults take most of a restore, and huge pages have fewer.
        mapping = mmap.mmap(-1, pad(size), mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(mapping, np.uint8)
    memory = np.empty(pad(size) + ALIGNMENT, np.uint8)
    start = -memory.__array_interface__["data"][0] % ALIGNMENT
    return memory[start : start + pad(size)]


class Arena:
    """Cuts small buffers out of shared blocks, which is far faster than allocating each."""

    def __init__(self) -> None:
        self._rest = allocate(0)

    def allocate(self, size: int) -> Bytes:
        if size > _HUGE_PAGE // 32:
            return allocate(size)
        if len(self._rest) < size:
            self._rest = allocate(_HUGE_PAGE)
        memory, self._rest = self._rest[: pad(size)], self._rest[pad(size) :]
        return memory


# Most leaves repeat a few shapes, so the results of the functions below are cached.
_remembered = functools.lru_cache(maxsize=4096)


def whole_box(shape: Shape) -> Box:
    return tuple((0, size) for size in shape)


def box_of(index: tuple[slice, ...], shape: Shape) -> Box:
    return tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))


@_remembered
def box_shape(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def box_slices(box: Box, origin: Box | None = None) -> tuple[Any, ...]:
    """Indexes `box` in an array that holds `origin`, or else the whole leaf. Always a view."""
    starts = [start for start, _ in origin] if origin else [0] * len(box)
    return (*(slice(a - s, b - s) for (a, b), s in zip(box, starts, strict=True)), ...)


def overlap(one: Box, other: Box) -> Box:
    return tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))


def paste(
    target: np.ndarray[Any, Any], place: Box, origin: Box, source: np.ndarray[Any, Any]
) -> int:
    """Copies what two boxes of a leaf have in common, and returns the number of elements."""
    common = overlap(origin, place)
    if any(start >= stop for start, stop in common):
        return 0
    target[box_slices(common, place)] = part = source[box_slices(common, origin)]
    return int(part.size)


@_remembered
def cell_of(box: Box, shape: Shape) -> int:
    """The number of a shard in its grid, in row-major order."""
    cell = 0
    for (start, stop), size in zip(box, shape, strict=True):
        cell = cell * (size // (stop - start)) + start // (stop - start)
    return cell


@_remembered
def cell_box(cell: int, shape: Shape, shard: Shape) -> Box:
    box = []
    for size, step in zip(reversed(shape), reversed(shard), strict=True):
        cell, position = divmod(cell, size // step)
        box.append((position * step, (position + 1) * step))
    return tuple(reversed(box))


@_remembered
def covering(box: Box, shard: Shape) -> list[Box]:
    """The shards that overlap `box`."""
    axes = [
        [(start, start + step) for start in range(low - low % step, high, step)]
        for (low, high), step in zip(box, shard, strict=True)
    ]
    return list(itertools.product(*axes))


def _pieces(parts: list[tuple[int, Box, Spec]]) -> list[Piece]:
    pieces: list[Piece] = []
    offset = 0
    for leaf, box, spec in parts:
        if nbytes := spec.nbytes(box_shape(box)):
            pieces.append(Piece(leaf, box, spec.dtype, len(pieces), offset, nbytes, pad(nbytes)))
            offset += pad(nbytes)
    return pieces


def unit_pieces(units: list[tuple[int, int]]) -> list[Piece]:
    """The pieces of a parity bundle."""
    spec = Spec("numpy", "uint8")
    return _pieces([(NO_LEAF, ((start, start + size),), spec) for start, size in units])


def bundle_size(pieces: list[Piece]) -> int:
    return pieces[-1].offset + pieces[-1].padded if pieces else 0


class Layout:
    """A table, indexed by bundle."""

    def __init__(self, table: Table) -> None:
        leaves, maps = table.leaves, list(map(unpack, table.maps))
        self.table, self.leaves, self.maps = table, leaves, maps
        self.shared = 1 + max(map(max, maps), default=-1)
        self.private_leaves = [i for i, leaf in enumerate(leaves) if leaf.spec is None]
        self._users = collections.defaultdict(list)
        for i, leaf in enumerate(leaves):
            self._users[leaf.map].append(i)
        self._cells = collections.defaultdict(list)
        for number, bundles in enumerate(maps):
            for cell, bundle in enumerate(bundles):
                self._cells[bundle].append((number, cell))
        self._cache: dict[int, list[Piece]] = {}

    def bundle_of(self, leaf: Leaf, shard: Box) -> int:
        assert leaf.spec is not None and leaf.map is not None
        return self.maps[leaf.map][cell_of(shard, leaf.spec.shape)]

    def path_of(self, piece: Piece) -> Path:
        return ("(parity)",) if piece.leaf == NO_LEAF else self.leaves[piece.leaf].path

    def shared_pieces(self, bundle: int) -> list[Piece]:
        """In order of leaf, then of cell."""
        if bundle not in self._cache:
            cells = sorted((i, cell) for m, cell in self._cells[bundle] for i in self._users[m])
            self._cache[bundle] = _pieces(
                [
                    (i, cell_box(cell, spec.shape, self.leaves[i].shard), spec)
                    for i, cell in cells
                    if (spec := self.leaves[i].spec)
                ]
            )
        return self._cache[bundle]

    def leaves_in(self, bundle: int) -> list[int]:
        """The leaves of a private bundle."""
        leaves, process = self.leaves, bundle - self.shared
        return [i for i in self.private_leaves if process in (leaves[i].holders or (process,))]

    def speaks_for(self, bundle: int, leaf: int) -> bool:
        """Whether a bundle's pieces of a leaf go into formats that hold one value for each leaf."""
        return bundle < self.shared or bundle == self.shared + self.leaves[leaf].first_holder

    def private_pieces(self, bundle: int, specs: list[Spec]) -> list[Piece]:
        pairs = zip(self.leaves_in(bundle), specs, strict=True)
        return _pieces([(i, whole_box(spec.shape), spec) for i, spec in pairs])

    def pieces(self, bundle: int, description: Description) -> list[Piece]:
        if bundle < self.shared:
            return self.shared_pieces(bundle)
        if "units" in description:
            return unit_pieces(description["units"])
        return self.private_pieces(bundle, description["specs"])

    def private_values(
        self, bundle: int, description: Description
    ) -> dict[int, tuple[Spec, Encoded | None]]:
        """Each leaf's spec in a private bundle, and a Python leaf's value."""
        pairs = zip(description["specs"], description["values"], strict=True)
        return dict(zip(self.leaves_in(bundle), pairs, strict=True))
