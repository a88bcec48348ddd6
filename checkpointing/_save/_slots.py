"""How many slots a process holds, and whether its disk has room for them."""

import contextlib
import dataclasses
import errno
import shutil
from collections.abc import Mapping
from typing import Any

import psutil
from absl import logging

from muster.checkpointing import _layout, _local, _pytree
from muster.checkpointing._base import LocalCheckpointOptions
from muster.checkpointing._history import History
from muster.checkpointing._layout import ABSENT, PATIENCE, PieceMap, Spans
from muster.checkpointing._local import Kind, Lease, LocalTier, Preallocator
from muster.checkpointing._peers import Topology
from muster.checkpointing._pytree import Plan
from muster.checkpointing._save._staging import Stager, Template
from muster.runtime._internal import printable

_AMPLE = 4  # Room is ample if it is this many times what all the slots could take.


@dataclasses.dataclass(frozen=True)
class Disk:
    lease: Lease
    run: str
    topology: Topology
    options: LocalCheckpointOptions
    has_persistent: bool

    def warn_if_short(self, template: Template) -> None:
        """For a moment at which no process grows a slot. A short job may never need them all."""
        if not template.is_measured and self.topology.index == self.topology.disk_sharers[0]:
            template.is_measured = True
            if text := self._shortage(template.plan):
                logging.warning("%s", text)

    def explained(self, template: Template | None, error: BaseException) -> BaseException:
        """The error, with advice if the disk is full."""
        is_full = isinstance(error, OSError) and error.errno == errno.ENOSPC
        text = self._shortage(template.plan) if is_full and template else None
        return OSError(f"{error}. {text}") if text else error

    def is_ample(self, size: int) -> bool:
        """For slots of that size in all, on each process."""
        room = min(shutil.disk_usage(self.lease.directory).free, psutil.virtual_memory().available)
        return bool(_AMPLE * size * len(self.topology.disk_sharers) <= room)

    def has_room_for_fallbacks(self, plan: Plan) -> bool:
        slots = _layout.slot_count(self.options.max_to_keep, self.has_persistent) + 2
        return slots * self._slot_size(plan) <= self._room()

    def _room(self) -> int:
        """It takes the other directories on the same disk to hold as much as this one does."""
        directory, topology = self.lease.directory, self.topology
        hosts = {topology.locations[process].host for process in topology.disk_sharers}
        held = 0
        with contextlib.suppress(FileNotFoundError):
            held = len(hosts) * _local.run_size(directory, self.run)
        return shutil.disk_usage(directory).free + held

    def _slot_size(self, plan: Plan) -> int:
        """Over all the processes on this disk."""
        topology, private = self.topology, _layout.bundle_size(plan.pieces[plan.private_bundle])
        slot = _layout.slot_bytes(plan.layout, plan.routes, set(topology.disk_sharers), private)
        return slot + (slot // (len(topology.parity_hosts) - 1) if topology.parity_hosts else 0)

    def _shortage(self, plan: Plan) -> str | None:
        try:
            room = self._room()
        except OSError:
            return None
        slot, copies = self._slot_size(plan), len(plan.holders[plan.private_bundle])
        text = _layout.shortage(slot, room, copies, self.options, self.has_persistent)
        return text and f"The local tier at {printable(self.lease.directory)} {text}."


class SlotBudget:
    """For the `saving` thread."""

    def __init__(self, local: LocalTier, preallocator: Preallocator, disk: Disk) -> None:
        self._local, self._preallocator, self._disk = local, preallocator, disk
        self._keep = disk.options.max_to_keep
        self._saves = 0
        self._needed_at: list[int] = []  # The last two saves at which an upload took a slot.
        self._had_upload_slot = False

    def _slots(self, history: History, is_upload_slow: bool) -> int:
        """One is for the next save, and one more for an upload that outlasts its step's place.

        Between uploads that follow each other closely it stays, since it costs more to make again.
        """
        last, before, *_ = [*self._needed_at[::-1], -2 * PATIENCE, -4 * PATIENCE]
        recurs = max(last - before, self._saves - last) <= PATIENCE
        return _layout.slot_count(
            self._keep, is_upload_slow or recurs or history.passing > self._keep
        )

    def prune(self, history: History, piece_maps: Mapping[Kind, PieceMap]) -> None:
        self._local.mend()
        self._disk.lease.mend()
        self._saves += 1
        has_upload_slot = history.passing > self._keep
        if has_upload_slot and not self._had_upload_slot:
            self._needed_at = [*self._needed_at[-1:], self._saves]
        self._had_upload_slot = has_upload_slot
        self._local.prune(history.held, self._slots(history, False) - history.passing)
        self._preallocator.trim({kind: s.homes.spans(s.heat > 0) for kind, s in piece_maps.items()})

    def prepare(
        self, history: History, piece_maps: Mapping[Kind, PieceMap], has_upload_ended: bool
    ) -> None:
        """Readies the next save's slot, and one more if the next commit is to free none."""
        oldest = history.kept[0]
        is_slow = not has_upload_ended and oldest in history.uploading and len(history.kept) > 1
        count = min(1 + is_slow, self._slots(history, is_slow) - history.passing)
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
            size = _received_size(plan, len(disk.topology.parity_hosts))
            wanted: dict[Kind, tuple[int, Spans]] = {
                "own": (plan.size, plan.homes.spans()),
                "copies": (size, Spans([0], [size])),
            }
            if earlier:
                own, copies = earlier["own"].carried_to(plan.homes), earlier["copies"]
                wanted["own"] = plan.size, plan.homes.spans((own.heat > 0) | (own.slots == ABSENT))
                wanted["copies"] = copies.homes.size, copies.homes.spans(copies.heat > 0)
            # Nobody knows yet how much of the state is frozen, and so how little later slots need.
            slots, free = self._keep + 1, len(local.free_slots())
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
