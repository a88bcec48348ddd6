"""The persistent tier: its run, its steps, and their retention. Process 0 changes it."""

import contextlib
import os
import threading
from collections.abc import Mapping, Sequence

from absl import logging

from muster.checkpointing._base import CheckpointError, Permanent, PersistentCheckpointOptions
from muster.checkpointing._formats import Summary, UploadPlace
from muster.checkpointing._history import Listing, SaveInfo, Timeline, retained
from muster.checkpointing._store import _abandoned, _conventions, _owner, _steps
from muster.checkpointing._store._bucket_owner import BucketOwner
from muster.checkpointing._store._directory_owner import DirectoryOwner
from muster.checkpointing._store._notes import Closed, Notes
from muster.checkpointing._store._step_directory import StepDirectory
from muster.checkpointing._store._steps import Step
from muster.runtime._internal import describe_error, printable


class PersistentTier:
    def __init__(self, path: str | os.PathLike[str], options: PersistentCheckpointOptions) -> None:
        self._directory, self.options = StepDirectory(path, options), options
        self.store = store = self._directory.store
        # The items that uploads write. None until the directory's own steps have been looked at.
        self.items = None if options.item_name == "state" else [options.item_name]
        self._owner = (
            BucketOwner(store, lambda: [*(self.items or ()), options.item_name])
            if store.is_remote
            else DirectoryOwner(store)
        )
        self._has_described = False
        self._lock = threading.Lock()  # A first save can record its timeline beside an upload.
        self.uploading = threading.Lock()  # For the caller to hold from `stage` to `publish`.
        self._run = ""
        self._listed: Timeline | None = None  # The timeline of the last `listing`.
        self._taken_over = False
        self._staged_on: Timeline | None = None  # The timeline at the start of the last upload.
        self._spared: list[SaveInfo] = []  # What the last retention left for followers.
        self.notes = Notes(store)
        self.published: int | None = None  # The last step that this timeline has uploaded.
        self.is_failing = False  # Whether the last upload has failed.

    def find_run(self) -> str | None:
        """The id of the run that the directory holds. It changes nothing."""
        record = self._directory.read_run()
        self._run = record.run if record else ""
        if not record:
            self._describe(self._directory.steps())
        return self._run or None

    def _describe(self, steps: list[Step]) -> None:
        if not self._has_described:
            self._has_described, may_delete = True, self.options.delete_orbax_steps
            if text := _conventions.describe_orbaxs(self.store, steps, may_delete):
                logging.warning("%s", text)

    def start_run(self, orphans: Mapping[str, Timeline]) -> tuple[str, str]:
        """Settles which run this is, where the directory has none or local steps suggest another.

        Args:
            orphans: The other runs that have local steps and had this path for their persistent
                directory, each with its newest timeline. The likeliest comes first.

        Returns:
            The run's id, and "new", "found", "recreated", or "lost" if nothing was done.
        """
        record = self._directory.read_run()
        steps = [step for step in self._directory.steps() if not step.unfinished]
        if record and (steps or not orphans):
            self._run = record.run
            return self._run, "found"
        run, timeline, how = _steps.run_without_record(steps, orphans)
        if how == "recreated" and not self.options.recreate:
            return run, "lost"
        created = self._owner.create(run, timeline, record)
        self._run = created.run
        return self._run, how if created.owner == self._owner.id else "found"

    def listing(self, as_owner: bool = False) -> Listing:
        """With `as_owner`, raises if another job has taken over since the last listing."""
        with self._lock:
            record = self._owner.check() if as_owner else self._directory.read_run()
            if record is None or record.run != self._run:
                raise _owner.vanished(self.store)
            self._owner.see(record)
            self._listed = record.timeline
            self._directory.forget()
            found = self._directory.steps_of(record)
        self._describe(found.own)
        for step in found.others:
            logging.warning("Ignoring %s, which is another run's.", self.store.url(step.name))
        listing = found.listing()
        listing.aside = sorted({number for _, number in _steps.moved_to(self.store, _steps.ASIDE)})
        return listing

    def _hold(self, timeline: Timeline | None = None) -> tuple[Timeline, list[Step]]:
        """Makes or keeps this job the owner. Returns the recorded timeline, and the steps."""
        timeline, steps = self._owner.hold(timeline).timeline, self._directory.steps()
        if not self._taken_over:
            self._owner.cancel_predecessors(steps)
            self._taken_over = True
        return timeline, steps

    def begin_saving(self) -> None:
        self._owner.begin_saving()

    def record(self, timeline: Timeline) -> None:
        """Starts a timeline, and moves the steps that it abandons out of Orbax's sight."""
        with self._lock:
            self.published = None
            _, steps = self._hold(timeline)
            abandoned, self._listed = self._abandoned(steps, timeline), timeline
            self._set_aside(abandoned)
        if lost := sorted(step.number for step in abandoned):
            logging.warning(
                "This run goes on from an earlier step, which abandons the steps %s in %s. They "
                "are kept, but never restored. Read one with `muster export --abandoned`, or "
                "remove them with `muster clean --abandoned`.",
                *(lost, printable(self.store.root)),
            )

    def _abandoned(self, steps: list[Step], timeline: Timeline) -> list[Step]:
        own = [step for step in steps if not step.stray and step.belongs_to(self._run, timeline)]
        return [step for step in own if step.save and not timeline.counts(step.save)]

    def _set_aside(self, steps: Sequence[Step]) -> None:
        for step in steps:
            self._directory.forget(step.name)
            self._owner.set_aside(step)

    def stage(self, save: SaveInfo) -> UploadPlace | None:
        """Clears the way for an upload, and says where to write.

        Returns None if the save is there, or one that has replaced it. An early upload can be that
        late, since it runs beside the others.
        """
        with self._lock:
            timeline, steps = self._hold()
            for old in steps:
                if old.save and old.save.id == save.id:
                    return None
                foreign = old.stray or not old.belongs_to(self._run, timeline)
                if old.number == save.step and old.save and foreign:
                    raise Permanent(f"{self.store.url(old.name)} is not this run's. Move it away.")
            rivals = [old.save for old in steps if old.save and old.number == save.step]
            if any(timeline.order(rival) > timeline.order(save) for rival in rivals):
                return None
            if self._staged_on is None:
                self._directory.digits = _conventions.digits_in(steps)
            if self.items is None:
                self.items = _conventions.items_in(self.store, steps)
            self._owner.clear_debris(steps)
            self._directory.forget(name := self._directory.name(save.step))
            self._staged_on = timeline
            taken = next((old for old in steps if old.name == name), None)
            place = self._owner.stage(name, taken, taken in _steps.counting(steps, timeline))
            return place._replace(items=tuple(self.items))

    def summary(self, save: SaveInfo) -> Summary:
        assert self._staged_on
        return Summary(self._run, save, self._staged_on)

    def publish(self, place: UploadPlace | None, save: SaveInfo) -> list[int]:
        """Makes an upload the step, applies retention, and returns the steps that count."""
        with self._lock:
            if place:
                self._directory.forget(name := self._directory.name(save.step))
                self._owner.publish(place, name)
                own = Step(name, save.step, save, self._run, self._staged_on)
                self._directory.remember(own)
            self.published = max(save.step, self.published or 0)
            return self._retain()

    def amend(self, save: SaveInfo) -> list[int]:
        """Gives a step the save's metrics, applies retention, and returns the steps that count."""
        with self._lock:
            for step in self._hold()[1]:
                if step.save and step.save.id == save.id:
                    self._directory.forget(step.name)
                    for path, data in _steps.files_with_metrics(self.store, step, save).items():
                        self._owner.rewrite(step, path, data)
            return self._retain()

    def _retain(self) -> list[int]:
        """Returns the steps that retention keeps. It deletes the rest, unless they are claimed."""
        timeline, steps = self._hold()
        candidates = _steps.counting(steps, timeline)
        # Two saves of one step can lie under names that are padded differently. The later counts.
        counting = list({step.number: step for step in candidates}.values())
        kept = [step.number for step in counting]
        try:
            twins = [step for step in candidates if step not in counting]
            self._set_aside(twins + self._abandoned(steps, timeline))
            saves = [step.save for step in counting if step.save]
            if self.options.preservation_policy is not None:
                saves = [_steps.dated(self.store, step) for step in counting]
            kept = retained(saves, self.options)
            doomed = [step for step in counting if step.number not in kept]
            self._spared = self.notes.claimed([step.save for step in doomed if step.save])
            for step in doomed:
                if step.save not in self._spared:
                    self._delete(step, timeline)
        except Exception as error:  # The user's policy may raise too. The next upload tries again.
            logging.warning("Could not delete an old step: %s", describe_error(error))
        return kept

    def _delete(self, step: Step, timeline: Timeline) -> None:
        """The earlier saves that it has replaced go with it. What a rollback abandoned stays."""
        assert step.save
        for old in _steps.displaced_steps(self.store, step.number) if step.save.revision else ():
            if old.save and old.run == self._run and timeline.counts(old.save):
                _abandoned.remove_abandoned(self.store, old.name, old.save)
        self._directory.forget(step.name)
        self._owner.delete(step)

    def delete(self, timeline: Timeline, saves: Sequence[SaveInfo]) -> None:
        """Records a timeline that lacks the saves, and then deletes them."""
        with self._lock:
            if self._listed and self.notes.read(Closed, self._listed.id):  # It stays finished.
                self.notes.write(timeline.id, Closed())
            _, steps = self._hold(timeline)
            self._listed, ids = timeline, {save.id for save in saves}
            for step in steps:
                if step.save and step.save.id in ids and not step.stray:
                    self._delete(step, timeline)

    def may_own(self) -> bool:
        """False once another job has replaced this one."""
        with contextlib.suppress(Permanent):
            return bool(self._owner.check())
        return False

    def sign_off(self, run_is_over: bool, if_successful: bool = False) -> None:
        """Deletes the steps that followers have let go of, and tells them if no more will come.

        With `if_successful`, they are told only once this process has exited with status 0.
        """
        try:
            with self._lock:
                if self._spared:
                    self._retain()
                if run_is_over and self._listed:
                    for name in self.notes.names(Closed):
                        if name != self._listed.id:
                            self.notes.remove(Closed, name)
                    write = self.notes.write_after_success if if_successful else self.notes.write
                    write(self._listed.id, Closed())
        except CheckpointError as error:
            logging.warning("Could not tell followers that the run has ended: %s", error)
