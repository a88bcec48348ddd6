"""How much room the local tier has, and the best fit for it. See docs/sizing.md."""

import contextlib
import errno
import mmap
import shutil
from collections.abc import Callable

from absl import logging

from muster.checkpointing import _layout, _local, _peers
from muster.checkpointing._base import LocalCheckpointOptions
from muster.checkpointing._layout import Fit
from muster.checkpointing._local import Lease
from muster.checkpointing._peers import Topology
from muster.checkpointing._pytree import Plan
from muster.runtime._internal import describe_size, printable

_AMPLE = 4  # Room is ample if it is this many times what all the slots could take.
_FOR_TRAINER = 0.15  # Of a memory limit, or else half of what is left of it.


class Disk:
    """Make it before any process that shares the disk can begin a save."""

    def __init__(
        self,
        lease: Lease,
        run: str,
        topology: Topology,
        options: LocalCheckpointOptions,
        has_persistent: bool,
    ) -> None:
        self.lease, self.topology, self._has_persistent = lease, topology, has_persistent
        hosts = len({location.host for location in topology.locations})
        self.fits = _layout.fits(options, hosts, has_persistent)
        self.fit = self.fits[0]  # That of the last save. All processes have agreed on it.
        self._is_chosen = bool(options.max_to_keep or options.copies or options.parity)
        # It takes the other directories on the same disk to hold as much as this one does.
        neighbours = {topology.locations[process].host for process in topology.disk_sharers}
        held = 0
        with contextlib.suppress(FileNotFoundError):
            held = len(neighbours) * _local.run_size(lease.directory, run)
        self._disk_room = shutil.disk_usage(lease.directory).free + held
        pools = _local.memory_pools() if _local.is_in_ram(lease.directory.stat().st_dev) else []
        self._taken_by_others = [max(0, pool.shared - held) for pool in pools]
        self._said: str | None = None

    def _room(self) -> tuple[int, str]:
        """For all of the run's files, and what limits it. The trainer's memory counts as of now."""
        rooms = [(self._disk_room, "its disk")]
        for pool, taken in zip(_local.memory_pools(), self._taken_by_others, strict=False):
            left = max(0, pool.left + pool.shared - taken)
            rooms.append((left - min(int(_FOR_TRAINER * pool.limit), left // 2), pool.name))
        return min(rooms)

    def _need(self, plan: Plan, fit: Fit, more_slots: int = 0) -> int:
        """Over all the processes on this disk, if every leaf changes."""
        sharers, private = self.topology.disk_sharers, plan.pieces[plan.private_bundle]
        slot = _layout.slot_bytes(
            plan.layout, plan.routes, set(sharers), _layout.bundle_size(private)
        )
        if groups := self.topology.parity_groups(fit.parity):
            slot += slot // (min(map(len, groups)) - 1)
        slot += len(sharers) * (2 * len(plan.table) + 3 * mmap.PAGESIZE)  # With the manifests.
        return (fit.slots(self._has_persistent) + more_slots) * slot

    def choose(self, plan_for: Callable[[int], Plan]) -> Fit:
        """This process's proposal. `plan_for` takes the number of copies."""
        room = self._room()[0]
        for fit in self.fits[self.fits.index(self.fit) :]:
            if self._need(plan_for(fit.copies), fit) <= room:
                return fit
        if self._is_chosen:  # Leaves may be frozen, or the job too short to use every slot.
            return fit
        raise OSError(errno.ENOSPC, self._shortage(plan_for(fit.copies), fit))

    def adopt(self, plan: Plan, fit: Fit) -> None:
        """The processes have agreed on it."""
        topology, old, self.fit = self.topology, self.fit, fit
        if fit != old and topology.index == 0:
            logging.warning("Some host has no room for %s, so the local tier has %s.", old, fit)
            if fit.parity != old.parity:
                _peers.warn_if_exposed(topology, fit.copies, fit.parity)
        if self._said != plan.digest and topology.index == topology.disk_sharers[0]:
            self._said = plan.digest
            if self._need(plan, fit) > self._room()[0]:
                logging.warning("%s", self._shortage(plan, fit))

    def explained(self, plan: Plan | None, error: BaseException) -> BaseException:
        """The error, with advice if the disk is full."""
        is_full = isinstance(error, OSError) and error.errno == errno.ENOSPC
        if is_full and plan and self._need(plan, self.fit) > self._room()[0]:
            return OSError(f"{error}. {self._shortage(plan, self.fit)}")
        return error

    def is_ample(self, size: int) -> bool:
        """For slots of that size in all, on each process."""
        return _AMPLE * size * len(self.topology.disk_sharers) <= self._room()[0]

    def has_room_for_fallbacks(self, plan: Plan, fit: Fit) -> bool:
        return self._need(plan, fit, more_slots=2) <= self._room()[0]

    def _shortage(self, plan: Plan, fit: Fit) -> str:
        (room, limit), directory = self._room(), printable(self.lease.directory)
        advice = (
            "leave out max_to_keep, copies and parity, so that Muster chooses"
            if self._is_chosen
            else "set max_to_keep=1 if most leaves are frozen, so that Muster tries"
        )
        return (
            f"The local tier at {directory} needs {describe_size(self._need(plan, fit))} with "
            f"{fit}, if every leaf changes. But {limit} has room for {describe_size(room)}. Give "
            f"it more, use more hosts, or {advice}."
        )
