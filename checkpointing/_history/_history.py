"""What a job holds, and what it has yet to upload. Pure functions.

Every process holds the same history, since it follows from votes alone. It is replaced whole, so an
exception at any line leaves either the old one or the new.
"""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from muster.checkpointing._base import CheckpointManagerOptions
from muster.checkpointing._history._catalog import Catalog, Entry, UploadMark
from muster.checkpointing._history._retention import cut_short
from muster.checkpointing._history._timeline import FALLBACK_STEPS, Fallback, SaveInfo, Timeline
from muster.checkpointing._layout import USUAL_KEEP


@dataclasses.dataclass(frozen=True)
class History:
    timeline: Timeline  # The timeline of the next save.
    recorded: bool  # Whether the tiers have that timeline. If not, the next save writes it.
    kept: tuple[Entry, ...]  # The newest local saves, oldest first.
    persistent: Mapping[int, SaveInfo]  # By step, in order.
    newest: Entry | None  # What `close` must make persistent.
    base: Entry | None  # The save that the next one follows.
    owed: tuple[Entry, ...]  # To be uploaded as these very saves, oldest first.
    uploading: tuple[Entry, ...]  # What the running upload was given.
    due: bool  # An upload is due but has not begun. It will take the newest save.
    # The ids of the saves that the next save must not overwrite. None once a save has committed,
    # since pruning has then freed a slot.
    spared: frozenset[str] | None
    stranded: bool  # The run has commits, but none can be recovered.
    damaged: frozenset[str]  # The ids of the saves that a restore could not read.
    # After the restore of an earlier step: the run's later steps, and the history that goes on from
    # the newest. The next save decides between the two.
    ahead: "tuple[list[int], History] | None" = None
    fallbacks: tuple[Entry, ...] = ()  # Local saves that outlast their place among the `kept`.

    @classmethod
    def resumed(
        cls,
        catalog: Catalog,
        base: int | None,
        options: CheckpointManagerOptions,
        timeline: str | None,
    ) -> "History":
        """The history that goes on from step `base`.

        `timeline` is the id for a new timeline, or None to stay on the recorded one.
        """
        usable = [entry for entry in catalog.live if entry.recoverable]
        earlier = [entry for entry in usable if base is not None and entry.save.step <= base]
        later = [entry for entry in catalog.live if base is None or entry.save.step > base]
        by_step = {entry.save.step: entry for entry in earlier}  # Of two saves, the later counts.
        kept = [e for e in by_step.values() if e.whole_locally]
        kept = kept[-steps_to_keep(options, kept) :]
        owed = cut_short(earlier, options.persistent)
        fallbacks = _fallbacks([e for e in by_step.values() if e.whole_locally], base or 0)
        spared = [*kept, *owed, *fallbacks, *later]
        if usable and usable[-1].save.is_tight:
            spared = [*owed, usable[-1]]
        current = catalog.timeline or Timeline.first()
        if timeline:
            current = current.branch(timeline, base, [entry.save for entry in catalog.known])
        return cls(
            timeline=current,
            recorded=not timeline,
            kept=tuple(kept),
            persistent={entry.save.step: entry.save for entry in earlier if entry.stored},
            newest=usable[-1] if usable else None,
            base=earlier[-1] if earlier else None,
            owed=tuple(owed),
            uploading=(),
            due=False,
            spared=_ids(spared),
            stranded=base is None and catalog.has_traces,
            damaged=_ids([entry for entry in catalog.live if entry.damaged]),
            fallbacks=fallbacks,
        )

    def before(self, step: int, force: bool) -> "History":
        """The history that a save of `step` follows. Only one that goes back abandons steps."""
        if not self.ahead:
            return self
        (*between, newest), onward = self.ahead
        # A forced save of the newest step replaces it alone, unless it directly follows the base.
        return onward if step > newest or (force and step == newest and between) else self

    def agreed(self, marks: Collection[UploadMark]) -> tuple["History", UploadMark]:
        """The processes have agreed to a save, and proposed `marks`. Returns the save's mark."""
        due = self.due or any(marks)
        mark: UploadMark = "due" if any(marks) or (due and not self.uploading) else None
        # A first save may record its timeline even if it then fails, which abandons later steps.
        newest = self.newest if self.recorded else self.kept[-1] if self.kept else None
        history = replace(self, newest=newest, due=due, ahead=None)
        return history, "keep" if "keep" in marks else mark

    def committed(self, entry: Entry, keep: int, mark: UploadMark) -> "History":
        """The save replaces any other of its step."""
        step = entry.save.step
        kept = (*(e for e in self.kept if e.save.step != step), entry)[-keep:]
        owed = tuple(e for e in self.owed if e.save.step != step)
        persistent = {number: save for number, save in self.persistent.items() if number != step}
        history = replace(self, recorded=True, kept=kept, newest=entry, base=entry, spared=None)
        fallbacks = _fallbacks([*(e for e in self.fallbacks if e.save.step != step), entry], step)
        history = replace(history, persistent=persistent, owed=owed, fallbacks=fallbacks)
        return history.owing(entry if mark == "keep" else None)

    def fallback(self, has_room: bool, has_persistent: bool, is_due: bool) -> Fallback:
        """Where the next save can be kept as one. It never waits for a store that is busy."""
        if has_room:
            return "local"
        if not has_persistent or self.uploading or self.owed:
            return None
        return "stored" if is_due or self.due else "interim"

    def amended(self, save: SaveInfo, steps: Sequence[int]) -> "History":
        """A persistent save has got metrics, and retention has left `steps`.

        After the restore of an earlier step, the later ones are among them, but stay out of sight.
        """
        known = {**self.persistent, save.step: save}
        return replace(self, persistent={n: known[n] for n in steps if n in known})

    def failed(self, was_due: bool, in_doubt: bool) -> "History":
        """A save has failed. It is `in_doubt` if a restart may yet find it committed.

        Its slot is then left alone until the next save needs it.
        """
        spared = (self.spared or self.held) if in_doubt else self.spared
        return replace(self, due=self.due or was_due, spared=spared)

    def closing(self) -> "History":
        """Owes the newest save. A restore alone abandons nothing, so later milestones stay owed."""
        later = self.ahead[1].owed if self.ahead else ()
        return replace(functools.reduce(History.owing, (*later, self.newest), self), due=False)

    def is_persistent(self, entry: Entry) -> bool:
        stored = self.persistent.get(entry.save.step)
        return bool(entry.stored or (stored and stored.id == entry.save.id))

    def owing(self, entry: Entry | None) -> "History":
        if not entry or self.is_persistent(entry) or entry.save.id in _ids(self.owed):
            return self
        return replace(self, owed=tuple(sorted([*self.owed, entry], key=lambda e: e.save.step)))

    def with_next_upload(self) -> "History":
        """Begins to upload what is owed, or else the newest save if an upload is due."""
        entries = self.owed or (self.kept[-1:] if self.due else ())
        covered = bool(entries) and entries[-1:] == self.kept[-1:]
        return replace(self, uploading=entries, due=self.due and not covered)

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
        persistent = self.persistent
        if steps is not None:
            known = {**persistent, **{entry.save.step: entry.save for entry in self.uploading}}
            persistent = {step: known.get(step) or SaveInfo("", "", step) for step in steps}
        due = self.due or not whole
        return replace(self, owed=owed, uploading=(), persistent=persistent, due=due)

    def stored_after(self, entries: Sequence[Entry]) -> list[SaveInfo]:
        """What the persistent tier would hold with these uploads and no retention, in order."""
        saves = {**self.persistent, **{entry.save.step: entry.save for entry in entries}}
        return [saves[step] for step in sorted(saves)]

    @property
    def aged_out(self) -> list[Entry]:
        """The saves that have a slot only because they wait for the store."""
        waiting = {entry.save.id: entry for entry in (*self.uploading, *self.owed)}
        placed = _ids([*self.kept, *self.fallbacks])
        return [entry for name, entry in waiting.items() if name not in placed]

    @property
    def overflow(self) -> list[Entry]:
        """Those that have no room, since one slot is for uploads."""
        return self.aged_out[:-1]

    @property
    def is_tight(self) -> bool:
        return bool(self.kept) and self.kept[-1].save.is_tight

    @property
    def is_full(self) -> bool:
        """Whether saves that wait for the store have the slot that the next one needs."""
        return bool(self.aged_out if self.is_tight else self.overflow)

    @property
    def held(self) -> frozenset[str]:
        """The ids of the saves that need their slots."""
        return _ids([*self.kept, *self.owed, *self.uploading, *self.fallbacks])

    @property
    def passing(self) -> int:
        """How many of those count against `max_to_keep` and the slot for uploads."""
        return len(self.held - _ids(self.fallbacks) | _ids(self.kept))


def steps_to_keep(options: CheckpointManagerOptions, entries: Sequence[Entry]) -> int:
    """In the local tier, after those saves."""
    fitted = entries[-1].save.keep if entries else 0
    return options.local.max_to_keep or fitted or USUAL_KEEP


def _fallbacks(entries: Sequence[Entry], step: int) -> tuple[Entry, ...]:
    local = (entry for entry in entries if entry.save.fallback == "local")
    return tuple(entry for entry in local if step - entry.save.step < 2 * FALLBACK_STEPS)


def _ids(entries: Sequence[Entry]) -> frozenset[str]:
    return frozenset(entry.save.id for entry in entries)
