"""What the getters answer. It changes only inside collective calls, alike on every process."""

import dataclasses
import functools
from typing import Self

from muster.checkpointing._base import CheckpointManagerOptions
from muster.checkpointing._history._catalog import UploadMark
from muster.checkpointing._history._history import History, steps_to_keep
from muster.checkpointing._history._retention import foreseen

_GOLDEN = (5**0.5 - 1) / 2


@dataclasses.dataclass(frozen=True)
class StepView:
    options: CheckpointManagerOptions
    has_persistent: bool
    history: History
    interval: float = 1  # For `max_overhead`.
    saves: int = 0  # How many it has accepted.
    polled: int = -1  # In a tight fit, the last step at which all have asked after the upload.
    last_due: int | None = None  # The last step that was due for the persistent tier.
    accepted: int | None = None  # A save whose outcome is not known everywhere yet.
    wanted: UploadMark = None  # How the clock or a request wants the next step uploaded.

    def settled(self, history: History, interval: float) -> Self:
        return dataclasses.replace(self, history=history, interval=interval, accepted=None)

    def accepting(self, step: int, force: bool, upload: bool) -> Self:
        history, due = self.history.before(step, force), step if upload else self.last_due
        view = dataclasses.replace(self, history=history, accepted=step, last_due=due, wanted=None)
        return dataclasses.replace(view, saves=self.saves + 1)

    def wanting(self, mark: UploadMark) -> Self:
        return dataclasses.replace(self, wanted="keep" if self.wanted == "keep" else mark)

    @functools.cached_property
    def persistent(self) -> list[int]:
        """The persistent steps, as they will be after the running upload and its retention."""
        if uploading := self.history.uploading:
            return foreseen(self.history.stored_after(uploading), self.options.persistent)
        return list(self.history.persistent)

    def held(self) -> set[int]:
        """Every step that a restart could find, including those about to be deleted."""
        history = self.history
        entries = (*history.kept, *history.owed, *history.uploading)
        return {*self.steps(), *history.persistent, *(entry.save.step for entry in entries)}

    def local_steps(self) -> list[int]:
        steps = [entry.save.step for entry in self.history.kept]
        steps += [] if self.accepted is None or self.accepted in steps else [self.accepted]
        return steps[-steps_to_keep(self.options, self.history.kept) :]

    def steps(self) -> list[int]:
        fallbacks = (entry.save.step for entry in self.history.fallbacks)
        return sorted({*self.local_steps(), *self.persistent, *fallbacks})

    def latest(self) -> int | None:
        return max(self.local_steps()[-1:] + self.persistent[-1:], default=None)

    def local_due(self, step: int) -> bool:
        options, latest = self.options.local, max(self.local_steps(), default=None)
        if self.history.is_tight and self.history.uploading and self.history.is_full:
            return False
        if options.should_save_fn:
            return bool(options.should_save_fn(step, latest))
        if options.max_overhead:
            # Gaps are whole numbers, and this spreads them evenly around their mean.
            return latest is None or step - latest >= int(self.interval + self.saves * _GOLDEN % 1)
        return step % options.save_interval_steps == 0

    def upload_due(self, step: int) -> bool:
        options = self.options.persistent
        if self.wanted:
            return True
        if self.has_persistent and options.should_save_fn:
            saves = self.history.stored_after(self.history.uploading)
            interim = {save.step for save in saves if save.fallback == "interim"}
            earlier = [n for n in (*self.persistent, self.last_due) if n is not None]
            earlier = [n for n in earlier if n not in interim]
            return bool(options.should_save_fn(step, max(earlier, default=None)))
        return self.has_persistent and step % options.save_interval_steps == 0
