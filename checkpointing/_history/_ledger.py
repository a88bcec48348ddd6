"""The one object that assigns the history."""

import dataclasses
from collections.abc import Callable, Collection, Sequence

from muster.checkpointing._base import CheckpointManagerOptions
from muster.checkpointing._history._catalog import Catalog, Entry, UploadMark
from muster.checkpointing._history._history import History, steps_to_keep
from muster.checkpointing._history._timeline import SaveInfo


class Ledger:
    """Every process makes the same calls, one thread at a time. Any thread may read `history`."""

    def __init__(
        self,
        options: CheckpointManagerOptions,
        has_persistent: bool,
        next_id: Callable[[], str],
        catalog: Catalog,
        start: str,
    ) -> None:
        """`start` says whether the run is "new", "found" or "recreated"."""
        self._options, self._has_persistent, self._next_id = options, has_persistent, next_id
        self._recreated = start == "recreated"
        self.history = self._resumed(catalog, catalog.latest, start == "new")

    def _resumed(self, catalog: Catalog, base: int | None, new_run: bool = False) -> History:
        # A new run has just recorded its first timeline. Any other job needs one of its own.
        timeline = None if new_run and catalog.timeline else self._next_id()

        def going_on_from(step: int | None) -> History:
            history = History.resumed(catalog, step, self._options, timeline)
            if not self._has_persistent:
                return dataclasses.replace(history, owed=())
            return dataclasses.replace(history, due=self._recreated and not history.persistent)

        later = sorted(
            {e.save.step for e in catalog.live if base is not None and e.save.step > base}
        )
        ahead = (later, going_on_from(later[-1])) if later else None
        return dataclasses.replace(going_on_from(base), ahead=ahead)

    def resume(self, catalog: Catalog, base: int) -> None:
        """Goes on from step `base`. Nothing is abandoned until the next save."""
        self.history = self._resumed(catalog, base)

    def refresh(self, catalog: Catalog) -> None:
        """After a deletion, goes on from the newest step that is left."""
        old = self.history
        for entry in catalog.live:
            entry.damaged = entry.save.id in old.damaged
        latest = max([*(entry.save.step for entry in old.kept), *old.persistent], default=-1)
        steps = [e.save.step for e in catalog.live if e.recoverable and e.save.step <= latest]
        # Not None if there are none: steps may be left that lie after a restored one.
        history = self._resumed(catalog, max(steps, default=-1))
        self.history = dataclasses.replace(history, due=old.due, stranded=old.stranded)

    def agree(self, step: int, force: bool, marks: Collection[UploadMark]) -> UploadMark:
        self.history, mark = self.history.before(step, force).agreed(marks)
        return mark

    def commit(self, entry: Entry, mark: UploadMark) -> None:
        self.history = self.history.committed(entry, steps_to_keep(self._options, [entry]), mark)

    def fail(self, was_due: bool, in_doubt: bool) -> None:
        self.history = self.history.failed(was_due, in_doubt)

    def owe(self, entry: Entry) -> None:
        self.history = self.history.owing(entry)

    def owe_newest(self) -> None:
        self.history = self.history.closing()

    def owe_only(self, entries: tuple[Entry, ...], step: int) -> None:
        """Keeps the slots of saves that someone else uploads, from the forced save of `step` on."""
        history = self.history.before(step, force=True)
        spared = history.spared
        spared = spared if spared is None else spared | {entry.save.id for entry in entries}
        self.history = dataclasses.replace(history, owed=entries, spared=spared)

    def begin_upload(self) -> Sequence[Entry]:
        """Returns what is owed or due, if anything is."""
        if (history := self.history.with_next_upload()).uploading:
            self.history = history
        return history.uploading

    def end_upload(self, over: Collection[str], steps: Sequence[int] | None, whole: bool) -> None:
        self.history = self.history.uploaded(over, steps, whole)

    def amend(self, save: SaveInfo, steps: Sequence[int]) -> None:
        self.history = self.history.amended(save, steps)
