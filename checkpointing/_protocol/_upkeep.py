"""What follows a commit: slots are freed and readied, and shared pieces are checked."""

import random
import time

import numpy as np
from absl import logging

from muster.checkpointing import _model
from muster.checkpointing._base import CheckpointError
from muster.checkpointing._local import Filling, Kind
from muster.checkpointing._model import ABSENT, PATIENCE, Entry, History, Homes
from muster.checkpointing._protocol._job import Job
from muster.checkpointing._protocol._staging import StagedSave
from muster.checkpointing._reading import Reader
from muster.runtime._internal import printable

# Every shared piece is checked once in this many saves, or in these seconds if that is sooner.
_ROUND_SAVES, _ROUND_SECONDS = 64, 60.0
_LEAST_BYTES = 1 << 20  # Checked at every save, since less would save no time.


class Upkeep:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.has_met_damage = False  # At the last check.
        self._checked_at = time.monotonic()
        self._cursors: dict[Kind, int] = {}  # An offset among the homes, where checking goes on.
        self._credits: dict[Kind, float] = {}
        self._saves = 0
        self._needed_at: list[int] = []  # The last two saves at which an upload took a slot.
        self._had_upload_slot = False

    def _slots(self, history: History, is_upload_slow: bool) -> int:
        """One is for the next save, and one more for an upload that outlasts its step's place.

        Between uploads that follow each other closely it stays, since it costs more to make again.
        """
        last, before, *_ = [*self._needed_at[::-1], -2 * PATIENCE, -4 * PATIENCE]
        recurs = max(last - before, self._saves - last) <= PATIENCE
        keep = self._job.options.local.max_to_keep
        return _model.slot_count(keep, is_upload_slow or recurs or len(history.held) > keep)

    def prune(self, history: History, staged: StagedSave) -> None:
        job, self._saves = self._job, self._saves + 1
        has_upload_slot = len(history.held) > job.options.local.max_to_keep
        if has_upload_slot and not self._had_upload_slot:
            self._needed_at = [*self._needed_at[-1:], self._saves]
        self._had_upload_slot = has_upload_slot
        job.local.prune(history.held, self._slots(history, False) - len(history.held))
        stocks = {kind: filling.stock for kind, filling in staged.fillings.items()}
        job.reserves.trim({kind: s.homes.spans(s.heat > 0) for kind, s in stocks.items()})

    def prepare(self, history: History, staged: StagedSave, has_upload_ended: bool) -> None:
        """Readies the next save's slot, and one more if the next commit is to free none."""
        oldest = history.kept[0]
        is_slow = not has_upload_ended and oldest in history.uploading and len(history.kept) > 1
        count = min(1 + is_slow, self._slots(history, is_slow) - len(history.held))
        stocks = {kind: filling.stock for kind, filling in staged.fillings.items()}
        wanted = {k: (s.homes.size, s.homes.spans(s.heat == PATIENCE)) for k, s in stocks.items()}
        self._job.reserves.prepare(count, wanted)

    def scrub(self, entry: Entry, staged: StagedSave) -> None:
        """Checks some of the pieces that the save has not written, and repairs the damaged ones."""
        elapsed, self._checked_at = time.monotonic() - self._checked_at, time.monotonic()
        share, self.has_met_damage = max(1 / _ROUND_SAVES, elapsed / _ROUND_SECONDS), False
        for kind, filling in staged.fillings.items():
            numbers = self._next_turn(kind, filling, share)
            for number, found in zip(numbers, filling.take_checksums(numbers), strict=True):
                if found != filling.stock.checksums[number]:
                    self.has_met_damage = True
                    self._repair(entry, filling, number)

    def _next_turn(self, kind: Kind, filling: Filling, share: float) -> list[int]:
        """A piece that is larger than the budget is saved up for."""
        homes, numbers = filling.homes, np.flatnonzero(~filling.stock.fresh)
        if not len(numbers) or not filling.is_intact:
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

    def _repair(self, entry: Entry, filling: Filling, number: int) -> None:
        homes = filling.homes
        try:
            mend(self._job.reader(entry), homes, number, filling.buffers([number]))
        except CheckpointError as error:
            filling.stock.slots[number] = ABSENT
            name = _model.label(homes.layout.path_of(homes.pieces[number]))
            message = "Cannot repair a shard of %s, so the next save writes it anew: %s"
            logging.warning(message, name, printable(error))


def mend(reader: Reader, homes: Homes, number: int, buffers: list[memoryview]) -> None:
    """Reads a good copy of a piece over the damaged one, which mends every save that shares it."""
    reader.layout, piece = homes.layout, homes.pieces[number]
    reader.read(int(homes.bundle_of[number]), [piece], buffers)
    name = _model.label(homes.layout.path_of(piece))
    logging.warning("Repaired a damaged shard of %s from another host.", name)
