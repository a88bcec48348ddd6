"""The caller's side of saving: decides what a call to `save` means, and hands the work over."""

import collections
import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
from absl import logging
from msgspec.structs import replace

from muster import barrier
from muster.checkpointing import _base, _history, _pytree
from muster.checkpointing._base import (
    BadNumbers,
    CheckpointError,
    CheckpointManagerOptions,
    SaveStats,
    Task,
    Worker,
)
from muster.checkpointing._history import Catalog, History, Ledger, StepView, UploadMark
from muster.checkpointing._local import Preallocator
from muster.checkpointing._peers import Votes, failure
from muster.checkpointing._save import _gauges, _revisions
from muster.checkpointing._save._agreement import problem
from muster.checkpointing._save._commit import Committer
from muster.checkpointing._save._disk import Disk
from muster.checkpointing._save._pacing import Pacer
from muster.checkpointing._save._slots import SlotBudget
from muster.checkpointing._save._staging import Passed, SaveOrder, StagedSave, Stager
from muster.checkpointing._save._tiers import Tiers
from muster.checkpointing._save._uploader import Uploader
from muster.runtime import _internal as _runtime

NOTHING_LEFT = (
    "This run has committed checkpoints, but none can be recovered. Bring back the missing "
    "hosts or files, or use empty directories to start over."
)
_RECENT_SAVES = 100

# Where the step at which the job stops must go. None for any other step.
LastStep = Literal["locally", "everywhere", None]


class Threads(NamedTuple):
    saving: Worker
    uploading: Worker
    preallocator: Preallocator


