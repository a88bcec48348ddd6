"""The part of a save that runs in the background, step by step."""

import time
from collections.abc import Callable

from absl import logging
from msgspec.structs import replace

from muster.checkpointing import _base
from muster.checkpointing._base import BadNumbers, CheckpointError, Drift
from muster.checkpointing._protocol import _commit, _group, _parity
from muster.checkpointing._protocol._flaws import FlawCheck
from muster.checkpointing._protocol._job import Job
from muster.checkpointing._protocol._pacing import Pacer
from muster.checkpointing._protocol._replicas import ReplicaCheck
from muster.checkpointing._protocol._scheduler import Agreed, UploadScheduler
from muster.checkpointing._protocol._staging import StagedSave, Stager
from muster.checkpointing._protocol._upkeep import Upkeep


class Committer:
    def __init__(
        self, job: Job, agreed: Agreed, uploads: UploadScheduler, pacer: Pacer, stager: Stager
    ) -> None:
        self._job, self._agreed, self._uploads, self._pacer = job, agreed, uploads, pacer
        self.error: CheckpointError | None = None  # Of the last save, until the caller takes it.
        self.last_error: CheckpointError | None = None
        self.standing_error: CheckpointError | None = None  # The same, until a save succeeds.
        self._stager = stager
        self._upkeep, self.flaws = Upkeep(job), FlawCheck(job)

    def run(self, staged: StagedSave) -> None:
        try:
            started = time.thread_time()
            if not self._agree(staged):
                return
            self._commit(staged)
            if staged.upload == "keep" or self._agreed.history.overflow:
                self._uploads.finish()  # Uploads start only at a save, so a milestone waits here.
            self._prune(staged)
            self._uploads.start()
            self._upkeep.prepare(self._agreed.history, staged, self._uploads.wait(0))
            self._pacer.background = time.thread_time() - started + staged.stall
        except BaseException as error:
            self._fail(staged, error)
            if isinstance(error, BadNumbers | Drift):
                self._secure_last_good_step()

    def run_after(self, step: int, work: Callable[[], None]) -> None:
        """Does more work on a step in the background. Its error is raised as a save's is."""
        try:
            self._job.votes.guarded(work)
        except BaseException as error:
            self.error = self.last_error = self.error or _group.failure(
                _commit.failure(step), error
            )

    def _agree(self, staged: StagedSave) -> bool:
        """Returns whether there is anything to commit."""
        job, agreed, pacer, step = self._job, self._agreed, self._pacer, staged.stats.step
        if job.persistent:
            job.persistent.begin_saving()
        own = _commit.Ballot(uploading=staged.beside_upload, interval=pacer.proposal())
        own.distrust = self._upkeep.has_met_damage
        own.knows_of_loss = self._uploads.is_loss_reported
        history = agreed.history.before(step, staged.force)
        if job.parity_hosts:  # Before the vote, since a peer may ask right after it.
            last = history.kept[-1] if history.kept else None
            job.peers.services["spans"] = _parity.SpanServer(job, staged, last).answer
        ballots = _commit.agree(job, staged, history, own)
        assert staged.template and staged.slot and staged.slot.manifest
        manifest = staged.slot.manifest
        self._stager.template = staged.template  # The processes may have joined their stages.
        pacer.interval = max((b.interval for b in ballots if b.interval), default=pacer.interval)
        if staged.unless_same and not any(ballot.news or ballot.distrust for ballot in ballots):
            job.local.discard(staged.slot)
            return False
        if not any(ballot.uploading for ballot in ballots):
            self._uploads.finish(is_loss_reported=any(b.knows_of_loss for b in ballots))
        history, flaws = agreed.history.before(step, staged.force), [b.flaws for b in ballots]
        plan, problem = staged.template.plan, _commit.failure(step)
        self.flaws.check(manifest.save.id, plan, flaws, history.base, problem)
        agreed.history, staged.upload = history.agreed(marks := {b.upload for b in ballots})
        if staged.upload and not any(marks):
            manifest.save = replace(manifest.save, stand_in=True)
        return True

    def _commit(self, staged: StagedSave) -> None:
        job, history = self._job, self._agreed.history
        assert staged.template and staged.snapshot and staged.slot and staged.slot.manifest
        sampling = staged.snapshot.sampling
        replicas = ReplicaCheck(job, staged.slot.manifest.save, staged.template, sampling)
        entry = _commit.commit(
            job, staged, None if history.recorded else history.timeline, replicas
        )
        history = history.committed(entry, job.options.local.max_to_keep, staged.upload)
        self._agreed.history, staged.committed = history, True
        self._stager.last = entry.save.id, {k: f.stock for k, f in staged.fillings.items()}
        self._stager.has_met_drift, self._uploads.replicas = False, replicas
        self._stager.rotation.remember(sampling)
        self.standing_error = None

    def _secure_last_good_step(self) -> None:
        """The job is likely to end now, and nobody may restart it before its hosts are gone."""
        if self._job.persistent and self._agreed.history.newest is self._agreed.history.base:
            self._uploads.finish()
            self._agreed.history = self._agreed.history.closing()
            self._uploads.start()

    def _prune(self, staged: StagedSave) -> None:
        job, history = self._job, self._agreed.history
        with _base.phase(staged.stats, "prune"):
            job.local.mend()
            job.lease.mend()
            self._upkeep.prune(history, staged)
            self._upkeep.scrub(history.kept[-1], staged)

    def _fail(self, staged: StagedSave, error: BaseException) -> None:
        job, step, slot = self._job, staged.stats.step, staged.slot
        if not isinstance(error, _commit.Refused):
            after = f"Step {step} is committed, but what follows a commit has failed"
            self.error = _group.failure(after if staged.committed else _commit.failure(step), error)
            self.last_error = self.standing_error = self.error
            if not job.votes.saves.abandoned:
                logging.error("%s", self.error)
            job.votes.stop_unless_shared(error)
        # Damage to a shared piece may be the cause, so the next save relies on nothing unchecked.
        self._stager.last = "", {}
        self._stager.has_met_drift |= isinstance(error, Drift)
        if staged.snapshot:
            staged.snapshot.cancel()
        if staged.committed:
            return
        # A `CheckpointError` is the verdict of a vote. After any other error, this process does not
        # know whether all had placed their data, and so whether others have recorded a commit.
        in_doubt = bool(slot and slot.state != "free") and not isinstance(error, CheckpointError)
        was_due = bool(staged.upload) and not staged.refused
        self._agreed.history = self._agreed.history.failed(was_due, in_doubt)
        if slot and not in_doubt:
            job.local.discard(slot)
            if isinstance(staged.error, OSError):
                job.reserves.trim({})
