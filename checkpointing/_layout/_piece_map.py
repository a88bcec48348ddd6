"""Where one process keeps each piece of a save, when saves share those that have not changed.

Every data file of one kind has a *home* for each piece, at the same offset. A piece that has
changed goes to its home in a file where no kept save has data there, or else beyond all the homes.
One that has not changed stays where it is.
"""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from muster.checkpointing._layout._leaves import Size
from muster.checkpointing._layout._spans import Flags, Ints, Spans
from muster.checkpointing._layout._table import Layout, Piece, bundle_size

ABSENT = -1
# Fresh memory costs as much as several saves, so a piece that has changed keeps its spare homes for
# this many saves more.
PATIENCE = 16


class Segment(NamedTuple):
    """Adjacent bytes of a bundle that lie in a data file of the slot with that number."""

    start: Size
    size: Size
    slot: Size
    offset: Size


class PieceOffsets:
    """The pieces of some bundles, numbered in order, and their offsets in a data file."""

    def __init__(self, layout: Layout, bundles: Mapping[int, list[Piece]]) -> None:
        self.layout, self.bundles = layout, bundles
        self.pieces = [piece for pieces in bundles.values() for piece in pieces]
        counts = [len(pieces) for pieces in bundles.values()]
        firsts = [0, *itertools.accumulate(counts)]
        *starts, self.size = 0, *itertools.accumulate(map(bundle_size, bundles.values()))
        self.numbers = dict(zip(bundles, map(range, firsts, firsts[1:]), strict=True))
        self.starts = dict(zip(bundles, starts, strict=True))
        self.bundle_of: Ints = np.repeat(np.array([*bundles], np.int64), counts)
        self.padded: Ints = np.array([piece.padded for piece in self.pieces], np.int64)
        self.stops: Ints = self.padded.cumsum()
        self.offsets: Ints = self.stops - self.padded

    def __len__(self) -> int:
        return len(self.pieces)

    @functools.cached_property
    def keys(self) -> dict[Hashable, int]:
        """The number of each piece, by what identifies it under any layout."""
        layout = self.layout
        keys = [
            (layout.path_of(piece), piece.box, piece.dtype, max(bundle - layout.shared, -1))
            for bundle, pieces in self.bundles.items()
            for piece in pieces
        ]
        return {key: number for number, key in enumerate(keys)}

    def spans(self, which: Any = ...) -> Spans:
        return Spans(self.offsets[which], self.stops[which])


@dataclasses.dataclass
class PieceMap:
    """What one save has of some homes. Each array and list has an item for each piece."""

    homes: PieceOffsets
    slots: Ints  # The number of the slot whose file has the piece, or ABSENT.
    offsets: Ints
    checksums: list[str]
    flaws: Ints  # NAN and INFINITY, as bits, if the save looked for them.
    fresh: Flags  # Whether this very save has written it.
    heat: Ints  # PATIENCE if it changed at this save, and one less at each save since.
    # What it was made from, if that can show it unchanged: a weak reference to an immutable array,
    # or the fingerprint of a unit of parity.
    origins: list[Any]
    checked: bool = True  # False if it was read from a manifest, and its bytes may be anything.
    breaks: dict[int, int] = dataclasses.field(default_factory=dict)  # Of each slot's file, so far.

    @classmethod
    def empty(cls, homes: PieceOffsets) -> "PieceMap":
        count = len(homes)
        slots, offsets, heat = np.full(count, ABSENT), homes.offsets.copy(), np.zeros(count, int)
        flaws, fresh = np.zeros(count, int), np.zeros(count, bool)
        return cls(homes, slots, offsets, [""] * count, flaws, fresh, heat, [None] * count)

    def carried_to(self, homes: PieceOffsets) -> "PieceMap":
        """A copy for the next save, which may have other pieces. None of them is fresh."""
        new = PieceMap.empty(homes)
        new.checked = self.checked
        if homes is self.homes:
            ours = theirs = np.s_[:]
            new.checksums, new.origins = self.checksums.copy(), self.origins.copy()
        else:
            known = self.homes.keys
            pairs = [(known[key], number) for key, number in homes.keys.items() if key in known]
            ours, theirs = np.array(pairs, int).reshape(-1, 2).T
            for old, number in pairs:
                new.checksums[number], new.origins[number] = self.checksums[old], self.origins[old]
        new.slots[theirs], new.offsets[theirs] = self.slots[ours], self.offsets[ours]
        new.heat[theirs], new.flaws[theirs] = self.heat[ours], self.flaws[ours]
        return new

    def checksums_of(self, bundle: int) -> str:
        numbers = self.homes.numbers[bundle]
        return "".join(self.checksums[numbers.start : numbers.stop])

    def stretches(self, which: Flags) -> Iterator[range]:
        """The numbers of the chosen pieces, cut wherever the bundle or the file has a gap."""
        homes, numbers = self.homes, np.flatnonzero(which)
        traits = numbers - np.arange(len(numbers)), homes.bundle_of[numbers], self.slots[numbers]
        shifts = (self.offsets - homes.offsets)[numbers]
        cuts = np.flatnonzero(np.diff([*traits, shifts]).any(axis=0)) + 1
        for first, last in itertools.pairwise([0, *cuts, len(numbers)] if len(numbers) else []):
            yield range(numbers[first], numbers[last - 1] + 1)

    def runs(self, slot: int) -> dict[int, list[Segment]]:
        """By bundle, all that the save has not itself written to its home in its own `slot`."""
        homes, found = self.homes, {bundle: list[Segment]() for bundle in self.homes.bundles}
        if (away := ~self.fresh | (self.slots != slot) | (self.offsets != homes.offsets)).any():
            for numbers in self.stretches(away):
                first = numbers[0]
                size = homes.stops[numbers[-1]] - homes.offsets[first]
                run = homes.pieces[first].offset, size, self.slots[first], self.offsets[first]
                found[int(homes.bundle_of[first])].append(Segment(*map(int, run)))
        return found

    def enter(
        self, bundle: int, checksums: str, runs: Sequence[Segment], away: Sequence[Segment]
    ) -> None:
        """Takes in a bundle from a manifest. `runs` cover it, and those `away` are among them."""
        numbers, homes = self.homes.numbers[bundle], self.homes
        if not numbers or len(checksums) != 16 * len(numbers):
            return
        which = slice(numbers.start, numbers.stop)
        within = homes.offsets[which] - homes.starts[bundle]
        table = np.array(runs, np.int64)
        starts, sizes, slots, offsets = table[table[:, 0].searchsorted(within, "right") - 1].T
        self.slots[which] = np.where(within + homes.padded[which] <= starts + sizes, slots, ABSENT)
        self.offsets[which] = offsets + within - starts
        self.checksums[which] = (checksums[at : at + 16] for at in range(0, len(checksums), 16))
        self.heat[which] = ~np.isin(starts, [run.start for run in away])
