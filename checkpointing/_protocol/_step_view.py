"""The job-wide view of the steps. It changes only inside collective calls, alike everywhere."""

import dataclasses

from muster.checkpointing._base import CheckpointManagerOptions


@dataclasses.dataclass(frozen=True)
class StepView:
    options: CheckpointManagerOptions
    has_persistent: bool
    local: list[int] = dataclasses.field(default_factory=list)
    persistent: list[int] = dataclasses.field(default_factory=list)
    held: list[int] = dataclasses.field(default_factory=list)  # Also those about to be deleted.
    accepted: int | None = None  # A save whose outcome is not known everywhere yet.
    last_due: int | None = None  # The last step that was due for the persistent tier.
    interval: int = 1  # For `max_overhead`.

    def accepting(self, step: int, upload: bool) -> "StepView":
        return dataclasses.replace(self, accepted=step, last_due=step if upload else self.last_due)

    def local_steps(self) -> list[int]:
        steps = self.local + ([] if self.accepted is None else [self.accepted])
        return steps[-self.options.local.max_to_keep :]

    def steps(self) -> list[int]:
        return sorted({*self.local_steps(), *self.persistent})

    def latest(self) -> int | None:
        return max(self.local_steps()[-1:] + self.persistent[-1:], default=None)

    def local_due(self, step: int) -> bool:
        options, latest = self.options.local, max(self.local_steps(), default=None)
        if options.should_save_fn:
            return bool(options.should_save_fn(step, latest))
        if options.max_overhead:
            return latest is None or step - latest >= self.interval
        return step % options.save_interval_steps == 0

    def upload_due(self, step: int) -> bool:
        options = self.options.persistent
        if self.has_persistent and options.should_save_fn:
            earlier = self.persistent[-1:] + ([] if self.last_due is None else [self.last_due])
            return bool(options.should_save_fn(step, max(earlier, default=None)))
        return self.has_persistent and step % options.save_interval_steps == 0
