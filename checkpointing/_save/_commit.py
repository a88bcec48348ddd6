"""The part of a save that runs in the background: agree, check, copy, commit, prune, upload."""

import time
from collections.abc import Callable
from typing import NamedTuple

from absl import logging
from msgspec.structs import replace

from muster.checkpointing import _base
from muster.checkpointing._base import (
    BadNumbers,
    CheckpointError,
    CheckpointManagerOptions,
    Drift,
    SaveStats,
)
from muster.checkpointing._history import Entry, Ledger, UploadMark
from muster.checkpointing._local import Kind, Slot, SlotWriter
from muster.checkpointing._peers import Votes, failure
from muster.checkpointing._save import _gauges, _redundancy
from muster.checkpointing._save._agreement import AgreedSave, Agreement, Ballot, Refused, problem
from muster.checkpointing._save._checks import FlawCheck, ReplicaCheck, explaining
from muster.checkpointing._save._disk import Disk
from muster.checkpointing._save._pacing import Pacer
from muster.checkpointing._save._scrub import Scrubber
from muster.checkpointing._save._slots import SlotBudget
from muster.checkpointing._save._staging import SaveOrder, StagedSave, Stager
from muster.checkpointing._save._tiers import Tiers
from muster.checkpointing._save._uploader import Uploader
from muster.runtime import _internal as _runtime


class CommittedSave(NamedTuple):
    entry: Entry
    writers: dict[Kind, SlotWriter]


