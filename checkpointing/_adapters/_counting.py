"""Which steps in RAM count beside Orbax's: after a restart, and when the trainer goes back."""

import math
from collections.abc import Collection

import msgspec

from muster.checkpointing._adapters._base_step import BaseTracker
from muster.checkpointing._adapters._orbax import NO_STEP, OrbaxManager
from muster.checkpointing._adapters._ram_step import RamStep
from muster.checkpointing._adapters._steps import RamSteps, warn
from muster.checkpointing._base import CheckpointError
from muster.runtime._internal import printable


class _StoreReport(msgspec.Struct):
    """What process 0 makes of Orbax's directory."""

    latest: int
    verdict: str = ""  # On the base of the newest step in RAM.
    kept: list[int] = []  # The steps that Orbax had taken, and that its retention would keep.


class CountingSteps:
    """A step in RAM counts while it is newer than Orbax's latest, and no longer."""

    def __init__(self, orbax: OrbaxManager, ram: RamSteps, tracker: BaseTracker) -> None:
        self._orbax, self._ram, self._tracker = orbax, ram, tracker
        self.is_stale = True  # Nothing in RAM counts, and the next save deletes it.
        self.owed: list[int] = []  # Steps in RAM that the last job died before Orbax had written.
        self.loaded: int | None = None  # The last step that was loaded since the last save.

    def recover(self, place: str, run: str, recreate: bool) -> int | None:
        """Collective. Decides whether to go on from what earlier jobs have left in RAM.

        Returns a step that Orbax did not finish and that RAM lacks too, if there is one.
        """
        ram = self._ram
        ram.find()
        if not ram.steps and not ram.manager.is_stranded:
            return None
        found = ram.manager.group.lead("base step", "Cannot start", self._look, _StoreReport)
        afresh = f"\n  To start afresh, run `muster clean LOCAL_DIRECTORY {run}` on every host."
        if not ram.steps:
            if found.latest == NO_STEP:
                raise CheckpointError(
                    f"The steps in RAM cannot be recovered, and {printable(place)} has none. RAM "
                    f"was not changed.\n  Bring back the missing hosts or files.{afresh}"
                )
            warn("The steps in RAM cannot be recovered. Only those in %s are left.", place)
            return None
        newest = ram.steps[max(ram.steps)]
        if newest.step <= found.latest:
            return None
        if found.verdict == "unknown" and not recreate:
            raise CheckpointError(
                f"Step {newest.step} is in RAM, but {printable(place)} has no trace of its "
                "run, and may not be the directory that the run had. RAM was not changed."
                "\n  If the directory is not mounted or has been moved, put it back."
                "\n  To go on from RAM, pass local_options=CheckpointManagerOptions("
                f"persistent=PersistentCheckpointOptions(recreate=True)).{afresh}"
            )
        if found.verdict == "changed":
            warn(
                "Ignoring step %d in RAM: %s has been emptied, rolled back or written by another "
                "job since. The next save deletes it.",
                *(newest.step, place),
            )
            return None
        base = newest.header.base_step
        self._tracker.follow(base)
        self.is_stale, self.owed = False, [step for step in found.kept if step > found.latest]
        return base.newest if base.newest > found.latest and base.newest not in self.owed else None

    def _look(self) -> _StoreReport:
        if not (steps := self._ram.steps):
            return _StoreReport(self._orbax.latest)
        header = steps[max(steps)].header
        taken = [step for step in header.owed if step in steps]
        kept = [step for step in taken if self._orbax.would_keep(step, steps[step].metrics)]
        return _StoreReport(self._orbax.latest, self._tracker.judge(header.base_step), kept)

    @property
    def steps(self) -> dict[int, RamStep]:
        """In order."""
        return self.among(self._ram.steps.values()) if self._ram.steps else {}

    def among(self, steps: Collection[RamStep]) -> dict[int, RamStep]:
        latest = math.inf if self.is_stale else self._orbax.latest
        newer = (own for own in steps if own.step > latest)
        return {o.step: o for o in newer if not o.header.is_passing or o.step in self.owed}

    def rolls_back(self, step: int) -> bool:
        """Whether a save of `step` goes on from an earlier step than Orbax's latest."""
        return self.loaded is not None and self.loaded < step <= self._orbax.latest

    def going_back_to(self, step: int, force: bool, overwrite: bool) -> int | None:
        """If a save of `step` shows that the trainer has gone back, the last step that is valid."""
        if self.is_stale:
            return NO_STEP
        newest = max(self._ram.steps, default=NO_STEP)
        if step > newest or (step == newest and (force or overwrite)):
            return None
        if self.loaded is not None and self.loaded < newest:
            return min(self.loaded, step - 1)
        is_new = step >= self._orbax.latest if overwrite else step > self._orbax.latest
        return step - 1 if is_new and step < newest else None

    def go_back_to(self, step: int) -> None:
        """Collective."""
        self._ram.delete_after(max(step, NO_STEP))
        self.is_stale = False
