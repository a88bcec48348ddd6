"""Puts the pieces of one save into the data files of one kind, unless they are there already."""

import ctypes
import shutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from muster.checkpointing import _base, _layout
from muster.checkpointing._layout import (
    ABSENT,
    NOTHING,
    PATIENCE,
    Description,
    Ints,
    PieceMap,
    PieceOffsets,
    Spans,
)
from muster.checkpointing._local._files import DataFile
from muster.checkpointing._local._manifest import Extent, Kind
from muster.checkpointing._local._slot import Slot
from muster.checkpointing._local._tier import LocalTier

_compare = ctypes.CDLL(None).memcmp
_compare.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def same_bytes(one: np.ndarray[Any, Any], other: Any) -> bool:
    """It stops at the first difference, so an array that has changed costs next to nothing."""
    one, other = np.ascontiguousarray(one), np.ascontiguousarray(other)
    return one.nbytes == other.nbytes and not _compare(
        one.ctypes.data, other.ctypes.data, one.nbytes
    )


class SlotWriter:
    """Every piece starts where an earlier save has it, if one does, and `claim` moves it."""

    def __init__(
        self, tier: LocalTier, slot: Slot, kind: Kind, homes: PieceOffsets, earlier: PieceMap | None
    ) -> None:
        """The save of `earlier` must be in a slot of the same family, and stay there."""
        self._tier, self._slot, self._kind, self.homes = tier, slot, kind, homes
        self._files: dict[int, DataFile] = {}
        old = self.old = earlier.carried_to(homes) if earlier else PieceMap.empty(homes)
        for number in set(old.slots.tolist()) - {ABSENT}:
            file = self._files[number] = tier.file(slot.family, number, kind)
            size = file.attach()
            if earlier and earlier.breaks.get(number, file.breaks) != file.breaks:
                size = 0
            old.slots[(old.offsets + homes.padded > size) & (old.slots == number)] = ABSENT
        self.piece_map = old.carried_to(homes)
        self._breaks = {number: file.breaks for number, file in self._files.items()}
        self._overflow: dict[int, Spans] = {}  # By slot, what it has claimed beyond the homes.
        self.allocated = False  # Whether it has had to wait for fresh memory.
        self.found_damage = False

    def claim(self, numbers: Sequence[int]) -> None:
        """Gives some pieces a place to be written to. Only one thread may call it at a time."""
        homes, left = self.homes, np.array(numbers, np.int64)
        if not len(left):
            return
        usage = self._tier.usage(self._slot.family, without=self._slot)
        usable: list[tuple[Slot, Spans]] = []
        for slot in self._slots(needs_more=lambda: not usable):
            file = slot.files[self._kind]
            taken = usage.get((slot.number, self._kind), NOTHING)
            taken |= self._overflow.get(slot.number, NOTHING)
            if (taken and file.has_vanished) or self._is_left_to_reader(file):
                continue
            usable.append((slot, taken))
            is_taken = taken.overlaps(homes.offsets[left], homes.stops[left])
            if len(chosen := left[~is_taken]):
                self._place(slot, chosen, homes.offsets[chosen], taken)
            if not len(left := left[is_taken]):
                return
        # The layout has shifted, and kept saves have other pieces at these homes in every file.
        slot, taken = usable[0]
        offsets = (taken | Spans([0], [homes.size])).gaps_for(homes.padded[left])
        spans = self._place(slot, left, offsets, taken)
        self._overflow[slot.number] = self._overflow.get(slot.number, NOTHING) | spans

    def _place(self, slot: Slot, numbers: Ints, offsets: Ints, taken: Spans) -> Spans:
        file, piece_map = slot.files[self._kind], self.piece_map
        spans = Spans(offsets, offsets + self.homes.padded[numbers])
        file.reserve(max(self.homes.size, taken.end, spans.end))
        if not file.backed.covers(spans.starts, spans.stops).all():
            self.allocated = True
            file.back(spans)
        self._files[slot.number] = file
        self._breaks.setdefault(slot.number, file.breaks)
        piece_map.slots[numbers], piece_map.offsets[numbers] = slot.number, offsets
        piece_map.fresh[numbers] = True
        return spans

    def _slots(self, needs_more: Callable[[], bool]) -> Iterator[Slot]:
        yield self._slot
        yield from (slot for slot in self._tier.family(self._slot.family) if slot is not self._slot)
        while needs_more():
            yield self._tier.add_slot()

    def _is_left_to_reader(self, file: DataFile) -> bool:
        """A file stays as it is while it is exported, unless the disk is too full for another."""
        return file.is_being_read() and shutil.disk_usage(file.path).free > 4 * self.homes.size

    @property
    def is_intact(self) -> bool:
        """Whether its files can still be read through their mappings."""
        return all(f.attach() and f.breaks == self._breaks[n] for n, f in self._files.items())

    def arrays(self, numbers: Sequence[int]) -> list[Any]:
        """The arrays to write claimed pieces into."""
        if self._overflow:
            return [self.homes.pieces[number].view(self.memory(number)) for number in numbers]
        slots = self.piece_map.slots[np.array(numbers, np.int64)].tolist()
        views = {slot: self._files[slot].views(self.homes) for slot in set(slots)}
        return [views[slot][number] for slot, number in zip(slots, numbers, strict=True)]

    def held(self, number: int) -> np.ndarray[Any, Any]:
        """The piece as the earlier save has it."""
        memory = self._files[int(self.old.slots[number])].memory
        return self.homes.pieces[number].view(memory, int(self.old.offsets[number]))

    def is_unchanged(self, number: int, part: tuple[Any, ...], value: Any) -> bool:
        """Whether that part of the piece had the same bytes in the earlier save."""
        return same_bytes(self.held(number)[part], value)

    def memory(self, number: int) -> memoryview:
        """The file that has a piece, from that piece on."""
        return self._files[int(self.piece_map.slots[number])].memory[
            int(self.piece_map.offsets[number]) :
        ]

    def buffers(self, numbers: Sequence[int]) -> list[memoryview]:
        """The padded bytes of some pieces."""
        piece_map, which = self.piece_map, np.array(numbers, np.int64)
        starts, files = piece_map.offsets[which], self._files
        places = piece_map.slots[which], starts, starts + self.homes.padded[which]
        rows = zip(*(column.tolist() for column in places), strict=True)
        return [files[slot].memory[start:stop] for slot, start, stop in rows]

    def take_checksums(self, numbers: Sequence[int]) -> list[str]:
        """Of the bytes that some pieces have now."""
        pairs = zip(numbers, self.buffers(numbers), strict=True)
        return [_base.checksum(data[: self.homes.pieces[number].nbytes]) for number, data in pairs]

    def forget_damaged(self) -> None:
        """Checks an earlier save that was read from a manifest, so that no damage is handed on."""
        if not self.old.checked:
            numbers = np.flatnonzero(self.old.slots != ABSENT).tolist()
            for number, found in zip(numbers, self.take_checksums(numbers), strict=True):
                if found != self.old.checksums[number]:
                    self.old.slots[number] = self.piece_map.slots[number] = ABSENT

    def seal(self, threads: int, find_flaws: bool) -> None:
        """Takes the checksums of what has been written, and shares what is as before."""
        old, piece_map, pieces = self.old, self.piece_map, self.homes.pieces

        def examine(numbers: range) -> None:
            which = slice(numbers.start, numbers.stop)
            if find_flaws:
                found = _layout.examine(self.memory(numbers.start), pieces[which])
                piece_map.checksums[which], piece_map.flaws[which] = found
            else:
                piece_map.checksums[which] = self.take_checksums(numbers)

        batches = [
            numbers[batch.start : batch.stop]
            for numbers in piece_map.stretches(piece_map.fresh | (not old.checked))
            for batch in _layout.batches_to_examine(pieces[numbers.start : numbers.stop])
        ]
        _base.in_parallel(examine, batches, threads)
        for number in np.flatnonzero(piece_map.fresh).tolist():
            if piece_map.checksums[number] == old.checksums[number]:
                self._share_again(number)

    def _share_again(self, number: int) -> None:
        """For a piece that was written, and has the checksum that it had before."""
        old, piece_map, (value,) = self.old, self.piece_map, self.arrays([number])
        if old.slots[number] == ABSENT:
            self.found_damage = True
        elif self.is_unchanged(number, (...,), value):
            piece_map.slots[number] = old.slots[number]
            piece_map.offsets[number] = old.offsets[number]
            piece_map.fresh[number] = False
        else:
            self.found_damage = True
            if (
                _base.checksum(self.held(number).reshape(-1).view(np.uint8))
                != old.checksums[number]
            ):
                self.held(number)[...] = value  # This mends the earlier saves that share it.

    def finish(self, descriptions: dict[int, Description]) -> dict[int, Extent]:
        """Once every piece has its place and its checksum, the extent of each bundle."""
        homes, old, piece_map = self.homes, self.old, self.piece_map
        assert (piece_map.slots != ABSENT).all()
        # A piece that is new keeps its spare homes until the next save has shown what it does.
        written = np.where(old.slots == ABSENT, 1, PATIENCE)
        piece_map.heat = np.where(piece_map.fresh, written, (old.heat - 1).clip(0))
        piece_map.checked, piece_map.breaks = True, self._breaks
        return {
            bundle: Extent(
                self._kind,
                homes.starts[bundle],
                _layout.bundle_size(homes.bundles[bundle]),
                descriptions[bundle],
                runs,
            )
            for bundle, runs in piece_map.runs(self._slot.number).items()
        }
