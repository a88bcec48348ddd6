"""Takes saves from snapshot to commit to upload, and keeps track of what is held."""

import collections
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from absl import logging

from muster import barrier
from muster.checkpointing import _base, _model, _pytree
from muster.checkpointing._base import CheckpointError, SaveStats, Task
from muster.checkpointing._model import Catalog, Entry, History, UploadMark, retained
from muster.checkpointing._persistent import Storage
from muster.checkpointing._protocol import _commit, _group, _pacing, _restore
from muster.checkpointing._protocol._commit import StagedSave
from muster.checkpointing._protocol._job import Job
from muster.checkpointing._protocol._step_view import StepView
from muster.checkpointing._protocol._upload import Upload
from muster.checkpointing._pytree import Plan, Snapshot

_RECENT_SAVES = 100


class _Running(NamedTuple):
    upload: Upload
    task: Task

    @property
    def error(self) -> CheckpointError | None:
        if self.task.error and not self.upload.error:
            return _group.failure("Cannot upload", self.task.error)
        return self.upload.error

    def entered_in(self, history: History) -> History:
        return history.uploaded(self.upload.over, self.upload.steps, whole=not self.error)


class Saver:
    """One thread works here at a time: the caller's, or the job's `saving` thread.

    The caller's thread never votes and never starts an upload, so Ctrl-C cannot stop either
    halfway. Whatever belongs together is assigned in one statement, for the same reason.
    """

    def __init__(self, job: Job, catalog: Catalog, start: str) -> None:
        self._job, self._recreated = job, start == "recreated"
        self.storage = Storage()
        self.stats: collections.deque[SaveStats] = collections.deque(maxlen=_RECENT_SAVES)
        self.error: CheckpointError | None = None  # Of the last local save.
        self._upload_error: CheckpointError | None = None
        self._task: Task | None = None
        self._running: _Running | None = None
        self._plan: Plan | None = None
        budget = job.options.local.max_overhead
        self._pacer = _pacing.Pacer(budget) if budget else None
        self._interval = 1
        self._background_cpu = 0.0
        self.history = self._resumed(catalog, catalog.latest, start == "new")
        self.view = self._view(self.history, None)

    def _resumed(self, catalog: Catalog, base: int | None, fresh: bool = False) -> History:
        job = self._job
        timeline = None if fresh and catalog.timeline else next(job.ids)
        history = History.resumed(catalog, base, job.options, timeline)
        if not job.persistent:
            return dataclasses.replace(history, owed=())
        return dataclasses.replace(history, due=self._recreated and not history.persistent)

    def _view(self, history: History, last_due: int | None) -> StepView:
        persistent = sorted({*history.persistent, *(e.save.step for e in self._uploading)})
        held = [*persistent, *(entry.save.step for entry in (*history.kept, *history.owed))]
        if self._running:  # List no step that its retention is about to delete.
            persistent = retained(persistent, self._job.options.persistent)
        return StepView(
            options=self._job.options,
            has_persistent=self._job.persistent is not None,
            local=[entry.save.step for entry in history.kept],
            persistent=persistent,
            held=held,
            last_due=last_due,
            interval=self._interval,
        )

    def begin_restore(self, step: int | None) -> None:
        """Waits for the save and the upload in flight, and for every process to ask for `step`."""
        self.wait()
        asked = self._call(
            "restore", lambda steps: steps, step, self._job.votes.saves.store_timeout
        )
        if len(asked) > 1:
            steps = " and ".join(f"step={step}" for step in asked[:2])
            raise _restore.Refusal(
                f"Processes ask for different steps: {steps}. Pass the same on all."
            )
        self.settle(uploads=True)

    def resume(self, catalog: Catalog, base: int) -> None:
        """Goes on from step `base`. Nothing is abandoned until the next save."""
        history = self._resumed(catalog, base)
        self.history, self.view = history, self._view(history, None)
        # An upload takes the store over, and applies retention to the recorded timeline. So after a
        # rollback, or if another job may have gone on since, it waits for the first save.
        last = max((entry.save.step for entry in catalog.live if entry.stored), default=-1)
        rolled_back = any(entry.save.step > base for entry in catalog.live)
        if history.owed and history.owed[-1].save.step > last and not rolled_back:
            self._call("the rest of restore", lambda _: self._start_upload())

    @property
    def _uploading(self) -> Sequence[Entry]:
        return running.upload.entries if (running := self._running) else ()

    def wait(self, timeout: float = math.inf) -> None:
        """Waits for the local save in flight. It changes nothing, so it is not collective."""
        if task := self._task:
            task.wait(timeout)

    def wait_for_upload(self, timeout: float = math.inf) -> None:
        if running := self._running:
            running.task.wait(timeout)

    @property
    def upload_error(self) -> CheckpointError | None:
        running = self._running
        return running.error if running and running.task.wait(0) else self._upload_error

    def settle(self, uploads: bool = False) -> None:
        """Waits for the save in flight, and enters its outcome in the ledger."""
        self.wait()
        if uploads:
            self._end_upload()
        self.view = self._view(self.history, self.view.last_due)

    def raise_error(self) -> None:
        error, self.error = self.error, None
        if error:
            raise error

    def save(
        self, step: int, state: Any, process_state: Any, metadata: Any, force: bool, upload: bool
    ) -> None:
        job = self._job
        if self.history.stranded:  # The caller may have taken `latest_step()` for a new run's.
            raise CheckpointError(f"{_restore.NOTHING_LEFT} `restore` says what is missing.")
        stats = SaveStats(step)
        with _base.phase(stats, "wait"):
            self.settle()
        self.raise_error()
        if job.votes.saves.abandoned:
            raise CheckpointError(
                f"{_commit.failure(step)}, because this manager has stopped: "
                f"{job.votes.saves.abandoned}\nClose it, and make a new one to go on."
            )
        period = job.options.persistent.keep_period
        milestone = upload and (force or bool(period and step % period == 0))
        staged = StagedSave(stats, force, "keep" if milestone else "due" if upload else None)
        try:
            self._snapshot(staged, state, process_state, metadata)
        except BaseException as error:
            # The snapshot may have failed here alone. Vote "no", or the others would wait.
            staged.error, staged.refused = error, not isinstance(error, OSError | MemoryError)
        task = Task(job.saving, functools.partial(self._finish, staged))
        accepted = self.view.accepting(step, upload)
        if not staged.refused:
            self.stats.append(stats)
            self._task, self.view = task, accepted
            return task.start()
        self._task = task
        task.start()
        # Not after a failed computation: the others may be stuck in it, and would never vote.
        if isinstance(staged.error, TypeError | ValueError) and task.wait() and self.error:
            self.stats.append(stats)
            self.view = accepted  # Another process has accepted the step, and counts it.
        if not job.options.enable_async_checkpointing:
            self.settle()
            self.error = None  # The others raise it from this same call.
        assert staged.error
        raise staged.error

    def _snapshot(self, staged: StagedSave, state: Any, process_state: Any, metadata: Any) -> None:
        job, stats, history = self._job, staged.stats, self.history
        staged.metadata = _model.encode_extra("custom_metadata", metadata, _model.LARGEST_METADATA)
        own = _model.encode_extra("process_state", process_state, _model.LARGEST_PROCESS_STATE)
        with _base.phase(stats, "snapshot"):
            leaves, treedef = jax.tree.flatten(state)
            plan = self._plan
            warm = plan and plan.treedef == treedef and plan.signature == _pytree.signature(leaves)
            if not plan or not warm:
                plan = self._plan = Plan(
                    state, job.index, job.peers.locations, job.options.local.copies
                )
            staged.plan, stats.bytes["snapshot"] = plan, plan.size
            try:
                staged.snapshot = Snapshot(plan, leaves.copy(), own)
                computing = staged.snapshot.await_step() if self._pacer else 0.0
                if history.spared is not None:
                    # A damaged manifest may be all that shows there was a commit.
                    job.local.prune(history.spared, 1, damaged=bool(history.newest))
                staged.slot = job.local.acquire()
                warm = warm and staged.slot.files["own"].is_ready(plan.size)
                staged.snapshot.copy(staged.slot.files["own"].views(plan.size, plan.views))
            except (RuntimeError, ValueError, TypeError):
                for leaf, value in zip(plan.layout.leaves, leaves, strict=True):
                    _model.check_alive(leaf.path, value)
                raise
        if self._pacer:
            blocked = stats.seconds["wait"] + stats.seconds["snapshot"] - computing
            self._pacer.observe(
                stats.step, blocked, blocked + self._background_cpu if warm else None
            )

    def _finish(self, staged: StagedSave) -> None:
        try:
            started = time.thread_time()
            self._commit(staged)
            self._after_commit(staged)
            self._background_cpu = time.thread_time() - started
        except BaseException as error:
            self._fail(staged, error)

    def _commit(self, staged: StagedSave) -> None:
        job = self._job
        if job.persistent:
            job.persistent.begin_saving()
        uploading = bool(self._running and not self._running.task.wait(0))
        own = _commit.Ballot(
            uploading=uploading, interval=self._pacer.proposal() if self._pacer else None
        )
        ballots = _commit.agree(job, staged, self.history.timeline, own)
        self._interval = max((b.interval for b in ballots if b.interval), default=self._interval)
        if not any(ballot.uploading for ballot in ballots):
            self._end_upload()
        history = self.history = self.history.agreed()
        marks = {ballot.upload for ballot in ballots}
        due = history.due or any(marks)
        mark: UploadMark = "due" if any(marks) or (due and not self._running) else None
        mark = staged.upload = "keep" if "keep" in marks else mark
        entry = _commit.commit(job, staged, None if history.recorded else history.timeline)
        keep = job.options.local.max_to_keep
        self.history, staged.committed = history.committed(entry, keep, due, mark == "keep"), True

    def _after_commit(self, staged: StagedSave) -> None:
        job = self._job
        # Nothing starts an upload between two saves, so a milestone waits here for its turn.
        if staged.upload == "keep" or self.history.overflow(self._uploading):
            self._end_upload()
        if lost := self.history.overflow():
            self.history = self.history.without(lost)
            steps = [entry.save.step for entry in lost]
            logging.error("The steps %s could not be uploaded, and their slots are needed.", steps)
        with _base.phase(staged.stats, "prune"):
            held = self.history.held(self._uploading)
            # A slot that an upload has let go is kept for the next one.
            most = job.options.local.max_to_keep + 1 + bool(job.persistent)
            job.local.prune(held, most - len(held))
        self._start_upload()

    def _fail(self, staged: StagedSave, error: BaseException) -> None:
        job, step = self._job, staged.stats.step
        if not isinstance(error, _commit.Refused):
            committed = f"Step {step} is committed, but what follows a commit has failed"
            self.error = _group.failure(
                committed if staged.committed else _commit.failure(step), error
            )
            if not job.votes.saves.abandoned:
                logging.error("%s", self.error)
            job.votes.stop_unless_shared(error)
        if staged.committed:
            return
        if staged.upload and not staged.refused:
            self.history = dataclasses.replace(self.history, due=True)
        # A `CheckpointError` is the verdict of a vote. After any other, this process has not
        # learnt whether all had placed their data, and so whether others have recorded a commit.
        if staged.slot and staged.slot.state != "free" and not isinstance(error, CheckpointError):
            self.history = self.history.in_doubt(self._uploading)
        elif staged.slot:
            job.local.discard(staged.slot)

    def _start_upload(self) -> None:
        """Starts what is owed or due, unless an upload is running."""
        job = self._job
        if self._running or not (job.persistent and (self.history.owed or self.history.due)):
            return
        history, entries = self.history.next_upload()
        if entries:
            upload = Upload(job, job.votes.uploads, entries, self.storage, self.stats.copy())
            task = Task(job.uploading, functools.partial(job.votes.guarded, upload.run))
            self.history, self._running = history, _Running(upload, task)
            task.start()

    def _end_upload(self) -> None:
        if running := self._running:
            running.task.wait()
            history = running.entered_in(self.history)
            self.history, self._running, self._upload_error = history, None, running.error

    def history_after_upload(self) -> History:
        """Waits for the upload in flight. It changes nothing, so it is not collective."""
        running, history = self._running, self.history
        return running.entered_in(history) if running and running.task.wait() else history

    def needs_timeline_for(self, step: int) -> bool:
        """Whether uploading a restored step must be a save of its own, to abandon later ones."""
        history = self.history
        return bool(
            self._job.persistent and not history.recorded and step not in history.persistent
        )

    def _call(
        self,
        call: str,
        work: Callable[[list[Any]], Any],
        news: Any = None,
        timeout: float | None = None,
    ) -> Any:
        """Once all have come to `call`, does `work` in the `saving` thread, with all their news."""
        job = self._job

        def meet_and_work() -> Any:
            if (ballots := _commit.meet(job, call, news, timeout)) is None:
                raise CheckpointError(f"Another process did not call {call}. Call alike on all.")
            return work(ballots)

        task = self._task = Task(job.saving, functools.partial(job.votes.guarded, meet_and_work))
        task.wait()
        self.settle()
        if task.error:
            missing = isinstance(task.error, barrier.BarrierError)
            raise task.error if missing else _group.failure(f"Cannot finish {call}", task.error)
        return task.result

    def persist(self, step: int) -> bool:
        """Has a kept step uploaded, and returns whether that took a new upload."""
        self.settle()
        self.raise_error()
        entry = [entry for entry in self.history.kept if entry.save.step == step][-1]
        if not self._job.persistent or self.history.is_persistent(entry):
            return False

        def upload(failed: list[bool]) -> bool:
            self._job.local.mark(entry.save.id, "keep")
            self.history = self.history.owing(entry)
            # An upload ends alike on every process, but not at the same instant.
            if entry in self._uploading and not any(failed):
                return False
            self._end_upload()
            self._start_upload()
            return entry in self._uploading

        return bool(self._call(f"save({step}, force=True)", upload, int(bool(self.upload_error))))

    def upload_the_rest(self) -> None:
        """What `close` does in the `saving` thread: makes the newest step persistent."""
        job = self._job
        if self.error and isinstance(self.error.__cause__, barrier.BarrierError):
            raise self.error.__cause__  # A process is missing. Do not wait for it a second time.
        while _commit.meet(job, "close") is None:
            pass  # Another process was a save ahead, and that save has now failed.
        self._end_upload()
        if job.persistent and (newest := self.history.newest):
            self.history = dataclasses.replace(self.history.owing(newest), due=False)
            self._start_upload()
            running = self._running
            self._end_upload()
            if running and running.task.error:
                raise running.task.error
