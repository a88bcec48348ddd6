"""Compares what the local tier will need with what its disk has."""

import dataclasses
import errno
import shutil

import psutil
from absl import logging

from muster.checkpointing import _layout, _local
from muster.checkpointing._base import LocalCheckpointOptions
from muster.checkpointing._local import Lease
from muster.checkpointing._peers import Topology
from muster.checkpointing._pytree import Plan
from muster.checkpointing._save._staging import Template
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

    def _shortage(self, plan: Plan) -> str | None:
        """It takes the other directories on the same disk to hold as much as this one does."""
        directory, topology = self.lease.directory, self.topology
        hosts = {topology.locations[process].host for process in topology.disk_sharers}
        try:
            held = len(hosts) * _local.run_size(directory, self.run)
            room = shutil.disk_usage(directory).free + held
        except OSError:
            return None
        private = _layout.bundle_size(plan.pieces[plan.private_bundle])
        slot = _layout.slot_bytes(plan.layout, plan.routes, set(topology.disk_sharers), private)
        if topology.parity_hosts:
            slot += slot // (len(topology.parity_hosts) - 1)
        copies = len(plan.holders[plan.private_bundle])
        text = _layout.shortage(slot, room, copies, self.options, self.has_persistent)
        return text and f"The local tier at {printable(directory)} {text}."
