"""Reads the boxes that a target wants out of the bundles of a save, over several streams."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec

from muster.checkpointing import _base, _layout
from muster.checkpointing._base import Damage
from muster.checkpointing._layout import Box, Encoded, Layout, Piece, SavedLeaf, TargetShard
from muster.checkpointing._reading import _reader
from muster.checkpointing._reading._reader import Reader

# Each stream waits a round trip between two batches, and one alone may not fill a fast link.
_PER_PEER, _MOST_PEER, _MOST_STORE = 4, 8, 16
_NEARLY_ALL = 0.9  # Of a piece. It is then read whole, which saves its holder a copy.
_MOST_PARTS = 1024  # In one request, whose size has a limit.
Needs = dict[int, dict[tuple[int, Box], list[TargetShard]]]


def in_streams(
    reader: Reader,
    wanted: Mapping[int, Sequence[Piece]],
    read: Callable[[int, list[Piece], int], None],
) -> None:
    """Calls `read` with a bundle, a batch of its pieces, and the streams that it may use."""
    batches = [[(b, batch) for batch in _reader.batches(pieces)] for b, pieces in wanted.items()]
    # The bundles take turns, so that all their holders are busy.
    work = [unit for turn in itertools.zip_longest(*batches) for unit in turn if unit]
    streams = {
        "local": max(_base.copying_threads(), min(len(wanted), _MOST_PEER)),
        "peer": min(_PER_PEER * len(wanted), _MOST_PEER),
        "persistent": _MOST_STORE,
    }
    most = max((streams[reader.nearest_tier(bundle)] for bundle in wanted), default=1)
    large = sum(batch[0].nbytes > _reader.LARGE for _, batch in work)
    each = max(1, most // max(large, 1))
    _base.in_parallel(lambda unit: read(unit[0], unit[1], each), work, most)


class PrivateSummary(msgspec.Struct):
    """What every process needs to know of all the private bundles."""

    process_states: list[Encoded | None]
    differing: list[int]  # The private leaves that are not the same on every process.


def summarise_private(reader: Reader) -> PrivateSummary:
    save = reader.save
    bundles = save.bundles[save.shared :]
    _base.in_parallel(reader.describe, bundles)
    variants = collections.defaultdict(set)
    with _base.parsing("the values of a process"):
        for bundle in bundles:
            description = reader.describe(bundle)
            sums = {p.leaf: _reader.checksum_of(p, description) for p in reader.pieces(bundle)}
            for i, (spec, value) in reader.private_values(bundle).items():
                variants[i].add((spec._replace(sharding=None), str(value), sums.get(i)))
        states = [reader.describe(bundle)["process_state"] for bundle in bundles]
    differing = [i for i, found in variants.items() if len(found) > 1]
    return PrivateSummary(states or [None] * save.processes, differing)


def saved_leaves(
    reader: Reader, private: int, differing: Iterable[int] = (), resized: bool = False
) -> dict[int, SavedLeaf]:
    """The save's leaves, with the host-local ones from the bundle `private`, if it has them."""
    layout, differing = reader.layout, set(differing)
    values = functools.cache(reader.private_values)
    saved = {}
    with _base.parsing("its list of leaves"):
        for i, leaf in enumerate(layout.leaves):
            spec, value, bundle, shardings = leaf.spec, None, None, layout.table.shardings
            if spec is None:
                bundle = private if i in values(private) else layout.shared + leaf.first_holder
                (spec, value), shardings = values(bundle)[i], reader.describe(bundle)["shardings"]
            sharding = None if spec.sharding is None else shardings[spec.sharding]
            lost = i in differing and (resized or bundle != private)
            saved[i] = SavedLeaf(
                *(leaf.path, spec, _layout.decode_value(value), sharding),
                *(i in differing, lost, bundle, leaf.holders is not None),
            )
    return saved


class SaveContents:
    """A save of Muster's own, for one process to assemble a state from."""

    def __init__(self, reader: Reader, summary: PrivateSummary, process: tuple[int, int]) -> None:
        """`process` is that one's index, and their number."""
        self._reader, save = reader, reader.save
        private, resized = save.shared + process[0] % save.processes, save.processes != process[1]
        self.step, self.metrics, self.empties = save.step, save.metrics, reader.layout.table.empties
        self.leaves = saved_leaves(reader, private, summary.differing, resized)
        self.metadata = _layout.decode_value(reader.header.metadata)
        self.process_states: list[Any] | None = [*map(_layout.decode_value, summary.process_states)]

    def fill(self, targets: Sequence[TargetShard]) -> Mapping[str, int]:
        before = self._reader.taken.copy()
        fill_targets(self._reader, needed_shards(self._reader.layout, self.leaves, targets))
        return self._reader.taken - before


