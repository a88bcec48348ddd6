"""What a job holds, and what it has yet to upload. Pure functions.

Every process holds the same history, since it follows from votes alone. It is replaced whole, so an
exception at any line leaves either the old one or the new.
"""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import replace

from muster.checkpointing._base import CheckpointManagerOptions, PersistentCheckpointOptions
from muster.checkpointing._model._catalog import Catalog, Entry
from muster.checkpointing._model._timeline import Timeline


@dataclasses.dataclass(frozen=True)
class History:
    timeline: Timeline  # That of the next save.
    recorded: bool  # If not, the next save starts the timeline.
    kept: tuple[Entry, ...]  # The newest local saves, oldest first.
    persistent: tuple[int, ...]
    newest: Entry | None  # What `close` must make persistent.
    owed: tuple[Entry, ...]  # To be uploaded as these very saves, oldest first.
    due: bool  # An upload has fallen due, which the next save may stand in for.
    # Until a save has committed, the ids of the saves whose slots it must not take.
    spared: frozenset[str] | None
    stranded: bool  # The run has commits, but none can be recovered.
    damaged: frozenset[str]  # The ids of the saves that a restore could not read.

    @classmethod
    def resumed(
        cls,
        catalog: Catalog,
        base: int | None,
        options: CheckpointManagerOptions,
        timeline: str | None,
    ) -> "History":
        """Goes on from step `base`, on a timeline with that id, or for None on the recorded one."""
        usable = [entry for entry in catalog.live if entry.recoverable]
        earlier = [entry for entry in usable if base is not None and entry.save.step <= base]
        later = [entry for entry in catalog.live if base is None or entry.save.step > base]
        kept = [entry for entry in earlier if entry.whole_locally][-options.local.max_to_keep :]
        owed = cut_short(earlier, options.persistent)
        current = catalog.timeline or Timeline.first()
        if timeline:
            current = current.branch(timeline, base, [entry.save for entry in catalog.known])
        return cls(
            timeline=current,
            recorded=not timeline,
            kept=tuple(kept),
            persistent=tuple(sorted({entry.save.step for entry in earlier if entry.stored})),
            newest=usable[-1] if usable else None,
            owed=tuple(owed),
            due=False,
            spared=ids([*kept, *owed, *later]),
            stranded=base is None and catalog.has_traces,
            damaged=ids([entry for entry in catalog.live if entry.damaged]),
        )

    def agreed(self) -> "History":
        """A save has begun, and may record its timeline even if it then fails."""
        return self if self.recorded else replace(self, newest=self.kept[-1] if self.kept else None)

    def committed(self, entry: Entry, keep: int, due: bool, milestone: bool) -> "History":
        kept = (*self.kept, entry)[-keep:]
        # A step that is saved a second time is persistent only once that save is.
        persistent = tuple(step for step in self.persistent if step != entry.save.step)
        history = replace(self, recorded=True, kept=kept, newest=entry, spared=None, due=due)
        return replace(history, persistent=persistent).owing(entry if milestone else None)

    def is_persistent(self, entry: Entry) -> bool:
        return bool(entry.stored) or entry.save.step in self.persistent

    def owing(self, entry: Entry | None) -> "History":
        if not entry or self.is_persistent(entry) or entry.save.id in ids(self.owed):
            return self
        return replace(self, owed=tuple(sorted([*self.owed, entry], key=lambda e: e.save.step)))

    def next_upload(self) -> tuple["History", tuple[Entry, ...]]:
        """The saves to upload now, given that no upload is running."""
        entries = self.owed or (self.kept[-1:] if self.due else ())
        covered = bool(entries) and entries[-1:] == self.kept[-1:]
        return replace(self, due=self.due and not covered), entries

    def uploaded(
        self, over: Collection[str], steps: Sequence[int] | None, whole: bool
    ) -> "History":
        """An upload has ended.

        Args:
            over: The ids of the saves that it stored, or that can never be stored.
            steps: What the persistent tier holds now, if it stored any.
            whole: Whether it stored all that it was given.
        """
        owed = tuple(entry for entry in self.owed if entry.save.id not in over)
        persistent = self.persistent if steps is None else tuple(steps)
        return replace(self, owed=owed, persistent=persistent, due=self.due or not whole)

    def overflow(self, uploading: Sequence[Entry] = ()) -> list[Entry]:
        """The saves that wait for the store and no longer have room: one slot is for uploads."""
        waiting = {entry.save.id: entry for entry in (*uploading, *self.owed)}
        kept = ids(self.kept)
        return [entry for name, entry in waiting.items() if name not in kept][:-1]

    def without(self, entries: Sequence[Entry]) -> "History":
        return replace(self, owed=tuple(e for e in self.owed if e.save.id not in ids(entries)))

    def held(self, uploading: Sequence[Entry] = ()) -> frozenset[str]:
        return ids([*self.kept, *self.owed, *uploading])

    def in_doubt(self, uploading: Sequence[Entry]) -> "History":
        """A save has failed that a restart may find committed. The next save takes its slot."""
        return replace(self, spared=self.spared or self.held(uploading))


def ids(entries: Sequence[Entry]) -> frozenset[str]:
    return frozenset(entry.save.id for entry in entries)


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
