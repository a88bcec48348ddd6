"""What the steps in RAM need of the manager, while Orbax is the one that uploads them."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from muster import barrier
from muster.checkpointing import _reading
from muster.checkpointing._base import CheckpointError, Restored
from muster.checkpointing._manager import FrontManager
from muster.checkpointing._model import Entry, History, Leeway
from muster.checkpointing._pytree import Assembly, Target


class Front(FrontManager):
    """Every process makes the same calls, except for those that say otherwise."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._pinned: dict[int, Entry] = {}
        self._restored: dict[int, Entry] = {}  # Since the last save.

    @property
    def _history(self) -> History:
        return self._saver._agreed.history

    @property
    def has_verdict(self) -> bool:
        """Whether the last save has failed, and all processes are there to learn that."""
        return self.is_verdict(self._saver.error)

    def is_verdict(self, error: BaseException | None) -> bool:
        if error is None or error is not self._saver.last_error:
            return False
        has_stopped = self._session.job.votes.saves.abandoned
        return not (has_stopped or isinstance(error.__cause__, barrier.BarrierError))

    def settle(self) -> CheckpointError | None:
        """Waits for the save in flight. Its error is then the caller's to raise."""
        try:
            self._saver._settle_and_raise()
        except CheckpointError as error:
            return error
        return None

    @property
    def pinned(self) -> list[int]:
        return sorted(self._pinned)

    def pin(self, steps: Collection[int]) -> None:
        """Keeps these committed steps in their slots, beyond `max_to_keep`. It is local."""
        committed = self.committed()
        self._pinned = {step: committed[step] for step in sorted(steps) if step in committed}

    def save(self, step: int, state: Any, **arguments: Any) -> bool:
        if self._history.owed != (owed := tuple(self._pinned.values())):
            self._saver.wait()  # Only one thread changes the history at a time.
            spared = self._history.spared
            spared = spared if spared is None else spared | {entry.save.id for entry in owed}
            self._saver._agreed.history = dataclasses.replace(
                self._history, owed=owed, spared=spared
            )
        self._restored = {}
        return super().save(step, state, **arguments)

    def fetch(self, step: int, targets: Mapping[str, Any]) -> Restored:
        # A leaf is matched by its dotted path, so a flat dict can stand for the trees.
        restored = self.restore(targets, step=step, partial=True, cast=True)
        assert restored
        self._restored = self._restored | {e.save.step: e for e in self._history.kept}
        return restored

    def committed(self) -> dict[int, Entry]:
        """The saves that this process knows to be committed. Safe in any thread."""
        return self._restored | self._pinned | {e.save.step: e for e in self._history.kept}

    def peek(self, entry: Entry, targets: Mapping[str, Any]) -> Restored:
        """Like `fetch`, but with no vote and no effect on later saves. Safe in any thread."""
        job = self._session.job
        reader, process = job.reader(entry), (job.index, job.size)
        contents = _reading.SaveContents(reader, _reading.summarise_private(reader), process)
        target = Target(targets, Leeway(partial=True, cast=True))
        return Assembly(contents, target, in_stages=True).read(process)