class Saver:
    """One thread changes the history at a time: the caller's, or the `saving` thread.

    The caller's thread casts no vote of a save and starts no upload, so Ctrl-C cannot stop either
    halfway. For the same reason, values that belong together are assigned in one statement.
    """

    def __init__(
        self,
        tiers: Tiers,
        votes: Votes,
        options: CheckpointManagerOptions,
        disk: Disk,
        threads: Threads,
        catalog: Catalog,
        start: str,
    ) -> None:
        self._votes, self.thread, has_persistent = votes, threads.saving, bool(tiers.persistent)
        self.ledger = ledger = Ledger(options, has_persistent, votes.next_id, catalog, start)
        self.view = StepView(options, has_persistent, ledger.history)
        self.stats: collections.deque[SaveStats] = collections.deque(maxlen=_RECENT_SAVES)
        self.uploads = uploads = Uploader(tiers, votes, ledger, threads.uploading, self.stats)
        self._pacer = pacer = Pacer(options.local.max_overhead)
        self._stager = stager = Stager(tiers.local, disk, options, pacer)
        self._slots = slots = SlotBudget(tiers.local, threads.preallocator, disk)
        self._committer = Committer(
            tiers, votes, options, ledger, uploads, stager, pacer, slots, disk
        )
        self.meet, self.flaws = self._committer.agreement.meet, self._committer.flaws
        self._task: Task | None = None  # The last task given to the `saving` thread.
        self._adding: Task | None = None  # The last that adds metrics. They must not pile up.
        self.is_trainer = False  # As opposed to a manager that only looks at the run.
        self._may_warn_unranked = _history.ranking(options.persistent) is not None
        # When a step was last due for the store. A job that keeps restarting must not start anew.
        times = [save.time for save in self.ledger.history.persistent.values() if save.time]
        self.last_upload = time.monotonic() - max(0, time.time() - max(times, default=math.inf))
        if stored := list(ledger.history.persistent.values()):
            _gauges.show_stored(stored[-1])

    def resume(self, catalog: Catalog, base: int) -> None:
        """Goes on from step `base`. Nothing is abandoned until the next save."""
        self.ledger.resume(catalog, base)
        history = self.ledger.history
        self.view = dataclasses.replace(self.view, history=history, last_due=None, polled=-1)
        self.is_trainer |= self._is_restart_of_trainer(history)
        self._stager.distrust()  # The restore may have met damage.
        # An upload takes the store over, and applies retention to the recorded timeline. So after a
        # rollback, or if another job may have gone on since, it waits for the first save.
        last = max((entry.save.step for entry in catalog.live if entry.stored), default=-1)
        rolled_back = any(entry.save.step > base for entry in catalog.live)
        if history.owed and history.owed[-1].save.step > last and not rolled_back:
            self.call("the rest of restore", lambda _: self.uploads.start())

    def _is_restart_of_trainer(self, history: History) -> bool:
        """Whether the program that made the newest step is running again.

        It may have no step left to save, and must still tell followers that the run has ended.
        Only process 0's answer counts.
        """
        made_by = history.newest.save.program if history.newest else ()
        own = self._committer.agreement.program
        is_same_script = made_by[:1] in ((), own[:1])
        return made_by == own or (is_same_script and history.newest in history.kept)

    def prepare_first_save(self, state: Any) -> None:
        """Readies the first save of such a state in the background."""
        if not self._stager.template:
            leaves, treedef = jax.tree.flatten(state)
            known = self._stager, self.ledger.history, treedef, leaves
            self.wait()
            self._task = Task(
                self.thread, functools.partial(self._slots.prepare_first_save, *known)
            )
            self._task.start()

    def compare_all_replicas(self) -> None:
        """In the next save, which someone else is going to upload."""
        self.wait()
        self._stager.compares_all = True

    def forget_bad_numbers(self) -> None:
        """A restore has dealt with them."""
        if isinstance(self._committer.error, BadNumbers):
            self._committer.error = None

    def best(self) -> int | None:
        if (rule := _history.ranking(self.view.options.persistent)) is None:
            raise ValueError(
                "best_step ranks by Orbax's BestN, but the options have none. Pass "
                "PersistentCheckpointOptions(preservation_policy=ocp.checkpoint_managers.BestN(...))."
            )
        history = self.view.history
        is_due = self.view.accepted is not None and self.view.accepted == self.view.last_due
        if is_due or (self._task and self._task is self._adding):
            self.wait()  # Its metrics are process 0's, and arrive with the vote.
            history = self.ledger.history
        return _history.best(history.stored_after(history.uploading + history.owed), rule)

    def wait(self, timeout: float = math.inf) -> bool:
        """Whether the local save in flight ends in time. It is not collective."""
        return not (task := self._task) or task.wait(timeout)

    def settle(self, uploads: bool = False) -> None:
        """Waits for the save in flight, and lets the getters show its outcome."""
        self.wait()
        if uploads:
            self.uploads.finish()
        self.view = self.view.settled(self.ledger.history, self._pacer.interval)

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

    def settle_and_raise(self, uploads: bool = False) -> None:
        self.settle(uploads)
        if error := self._committer.error:
            self._committer.error = None
            raise error
        error, self.uploads.loss = self.uploads.loss, None
        if error:
            raise error

    def save(self, step: int, force: bool, last: LastStep, passed: Passed) -> bool:
        """The `last` step before the job stops is always saved, but replaces no save."""
        latest, everywhere = self.view.latest(), force or last == "everywhere"
        if latest is not None and (step < latest or (step == latest and everywhere)):
            self.settle_and_raise()  # If that save has failed, it no longer counts.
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
            saved = saved or self._persist(step, passed.metrics, force)
        else:
            upload = upload or view.upload_due(step)
            if saved := bool(force or last or upload or view.local_due(step)):
                self._save(step, everywhere, upload, passed)
        if self._may_warn_unranked and passed.metrics and not (upload or passed.supervision):
            self._warn_unranked(step)
        if (saved or step == latest) and not view.options.enable_async_checkpointing:
            self.settle_and_raise(uploads=True)
            if saved and upload and (error := self.uploads.error):
                raise error
        return saved

    def _warn_unranked(self, step: int) -> None:
        self._may_warn_unranked = False
        if self._votes.saves.leads:
            logging.warning(
                "Step %d has metrics, but is not due for the persistent tier, and only the steps "
                "there are ranked. To enter such a step, pass force=True.",
                step,
            )

    def _needs_timeline_for(self, step: int) -> bool:
        """Whether uploading a restored step takes a save of its own, to abandon the later ones."""
        history = self.ledger.history
        return self.view.has_persistent and not history.recorded and step not in history.persistent

    def _save(
        self, step: int, force: bool, upload: bool, passed: Passed, unless_same: bool = False
    ) -> Task:
        """Takes the snapshot. The task's result is whether the save was committed."""
        stats = SaveStats(step)
        self._wait_for_turn(stats, passed.state)
        # Process 0 finds the other milestones in the background, once it has the metrics.
        milestone = upload and (force or self.view.wanted == "keep")
        mark: UploadMark = "keep" if milestone else "due" if upload else None
        order = SaveOrder(stats, force, mark, not self.uploads.wait(0), unless_same)
        order = order._replace(supervision=passed.supervision)
        # If a due step was skipped, this one is uploaded in its place, and so is checked in full.
        stands_in = not order.beside_upload and self.uploads.outcome(0)[0].due
        staged: StagedSave | BaseException
        try:
            history = self.ledger.history.before(step, force)
            staged = self._stager.stage(stats, history, passed, upload or stands_in)
        except BaseException as error:
            # The snapshot may have failed here alone. Vote "no", or the others would wait until
            # their timeout. A lack of disk or memory is raised later, on every process alike.
            staged = error
            order = order._replace(refused=not isinstance(error, OSError | MemoryError))
        return self._hand_over(order, staged)

    def _wait_for_turn(self, stats: SaveStats, state: Any) -> None:
        """Waits for the step, the last save and a free slot, or raises why none can be saved."""
        step = stats.step
        if self.ledger.history.stranded:  # `latest_step()` is None, which looks like a new run.
            raise CheckpointError(f"{NOTHING_LEFT} `restore` says what is missing.")
        self._stager.await_step(stats, state)
        with _base.phase(stats, "wait"):
            self.wait()
        self.settle_and_raise()
        if self._votes.saves.abandoned:
            raise CheckpointError(
                f"{problem(step)}, because this manager has stopped: "
                f"{self._votes.saves.abandoned}\nClose it, and make a new one to go on."
            )
        history = self.ledger.history
        if history.is_full and (history.recorded or (history.is_tight and history.uploading)):
            with _base.phase(stats, "wait"), _runtime.watchdog_paused():
                self.call(f"save({step})", lambda _: self.uploads.make_room(problem(step)))

    def pause_for_upload(self, step: int) -> None:
        """Collective, before the save of each step. A tight fit skips saves, and does not wait."""
        view, uploads = self.view, self.uploads
        if view.history.uploading and view.history.is_tight and step > view.polled:

            def look(running: list[Any]) -> None:
                if not any(running):
                    uploads.finish()
                    self._slots.release(self.ledger.history)

            self.call(f"save({step})", look, int(not uploads.wait(0)))
            self.view = dataclasses.replace(self.view, polled=step)

    def _hand_over(self, order: SaveOrder, staged: StagedSave | BaseException) -> Task:
        task = Task(self.thread, functools.partial(self._committer.run, order, staged))
        accepted = self.view.accepting(order.stats.step, order.force, bool(order.upload))
        self.is_trainer = True
        if order.upload:
            self.last_upload = time.monotonic()
        if not order.refused:
            self.stats.append(order.stats)
            self._task, self.view = task, accepted
            task.start()
            return task
        self._task = task
        task.start()
        # Only bad input waits for the vote. After a failed computation the others may be stuck.
        if isinstance(staged, TypeError | ValueError) and task.wait() and self._committer.error:
            self.stats.append(order.stats)
            self.view = accepted  # Another process has accepted the step, and counts it.
        if not self.view.options.enable_async_checkpointing:
            self.settle()
            self._committer.error = None  # The others raise it now, so do not raise it later.
        assert isinstance(staged, BaseException)
        raise staged

    def _save_again(self, step: int, passed: Passed) -> bool:
        """Replaces a kept step, unless that would change nothing but its metrics."""
        task = self._save(step, True, self.view.has_persistent, passed, unless_same=True)
        self.settle_and_raise()
        return bool(task.result)

    def _persist(self, step: int, metrics: Any, force: bool) -> bool:
        """Has a kept step uploaded, with `metrics` if any. Returns whether a tier lacked either.

        With `force` the metrics replace the step's own. Otherwise they add what it lacks.
        """
        group, uploads, entry = self._votes.saves, self.uploads, self.ledger.history.kept[-1]
        as_json = _pytree.take_metrics(metrics, needed=group.leads)

        def upload(failed: list[Any]) -> bool:
            late = group.lead("metrics", problem(step), as_json, str | None)
            whole = late if force and late else _revisions.merged(entry.save.metrics, late)
            save = replace(entry.save, metrics=whole, stand_in=False)
            if is_amended := save != entry.save:
                uploads.amend(entry, save)
            return uploads.start_milestone(entry, any(failed)) or is_amended

        with _runtime.watchdog_paused():
            return bool(self.call(f"save({step}, force=True)", upload, int(bool(uploads.error))))

    def _add_metrics(self, step: int, metrics: Any) -> None:
        """For a repeated call. Only process 0 knows if there are any, so all must ask."""
        group, was_due = self._votes.saves, step == self.view.last_due
        as_json = _pytree.take_metrics(metrics, needed=group.leads)

        def add() -> None:
            if self.meet(name := f"save({step}) again") is None:
                raise CheckpointError(f"Another process did not call {name}. Call alike on all.")
            # There is none if the first save has failed.
            if entry := _revisions.replaced(self.ledger.history, step):
                old = entry.save.metrics
                whole = lambda: _revisions.merged(old, as_json())  # noqa: E731
                if (new := group.lead("metrics", problem(step), whole, str | None)) != old:
                    save = replace(entry.save, metrics=new)
                    self.uploads.amend(entry, save)
                    if was_due:
                        self.uploads.start_milestone(entry, has_failed=False)

        if self._adding:
            self._adding.wait()
        if metrics is not None or group.size > 1:
            task = Task(self.thread, functools.partial(self._committer.run_after, step, add))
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

        def meet_and_work() -> Any:
            if (arguments := self.meet(name, argument, timeout)) is None:
                raise CheckpointError(f"Another process did not call {name}. Call alike on all.")
            return work(arguments)

        self.wait()
        task = self._task = Task(self.thread, functools.partial(self._votes.guarded, meet_and_work))
        self.settle()
        if task.error:
            missing = isinstance(task.error, barrier.BarrierError)
            raise task.error if missing else failure(f"Cannot finish {name}", task.error)
        return task.result
