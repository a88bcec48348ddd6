"""How much room the local tier needs, and the ways in which it can need less. Pure functions."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from muster.checkpointing._base import LocalCheckpointOptions
from muster.checkpointing._layout._placement import Route
from muster.checkpointing._layout._table import Layout, pad

USUAL_KEEP = USUAL_COPIES = 2
# A larger group saves little more, and a lost host's share is rebuilt from all its other hosts.
_GROUP_SIZES = 4, 8, 16


class Fit(NamedTuple):
    """One way to keep the local steps."""

    keep: int
    copies: int  # 1 with parity.
    parity: int  # The size of a group, or 0.
    is_tight: bool = False  # It has no slot for an upload that outlasts its step's place.

    def slots(self, is_uploading: bool) -> int:
        """One is for the next save."""
        return self.keep + 1 + (is_uploading and not self.is_tight)

    def __str__(self) -> str:
        guard = f"parity={self.parity}" if self.parity else f"copies={self.copies}"
        pause = ", and no local saves during an upload" * self.is_tight
        return f"max_to_keep={self.keep}, {guard}{pause}"


def fits(options: LocalCheckpointOptions, hosts: int, has_persistent: bool) -> list[Fit]:
    """What the options leave open, best first. Once one has parity, all the later ones do."""
    if options.parity:
        guards = [(1, options.parity)]
    else:
        sizes = dict.fromkeys(min(size, hosts) for size in _GROUP_SIZES if not options.copies)
        guards = [(options.copies or USUAL_COPIES, 0), *((1, size) for size in sizes if size > 2)]
    found = [Fit(options.max_to_keep or USUAL_KEEP, *guard) for guard in guards]
    for is_tight in () if options.max_to_keep else (False, True)[: 1 + has_persistent]:
        found += [Fit(1, *guard, is_tight) for guard in guards[1:] or guards]
    return found


def slot_bytes(layout: Layout, routes: Sequence[Route], on: Collection[int], private: int) -> int:
    """One save's bytes on some processes, if each private bundle takes `private` bytes."""
    keepers = [sum(p in on for p in (*route.writers, *route.receivers)) for route in routes]
    per_map = [sum(keepers[bundle] for bundle in bundles) for bundles in layout.maps]
    shared = sum(
        per_map[leaf.map] * pad(leaf.spec.nbytes(leaf.shard))
        for leaf in layout.leaves
        if leaf.spec and leaf.map is not None
    )
    return shared + private * sum(keepers[layout.shared :])