def needed_shards(
    layout: Layout, saved: dict[int, SavedLeaf], targets: Iterable[TargetShard]
) -> Needs:
    """By bundle, the saved shards that overlap a target shard, each with those that it serves."""
    found: Needs = collections.defaultdict(lambda: collections.defaultdict(list))
    for target in targets:
        leaf = layout.leaves[target.leaf]
        if leaf.spec is None:
            source = saved[target.leaf]
            assert source.bundle is not None
            found[source.bundle][target.leaf, _layout.whole_box(source.spec.shape)].append(target)
            continue
        for shard in _layout.covering(target.box, leaf.shard):
            found[layout.bundle_of(leaf, shard)][target.leaf, shard].append(target)
    return found


def fill_targets(reader: Reader, needed: Needs) -> None:
    _base.in_parallel(reader.describe, list(needed))
    wanted = {}
    for bundle, served in needed.items():
        index = reader.index(bundle)
        if not served.keys() <= index.keys():
            raise Damage(f"bundle {bundle} lacks shards that the list of leaves puts in it")
        wanted[bundle] = sorted((index[key] for key in served), key=lambda piece: piece.offset)

    def read(bundle: int, batch: list[Piece], streams: int) -> None:
        if not (batch := _after_parts(reader, bundle, batch, needed[bundle], streams)):
            return
        targets = [needed[bundle][piece.leaf, piece.box] for piece in batch]
        # A piece that is exactly one target goes straight there. Any other is cut up.
        exact = [len(t) == 1 and t[0].box == p.box for p, t in zip(batch, targets, strict=True)]
        if batch[0].nbytes > _reader.LARGE and not exact[0]:
            reader.stream(bundle, batch[0], functools.partial(_scatter, targets[0]), streams)
            return
        rows = list(zip(batch, targets, exact, strict=True))
        buffers = [t[0].memory if whole else _layout.allocate(p.nbytes) for p, t, whole in rows]
        reader.read(bundle, batch, buffers, streams)
        for (piece, own, whole), buffer in zip(rows, buffers, strict=True):
            if not whole:
                _scatter(own, piece, buffer)

    in_streams(reader, wanted, read)


def _after_parts(
    reader: Reader,
    bundle: int,
    batch: list[Piece],
    served: Mapping[tuple[int, Box], list[TargetShard]],
    streams: int,
) -> list[Piece]:
    """Takes from a peer only what is needed of some pieces. Returns those to be read whole."""
    rest, parts = [], dict[Piece, Piece]()
    for piece in batch:
        targets = served[piece.leaf, piece.box]
        cuts = [] if targets[0].box == piece.box else [_within(piece, t.box) for t in targets]
        if not cuts or sum(cut.nbytes for cut in cuts) > _NEARLY_ALL * piece.nbytes:
            rest.append(piece)
            continue
        for cut in cuts:
            parts |= dict.fromkeys(_layout.blocks(cut, _layout.block_shape(cut)), piece)
    failures: list[bool] = []

    def read(blocks: list[Piece]) -> None:
        buffers = [_layout.allocate(block.nbytes).data[: block.nbytes] for block in blocks]
        if failures or not reader.read_parts(bundle, [(parts[b], b.box) for b in blocks], buffers):
            return failures.append(True)
        for block, buffer in zip(blocks, buffers, strict=True):
            _scatter(served[block.leaf, parts[block].box], block, buffer)

    lots = _reader.batches(list(parts))
    requests = [lot[n : n + _MOST_PARTS] for lot in lots for n in range(0, len(lot), _MOST_PARTS)]
    _base.in_parallel(read, requests, streams)
    return batch if failures else rest


def _within(piece: Piece, box: Box) -> Piece:
    common = _layout.overlap(piece.box, box)
    size = _layout.dtype_from(piece.dtype).itemsize * math.prod(_layout.box_shape(common))
    return piece._replace(box=common, nbytes=size)


def _scatter(targets: list[TargetShard], piece: Piece, buffer: Any) -> None:
    for target in targets:
        _layout.paste(target.array, target.box, piece.box, piece.view(buffer))
