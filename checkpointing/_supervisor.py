"""A manager, as `training.Loop` drives it. Every method is collective unless it says otherwise."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax

from muster.checkpointing import _local, _session
from muster.checkpointing._base import Restored
from muster.checkpointing._history import LARGEST_STEP
from muster.checkpointing._layout import MatchOptions
from muster.checkpointing._manager import CheckpointManager
from muster.checkpointing._pytree import Target
from muster.checkpointing._save import Passed, Supervision
from muster.checkpointing._store import Decisions
from muster.runtime import _internal as _runtime

T = TypeVar("T")


class Supervisor:
    def __init__(self, manager: CheckpointManager) -> None:
        manager._session.check_open()
        manager._check_unsupervised("the training")
        self._manager, self._session = manager, manager._session
        self._tiers, self._votes, self._saver = manager._parts
        self._group, local = self._votes.saves, self._tiers.local
        self.index, self.size = self._group.index, self._group.size
        self.files = _local.LoopFiles(local.path, local.position)
        self._run = _local.split_run_path(local.path)[1]

    def take_charge(self, is_in_charge: bool) -> None:
        """Local. Meanwhile the user's own `save` and `restore` raise."""
        self._manager._is_supervised = is_in_charge

    def on_clean_end(self, callback: Callable[[], None]) -> None:
        """Local. It is called when the manager is closed or dropped, with no error on its way."""
        self._session.on_clean_end = callback

    def vote(self, name: str, ballot: T | None, kind: Any) -> list[tuple[int, T]]:
        """The distinct ballots, each with one process that cast it. None abstains."""
        return self._call(name, lambda: self._group.vote(name, ballot, kind))

    def _call(self, name: str, work: Callable[[], T]) -> T:
        result: T = self._saver.call(f"the loop's {name}", lambda _: work())
        return result

    def steps_on_hand(self) -> list[int]:
        """Local."""
        return self._saver.view.steps()

    def stops_at(self, step: int) -> bool:
        return self._manager.reached_preemption(step)

    def is_due(self, step: int) -> bool:
        """Local."""
        return self._manager.should_save(step)

    def save(
        self,
        step: int,
        state: Any,
        position: Any,
        record: Any,
        metrics: Mapping[str, Any] | None,
        supervision: Supervision,
    ) -> None:
        """Saves to the local tier at least. It raises the verdict on the save before."""
        last = self._session.last_step(step) or "locally"
        is_ranked = supervision.is_thorough or self._saver.view.upload_due(step)
        passed = Passed(state, position, record, metrics if is_ranked else None, supervision)
        self._saver.save(step, False, last, passed)

    def settle(self) -> None:
        """Waits for the last save, and raises the verdict on it."""
        self._saver.settle_and_raise()

    def restore(self, target: Any, at_most: int = LARGEST_STEP) -> Restored | None:
        # An accelerator may have no room for two states.
        wanted = Target(target, MatchOptions(), donate=jax.default_backend() != "cpu")
        with _runtime.restoring() as note_step:
            if restored := _session.restore(*self._manager._parts, wanted, None, at_most):
                note_step(restored.step)
        return restored

    def flush(self) -> None:
        """Makes the newest step persistent."""
        with _runtime.watchdog_paused():
            self._call("last upload", self._saver.uploads.flush)

    def read_journals(self) -> list[str]:
        """The distinct ones that any host or the store has."""
        tier, group = self._tiers.persistent, self._group

        def stored() -> list[str]:
            note = tier and tier.notes.read(Decisions, self._run)
            return [note.journal] if note else []

        def read() -> list[str]:
            found = group.lead("journal", "Cannot read the loop's decisions", stored, list[str])
            votes = group.vote("journals", sorted(set(self.files.journals())), list[str])
            return found + [journal for _, own in votes for journal in own]

        with _runtime.watchdog_paused():
            return self._call("start", read)

    def write_journal(self, journal: str) -> None:
        with _runtime.watchdog_paused():
            self._call("decision", functools.partial(self._write_journal, journal))

    def _write_journal(self, journal: str) -> None:
        tier, group = self._tiers.persistent, self._group
        with group.together("journal", "Cannot record the loop's decision", group.store_timeout):
            if tier and group.leads and tier.may_own():
                tier.notes.write(self._run, Decisions(journal))
            self.files.write_journal(journal)
