"""Sets of byte ranges within a file. Pure functions."""

from collections.abc import Iterator
from typing import Any

import numpy as np

Ints = np.ndarray[Any, np.dtype[np.int64]]
Flags = np.ndarray[Any, np.dtype[np.bool_]]

_END = 2**62


class Spans:
    """Ranges that neither touch nor overlap, in order."""

    def __init__(self, starts: Any = (), stops: Any = ()) -> None:
        """The union of any ranges."""
        starts, stops = np.asarray(starts, np.int64), np.asarray(stops, np.int64)
        order = np.argsort(starts, kind="stable")
        order = order[starts[order] < stops[order]]
        starts, reach = starts[order], np.maximum.accumulate(stops[order])
        is_edge = np.ones(len(order) + 1, bool)
        is_edge[1:-1] = starts[1:] > reach[:-1]
        self.starts: Ints = starts[is_edge[:-1]]
        self.stops: Ints = reach[is_edge[1:]]

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self.starts.tolist(), self.stops.tolist(), strict=True)

    def __bool__(self) -> bool:
        return bool(len(self.starts))

    def __or__(self, other: "Spans") -> "Spans":
        if not self or not other:
            return self or other
        starts = np.concatenate([self.starts, other.starts])
        return Spans(starts, np.concatenate([self.stops, other.stops]))

    def __invert__(self) -> "Spans":
        return Spans(np.append(0, self.stops), np.append(self.starts, _END))

    def __sub__(self, other: "Spans") -> "Spans":
        return ~(~self | other) if self and other else self

    def __and__(self, other: "Spans") -> "Spans":
        return self - ~other

    @property
    def end(self) -> int:
        return int(self.stops[-1]) if self else 0

    @property
    def size(self) -> int:
        return int((self.stops - self.starts).sum())

    def overlaps(self, starts: Ints, stops: Ints) -> Flags:
        """For each of some ranges, whether it has a byte in this set."""
        return self.stops.searchsorted(starts, "right") < self.starts.searchsorted(stops)

    def covers(self, starts: Ints, stops: Ints) -> Flags:
        """For each of some ranges, whether all its bytes are in this set."""
        return self.stops.searchsorted(stops) < self.starts.searchsorted(starts, "right")

    def gaps_for(self, sizes: Ints) -> Ints:
        """Where to put ranges of some sizes, in order, so that they overlap nothing in this set."""
        gaps, offsets = iter(~self), []
        start, stop = next(gaps)
        for size in sizes.tolist():
            while start + size > stop:
                start, stop = next(gaps)
            offsets.append(start)
            start += size
        return np.array(offsets, np.int64)


NOTHING = Spans()
