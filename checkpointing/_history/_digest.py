"""A catalog as process 0 sends it to the others, in a size that does not grow with the job."""

import collections
import itertools

import msgspec

from muster.checkpointing._base import Packed, pack, unpack
from muster.checkpointing._history._catalog import Catalog, Entry, UploadMark
from muster.checkpointing._history._timeline import SaveInfo, Timeline
from muster.checkpointing._layout import ParityGroup, ParityMember

_MOST_DAMAGE = 16


class _PackedEntry(msgspec.Struct):
    save: SaveInfo
    committed: bool
    stored: str | None
    upload: UploadMark
    holders: list[Packed]  # The columns of rows (bundle, process).
    groups: list[Packed]  # The columns of rows (bundle, group, member).


class Digest(msgspec.Struct):
    timeline: Timeline | None
    known: list[_PackedEntry]
    live: list[int]  # Indices into `known`.
    damage: list[str]
    aside: Packed


def _columns(rows: list[tuple[int, ...]]) -> list[Packed]:
    return [pack(column) for column in zip(*sorted(rows), strict=True)]


def _rows(columns: list[Packed]) -> list[tuple[int, ...]]:
    return list(zip(*map(unpack, columns), strict=True))


def digest_of(catalog: Catalog) -> Digest:
    known = []
    for entry in catalog.known:
        holders = [(bundle, p) for bundle, processes in entry.holders.items() for p in processes]
        groups = sorted({g[0].parity[0]: g for g in entry.groups.values()}.items())
        members = [
            (bundle, number, place)
            for number, (_, group) in enumerate(groups)
            for place, member in enumerate(group)
            for bundle in member.bundles + member.parity
        ]
        about = entry.save, entry.committed, entry.stored, entry.upload
        known.append(_PackedEntry(*about, _columns(holders), _columns(members)))  # type: ignore[arg-type]
    numbers = dict(zip(catalog.known, itertools.count()))
    live = [numbers[entry] for entry in catalog.live]
    return Digest(catalog.timeline, known, live, catalog.damage[:_MOST_DAMAGE], pack(catalog.aside))


def catalog_from(digest: Digest) -> Catalog:
    known = []
    for item in digest.known:
        known.append(entry := Entry(item.save, item.committed, {}, item.stored, upload=item.upload))
        for bundle, process in _rows(item.holders):
            entry.holders.setdefault(bundle, []).append(process)
        groups: dict[int, ParityGroup] = collections.defaultdict(list)
        for bundle, number, place in _rows(item.groups):
            group = entry.groups[bundle] = groups[number]
            group += [ParityMember([], []) for _ in range(place + 1 - len(group))]
            member = group[place]
            (member.bundles if bundle in item.save.bundles else member.parity).append(bundle)
    live = [known[i] for i in digest.live]
    return Catalog(digest.timeline, known, live, digest.damage, unpack(digest.aside))