class Committer:
    def __init__(
        self,
        tiers: Tiers,
        votes: Votes,
        options: CheckpointManagerOptions,
        ledger: Ledger,
        uploads: Uploader,
        stager: Stager,
        pacer: Pacer,
        slots: SlotBudget,
        disk: Disk,
    ) -> None:
        self._tiers, self._votes, self._options, self._ledger = tiers, votes, options, ledger
        self._uploads, self._stager, self._pacer = uploads, stager, pacer
        self._slots, self._disk, self._scrubber = slots, disk, Scrubber(tiers)
        self.agreement = Agreement(tiers, votes, options, stager, disk)
        self.flaws = FlawCheck(tiers, votes.saves)
        self.error: CheckpointError | None = None  # Of the last save, until the caller takes it.
        self.standing_error: CheckpointError | None = None  # The same, until a save succeeds.
        self.last_error: CheckpointError | None = None  # The same, for good.

    def run(self, order: SaveOrder, staged: StagedSave | BaseException) -> bool:
        """Returns whether it has committed the save."""
        slot = staged.slot if isinstance(staged, StagedSave) else None
        committed = None
        try:
            started = time.thread_time()
            staged, stall = _await_devices(order, staged)
            if not (agreed := self._agree(order, staged)):
                return False
            mark = self._admit(order, agreed)
            committed = self._commit(order.stats, agreed, mark)
            self._follow_up(order.stats, committed, mark)
            self._pacer.background, self._pacer.stall = time.thread_time() - started, stall
        except BaseException as error:
            is_bad = isinstance(error, BadNumbers | Drift)
            is_handled = is_bad and bool(order.supervision)
            self._report(order.stats.step, error, bool(committed), is_handled)
            if not committed:
                self._undo(slot, error)
            if is_bad and not is_handled:
                self._secure_last_good_step()
        return bool(committed)

    def run_after(self, step: int, work: Callable[[], None]) -> None:
        """Does more work on a step in the background. Its error is raised as a save's is."""
        try:
            self._votes.guarded(work)
        except BaseException as error:
            self.error = self.last_error = self.error or failure(problem(step), error)

    def _agree(self, order: SaveOrder, staged: StagedSave | BaseException) -> AgreedSave | None:
        """None if there is nothing to commit."""
        pacer, uploads = self._pacer, self._uploads
        if self._tiers.persistent:
            self._tiers.persistent.begin_saving()
        own = Ballot(
            uploading=order.beside_upload,
            knows_of_loss=uploads.is_loss_reported,
            interval=pacer.proposal(),
            distrust=self._scrubber.has_met_damage,
        )
        history = self._ledger.history.before(order.stats.step, order.force)
        staged, _, ballots = agreed = self.agreement.reach(order, staged, history, own)
        self._stager.template = staged.template  # The processes may have joined their stages.
        pacer.interval = max((b.interval for b in ballots if b.interval), default=pacer.interval)
        if order.unless_same and not any(ballot.news or ballot.distrust for ballot in ballots):
            self._stager.cancel()
            self._tiers.local.discard(staged.slot)
            return None
        if not any(ballot.uploading for ballot in ballots):
            uploads.finish(is_loss_reported=any(ballot.knows_of_loss for ballot in ballots))
        return agreed

    def _admit(self, order: SaveOrder, agreed: AgreedSave) -> UploadMark:
        """Checks the numbers, and settles whether the save is to be uploaded."""
        (staged, manifest, ballots), step = agreed, order.stats.step
        history, plan = self._ledger.history.before(step, order.force), staged.template.plan
        flaws, marks = [ballot.flaws for ballot in ballots], {ballot.upload for ballot in ballots}
        self.flaws.check(manifest.save.id, plan, flaws, history.base, problem(step))
        if order.is_fallback:
            has_room = not any(ballot.is_cramped for ballot in ballots)
            fallback = history.fallback(has_room, bool(self._tiers.persistent), any(marks))
            manifest.save = replace(manifest.save, fallback=fallback)
            marks |= {"keep"} if fallback == "interim" else set()
        mark = self._ledger.agree(step, order.force, marks)
        if mark and not any(marks):
            manifest.save = replace(manifest.save, stand_in=True)
        return mark

    def _commit(self, stats: SaveStats, agreed: AgreedSave, mark: UploadMark) -> CommittedSave:
        """Places the copies and commits. On return, every host has recorded the commit."""
        tiers, group, (staged, manifest, _) = self._tiers, self._votes.saves, agreed
        template = staged.template
        mode, sampling = self._options.check_replicas, staged.snapshot.sampling
        replicas = ReplicaCheck(tiers.peers, mode, manifest.save, template, sampling)
        is_first = not self._ledger.history.recorded  # Of its timeline.
        timeout, text = group.store_timeout if is_first else None, problem(stats.step)
        with (
            explaining(replicas, group, text),
            group.together("placed", text, timeout, _base.phase(stats, "vote")),
        ):
            with _base.phase(stats, "copy"):
                replicas.compare()
                copies, stats.bytes["copy"] = self._protect(agreed)
            with _base.phase(stats, "manifest"):
                tiers.record(manifest.timeline, is_first)
                if is_first and tiers.persistent and group.leads:
                    with _runtime.watchdog_paused():  # In a bucket it copies the abandoned steps.
                        tiers.persistent.record(manifest.timeline)
                manifest.upload = mark
                staged.slot.write(manifest)
        with group.together("recorded", text, meet=False), _base.phase(stats, "record"):
            staged.slot.commit()
        entry = Entry(manifest.save, True, template.plan.holders)
        if template.parity_hosts:
            entry = _redundancy.parity_entry(template, manifest)
        committed = CommittedSave(entry, {"own": staged.own, "copies": copies})
        self._stager.note_commit(entry.save.id, staged, committed.writers)
        self._uploads.replicas, self.standing_error = replicas, None
        self._ledger.commit(entry, mark)
        return committed

    def _protect(self, agreed: AgreedSave) -> tuple[SlotWriter, int]:
        """Takes in what this process keeps for its peers, and counts the bytes received."""
        tiers, (staged, manifest, ballots) = self._tiers, agreed
        try:
            if staged.template.parity_hosts:
                return _redundancy.make_parity(
                    tiers, staged, manifest, any(b.distrust for b in ballots)
                )
            return _redundancy.fetch_copies(tiers, staged, manifest)
        except OSError as error:
            raise self._disk.explained(staged.template.plan, error) from None

    def _follow_up(self, stats: SaveStats, committed: CommittedSave, mark: UploadMark) -> None:
        ledger, uploads = self._ledger, self._uploads
        piece_maps = {kind: writer.piece_map for kind, writer in committed.writers.items()}
        if mark == "keep" or ledger.history.overflow:
            uploads.finish()  # Uploads start only at a save, so a milestone waits here.
        with _base.phase(stats, "prune"):
            self._slots.prune(ledger.history, piece_maps)
            self._scrubber.scrub(committed.entry, committed.writers)
        uploads.start()
        _gauges.show_local(committed.entry.save, self._tiers.local)
        self._slots.prepare(ledger.history, piece_maps, uploads.wait(0))

    def _report(self, step: int, error: BaseException, is_committed: bool, quiet: bool) -> None:
        if not isinstance(error, Refused):
            after = f"Step {step} is committed, but what follows a commit has failed"
            self.error = failure(after if is_committed else problem(step), error)
            self.last_error = self.standing_error = self.error
            if not (quiet or self._votes.saves.abandoned):
                logging.error("%s", self.error)
            self._votes.stop_unless_shared(error)
        self._stager.distrust()  # Damage to a shared piece may be the cause.
        self._stager.compares_all |= isinstance(error, Drift)
        self._stager.cancel()

    def _undo(self, slot: Slot | None, error: BaseException) -> None:
        # A `CheckpointError` is the verdict of a vote. After any other error, this process does not
        # know whether all had placed their data, and so whether others have recorded a commit.
        in_doubt = bool(slot and slot.state != "free") and not isinstance(error, CheckpointError)
        self._ledger.fail(self.agreement.was_due, in_doubt)
        if slot and not in_doubt:
            self._tiers.local.discard(slot)
        if isinstance(error.__cause__, OSError) and not in_doubt:
            self._slots.give_back_spare_memory()

    def _secure_last_good_step(self) -> None:
        """The job is likely to end now, and nobody may restart it before its hosts are gone."""
        history = self._ledger.history
        # The two differ during a rollback, whose first save must come before any upload.
        if self._tiers.persistent and history.newest is history.base:
            self._uploads.finish()
            self._ledger.owe_newest()
            self._uploads.start()


def _await_devices(
    order: SaveOrder, staged: StagedSave | BaseException
) -> tuple[StagedSave | BaseException, float]:
    """Also returns the seconds from the end of the step until the devices had been read."""
    stall = 0.0
    try:
        if isinstance(staged, StagedSave):
            if "device" in order.stats.seconds:  # The caller has waited for the step.
                stall = staged.snapshot.await_transfers()
            else:
                with _base.phase(order.stats, "device"):
                    staged.snapshot.await_transfers()
            if order.supervision:
                order.supervision.review()
    except Exception as error:
        return error, 0
    return staged, stall
