"""The caller's side of saving: decides what a call to `save` means, and hands the work over."""

import collections
import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
from absl import logging
from msgspec.structs import replace

from muster import barrier
from muster.checkpointing import _base, _model, _pytree
from muster.checkpointing._base import BadNumbers, CheckpointError, SaveStats, Task
from muster.checkpointing._model import Catalog, Entry, History, UploadMark
from muster.checkpointing._protocol import _commit, _foresight, _group, _revisions
from muster.checkpointing._protocol._committer import Committer
from muster.checkpointing._protocol._job import Job
from muster.checkpointing._protocol._pacing import Pacer
from muster.checkpointing._protocol._scheduler import Agreed, UploadScheduler
from muster.checkpointing._protocol._staging import Passed, StagedSave, Stager
from muster.checkpointing._protocol._step_view import StepView
from muster.runtime import _internal as _runtime

NOTHING_LEFT = (
    "This run has committed checkpoints, but none can be recovered. Bring back the missing "
    "hosts or files, or use empty directories to start over."
)
_RECENT_SAVES = 100


class Saver:
    """One thread changes the history at a time: the caller's, or the job's `saving` thread.

    The caller's thread casts no vote of a save and starts no upload, so Ctrl-C cannot stop either
    halfway. For the same reason, values that belong together are assigned in one statement.
    """

    def __init__(self, job: Job, catalog: Catalog, start: str) -> None:
        self._job, self._recreated = job, start == "recreated"
        self._agreed = Agreed(self._resumed(catalog, catalog.latest, start == "new"))
        self.view = StepView(job.options, bool(job.persistent), self._agreed.history)
        self.stats: collections.deque[SaveStats] = collections.deque(maxlen=_RECENT_SAVES)
        self.uploads = UploadScheduler(job, self._agreed, self.stats)
        self._pacer = Pacer(job.options.local.max_overhead)
        self._stager = Stager(job, self._pacer)
        self._committer = Committer(job, self._agreed, self.uploads, self._pacer, self._stager)
        self._task: Task | None = None  # The last task given to the `saving` thread.
        self._adding: Task | None = None  # The last that adds metrics. They must not pile up.
        self.is_trainer = False  # As opposed to a manager that only looks at the run.
        self._unranked = _model.ranking(job.options.persistent) is not None  # Until it has warned.
        # When a step was last due for the store. A job that keeps restarting must not start anew.
        times = [save.time for save in self._agreed.history.persistent.values() if save.time]
        self.last_upload = time.monotonic() - max(0, time.time() - max(times, default=math.inf))

    def _resumed(self, catalog: Catalog, base: int | None, new_run: bool = False) -> History:
        job = self._job
        timeline = None if new_run and catalog.timeline else next(job.ids)

        def going_on_from(step: int | None) -> History:
            history = History.resumed(catalog, step, job.options, timeline)
            if not job.persistent:
                return dataclasses.replace(history, owed=())
            return dataclasses.replace(history, due=self._recreated and not history.persistent)

        if base is None or not catalog.live or (newest := catalog.live[-1].save.step) <= base:
            return going_on_from(base)
        return dataclasses.replace(going_on_from(base), ahead=(newest, going_on_from(newest)))

    def resume(self, catalog: Catalog, base: int) -> None:
        """Goes on from step `base`. Nothing is abandoned until the next save."""
        history = self._resumed(catalog, base)
        view = dataclasses.replace(self.view, history=history, last_due=None)
        self._agreed.history, self.view = history, view
        self.is_trainer |= self._is_restart_of_trainer(history)
        self._stager.last = "", {}  # The restore may have met damage, so check what is shared.
        # An upload takes the store over, and applies retention to the recorded timeline. So after a
        # rollback, or if another job may have gone on since, it waits for the first save.
        last = max((entry.save.step for entry in catalog.live if entry.stored), default=-1)
        rolled_back = any(entry.save.step > base for entry in catalog.live)
        if history.owed and history.owed[-1].save.step > last and not rolled_back:
            self.call("the rest of restore", lambda _: self.uploads.start())

    def _is_restart_of_trainer(self, history: History) -> bool:
        """Such a job may have no step left to save. Only process 0's answer counts."""
        made_by, own = history.newest.save.program if history.newest else (), self._job.program
        is_same_script = made_by[:1] in ((), own[:1])
        return made_by == own or (is_same_script and history.newest in history.kept)

    def foresee(self, state: Any) -> None:
        """Readies the first save of such a state in the background."""
        if not self._stager.template:
            leaves, treedef = jax.tree.flatten(state)
            known = self._job, self._stager, self._agreed.history, treedef, leaves
            self.wait()
            self._task = Task(self._job.saving, functools.partial(_foresight.foresee, *known))
            self._task.start()

    def forget_bad_numbers(self) -> None:
        """A restore has dealt with them."""
        if isinstance(self._committer.error, BadNumbers):
            self._committer.error = None

    def refresh(self, catalog: Catalog) -> None:
        """After a deletion, goes on from the newest step that is left. For the `saving` thread."""
        old = self._agreed.history
        for entry in catalog.live:
            entry.damaged = entry.save.id in old.damaged
        latest = max([*(entry.save.step for entry in old.kept), *old.persistent], default=-1)
        steps = [e.save.step for e in catalog.live if e.recoverable and e.save.step <= latest]
        history = self._resumed(catalog, max(steps, default=None))
        self._agreed.history = dataclasses.replace(history, due=old.due, stranded=old.stranded)

    def best(self) -> int | None:
        if (rule := _model.ranking(self._job.options.persistent)) is None:
            raise ValueError(
                "best_step ranks by Orbax's BestN, but the options have none. Pass "
                "PersistentCheckpointOptions(preservation_policy=ocp.checkpoint_managers.BestN(...))."
            )
        history = self.view.history
        is_due = self.view.accepted is not None and self.view.accepted == self.view.last_due
        if is_due or (self._task and self._task is self._adding):
            self.wait()  # Its metrics are process 0's, and arrive with the vote.
            history = self._agreed.history
        return _model.best(history.stored_after(history.uploading + history.owed), rule)

    def wait(self, timeout: float = math.inf) -> bool:
        """Whether the local save in flight ends in time. It is not collective."""
        return not (task := self._task) or task.wait(timeout)

    def settle(self, uploads: bool = False) -> None:
        """Waits for the save in flight, and lets the getters show its outcome."""
        self.wait()
        if uploads:
            self.uploads.finish()
        self.view = self.view.settled(self._agreed.history, self._pacer.interval)

    @property
    def error(self) -> CheckpointError | None:
        """What the next save raises."""
        return self._committer.error or self.uploads.loss

    @property
    def last_error(self) -> CheckpointError | None:
        """Of any earlier save, even if it has been raised."""
        return self._committer.last_error

    @property
    def standing_error(self) -> CheckpointError | None:
        """Of the last save, even if it has been raised."""
        return self._committer.standing_error

    def _settle_and_raise(self, uploads: bool = False) -> None:
        self.settle(uploads)
        if error := self._committer.error:
            self._committer.error = None
            raise error
        error, self.uploads.loss = self.uploads.loss, None
        if error:
            raise error

    def save(self, step: int, force: bool, is_last: bool, passed: Passed) -> bool:
        """A step that `is_last` before a preemption goes to every tier, but replaces no save."""
        latest, everywhere = self.view.latest(), force or is_last
        if latest is not None and (step < latest or (step == latest and everywhere)):
            self._settle_and_raise()  # If that save has failed, it no longer counts.
        view = self.view
        latest = view.latest()
        if latest is not None and step < latest:
            raise ValueError(
                f"Cannot save step {step}: the latest step is {latest}. To go back, "
                "restore an earlier step first. To start over, use empty directories."
            )
        upload = view.has_persistent and everywhere
        if step == latest and not everywhere:
            self._add_metrics(step, passed.metrics)
            saved, upload = False, step == view.last_due or step in view.persistent
        elif step in view.local_steps() and not self._needs_timeline_for(step):
            saved = force and self._save_again(step, passed)
            saved = saved or self._persist(step, passed.metrics)
        else:
            upload = upload or view.upload_due(step)
            if saved := everywhere or upload or view.local_due(step):
                self._hand_over(self._stage(step, everywhere, upload, passed))
        if self._unranked and passed.metrics is not None and not upload:
            self._warn_unranked(step)
        if (saved or step == latest) and not view.options.enable_async_checkpointing:
            self._settle_and_raise(uploads=True)
        return saved

    def _warn_unranked(self, step: int) -> None:
        self._unranked = False
        if self._job.index == 0:
            logging.warning(
                "Step %d has metrics, but is not due for the persistent tier, and only the steps "
                "there are ranked. To enter such a step, pass force=True.",
                step,
            )

    def _needs_timeline_for(self, step: int) -> bool:
        """Whether uploading a restored step takes a save of its own, to abandon the later ones."""
        history = self._agreed.history
        return self.view.has_persistent and not history.recorded and step not in history.persistent

    def _stage(self, step: int, force: bool, upload: bool, passed: Passed) -> StagedSave:
        job, stats = self._job, SaveStats(step)
        if self._agreed.history.stranded:  # `latest_step()` is None, which looks like a new run.
            raise CheckpointError(f"{NOTHING_LEFT} `restore` says what is missing.")
        self._stager.await_step(stats, passed.state)
        with _base.phase(stats, "wait"):
            self.wait()
        self._settle_and_raise()
        if job.votes.saves.abandoned:
            raise CheckpointError(
                f"{_commit.failure(step)}, because this manager has stopped: "
                f"{job.votes.saves.abandoned}\nClose it, and make a new one to go on."
            )
        if self._agreed.history.overflow and self._agreed.history.recorded:
            with _base.phase(stats, "wait"), _runtime.holding("pauses"):
                self.call(f"save({step})", lambda _: self.uploads.make_room(_commit.failure(step)))
        # Process 0 finds the other milestones in the background, once it has the metrics.
        milestone = upload and (force or self.view.wanted == "keep")
        mark: UploadMark = "keep" if milestone else "due" if upload else None
        staged = StagedSave(stats, force, mark, beside_upload=not self.uploads.wait(0))
        stands_in = not staged.beside_upload and self.uploads.outcome(0)[0].due
        try:
            history = self._agreed.history.before(step, force)
            self._stager.stage(staged, history, passed, upload or stands_in)
        except BaseException as error:
            # The snapshot may have failed here alone. Vote "no", or the others would wait until
            # their timeout.
            staged.error, staged.refused = error, not isinstance(error, OSError | MemoryError)
        return staged

    def _hand_over(self, staged: StagedSave) -> None:
        task = Task(self._job.saving, functools.partial(self._committer.run, staged))
        accepted = self.view.accepting(staged.stats.step, staged.force, bool(staged.upload))
        self.is_trainer = True
        if staged.upload:
            self.last_upload = time.monotonic()
        if not staged.refused:
            self.stats.append(staged.stats)
            self._task, self.view = task, accepted
            return task.start()
        self._task = task
        task.start()
        # Only bad input waits for the vote. After a failed computation the others may be stuck.
        if (
            isinstance(staged.error, TypeError | ValueError)
            and task.wait()
            and self._committer.error
        ):
            self.stats.append(staged.stats)
            self.view = accepted  # Another process has accepted the step, and counts it.
        if not self.view.options.enable_async_checkpointing:
            self.settle()
            self._committer.error = None  # The others raise it now, so do not raise it later.
        assert staged.error
        raise staged.error

    def _save_again(self, step: int, passed: Passed) -> bool:
        """Replaces a kept step, unless that would change nothing but its metrics."""
        staged = self._stage(step, True, self.view.has_persistent, passed)
        staged.unless_same = True
        self._hand_over(staged)
        self._settle_and_raise()
        return staged.committed

    def _persist(self, step: int, metrics: Any) -> bool:
        """Has a kept step uploaded, with `metrics` if any. Returns whether a tier lacked either."""
        job, agreed, uploads = self._job, self._agreed, self.uploads
        entry = agreed.history.kept[-1]
        as_json = _pytree.take_metrics(metrics, needed=job.index == 0)

        def upload(failed: list[Any]) -> bool:
            late = job.votes.saves.lead("metrics", _commit.failure(step), as_json, str | None)
            save = replace(entry.save, metrics=late or entry.save.metrics, stand_in=False)
            if is_amended := save != entry.save:
                _revisions.amend(job, agreed, uploads, entry, save)
            return self._upload_as_milestone(entry, any(failed)) or is_amended

        with _runtime.holding("pauses"):
            return bool(self.call(f"save({step}, force=True)", upload, int(bool(uploads.error))))

    def _upload_as_milestone(self, entry: Entry, has_failed: bool) -> bool:
        """For the `saving` thread. Returns whether that takes an upload."""
        agreed, uploads = self._agreed, self.uploads
        if not self._job.persistent or agreed.history.is_persistent(entry):
            return False
        self._job.local.mark(entry.save, "keep")
        agreed.history = agreed.history.owing(entry)
        # Some processes may know already that the running upload has failed, and some not yet.
        if entry in agreed.history.uploading and not has_failed:
            return False
        uploads.finish()
        uploads.start()
        return entry in agreed.history.uploading

    def _add_metrics(self, step: int, metrics: Any) -> None:
        """For a repeated call. Only process 0 knows if there are any, so all must ask."""
        job, agreed, was_due = self._job, self._agreed, step == self.view.last_due
        as_json = _pytree.take_metrics(metrics, needed=job.index == 0)

        def add() -> None:
            if _commit.meet(job, name := f"save({step}) again") is None:
                raise CheckpointError(f"Another process did not call {name}. Call alike on all.")
            if entry := _revisions.replaced(agreed.history, step):  # Unless its save has failed.
                old, problem = entry.save.metrics, _commit.failure(step)
                whole = lambda: _revisions.merged(old, as_json())  # noqa: E731
                if (new := job.votes.saves.lead("metrics", problem, whole, str | None)) != old:
                    save = replace(entry.save, metrics=new)
                    _revisions.amend(job, agreed, self.uploads, entry, save)
                    if was_due:
                        self._upload_as_milestone(entry, has_failed=False)

        if self._adding:
            self._adding.wait()
        if metrics is not None or job.size > 1:
            task = Task(job.saving, functools.partial(self._committer.run_after, step, add))
            self._task = self._adding = task
            task.start()

    def call(
        self,
        name: str,
        work: Callable[[list[Any]], Any],
        argument: int | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Once all have come to the call `name`, does `work` in the `saving` thread.

        `work` gets the processes' distinct arguments.
        """
        job = self._job

        def meet_and_work() -> Any:
            if (arguments := _commit.meet(job, name, argument, timeout)) is None:
                raise CheckpointError(f"Another process did not call {name}. Call alike on all.")
            return work(arguments)

        self.wait()
        task = self._task = Task(job.saving, functools.partial(job.votes.guarded, meet_and_work))
        self.settle()
        if task.error:
            missing = isinstance(task.error, barrier.BarrierError)
            raise task.error if missing else _group.failure(f"Cannot finish {name}", task.error)
        return task.result
