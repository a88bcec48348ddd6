"""The persistent tier: its run record, its steps, and their retention. Process 0 changes it."""

import json
import os
import re
from typing import Any, NamedTuple

from absl import logging

from muster.checkpointing import _parallel, _records, _store, _stored_step, _timeline
from muster.checkpointing._catalog import Listing, Stored
from muster.checkpointing._errors import CheckpointError, Damage, Unreachable
from muster.checkpointing._options import PersistentCheckpointOptions
from muster.checkpointing._orbax_metadata import COMMIT, OWN_ITEM, STEP_METADATA, TREE_METADATA
from muster.checkpointing._timeline import Save, Timeline

RUN_RECORD = "muster-run.json"
# Orbax takes a directory with this in its name for an unfinished one.
_SCRATCH = ".muster.orbax-checkpoint-tmp"


class Step(NamedTuple):
    name: str
    number: int
    save: Save | None = None  # None if it is unfinished or damaged.
    run: str | None = None
    timeline: Timeline | None = None
    damage: str | None = None
    stray: bool = False  # Only its name is that of a step. Restoring it raises, and it is kept.


class PersistentTier:
    def __init__(
        self, directory: str | os.PathLike[str], options: PersistentCheckpointOptions
    ) -> None:
        self.root, self._options = _store.normalise(directory), options
        self.files = _store.Store(self.root, options.timeout)
        self._run = ""
        self._recorded: set[str] = set()  # The timelines that the run record may hold.
        self._finished: dict[str, Step] = {}

    def name(self, step: int) -> str:
        name_format = self._options.step_name_format
        return str(name_format.build_name(step) if name_format else step)

    def source(self, name: str) -> _stored_step.StoredStep:
        return _stored_step.StoredStep(self.files, name)

    def read_run(self) -> tuple[str, Timeline] | None:
        where, data = self.files.url(RUN_RECORD), self.files.read(RUN_RECORD)
        if data is None:
            return None
        try:
            with _records.parsing(where):
                record = _records.decode(data, where)
                if not re.fullmatch(r"[0-9a-f]{16}", record["run"]):
                    raise ValueError("the run's id")
                return record["run"], Timeline.parse(record["timeline"])
        except Damage as error:
            raise CheckpointError(
                f"{error}, so it is unknown which steps a rollback has abandoned. Delete the file "
                "to go on from the persistent steps alone, as a new run."
            ) from error

    def open_run(self) -> tuple[str, bool]:
        """The run's id, and whether the directory has just been taken into use."""
        if found := self.read_run():
            self._run = found[0]
            return self._run, False
        self._run = _timeline.new_id()
        steps = self.steps()
        timeline = inherited_timeline(steps)
        self._write_run(timeline)
        return self._run, not steps

    def _write_run(self, timeline: Timeline) -> None:
        self._recorded.add(timeline.id)
        record = {"run": self._run, "timeline": timeline._asdict()}
        self.files.write(RUN_RECORD, _records.encode(record))

    def _timeline(self) -> Timeline:
        found = self.read_run()
        if found is None or found[0] != self._run:
            raise Unreachable(f"{self.files.url(RUN_RECORD)} has vanished or been replaced")
        return found[1]

    def _check_ownership(self) -> None:
        if self._timeline().id not in self._recorded:
            raise CheckpointError(
                f"Another job has started saving to {self.root}. "
                "Stop one of the two, or give each its own directories."
            )

    def record(self, timeline: Timeline) -> None:
        self._check_ownership()
        self._write_run(timeline)

    def listing(self) -> Listing:
        timeline = self._timeline()
        self._recorded = {timeline.id}
        self._finished = {}
        steps = self.steps()
        for step in steps:
            if step.save and not self._is_ours(step, timeline):
                logging.warning("Ignoring %s, which is another run's.", self.files.url(step.name))
        return listing_of([s for s in steps if not s.save or self._is_ours(s, timeline)], timeline)

    def _is_ours(self, step: Step, timeline: Timeline) -> bool:
        return step.run == self._run or bool(step.save and timeline.knows(step.save))

    def steps(self, any_prefix: bool = False) -> list[Step]:
        prefix = re.sub(r"0*1$", "", self.name(1))
        names = []
        for name in self.files.directories():
            if (
                not (match := re.fullmatch(r"(|.*\D)([0-9]+)", name))
                or "orbax-checkpoint-tmp" in name
            ):
                continue
            if match[1] == prefix:
                names.append((name, int(match[2])))
            elif self.files.read(f"{name}/{STEP_METADATA}") is not None:
                if not any_prefix:
                    raise CheckpointError(
                        f"{self.files.url(name)} is a checkpoint, but steps are expected to have "
                        f"names like {self.name(100)!r}. Pass the matching step_name_format."
                    )
                names.append((name, int(match[2])))
        steps = [self._finished.get(name, Step(name, number)) for name, number in names]

        def inspect(position: int) -> None:
            steps[position] = self._inspect(*names[position])

        _parallel.in_parallel(inspect, [i for i, step in enumerate(steps) if not step.save])
        self._finished = {step.name: step for step in steps if step.save}
        return steps

    def _inspect(self, name: str, number: int) -> Step:
        if self.files.is_remote and self.files.read(f"{name}/{COMMIT}") is None:
            return Step(name, number)
        try:
            if OWN_ITEM in self.files.directories(name):
                with _records.parsing(self.files.url(name)):
                    record = _stored_step.read_record(self.files, f"{name}/{_stored_step.SUMMARY}")
                    save, timeline = Save.parse(record["save"]), Timeline.parse(record["timeline"])
                    if save.step != number:
                        raise Damage(f"{self.files.url(name)} holds step {save.step}")
                    return Step(name, number, save, record["run"], timeline)
            with _records.parsing(self.files.url(f"{name}/{STEP_METADATA}")):
                metadata = json.loads(self.files.read(f"{name}/{STEP_METADATA}") or "{}")
                if OWN_ITEM in (metadata.get("item_handlers") or ()):
                    raise Damage(f"{self.files.url(f'{name}/{OWN_ITEM}')} is missing")
                identity = f"orbax-{name}-{metadata.get('commit_timestamp_nsecs')}"
            stray = not metadata and not any(
                f.endswith(TREE_METADATA) for f in self.files.files(name)
            )
            return Step(name, number, Save(identity, _timeline.FOREIGN, number), stray=stray)
        except Damage as error:
            return Step(name, number, damage=str(error))

    def stage(self, step: int, attempt: str, timeline: Timeline) -> str:
        """Clears the way for an upload, and returns the directory to write it in."""
        self._check_ownership()
        for old in self.steps():
            if old.number == step and old.save and (old.stray or not self._is_ours(old, timeline)):
                raise CheckpointError(
                    f"{self.files.url(old.name)} is not this run's. Move it away."
                )
            unfinished = not old.save and not old.damage
            if unfinished and self._was_started_by_muster(old.name):
                self.files.delete(old.name)
        for name in self.files.directories():
            if name.endswith(_SCRATCH):
                self.files.delete(name)
        if self.files.is_remote:
            self._delete(self.name(step))
            self.files.write(f"{self.name(step)}/{OWN_ITEM}/started", b"Started by Muster.\n")
        return self.scratch_name(step, attempt)

    def scratch_name(self, step: int, attempt: str) -> str:
        """An object store cannot rename. There a step is written in place, its commit file last."""
        return self.name(step) + ("" if self.files.is_remote else f".{attempt}{_SCRATCH}")

    def _was_started_by_muster(self, name: str) -> bool:
        return OWN_ITEM in self.files.directories(name)

    def publish(self, staged: str, step: int, timeline: Timeline) -> list[int]:
        """Makes an upload the step, applies retention, and returns the steps that count."""
        name = self.name(step)
        if staged != name:
            aside = self._set_aside(name)
            self.files.rename(staged, name)
            self.files.delete(aside)
        self._finished.pop(name, None)
        steps = [found for found in self.steps() if not found.stray]
        ours = [(s.save, s.name) for s in steps if s.save and self._is_ours(s, timeline)]
        ours.sort(key=lambda pair: timeline.order(pair[0]))
        keep, period = self._options.max_to_keep or len(ours), self._options.keep_period
        kept = []
        for position, (save, directory) in enumerate(ours):
            replaced = save.step == step and directory != name  # The same step, padded otherwise.
            wanted = position >= len(ours) - keep or (period and save.step % period == 0)
            if replaced or not wanted:
                try:
                    self._delete(directory)
                except CheckpointError as error:  # To try the upload again would put it at risk.
                    logging.warning("Could not delete an old step: %s", error)
            elif timeline.counts(save):
                kept.append(save.step)
        return kept

    def _set_aside(self, name: str) -> str:
        if name in self.files.directories():
            self.files.rename(name, f"{name}{_SCRATCH}")
        return f"{name}{_SCRATCH}"

    def _delete(self, name: str) -> None:
        """First makes the step unfinished, so that a kill leaves no half of one."""
        self._finished.pop(name, None)
        if self.files.is_remote:
            self.files.delete_file(f"{name}/{COMMIT}")
        self.files.delete(name if self.files.is_remote else self._set_aside(name))

    def summary(self, save: Save, timeline: Timeline) -> dict[str, Any]:
        return {"run": self._run, "save": save._asdict(), "timeline": timeline._asdict()}


def inherited_timeline(steps: list[Step]) -> Timeline:
    """A first timeline that goes on from steps which were copied into a directory."""
    saves = [step.save for step in steps if step.save]
    timelines = [step.timeline for step in steps if step.timeline]
    if not timelines:
        return Timeline.first()
    newest = max(timelines, key=lambda timeline: timeline.number)
    return newest.branch(_timeline.new_id(), max(save.step for save in saves), saves)


def listing_of(steps: list[Step], timeline: Timeline) -> Listing:
    return Listing(
        timeline=timeline._asdict(),
        steps=[Stored(save=step.save._asdict(), name=step.name) for step in steps if step.save],
        damage=[step.damage for step in steps if step.damage],
    )
