"""The steps in a persistent directory, as anyone may read them."""

import os
import re
from typing import NamedTuple

from muster.checkpointing import _base, _formats
from muster.checkpointing._base import CheckpointError, PersistentCheckpointOptions
from muster.checkpointing._formats import STEP_METADATA
from muster.checkpointing._history import Listing, Timeline
from muster.checkpointing._store import _run_record, _steps
from muster.checkpointing._store._run_record import RunRecord
from muster.checkpointing._store._steps import Step


class RunSteps(NamedTuple):
    """What a persistent directory holds, by whose it is."""

    timeline: Timeline
    own: list[Step]  # Whether they count or not. The damaged and the unfinished are among them.
    others: list[Step]  # Whole steps of another run.

    def listing(self, with_others: bool = False) -> Listing:
        steps = self.own + self.others * with_others
        saves = {step.name: step.save for step in steps if step.save}
        return Listing(self.timeline, saves, [step.damage for step in steps if step.damage])


class StepDirectory:
    def __init__(self, path: str | os.PathLike[str], options: PersistentCheckpointOptions) -> None:
        self.store = _base.Store(_base.store_root(path), options.timeout)
        self._name_format = options.step_name_format
        self._finished: dict[str, Step] = {}
        self.digits = 0  # Without a name format, a step's number is padded to this many.

    def name(self, step: int) -> str:
        if self._name_format:
            return str(self._name_format.build_name(step))
        return str(step).zfill(self.digits)

    def read_run(self) -> RunRecord | None:
        return _run_record.read(self.store)

    def forget(self, name: str | None = None) -> None:
        """Has `steps` read this step, or every step, again. It remembers the finished ones."""
        if name is None:
            self._finished.clear()
        else:
            self._finished.pop(name, None)

    def remember(self, step: Step) -> None:
        self._finished[step.name] = step

    def steps_of(self, record: RunRecord | None, any_prefix: bool = False) -> RunSteps:
        """Without a run's record, the steps were copied here or are Orbax's, and all are own."""
        steps = self.steps(any_prefix)
        if not record:
            return RunSteps(_steps.timeline_after_copied_steps(steps), steps, [])
        others = [s for s in steps if s.save and not s.belongs_to(record.run, record.timeline)]
        return RunSteps(record.timeline, [step for step in steps if step not in others], others)

    def steps(self, any_prefix: bool = False) -> list[Step]:
        prefix = re.sub(r"0*1$", "", self.name(1))
        names = []
        for name in self.store.directories():
            if name == _steps.REPLACED:
                names += _steps.moved_to(self.store, name)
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
            elif any_prefix and parts[0].endswith("_") and _formats.items_of(self.store, name):
                names.append((name, parts[1]))  # Old releases of Orbax wrote no step metadata.
        steps = [self._finished.get(name, Step(name, number)) for name, number in names]

        def inspect(position: int) -> None:
            steps[position] = _steps.inspect_step(self.store, *names[position])

        _base.in_parallel(inspect, [i for i, step in enumerate(steps) if not step.save])
        self._finished = {step.name: step for step in steps if step.save and not step.stray}
        return steps
