"""XOR parity over a group of hosts, so that any one of them can be lost. Pure functions.

A host's bundles, one after another, are its *stream*. The *cuts* divide all the streams of a group
into rows, and each row is divided into one chunk for each other host. A host keeps, for each row,
the XOR of the chunks that are meant for it: a *unit*. The cuts fall between large pieces, so a
piece that changes touches no unit of those that do not.
"""

import bisect
import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from muster.checkpointing import _base
from muster.checkpointing._layout._placement import Location
from muster.checkpointing._layout._spans import Ints
from muster.checkpointing._layout._table import Piece, bundle_size, pad

LARGEST_UNIT = 2 << 20  # It is put together in the cache.
# Small pieces share a row, since each chunk costs a call to the kernel.
_ROWS, _NARROWEST, _WIDE_ENOUGH = 256, 1 << 10, 256 << 10

Hosts = list[list[int]]  # The processes of each host.
Recipe = list[tuple[int, bytes, slice]]  # A host, the edges in its chunk, and their checksums.


class ParityMember(NamedTuple):
    """One host of a parity group, in one save."""

    bundles: list[int]  # Its stream.
    parity: list[int]  # One bundle for each of its processes, which take the rows in turn.


ParityGroup = list[ParityMember]


class Term(NamedTuple):
    """Some bytes of a bundle, and where they go in a sum."""

    bundle: int
    offset: int
    size: int
    place: int


def parity_groups(locations: Sequence[Location], size: int) -> list[Hosts]:
    """Deals the hosts into groups of at least `size`, or into one if there are fewer.

    Neighbours go to different groups, so a group spans as many slices and machines as it can.
    """
    processes = collections.defaultdict(list)
    for process, location in enumerate(locations):
        processes[location.host].append(process)
    hosts = sorted(processes.values(), key=lambda own: locations[own[0]])
    count = max(1, len(hosts) // size)
    return [hosts[first::count] for first in range(count)]


class Stripes:
    """The geometry of one group's parity."""

    def __init__(
        self, group: ParityGroup, pieces: Mapping[int, list[Piece]], cuts: list[int] | None = None
    ) -> None:
        """`pieces` are those of each bundle in the streams. `cuts` are chosen unless given."""
        self.group, self.pieces = group, pieces
        self._starts = [
            [0, *itertools.accumulate(bundle_size(pieces[b]) for b in member.bundles)]
            for member in group
        ]
        self._stops = [
            [*itertools.accumulate(piece.padded for b in member.bundles for piece in pieces[b])]
            for member in group
        ]
        self.cuts = self._choose_cuts() if cuts is None else cuts
        self._padding: dict[int, Ints] = {}
        self._units: dict[int, dict[int, tuple[int, int]]] = {}

    def _choose_cuts(self) -> list[int]:
        ends = sorted({0, *itertools.chain(*self._stops)})
        narrowest = min(max(1 << (ends[-1] // _ROWS).bit_length() >> 1, _NARROWEST), _WIDE_ENOUGH)
        widest, cuts = LARGEST_UNIT * (len(self.group) - 1), [0]
        for end, following in zip(ends[1:], [*ends[2:], 2**63], strict=False):
            if end - cuts[-1] >= narrowest or following - end >= narrowest:
                cuts += [*range(cuts[-1] + widest, end, widest), end]
        return cuts

    def _width(self, row: int) -> int:
        return pad(-(-(self.cuts[row + 1] - self.cuts[row]) // (len(self.group) - 1)))

    def _chunk(self, row: int, host: int, keeper: int) -> range:
        """The part of a host's stream that another keeps the parity of."""
        width = self._width(row)
        start = self.cuts[row] + (keeper - host - 1) % len(self.group) * width
        return range(start, min(start + width, self.cuts[row + 1], self._starts[host][-1]))

    def _others(self, *hosts: int) -> list[int]:
        return [host for host in range(len(self.group)) if host not in hosts]

    def keeper_of(self, parity: int) -> int:
        return next(host for host, member in enumerate(self.group) if parity in member.parity)

    def units(self, parity: int) -> dict[int, tuple[int, int]]:
        """The offset and the size of each unit of a parity bundle, by row."""
        if parity not in self._units:
            keeper, found, offset = self.keeper_of(parity), {}, 0
            turns, others = self.group[keeper].parity, self._others(keeper)
            for row in range(turns.index(parity), len(self.cuts) - 1, len(turns)):
                if size := max(len(self._chunk(row, host, keeper)) for host in others):
                    found[row], offset = (offset, size), offset + size
            self._units[parity] = found
        return self._units[parity]

    def _terms(self, host: int, part: range, place: int) -> Iterator[Term]:
        starts, start = self._starts[host], part.start
        while start < part.stop:
            number = bisect.bisect_right(starts, start) - 1
            size = min(part.stop, starts[number + 1]) - start
            bundle = self.group[host].bundles[number]
            yield Term(bundle, start - starts[number], size, place + start - part.start)
            start += size

    def terms_of_unit(self, keeper: int, row: int, place: int) -> Iterator[Term]:
        """What a unit is the XOR of."""
        for host in self._others(keeper):
            yield from self._terms(host, self._chunk(row, host, keeper), place)

    def terms_of_lost(self, bundle: int, offset: int, size: int, place: int) -> Iterator[Term]:
        """What some bytes of a bundle are the XOR of, none of it on that bundle's host."""
        host = next(host for host, member in enumerate(self.group) if bundle in member.bundles)
        start = self._starts[host][self.group[host].bundles.index(bundle)] + offset
        while size:
            row = bisect.bisect_right(self.cuts, start) - 1
            turn, skip = divmod(start - self.cuts[row], self._width(row))
            keeper = (host + 1 + turn) % len(self.group)
            count = min(size, self._chunk(row, host, keeper).stop - start)
            turns = self.group[keeper].parity
            parity = turns[row % len(turns)]
            yield Term(parity, self.units(parity)[row][0] + skip, count, place)
            for other in self._others(host, keeper):
                yield from self._terms(other, self._chunk(row, other, keeper)[skip:][:count], place)
            start, size, place = start + count, size - count, place + count

    def padding(self, bundle: int) -> Ints:
        """The offsets of the bytes between a bundle's pieces. They count as zeros."""
        if bundle not in self._padding:
            pieces = [p for p in self.pieces.get(bundle, ()) if p.nbytes < p.padded]
            gaps = [np.arange(p.offset + p.nbytes, p.offset + p.padded) for p in pieces]
            self._padding[bundle] = np.concatenate([np.arange(0), *gaps])
        return self._padding[bundle]

    def recipes(self, parity: int) -> list[Recipe]:
        """For each unit and each other host, how its chunk is cut, and from which of its pieces."""
        keeper, found = self.keeper_of(parity), list[Recipe]()
        for row in self.units(parity):
            found.append([])
            for host in self._others(keeper):
                if chunk := self._chunk(row, host, keeper):
                    stops = self._stops[host]
                    first = bisect.bisect_right(stops, chunk.start)
                    last = bisect.bisect_left(stops, chunk.stop)
                    edges = repr((host, chunk, stops[max(first - 1, 0) : last + 1])).encode()
                    found[-1].append((host, edges, slice(16 * first, 16 * last + 16)))
        return found


def fingerprint(recipe: Recipe, checksums: Sequence[bytes]) -> str:
    """Equal for two saves if a unit is. `checksums` are those of each host's whole stream."""
    return _base.checksum(b"".join(edges + checksums[host][part] for host, edges, part in recipe))
