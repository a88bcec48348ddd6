"""Sums bytes of several hosts by XOR: to make parity, and to rebuild a lost host from it."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from muster.checkpointing import _base, _layout
from muster.checkpointing._history import Entry
from muster.checkpointing._layout import (
    Bytes,
    Description,
    Header,
    ParityGroup,
    Piece,
    Shape,
    Stripes,
    Term,
)
from muster.checkpointing._reading._reader import Reader, Source

Fetch = Callable[[int, list[tuple[int, int]], list[memoryview]], object]  # Bundle, spans, buffers.


def combine(
    stripes: Stripes, terms: Iterable[Term], fetch: Fetch, total: Bytes, scratch: Bytes
) -> None:
    """Makes `total` the XOR of the terms. `scratch` is as large."""
    by_bundle = collections.defaultdict(list)
    for term in terms:
        by_bundle[term.bundle].append(term)
    total[:] = 0
    for bundle, own in by_bundle.items():
        _, offsets, sizes, places = np.array(own).T
        buffers = [scratch.data[term.place : term.place + term.size] for term in own]
        fetch(bundle, [(term.offset, term.size) for term in own], buffers)
        padding = stripes.padding(bundle)
        firsts, lasts = padding.searchsorted([offsets, offsets + sizes])
        for i in np.flatnonzero(firsts < lasts):
            scratch[padding[firsts[i] : lasts[i]] + (places[i] - offsets[i])] = 0
        for start, stop in _layout.Spans(places, places + sizes):
            total[start:stop] ^= scratch[start:stop]


class Rebuilt:
    """A source that makes one host's bundles from the data and the parity of its group's others."""

    tier = "peer"

    def __init__(self, group: ParityGroup, host: int, held: Reader) -> None:
        self._group, self._host, self._held = group, host, held

    def header(self, save: str) -> Header:
        return self._held.header

    @property
    def _successor(self) -> Description:
        """The next host's first parity bundle has the descriptions of this one's bundles."""
        return self._held.describe(self._group[(self._host + 1) % len(self._group)].parity[0])

    def describe(self, save: str, bundle: int) -> Description:
        with _base.parsing("the description of some parity"):
            return self._successor["covered"][bundle]

    def block_shape(self, bundle: int, piece: Piece) -> Shape:
        return _layout.block_shape(piece)

    @functools.cached_property
    def _stripes(self) -> Stripes:
        held, lost = self._held, self._group[self._host].bundles
        pieces = {b: held.pieces(b) for m in self._group for b in m.bundles if b not in lost}
        pieces |= {b: held.layout.pieces(b, self.describe(held.save.id, b)) for b in lost}
        return Stripes(self._group, pieces, self._successor["cuts"])

    def read(
        self, save: str, bundle: int, pieces: Sequence[Piece], buffers: list[memoryview]
    ) -> str:
        places = np.cumsum([0, *map(len, buffers)]).tolist()
        with _base.parsing("the description of some parity"):
            terms = [
                term
                for piece, buffer, place in zip(pieces, buffers, places, strict=False)
                for term in self._stripes.terms_of_lost(bundle, piece.offset, len(buffer), place)
            ]
        only: Any = buffers[0] if len(buffers) == 1 else np.empty(places[-1], np.uint8)
        total = np.frombuffer(only, np.uint8)
        combine(self._stripes, terms, self._held.read_spans, total, np.empty_like(total))
        for buffer, place in zip(buffers, places, strict=False) if len(buffers) > 1 else ():
            buffer[:] = total.data[place : place + len(buffer)]
        return "the parity of its group"


def with_parity(
    entry: Entry, holders: Callable[[int | None], list[Source]]
) -> Callable[[int | None], list[Source]]:
    """Adds the rebuilding of a bundle to its sources, after its `holders`."""
    held = Reader(entry.save, holders)

    @functools.cache
    def rebuilt(parity: int) -> Source:
        group = entry.groups[parity]
        return Rebuilt(group, next(i for i, m in enumerate(group) if parity in m.parity), held)

    def sources(bundle: int | None) -> list[Source]:
        if bundle is None or bundle not in entry.save.bundles or not entry.can_rebuild(bundle):
            return holders(bundle)
        member = next(member for member in entry.groups[bundle] if bundle in member.bundles)
        return [*holders(bundle), rebuilt(member.parity[0])]

    return sources
