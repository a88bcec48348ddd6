"""Reads one save from all its copies, verifies every piece, and moves on from a bad copy."""

import collections
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from absl import logging

from muster.checkpointing import _base, _layout
from muster.checkpointing._base import Damage, Unreachable
from muster.checkpointing._history import SaveInfo
from muster.checkpointing._layout import (
    Box,
    Bytes,
    Description,
    Encoded,
    Header,
    Layout,
    Piece,
    Shape,
    Spec,
)
from muster.runtime._internal import printable

_BATCH_BYTES = 8 << 20  # Small enough to be checksummed while it is still in the cache.
_BATCH_PIECES = 4096
LARGE = _layout.BLOCK_BYTES  # A larger piece is read in blocks.

T = TypeVar("T")


class Source(Protocol):
    """Each call raises `Damage` or `Unreachable` if it cannot deliver."""

    tier: str

    def header(self, save: str) -> Header: ...

    def describe(self, save: str, bundle: int) -> Description: ...

    def block_shape(self, bundle: int, piece: Piece) -> Shape:
        """The contiguous parts in which a large piece is best read."""

    def read(
        self, save: str, bundle: int, pieces: Sequence[Piece], buffers: list[memoryview]
    ) -> str:
        """Fills a padded buffer for each piece, unverified, and returns the name of the file."""


def batches(pieces: Sequence[Piece], limit: int = _BATCH_BYTES) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = 0
    for piece in pieces:
        if batch and (size + piece.nbytes > limit or len(batch) == _BATCH_PIECES):
            yield batch
            batch, size = [], 0
        batch.append(piece)
        size += piece.nbytes
    if batch:
        yield batch


def adjacent(pieces: Sequence[Piece]) -> list[tuple[int, int, list[Piece]]]:
    """The runs of pieces with no gap between them, each with its offset and padded size."""
    runs: list[list[Piece]] = []
    for piece in pieces:
        if not runs or runs[-1][-1].offset + runs[-1][-1].padded != piece.offset:
            runs.append([])
        runs[-1].append(piece)
    return [(run[0].offset, run[-1].offset + run[-1].padded - run[0].offset, run) for run in runs]


def checksum_of(piece: Piece, description: Description) -> str:
    return description["checksums"][16 * piece.number : 16 * piece.number + 16]


def intact(piece: Piece, buffer: Any, description: Description) -> bool:
    return _base.checksum(buffer[: piece.nbytes]) == checksum_of(piece, description)


