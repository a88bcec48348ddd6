"""Checks the pieces that saves share, a few after each commit, and repairs the damaged ones."""

import random
import time
from collections.abc import Mapping

import numpy as np
from absl import logging

from muster.checkpointing import _layout
from muster.checkpointing._base import CheckpointError
from muster.checkpointing._history import Entry
from muster.checkpointing._layout import ABSENT, PieceOffsets
from muster.checkpointing._local import Kind, SlotWriter
from muster.checkpointing._reading import Reader
from muster.checkpointing._save._tiers import Tiers
from muster.runtime._internal import printable

# Every shared piece is checked once in this many saves, or in these seconds if that is sooner.
_ROUND_SAVES, _ROUND_SECONDS = 64, 60.0
_LEAST_BYTES = 1 << 20  # Checked at every save, since less would save no time.


class Scrubber:
    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self.has_met_damage = False  # At the last check.
        self._checked_at = time.monotonic()
        self._cursors: dict[Kind, int] = {}  # An offset among the homes, where checking goes on.
        self._credits: dict[Kind, float] = {}

    def scrub(self, entry: Entry, writers: Mapping[Kind, SlotWriter]) -> None:
        """Checks some of the pieces that the save has not written, and repairs the damaged ones."""
        elapsed, self._checked_at = time.monotonic() - self._checked_at, time.monotonic()
        share, self.has_met_damage = max(1 / _ROUND_SAVES, elapsed / _ROUND_SECONDS), False
        for kind, writer in writers.items():
            numbers = self._next_turn(kind, writer, share)
            for number, found in zip(numbers, writer.take_checksums(numbers), strict=True):
                if found != writer.piece_map.checksums[number]:
                    self.has_met_damage = True
                    self._repair(entry, writer, number)

    def _next_turn(self, kind: Kind, writer: SlotWriter, share: float) -> list[int]:
        """A piece that is larger than the budget is saved up for."""
        homes, numbers = writer.homes, np.flatnonzero(~writer.piece_map.fresh)
        if not len(numbers) or not writer.is_intact:
            return []
        # A job that restarts often would otherwise check the same few every time.
        cursor = self._cursors.setdefault(kind, random.Random().randrange(homes.size))
        numbers = np.roll(numbers, -homes.offsets[numbers].searchsorted(cursor))
        costs = homes.padded[numbers].cumsum()
        credit = self._credits.get(kind, 0) + max(share * costs[-1], _LEAST_BYTES)
        count = costs.searchsorted(credit, "right")
        self._credits[kind] = 0 if count == len(numbers) else credit - (count and costs[count - 1])
        self._cursors[kind] = int(homes.offsets[numbers[count % len(numbers)]])
        return list(numbers[:count].tolist())

    def _repair(self, entry: Entry, writer: SlotWriter, number: int) -> None:
        homes = writer.homes
        try:
            mend(self._tiers.reader(entry), homes, number, writer.buffers([number]))
        except CheckpointError as error:
            writer.piece_map.slots[number] = ABSENT
            name = _layout.label(homes.layout.path_of(homes.pieces[number]))
            message = "Cannot repair a shard of %s, so the next save writes it anew: %s"
            logging.warning(message, name, printable(error))


def mend(reader: Reader, homes: PieceOffsets, number: int, buffers: list[memoryview]) -> None:
    """Reads a good copy of a piece over the damaged one, which mends every save that shares it."""
    reader.layout, piece = homes.layout, homes.pieces[number]
    reader.read(int(homes.bundle_of[number]), [piece], buffers)
    name = _layout.label(homes.layout.path_of(piece))
    logging.warning("Repaired a damaged shard of %s from another host.", name)
