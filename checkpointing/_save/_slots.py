"""How many slots a process holds, and which of their memory it has ready."""

import contextlib
from collections.abc import Mapping
from typing import Any

from muster.checkpointing import _layout, _pytree
from muster.checkpointing._history import History
from muster.checkpointing._layout import ABSENT, PATIENCE, PieceMap, Spans
from muster.checkpointing._local import Kind, LocalTier, Preallocator
from muster.checkpointing._pytree import Plan
from muster.checkpointing._save._disk import Disk
from muster.checkpointing._save._staging import Stager


class SlotBudget:
    """For the `saving` thread."""

    def __init__(self, local: LocalTier, preallocator: Preallocator, disk: Disk) -> None:
        self._local, self._preallocator, self._disk = local, preallocator, disk
        self._saves = 0
        self._needed_at: list[int] = []  # The last two saves at which an upload took a slot.
        self._had_upload_slot = False

    def _slots(self, history: History, is_upload_slow: bool) -> int:
        """One is for the next save, and one more for an upload that outlasts its step's place.

        Between uploads that follow each other closely it stays, since it costs more to make again.
        """
        last, before, *_ = [*self._needed_at[::-1], -2 * PATIENCE, -4 * PATIENCE]
        recurs = max(last - before, self._saves - last) <= PATIENCE
        fit = self._disk.fit
        return fit.slots(is_upload_slow or recurs or history.passing > fit.keep)

    def prune(self, history: History, piece_maps: Mapping[Kind, PieceMap]) -> None:
        self._local.mend()
        self._disk.lease.mend()
        self._saves += 1
        has_upload_slot = history.passing > self._disk.fit.keep
        if has_upload_slot and not self._had_upload_slot:
            self._needed_at = [*self._needed_at[-1:], self._saves]
        self._had_upload_slot = has_upload_slot
        self._local.prune(history.held, self._slots(history, False) - history.passing)
        self._preallocator.trim({kind: s.homes.spans(s.heat > 0) for kind, s in piece_maps.items()})

    def release(self, history: History) -> None:
        """Frees the slot of an upload that has ended between two saves."""
        self._local.prune(history.held, spare=1)

    def prepare(
        self, history: History, piece_maps: Mapping[Kind, PieceMap], has_upload_ended: bool
    ) -> None:
        """Readies the next save's slot, and one more if the next commit is to free none."""
        oldest = history.kept[0]
        is_slow = not has_upload_ended and oldest in history.uploading and len(history.kept) > 1
        count = min(1 + is_slow, max(0, self._slots(history, is_slow) - history.passing))
        wanted = {
            k: (s.homes.size, s.homes.spans(s.heat == PATIENCE)) for k, s in piece_maps.items()
        }
        self._preallocator.prepare(count, wanted)

    def give_back_spare_memory(self) -> None:
        self._preallocator.trim({})

    def prepare_first_save(
        self, stager: Stager, history: History, treedef: Any, leaves: list[Any]
    ) -> None:
        """While the trainer compiles. It is a guess, and the save does whatever it has missed."""
        local, disk = self._local, self._disk
        with contextlib.suppress(Exception):
            structure = _pytree.foreseen_structure(treedef, leaves, disk.topology.size)
            template = stager.template = stager.template_for(structure)
            plan, _ = template.plan, template.samples
            slot, earlier = stager.earlier(history)
            size = _received_size(plan, len(template.parity_hosts))
            wanted: dict[Kind, tuple[int, Spans]] = {
                "own": (plan.size, plan.homes.spans()),
                "copies": (size, Spans([0], [size])),
            }
            if earlier:
                own, copies = earlier["own"].carried_to(plan.homes), earlier["copies"]
                wanted["own"] = plan.size, plan.homes.spans((own.heat > 0) | (own.slots == ABSENT))
                wanted["copies"] = copies.homes.size, copies.homes.spans(copies.heat > 0)
            # Nobody knows yet how much of the state is frozen, and so how little later slots need.
            slots, free = template.fit.slots(False), len(local.free_slots())
            if disk.is_ample(slots * (plan.size + size)):
                count = max(min(free, 1), slots - (len(local.slots) - free))
            else:
                count = min(free, 1) if earlier else 1
            self._preallocator.prepare(count, wanted, slot)


def _received_size(plan: Plan, parity_hosts: int) -> int:
    """It takes the other processes' own leaves to be as large as this one's."""
    if parity_hosts:
        return plan.size // (parity_hosts - 1)
    layout = plan.layout
    return sum(
        _layout.bundle_size(
            layout.shared_pieces(b) if b < layout.shared else plan.pieces[plan.private_bundle]
        )
        for b in plan.incoming
    )
