"""The persistent tier: its run, its steps, and their retention. Process 0 changes it."""

import os
import re
import threading
from collections.abc import Mapping

from absl import logging

from muster.checkpointing import _base, _model
from muster.checkpointing._base import CheckpointError, Permanent, PersistentCheckpointOptions
from muster.checkpointing._model import Listing, SaveInfo, Timeline, retained
from muster.checkpointing._persistent import _owner, _run_record, _steps, _store
from muster.checkpointing._persistent._bucket_owner import BucketOwner
from muster.checkpointing._persistent._directory_owner import DirectoryOwner
from muster.checkpointing._persistent._orbax_metadata import STEP_METADATA
from muster.checkpointing._persistent._run_record import RunRecord
from muster.checkpointing._persistent._steps import Step
from muster.checkpointing._persistent._stored_step import StoredStep, Summary, UploadPlace
from muster.runtime._internal import printable


class PersistentTier:
    def __init__(
        self, directory: str | os.PathLike[str], options: PersistentCheckpointOptions
    ) -> None:
        self.root, self._options = _store.store_root(directory), options
        self.store = store = _store.Store(self.root, options.timeout)
        self._owner = (
            BucketOwner(store, options.item_name) if store.is_remote else DirectoryOwner(store)
        )
        self._lock = threading.Lock()  # A first save can record its timeline beside an upload.
        self._run = ""
        self._listed: Timeline | None = None  # By which the user last learnt what counts.
        self._taken_over = False
        self._finished: dict[str, Step] = {}

    def name(self, step: int) -> str:
        name_format = self._options.step_name_format
        return str(name_format.build_name(step) if name_format else step)

    def source(self, name: str) -> StoredStep:
        return StoredStep(self.store, name)

    def read_run(self) -> RunRecord | None:
        return _run_record.read(self.store)

    def find_run(self) -> str | None:
        """The id of the run that the directory holds. It changes nothing."""
        record = self.read_run()
        self._run = record.run if record else ""
        return self._run or None

    def start_run(self, orphans: Mapping[str, Timeline]) -> tuple[str, str]:
        """Settles which run this is, where the directory has none or local steps suggest another.

        Args:
            orphans: The other runs that have local steps and had this path for their persistent
                directory, each with its newest timeline. The likeliest comes first.

        Returns:
            The run's id, and "new", "found", "recreated", or "lost" if nothing was done.
        """
        record, steps = self.read_run(), [step for step in self.steps() if not step.unfinished]
        if record and (steps or not orphans):
            self._run = record.run
            return self._run, "found"
        run = next((run for run in orphans if any(step.run == run for step in steps)), None)
        if run:  # Only the record is gone.
            timelines = [step.timeline for step in steps if step.run == run and step.timeline]
            timeline, how = max([orphans[run], *timelines], key=lambda t: t.number), "found"
        elif steps or not orphans:
            run, timeline = _model.new_id(), timeline_after_copied_steps(steps)
            how = "found" if steps else "new"
        else:
            (run, timeline), how = next(iter(orphans.items())), "recreated"
            if not self._options.recreate:
                return run, "lost"
        created = self._owner.create(run, timeline, record)
        self._run = created.run
        return self._run, how if created.owner == self._owner.id else "found"

    def listing(self, as_owner: bool = False) -> Listing:
        """With `as_owner`, raises if another job has taken over since the last listing."""
        with self._lock:
            record = self._owner.check() if as_owner else self.read_run()
            if record is None or record.run != self._run:
                raise _owner.vanished(self.store)
            self._owner.see(record)
            timeline = self._listed = record.timeline
            self.forget()
            steps = self.steps()
        for step in steps:
            if step.save and not self._is_ours(step, timeline):
                logging.warning("Ignoring %s, which is another run's.", self.store.url(step.name))
        return listing_of([s for s in steps if not s.save or self._is_ours(s, timeline)], timeline)

    def _is_ours(self, step: Step, timeline: Timeline) -> bool:
        return step.run == self._run or bool(step.save and timeline.knows(step.save))

    def _counting(self, steps: list[Step], timeline: Timeline) -> list[Step]:
        """The steps that are part of `timeline`, oldest first."""
        pairs = [(s.save, s) for s in steps if s.save and not s.stray and timeline.counts(s.save)]
        return [step for _, step in sorted(pairs, key=lambda pair: timeline.order(pair[0]))]

    def forget(self) -> None:
        """Has `steps` read every step again. Otherwise it remembers the finished ones."""
        self._finished = {}

    def steps(self, any_prefix: bool = False) -> list[Step]:
        prefix = re.sub(r"0*1$", "", self.name(1))
        names = []
        for name in self.store.directories():
            if not (parts := _steps.split_name(name)):
                continue
            if parts[0] == prefix:
                names.append((name, parts[1]))
            elif self.store.read(f"{name}/{STEP_METADATA}") is not None:
                if not any_prefix:
                    raise CheckpointError(
                        f"{self.store.url(name)} is a checkpoint, but steps are expected to have "
                        f"names like {self.name(100)!r}. Pass the matching step_name_format."
                    )
                names.append((name, parts[1]))
        steps = [self._finished.get(name, Step(name, number)) for name, number in names]

        def inspect(position: int) -> None:
            steps[position] = _steps.inspect_step(self.store, *names[position])

        _base.in_parallel(inspect, [i for i, step in enumerate(steps) if not step.save])
        self._finished = {step.name: step for step in steps if step.save and not step.stray}
        return steps

    def _hold(self, timeline: Timeline | None = None) -> tuple[Timeline, list[Step]]:
        """Makes or keeps this job the owner. Returns the recorded timeline, and the steps."""
        timeline, steps = self._owner.hold(timeline).timeline, self.steps()
        if not self._taken_over:
            self._owner.cancel_predecessors(steps)
            self._taken_over = True
        return timeline, steps

    def begin_saving(self) -> None:
        self._owner.begin_saving()

    def record(self, timeline: Timeline) -> None:
        """Starts a timeline, and warns of the steps that it abandons."""
        with self._lock:
            _, steps = self._hold(timeline)
            before, self._listed = self._counting(steps, self._listed or timeline), timeline
        if lost := [s.number for s in before if s.save and not timeline.counts(s.save)]:
            logging.warning(
                "This run goes on from an earlier step, which abandons the steps %s in %s. They "
                "are kept, but never restored. Read one with `muster export --abandoned`, or "
                "remove them with `muster clean --abandoned`.",
                *(lost, printable(self.root)),
            )

    def stage(self, save: SaveInfo) -> UploadPlace | None:
        """Clears the way for an upload, and says where to write. None if the save is there."""
        with self._lock:
            timeline, steps = self._hold()
            for old in steps:
                if old.save and old.save.id == save.id:
                    return None
                foreign = old.stray or not self._is_ours(old, timeline)
                if old.number == save.step and old.save and foreign:
                    raise Permanent(f"{self.store.url(old.name)} is not this run's. Move it away.")
            self._owner.clear_debris(steps)
            self._finished.pop(self.name(save.step), None)
            return self._owner.stage(self.name(save.step), save.step)

    def summary(self, save: SaveInfo) -> Summary:
        return Summary(self._run, save, self._owner.check().timeline)

    def publish(self, place: UploadPlace | None, save: SaveInfo) -> list[int]:
        """Makes an upload the step, applies retention, and returns the steps that count."""
        with self._lock:
            if place:
                self._finished.pop(self.name(save.step), None)
                self._owner.publish(place, self.name(save.step))
            timeline, steps = self._hold()
            twins = [  # The same number, padded otherwise.
                step
                for step in steps
                if step.save and step.number == save.step and step.save.id != save.id
            ]
            counting = [step for step in self._counting(steps, timeline) if step not in twins]
            kept = retained([step.number for step in counting], self._options)
            try:
                for step in twins:
                    self._owner.set_aside(step)
                for step in counting:
                    if step.number not in kept:
                        self._finished.pop(step.name, None)
                        self._owner.delete(step)
            except CheckpointError as error:  # The step is published. The next upload tries again.
                logging.warning("Could not delete an old step: %s", error)
            return kept


def timeline_after_copied_steps(steps: list[Step]) -> Timeline:
    """A first timeline that goes on from steps which were copied into a directory."""
    saves = [step.save for step in steps if step.save]
    timelines = [step.timeline for step in steps if step.timeline]
    if not timelines:
        return Timeline.first()
    newest = max(timelines, key=lambda timeline: timeline.number)
    return newest.branch(_model.new_id(), max(save.step for save in saves), saves)


def listing_of(steps: list[Step], timeline: Timeline) -> Listing:
    saves = {step.name: step.save for step in steps if step.save}
    return Listing(timeline, saves, [step.damage for step in steps if step.damage])