class Reader:
    def __init__(
        self,
        save: SaveInfo,
        sources: Callable[[int | None], list[Source]],
        layout: Layout | None = None,
    ) -> None:
        """`sources` lists a bundle's sources, nearest first, or for None those of the header."""
        self.save, self._sources = save, sources
        self.taken: collections.Counter[str] = collections.Counter()  # Bytes, by tier.
        self.has_met_damage = False  # In any copy, even if another was good.
        self._descriptions: dict[int, Description] = {}
        self._indexes: dict[int, dict[tuple[int, Box], Piece]] = {}
        self._silent: dict[Source, Unreachable] = {}
        self._warned: set[str] = set()
        self._lock = threading.Lock()
        if layout is not None:
            self.layout = layout

    @functools.cached_property
    def header(self) -> Header:
        return self._from_any(None, "its list of leaves", lambda s: s.header(self.save.id))

    @functools.cached_property
    def layout(self) -> Layout:
        with _base.parsing("its list of leaves"):
            return Layout(self.header.table)

    def describe(self, bundle: int) -> Description:
        if bundle not in self._descriptions:
            ask = lambda source: source.describe(self.save.id, bundle)  # noqa: E731
            self._descriptions[bundle] = self._from_any(bundle, self.contents(bundle), ask)
        return self._descriptions[bundle]

    def contents(self, bundle: int) -> str:
        """Names what is in a bundle."""
        if bundle >= self.save.parity_bundle(0):
            return f"the parity of process {bundle - self.save.parity_bundle(0)}"
        if bundle >= self.save.shared:
            return f"the values of process {bundle - self.save.shared}"
        first, *rest = self.layout.shared_pieces(bundle)
        return self._name(first) + (f" and {len(rest)} more shards" if rest else "")

    def _name(self, piece: Piece) -> str:
        ranges = ", ".join(f"{start}:{stop}" for start, stop in piece.box)
        return f"{_layout.label(self.layout.path_of(piece))}[{ranges}]"

    def pieces(self, bundle: int) -> list[Piece]:
        description = self.describe(bundle)
        with _base.parsing(f"the description of bundle {bundle}"):
            return self.layout.pieces(bundle, description)

    def index(self, bundle: int) -> dict[tuple[int, Box], Piece]:
        """A bundle's pieces, by leaf and box."""
        if bundle not in self._indexes:
            self._indexes[bundle] = {(p.leaf, p.box): p for p in self.pieces(bundle)}
        return self._indexes[bundle]

    def nearest_tier(self, bundle: int) -> str:
        return next((source.tier for source in self._sources(bundle)), "local")

    def private_values(self, bundle: int) -> dict[int, tuple[Spec, Encoded | None]]:
        layout = self.layout
        return layout.private_values(bundle, self.describe(bundle)) if layout.private_leaves else {}

    def read(
        self, bundle: int, pieces: list[Piece], buffers: Sequence[Any], streams: int = 1
    ) -> None:
        """Fills one padded buffer for each piece, taking each from the first good copy."""
        description, first = self.describe(bundle), pieces[0]
        if len(pieces) == 1 and first.nbytes > LARGE:
            how = bundle, first, lambda *_: None, streams, memoryview(buffers[0])
            self._from_any(bundle, self._name(first), lambda source: self._stream(source, *how))
            return
        wanted = {piece: memoryview(data) for piece, data in zip(pieces, buffers, strict=True)}

        def read_from(source: Source) -> None:
            name = source.read(self.save.id, bundle, list(wanted), list(wanted.values()))
            good = [piece for piece, data in wanted.items() if intact(piece, data, description)]
            with self._lock:
                self.taken[source.tier] += sum(piece.nbytes for piece in good)
            for piece in good:
                del wanted[piece]
            if wanted:
                raise Damage(f"{name} has wrong bytes for {self._name(next(iter(wanted)))}")

        self._from_any(bundle, self._name(first), read_from)

    def read_spans(
        self, bundle: int, spans: list[tuple[int, int]], buffers: list[memoryview]
    ) -> None:
        """Fills a buffer for each (offset, size), unverified. Only for the local tier."""
        parts = [Piece(_layout.NO_LEAF, (), "", 0, offset, size, size) for offset, size in spans]
        ask = lambda source: source.read(self.save.id, bundle, parts, buffers)  # noqa: E731
        self._from_any(bundle, self.contents(bundle), ask)

    def read_parts(
        self, bundle: int, parts: Sequence[tuple[Piece, Box]], buffers: list[memoryview]
    ) -> bool:
        """Fills a buffer for each box of a piece, if the nearest copy is a peer's and is good."""
        source: Any = next(iter(self._sources(bundle)), None)
        if not hasattr(source, "read_parts") or source in self._silent:
            return False
        try:
            source.read_parts(self.save.id, bundle, parts, buffers)
        except Unreachable as error:
            self._silent[source] = error
            return False
        except Damage:  # A read of the whole pieces reports it, and finds another copy.
            return False
        with self._lock:
            self.taken[source.tier] += sum(map(len, buffers))
        return True

    def load(self, bundle: int, pieces: list[Piece]) -> list[Bytes]:
        buffers = [_layout.allocate(piece.nbytes) for piece in pieces]
        self.read(bundle, pieces, buffers)
        return buffers

    def stream(
        self, bundle: int, piece: Piece, take: Callable[[Piece, Any], object], streams: int = 1
    ) -> Source:
        """Gives `take` a piece's blocks in order, each with its bytes, and returns their source.

        The checksum is known only after the last. If it is wrong, `take` gets them all again.
        """
        return self._from_any(
            bundle, self._name(piece), lambda s: self._stream(s, bundle, piece, take, streams)
        )

    def stream_once(self, bundle: int, piece: Piece, take: Callable[[Piece, Any], object]) -> None:
        """For a `take` that cannot undo a block. It reads the piece twice, first to find a copy."""
        self._stream(self.stream(bundle, piece, lambda *_: None), bundle, piece, take, 1)

    def _stream(
        self,
        source: Source,
        bundle: int,
        piece: Piece,
        take: Callable[[Piece, Any], object],
        streams: int,
        into: memoryview | None = None,
    ) -> Source:
        blocks, total = (
            _layout.blocks(piece, source.block_shape(bundle, piece)),
            _base.checksummer(),
        )
        size, names, own = max(block.nbytes for block in blocks), [], threading.local()

        def read(block: Piece) -> memoryview:
            if into is None and not hasattr(own, "memory"):
                own.memory = _layout.allocate(size).data
            memory: memoryview = own.memory if into is None else into[block.offset - piece.offset :]
            names.append(source.read(self.save.id, bundle, [block], [memory[: block.nbytes]]))
            return memory

        def consume(block: Piece, memory: memoryview) -> None:
            total.update(memory[: block.nbytes])
            take(block, memory[: block.nbytes])

        _base.in_parallel_then_in_order(read, consume, blocks, streams)
        if total.hexdigest() != checksum_of(piece, self.describe(bundle)):
            raise Damage(f"{names[0]} has wrong bytes for {self._name(piece)}")
        with self._lock:
            self.taken[source.tier] += piece.nbytes
        return source

    def _from_any(self, bundle: int | None, what: str, ask: Callable[[Source], T]) -> T:
        problems: list[Damage | Unreachable] = []
        for source in self._sources(bundle):
            try:
                if source in self._silent:  # Do not wait again for a peer that has stalled.
                    raise self._silent[source]
                return ask(source)
            except Unreachable as error:
                self._silent[source] = error
                problems.append(error)
            except Damage as error:
                self.has_met_damage = True
                problems.append(error)
            self._warn(printable(problems[-1]))
        if not problems:
            raise Damage(f"no host has {what}")
        proven = all(isinstance(problem, Damage) for problem in problems)
        raise (Damage if proven else Unreachable)("; ".join(map(str, problems)))

    def _warn(self, problem: str) -> None:
        if problem not in self._warned and len(self._warned) < 20:
            self._warned.add(problem)
            logging.warning("Step %d: %s.", self.save.step, problem)
