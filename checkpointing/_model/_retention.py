"""Which steps the persistent tier keeps, and which it still lacks. Pure functions."""

from collections.abc import Sequence

from muster.checkpointing._base import PersistentCheckpointOptions
from muster.checkpointing._model._catalog import Entry


def retained(steps: list[int], options: PersistentCheckpointOptions) -> list[int]:
    """The steps, given in order, that retention keeps."""
    newest, period = set(steps[-(options.max_to_keep or len(steps)) :]), options.keep_period
    return [step for step in steps if step in newest or (period and step % period == 0)]


def cut_short(entries: Sequence[Entry], options: PersistentCheckpointOptions) -> list[Entry]:
    """Among recoverable saves, oldest first, those whose upload a crash has prevented."""
    stored = {entry.save.step for entry in entries if entry.stored}
    latest = {entry.save.step: entry for entry in entries}  # Of two saves of a step, the later.

    def is_missed(entry: Entry) -> bool:
        step = entry.save.step
        if entry.upload == "keep":  # The mark stays after retention has deleted the step.
            return step in retained(sorted({*stored, step}), options)
        return bool(entry.upload) and step > max(stored, default=-1)

    return [entry for entry in latest.values() if not entry.stored and is_missed(entry)]
