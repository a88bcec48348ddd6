"""Joins what every host and the store hold into what can be restored. Pure functions."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from muster.checkpointing._history._timeline import SaveInfo, Timeline
from muster.checkpointing._layout import Hosts, ParityGroup, ParityMember, Route

# Whether a save was meant for the persistent tier: as that very step, or as an ordinary upload.
UploadMark = Literal["keep", "due", None]


class Holding(msgspec.Struct):
    save: SaveInfo
    committed: bool
    bundles: list[int]
    upload: UploadMark = None
    group: ParityGroup | None = None


class Inventory(msgspec.Struct):
    """What one process has in its slots."""

    timelines: list[Timeline]
    holdings: list[Holding]
    damage: list[str]


class Listing(msgspec.Struct):
    """What the persistent tier has."""

    timeline: Timeline
    steps: dict[str, SaveInfo]  # By the name of the directory.
    damage: list[str]
    aside: list[int] = []  # The numbers of the steps that have been set aside.


@dataclasses.dataclass(eq=False)
class Entry:
    save: SaveInfo
    committed: bool = False
    holders: dict[int, list[int]] = dataclasses.field(default_factory=dict)  # By bundle.
    stored: str | None = None  # Its directory in the persistent tier.
    damaged: bool = False  # A restore has found that no copy of some piece is good.
    upload: UploadMark = None
    groups: dict[int, ParityGroup] = dataclasses.field(default_factory=dict)  # By bundle.

    def holders_of(self, bundle: int | None) -> set[int]:
        """The processes that hold a bundle, or for None, any bundle of the save."""
        if bundle is None:
            return {process for held in self.holders.values() for process in held}
        return set(self.holders.get(bundle, ()))

    def can_rebuild(self, bundle: int) -> bool:
        """Whether the other hosts of the bundle's parity group have all their data and parity."""
        others = [member for member in self.groups.get(bundle, ()) if bundle not in member.bundles]
        return bool(others) and all(b in self.holders for m in others for b in m.bundles + m.parity)

    @property
    def lost(self) -> list[int]:
        """The bundles that no host has, and that parity cannot give."""
        return [b for b in self.save.bundles if b not in self.holders and not self.can_rebuild(b)]

    @property
    def whole_locally(self) -> bool:
        return not self.lost and (bool(self.holders) or self.stored is None)

    @property
    def recoverable(self) -> bool:
        return not self.damaged and (self.stored is not None or self.whole_locally)


@dataclasses.dataclass
class Catalog:
    timeline: Timeline | None  # None if nothing has been recorded yet.
    known: list[Entry]  # Every save that was seen, even if uncommitted or abandoned.
    live: list[Entry]  # The committed saves that count, oldest first.
    damage: list[str]
    aside: list[int] = dataclasses.field(default_factory=list)  # As in `Listing`.

    @property
    def latest(self) -> int | None:
        return max((entry.save.step for entry in self.live if entry.recoverable), default=None)

    @property
    def has_traces(self) -> bool:
        """Whether any tier shows a sign of a commit, so that starting over could lose work."""
        deleted = self.timeline.deleted if self.timeline else []
        return bool(self.damage or self.aside) or any(
            e.committed and e.save.id not in deleted for e in self.known
        )


def members_of(groups: list[Hosts], routes: Sequence[Route], save: SaveInfo) -> list[ParityGroup]:
    members = {
        own[0]: ParityMember([], [*map(save.parity_bundle, own)]) for g in groups for own in g
    }
    member_of = {process: members[own[0]] for g in groups for own in g for process in own}
    for bundle in save.bundles:
        member_of[routes[bundle].writers[0]].bundles.append(bundle)
    return [[members[own[0]] for own in group] for group in groups]


def join_catalog(inventories: Sequence[Inventory], listing: Listing | None) -> Catalog:
    entries: dict[str, Entry] = {}
    for process, inventory in enumerate(inventories):
        for holding in inventory.holdings:
            entry = entries.setdefault(holding.save.id, Entry(holding.save))
            entry.committed |= holding.committed
            if entry.upload != "keep":
                entry.upload = holding.upload or entry.upload
            for bundle in holding.bundles:
                entry.holders.setdefault(bundle, []).append(process)
            if (group := holding.group) and not entry.groups.keys() >= set(group[0].parity):
                entry.groups |= {b: group for m in group for b in m.bundles + m.parity}
    for name, save in listing.steps.items() if listing else []:
        entry = entries.setdefault(save.id, Entry(save))
        entry.save, entry.committed, entry.stored = save, True, name  # It has any late metrics.

    known = list(entries.values())
    damage = [text for inventory in inventories for text in inventory.damage]
    damage += listing.damage if listing else []
    timeline = _newest_timeline(inventories, listing, known)
    if timeline is None:
        return Catalog(None, known, [], damage)
    live = [entry for entry in known if entry.committed and timeline.counts(entry.save)]
    live.sort(key=lambda entry: timeline.order(entry.save))
    return Catalog(timeline, known, live, damage, listing.aside if listing else [])


def _newest_timeline(
    inventories: Sequence[Inventory], listing: Listing | None, known: list[Entry]
) -> Timeline | None:
    records = [timeline for inventory in inventories for timeline in inventory.timelines]
    stored = listing.timeline if listing else None
    timelines = {t.id: t for t in [*records, stored] if t}.values()
    witnesses = collections.Counter(timeline.id for timeline in records)
    steps = collections.defaultdict(list)
    for entry in known:
        if entry.committed:
            steps[entry.save.timeline].append(entry.save.step)

    def rank(timeline: Timeline) -> tuple[Any, ...]:
        name = timeline.id
        return (
            timeline.number,
            timeline is stored,
            witnesses[name],
            max(steps.get(name, [-1])),
            name,
        )

    proven = [t for t in timelines if t.id in steps or t is stored]
    best = max(proven, key=rank, default=None)
    # The store decides. A replaced job records timelines on its hosts that never took effect.
    if stored:
        return best
    # A job may have died while recording a timeline, on hosts that then stayed away while the run
    # went on. So a timeline without a commit counts only if it descends from the best with one.
    heirs = [t for t in timelines if best is None or t is best or best.id in t.ancestors]
    return max(heirs, key=rank, default=None)
