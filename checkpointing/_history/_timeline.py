"""Saves, and the timelines that say which of them still count. Pure functions."""

import secrets
from collections.abc import Iterable
from typing import Literal, Self

import msgspec

FOREIGN = ""  # The timeline of a step that Orbax wrote.
LARGEST_STEP = 2**63 - 1
_MOST_DELETED = 256

# Where a save is kept for `training.Loop` to go back to. An "interim" one is in the store for that
# reason alone.
Fallback = Literal["local", "stored", "interim", None]
FALLBACK_STEPS = 100  # From one such save to the next. The last two are kept.


def new_id() -> str:
    return secrets.token_hex(8)


class SaveInfo(msgspec.Struct, frozen=True):
    """What identifies one save. Two saves of the same step have different ids."""

    id: str
    timeline: str
    step: int
    processes: int = 0
    shared: int = 0  # How many shared bundles it has.
    private: bool = False  # Whether it has a private bundle for each process too.
    time: float = 0  # Since the epoch, by process 0's clock. Only the user's own rules read it.
    metrics: str | None = None  # As JSON.
    revision: int = 0  # How many saves of its step it has replaced.
    stand_in: bool = False  # It is uploaded in place of a due step that was skipped.
    program: tuple[str, ...] = ()  # Digests of what made it: the script, and its whole command.
    fallback: Fallback = None
    keep: int = 0  # How many local steps its job kept, if there was no room for the usual number.
    is_tight: bool = False  # There was no room for a third slot.

    @property
    def bundles(self) -> range:
        return range(self.shared + self.processes * self.private)

    def parity_bundle(self, process: int) -> int:
        return self.shared + self.processes + process


class Timeline(msgspec.Struct, frozen=True):
    """A stretch of a run's history, from one restore to the next."""

    number: int
    id: str
    ancestors: dict[str, int]  # The last step that still counts on each earlier timeline, in order.
    dropped: list[str]  # The ids of the foreign steps that no longer count.
    deleted: list[str] = []  # The ids of the last saves that the user has deleted.

    @classmethod
    def first(cls) -> Self:
        return cls(0, new_id(), {}, [])

    def counts(self, save: SaveInfo) -> bool:
        if save.id in self.deleted:
            return False
        if save.timeline == FOREIGN:
            return save.id not in self.dropped
        return save.timeline == self.id or save.step <= self.ancestors.get(save.timeline, -1)

    def knows(self, save: SaveInfo) -> bool:
        return save.timeline in (FOREIGN, self.id) or save.timeline in self.ancestors

    def order(self, save: SaveInfo) -> tuple[bool, int, int, int]:
        """Sorts saves from oldest to newest.

        A timeline only adds steps after its base, so among the saves that count, the order of
        steps is that of (timeline, step).
        """
        lineage = [*self.ancestors, self.id]
        age = lineage.index(save.timeline) if save.timeline in lineage else -1
        return self.counts(save), save.step, age, save.revision

    def branch(self, name: str, base: int | None, known: Iterable[SaveInfo]) -> "Timeline":
        """The next timeline, which abandons everything after step `base`, known or not.

        It forgets the ancestors of which no save is known, so that it stays small.
        """
        known = list(known)
        limit = -1 if base is None else base
        present = {save.timeline for save in known}
        ancestors = {
            ancestor: min(step, limit)
            for ancestor, step in {**self.ancestors, self.id: limit}.items()
            if ancestor in present
        }
        foreign = [save for save in known if save.timeline == FOREIGN]
        dropped = [save.id for save in foreign if save.step > limit or not self.counts(save)]
        return Timeline(self.number + 1, name, ancestors, dropped, self.deleted)

    def without(self, name: str, saves: Iterable[SaveInfo]) -> "Timeline":
        """The next timeline, which lacks the saves and abandons nothing else, seen or not."""
        deleted = [*self.deleted, *(save.id for save in saves)][-_MOST_DELETED:]
        ancestors = {**self.ancestors, self.id: LARGEST_STEP}
        return Timeline(self.number + 1, name, ancestors, self.dropped, deleted)
