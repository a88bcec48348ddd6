"""Copies committed saves from the slots to the persistent tier."""

import collections
import contextlib
import time
from collections.abc import Sequence

import jax
from absl import logging

from muster import barrier
from muster.checkpointing import _base
from muster.checkpointing._base import CheckpointError, Permanent, SaveStats
from muster.checkpointing._formats import StepWriter, Storage, UploadPlace
from muster.checkpointing._history import Entry
from muster.checkpointing._peers import Group, failure
from muster.checkpointing._save import _gauges
from muster.checkpointing._save._checks import ReplicaCheck, explaining
from muster.checkpointing._save._tiers import Tiers
from muster.runtime._internal import announce

_PAUSES = (0.25, 1.0)  # Seconds before each further try. After those, a later save takes over.


class Upload:
    """Every process runs one for the same saves, and all end with the same outcome."""

    def __init__(
        self,
        tiers: Tiers,
        group: Group,
        entries: Sequence[Entry],
        storage: Storage,
        recent: Sequence[SaveStats],
        replicas: ReplicaCheck | None,
    ) -> None:
        assert tiers.persistent
        self._tiers, self._tier, self._group = tiers, tiers.persistent, group
        self.entries, self._storage, self._replicas = entries, storage, replicas
        self._stats = {stats.step: stats for stats in recent}
        self.error: CheckpointError | None = None
        self.over: set[str] = set()  # The saves that are stored, or that never can be.
        self.hopeless: dict[str, CheckpointError] = {}  # The latter, each with the reason.
        self.steps: list[int] | None = None  # What the tier holds afterwards.

    def run(self) -> None:
        for entry in self.entries:
            try:
                self._check_replicas(entry)
                self._retry(entry)
                self.over.add(entry.save.id)
                _gauges.show_stored(entry.save)
                self._tell(entry, None)
            except BaseException as error:
                self.error = failure(_problem(entry), error)
                if isinstance(error, Permanent):
                    self._tiers.local.doubts += 1  # Another process may have found damage here.
                    self.over.add(entry.save.id)
                    self.hopeless[entry.save.id] = error
                if not self._group.abandoned:
                    self._tell(entry, self.error)
                if not isinstance(error, CheckpointError | barrier.BarrierError):
                    raise

    def _tell(self, entry: Entry, error: CheckpointError | None) -> None:
        """An outage is one event, however many uploads it fails."""
        step, was_failing = entry.save.step, self._tier.is_failing
        self._tier.is_failing = bool(error)
        if error and not was_failing:
            announce("upload_failed", str(error), step=step)
        elif error and self._group.index == 0:
            logging.error("%s", error)
        elif was_failing and not error:
            message = f"Uploads work again: step {step} is in the store."
            announce("upload_resumed", message, step=step)

    def _check_replicas(self, entry: Entry) -> None:
        check, group, problem = self._replicas, self._group, _problem(entry)
        if not check or check.save.id != entry.save.id:
            check = None
        # After Ctrl-C, a process may not know of the last save. It must still vote.
        with explaining(check, group, problem), group.together("replicas", problem):
            if check:
                check.compare_the_rest()

    def _retry(self, entry: Entry) -> None:
        for pause in _PAUSES:
            try:
                return self._attempt(entry)
            except CheckpointError as error:
                if isinstance(error, Permanent) or self._group.abandoned:
                    raise
                if self._group.index == 0:
                    logging.warning("%s. Trying again.", str(error).rstrip("."))
            time.sleep(pause)
        self._attempt(entry)

    def _attempt(self, entry: Entry) -> None:
        # An early upload can run beside another. Each would take the other's files for debris.
        with self._tier.uploading if self._group.index == 0 else contextlib.nullcontext():
            self._store(entry)

    def _store(self, entry: Entry) -> None:
        group, persistent, save, problem = self._group, self._tier, entry.save, _problem(entry)
        stats = self._stats.get(save.step) or SaveStats(save.step)
        with _base.phase(stats, "upload_start"):
            # None if another try has published the save after all, or a later save of its step.
            place = group.lead(
                "upload start", problem, lambda: persistent.stage(save), UploadPlace | None
            )
        writer = self._write(entry, place, stats) if place else None

        def publish() -> list[int]:
            if writer:
                writer.finish(persistent.summary(save), str(jax.local_devices()[0]))
            return persistent.publish(place, save)

        with _base.phase(stats, "upload_commit"):
            self.steps = group.lead("upload commit", problem, publish, list[int])

    def _write(self, entry: Entry, place: UploadPlace, stats: SaveStats) -> StepWriter:
        group, options = self._group, self._tier.options
        store, reader = self._tier.store, self._tiers.reader(entry)
        writer = StepWriter(store, place, options.item_name, reader, self._storage)
        stats.bytes["upload"] = 0
        deadline = time.monotonic() + options.timeout

        def progress(count: int) -> None:
            stats.bytes["upload"] += count
            group.check()
            if time.monotonic() > deadline:
                raise TimeoutError("the upload ran out of time")

        with (
            group.together("upload", _problem(entry), group.store_timeout),
            _base.phase(stats, "upload"),
        ):
            try:
                writer.write(group.index, _share(entry, group.index), progress)
            finally:
                self._tiers.local.doubts += reader.has_met_damage
        return writer


def _problem(entry: Entry) -> str:
    return f"Cannot upload step {entry.save.step}"


def _share(entry: Entry, process: int) -> list[int]:
    """The bundles that a process uploads: each goes to its least busy holder, if it has one."""
    shares: dict[int, list[int]] = collections.defaultdict(list)
    for bundle in entry.save.bundles:
        holders = entry.holders.get(bundle) or entry.holders[_helper(entry, bundle)]
        shares[min(holders, key=lambda p: len(shares[p]))].append(bundle)
    return shares[process]


def _helper(entry: Entry, bundle: int) -> int:
    """For a bundle that must be rebuilt, a parity bundle of its group."""
    held = [b for member in entry.groups[bundle] for b in member.parity if b in entry.holders]
    return held[bundle % len(held)]
