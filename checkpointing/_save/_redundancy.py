"""What a process keeps for its peers: copies, or its share of parity. It takes only what is new."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace

from muster.checkpointing import _base, _history, _layout, _reading
from muster.checkpointing._history import Entry, SaveInfo
from muster.checkpointing._layout import (
    ABSENT,
    Bytes,
    Description,
    ParityGroup,
    Piece,
    PieceOffsets,
    Spans,
    Stripes,
)
from muster.checkpointing._local import Manifest, SlotWriter
from muster.checkpointing._peers import Peers, Reply
from muster.checkpointing._pytree import Plan
from muster.checkpointing._reading import Reader
from muster.checkpointing._save._scrub import mend
from muster.checkpointing._save._staging import StagedSave, Template
from muster.checkpointing._save._tiers import Tiers

_STREAMS = 4


def fetch_copies(tiers: Tiers, staged: StagedSave, manifest: Manifest) -> tuple[SlotWriter, int]:
    """Adds the copies to the manifest. Returns their writer, and the bytes received."""
    template, plan, save = staged.template, staged.template.plan, manifest.save
    reader = Reader(
        save, lambda b: tiers.peers.sources(plan.routes[b or 0].writers, b or 0), plan.layout
    )
    incoming = {bundle: reader.pieces(bundle) for bundle in plan.incoming if bundle in save.bundles}
    if template.received is None or template.received.bundles != incoming:
        template.received = PieceOffsets(plan.layout, incoming)
    writer = staged.writer(tiers.local, "copies", template.received)
    return writer, _receive(reader, writer, manifest)


def take_over(tiers: Tiers, entry: Entry, bundles: list[int]) -> None:
    """Keeps some more bundles of a committed save, in a slot of their own."""
    local, reader = tiers.local, tiers.reader(entry)
    manifest = replace(local.manifest(entry.save.id), bundles={}, group=None)
    homes = PieceOffsets(reader.layout, {bundle: reader.pieces(bundle) for bundle in bundles})
    slot = local.acquire()
    _receive(reader, SlotWriter(local, slot, "copies", homes, None), manifest)
    slot.manifest = manifest
    slot.write(manifest)
    slot.commit()


def _receive(reader: Reader, writer: SlotWriter, manifest: Manifest) -> int:
    writer.forget_damaged()
    old, piece_map, homes = writer.old, writer.piece_map, writer.homes
    incoming = homes.bundles
    piece_map.checksums = [
        _reading.checksum_of(piece, description)
        for description, pieces in zip(
            map(reader.describe, incoming), incoming.values(), strict=True
        )
        for piece in pieces
    ]
    pairs = zip(piece_map.checksums, old.checksums, strict=True)
    differs = np.array([new != known for new, known in pairs], bool)
    writer.claim(changed := np.flatnonzero(differs | (old.slots == ABSENT)).tolist())
    wanted: dict[int, list[Piece]] = {}
    for number, bundle in zip(changed, homes.bundle_of[changed].tolist(), strict=True):
        wanted.setdefault(bundle, []).append(homes.pieces[number])

    def read(bundle: int, batch: list[Piece], streams: int) -> None:
        first = homes.numbers[bundle].start
        reader.read(bundle, batch, writer.buffers([first + p.number for p in batch]), streams)

    _reading.in_streams(reader, wanted, read)
    manifest.bundles = manifest.bundles | writer.finish({b: reader.describe(b) for b in incoming})
    return int(homes.padded[changed].sum())


class _Geometry:
    """What serves for every save whose pieces have the same sizes."""

    def __init__(self, plan: Plan, stripes: Stripes, bundle: int) -> None:
        self.stripes, self.keeper = stripes, stripes.keeper_of(bundle)
        self.rows, self.recipes = list(stripes.units(bundle)), stripes.recipes(bundle)
        self.units = [(stripes.cuts[row], size) for row, (_, size) in stripes.units(bundle).items()]
        self.homes = PieceOffsets(plan.layout, {bundle: _layout.unit_pieces(self.units)})
        self._spare: list[tuple[Bytes, Bytes]] = []

    @contextlib.contextmanager
    def buffers(self) -> Iterator[tuple[Bytes, Bytes]]:
        size = min(self.homes.size, _layout.LARGEST_UNIT)
        try:
            pair = self._spare.pop()
        except IndexError:
            pair = _layout.allocate(size), _layout.allocate(size)
        yield pair
        self._spare.append(pair)


class SpanServer:
    """Gives the other hosts bytes of one save for their parity, and only bytes that are checked.

    A piece that the save shares with the last one may have been damaged since. Parity that was made
    from it could never bring it back, so it is first mended from the last save's parity.
    """

    def __init__(self, tiers: Tiers, staged: StagedSave, last: Entry | None) -> None:
        self._tiers, self._last = tiers, last
        self._own, self._earlier = staged.own, staged.earlier
        self._checked: set[int] = set()
        self._lock = threading.Lock()

    def answer(self, request: dict[str, Any]) -> Reply:
        own = self._own
        homes, spans = own.homes, np.array(request["spans"], np.int64).reshape(-1, 2)
        starts = homes.starts[request["bundle"]] + spans[:, 0]
        wanted = Spans(starts, starts + spans[:, 1]).overlaps(homes.offsets, homes.stops)
        with self._lock:
            shared = np.flatnonzero(wanted & ~own.piece_map.fresh).tolist()
            numbers = [number for number in shared if number not in self._checked]
            for number, found in zip(numbers, own.take_checksums(numbers), strict=True):
                if found != own.piece_map.checksums[number]:
                    self._mend(own, number)
                self._checked.add(number)
        return self._tiers.peers.serve_slots(request)

    def _mend(self, own: SlotWriter, number: int) -> None:
        assert self._last
        before = self._earlier["own"].homes
        old = before.keys[next(key for key, found in own.homes.keys.items() if found == number)]
        mend(self._tiers.reader(self._last), before, old, own.buffers([number]))


def _groups(template: Template, save: SaveInfo) -> dict[int, ParityGroup]:
    """The group of every bundle, parity included."""
    if save.private not in (plan := template.plan).groups:
        groups = _history.members_of(template.parity_groups, plan.routes, save)
        plan.groups[save.private] = {b: g for g in groups for m in g for b in m.bundles + m.parity}
        plan.holders |= {save.parity_bundle(n): [n] for n in range(save.processes)}
    return plan.groups[save.private]


def parity_entry(template: Template, manifest: Manifest) -> Entry:
    groups = _groups(template, manifest.save)
    return Entry(manifest.save, True, template.plan.holders, groups=groups)


def make_parity(
    tiers: Tiers, staged: StagedSave, manifest: Manifest, distrust: bool
) -> tuple[SlotWriter, int]:
    """Adds the parity to the manifest. Returns its writer, and the bytes received.

    With `distrust`, some process has met damage, so it makes all the parity again.
    """
    peers, template, save = tiers.peers, staged.template, manifest.save
    plan, own = template.plan, save.parity_bundle(peers.topology.index)
    group = manifest.group = _groups(template, save)[own]
    reader = Reader(save, lambda b: peers.sources(plan.routes[b or 0].writers), plan.layout)
    pieces = {bundle: reader.pieces(bundle) for member in group for bundle in member.bundles}
    geometry: _Geometry | None = template.parity
    if not geometry or (geometry.stripes.group, geometry.stripes.pieces) != (group, pieces):
        geometry = template.parity = _Geometry(plan, Stripes(group, pieces), own)

    writer = staged.writer(tiers.local, "copies", geometry.homes)
    writer.forget_damaged()
    streams = ["".join(reader.describe(b)["checksums"] for b in m.bundles).encode() for m in group]
    old, origins = writer.old, [_layout.fingerprint(r, streams) for r in geometry.recipes]
    writer.piece_map.origins = origins
    stale = [
        unit
        for unit, origin in zip(geometry.homes.pieces, origins, strict=True)
        if distrust or origin != old.origins[unit.number] or old.slots[unit.number] == ABSENT
    ]
    received = _make(peers, save, plan, geometry, writer, stale, distrust)

    description = Description(
        checksums=writer.piece_map.checksums_of(own),
        cuts=geometry.stripes.cuts,
        units=geometry.units,
    )
    if own == group[geometry.keeper].parity[0]:
        description["covered"] = {b: reader.describe(b) for b in group[geometry.keeper - 1].bundles}
    manifest.bundles = manifest.bundles | writer.finish({own: description})
    return writer, received


def _make(
    peers: Peers,
    save: SaveInfo,
    plan: Plan,
    geometry: _Geometry,
    writer: SlotWriter,
    stale: list[Piece],
    distrust: bool,
) -> int:
    """A unit that may well be as before is compared first, so that it is not held twice."""
    old, stripes, received = writer.old, geometry.stripes, list[int]()
    doubtful = {u.number for u in stale if distrust or old.origins[u.number] is None}
    doubtful = {number for number in doubtful if old.slots[number] != ABSENT}
    writer.claim([unit.number for unit in stale if unit.number not in doubtful])
    claiming = threading.Lock()

    def fetch(bundle: int, spans: Any, buffers: list[memoryview]) -> None:
        peers[plan.routes[bundle].writers[0]].read_spans(save.id, bundle, spans, buffers)
        received.append(sum(map(len, buffers)))

    def make(batch: list[Piece]) -> None:
        terms, place = list[_layout.Term](), 0
        for unit in batch:
            terms += stripes.terms_of_unit(geometry.keeper, geometry.rows[unit.number], place)
            place += unit.nbytes
        with geometry.buffers() as (total, scratch):
            _reading.combine(stripes, terms, fetch, total[:place], scratch)
            for unit in batch:
                value, total = total[: unit.nbytes], total[unit.nbytes :]
                writer.piece_map.checksums[unit.number] = _base.checksum(value)
                if unit.number in doubtful:
                    if writer.is_unchanged(unit.number, (...,), value):
                        continue
                    with claiming:
                        writer.claim([unit.number])
                writer.memory(unit.number)[: unit.nbytes] = value.data

    _base.in_parallel(make, list(_reading.batches(stale, _layout.LARGEST_UNIT)), _STREAMS)
    return sum(received)
