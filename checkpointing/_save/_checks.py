"""The checks that keep a bad state from being committed: new NaNs, and replicas that differ."""

import cmath
import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from absl import logging

from muster.checkpointing import _base, _layout, _reading
from muster.checkpointing._base import BadNumbers, CheckpointError, Drift, Packed, Unreachable
from muster.checkpointing._history import Entry, SaveInfo
from muster.checkpointing._layout import INFINITY, NAN, Box, Description, PieceMap, TargetShard
from muster.checkpointing._peers import Group, Peers
from muster.checkpointing._pytree import Contents, Plan, Sampling, Snapshot
from muster.checkpointing._save._staging import Template
from muster.checkpointing._save._tiers import Tiers
from muster.runtime._internal import printable

_ON_BAD_NUMBERS = "`restore` gives the last good step"
_ON_DRIFT = "Look for a seed or data that depends on the process, or for a faulty device"
_MOST_NAMED = 4

_Shard = tuple[int, int, Box]  # A bundle, a leaf, and a box of it.
_Witness = tuple[int, str, str]  # Who has a replica, by index and in words, and its checksum.


def refuse_any_nan(snapshot: Snapshot, piece_map: PieceMap) -> None:
    """For `reject_nan=True`."""
    plan = snapshot.plan
    paths = [
        plan.layout.path_of(plan.homes.pieces[n]) for n in np.flatnonzero(piece_map.flaws & NAN)
    ]
    paths += [
        plan.structure.paths[i]
        for i, encoded in snapshot.values.items()
        if encoded[0] in ("float", "complex") and cmath.isnan(_layout.decode_value(encoded))
    ]
    if paths:
        raise BadNumbers(f"{_layout.label(paths[0])} holds a NaN. {_ON_BAD_NUMBERS}")


def report_flaws(piece_map: PieceMap) -> Packed:
    """The flaws of this process's arrays, for a ballot. A scalar is taken for a metric."""
    pairs = [
        (piece_map.homes.pieces[n], int(piece_map.flaws[n]))
        for n in np.flatnonzero(piece_map.flaws)
    ]
    return _packed((piece.leaf, flaws) for piece, flaws in pairs if piece.box)


def _packed(flaws: Iterable[tuple[int, int]]) -> Packed:
    """Each leaf and its two bits of flaws make one number."""
    return _base.pack(sorted({4 * leaf + bits for leaf, bits in flaws}))


def _joined(reports: Iterable[Packed]) -> dict[int, int]:
    """The flaws of each leaf of the table, over all processes."""
    flaws: dict[int, int] = collections.defaultdict(int)
    for leaf, bits in sorted(divmod(n, 4) for packed in reports for n in _base.unpack(packed)):
        flaws[leaf] |= bits
    return dict(flaws)


class FlawCheck:
    """Compares each save with the one before. Every process reaches the same verdict."""

    def __init__(self, tiers: Tiers, group: Group) -> None:
        self._tiers, self._group = tiers, group
        # The plan and the flaws of this job's latest saves, by id.
        self._known: dict[str, tuple[Plan, dict[int, int]]] = {}
        # Opens the step that the job goes on from, if that is in none of this manager's tiers.
        self.outside: Callable[[], Contents] | None = None

    def check(
        self, save: str, plan: Plan, reports: list[Packed], base: Entry | None, problem: str
    ) -> None:
        """Collective. `reports` are those of all processes, and `base` is the save before."""
        flaws = _joined(reports)
        self._known = {n: k for n, k in self._known.items() if base and n == base.save.id}
        before = self._before(plan, set(flaws), base, problem) if flaws else {}
        for leaf, bits in flaws.items():
            if new := bits & ~before.get(leaf, NAN | INFINITY):
                name = _layout.label(plan.layout.leaves[leaf].path)
                raise BadNumbers(
                    f"{problem}: {name} holds {'a NaN' if new & NAN else 'an infinity'}, and held "
                    f"none in the step before. {_ON_BAD_NUMBERS}. If that is intended, pass "
                    "CheckpointManagerOptions(reject_nan=False)."
                )
        self._known[save] = plan, flaws

    def _before(
        self, plan: Plan, leaves: set[int], base: Entry | None, problem: str
    ) -> dict[int, int]:
        """The flaws that some leaves had in `base`. It omits those that were not there."""
        if base and (known := self._known.get(base.save.id)):
            old, flaws = known
            if old is plan:
                return {leaf: flaws.get(leaf, 0) for leaf in leaves}
            had = {leaf.path: flaws.get(i, 0) for i, leaf in enumerate(old.layout.leaves)}
            paths = {leaf: plan.layout.leaves[leaf].path for leaf in leaves}
            return {leaf: had[path] for leaf, path in paths.items() if path in had}
        if not base and not self.outside:
            return {}
        group, own = self._group, _base.pack([])
        with group.together("earlier numbers", problem, group.store_timeout):
            own = self._read(plan, leaves, base)
        return _joined(packed for _, (packed,) in group.vote("earlier flaws", [own], list[Packed]))

    def _read(self, plan: Plan, leaves: set[int], base: Entry | None) -> Packed:
        """Looks through this process's share of some leaves in a save of an earlier job."""
        try:
            contents = self._tiers.contents(base) if base else self.outside and self.outside()
            assert contents
            numbers = {_layout.dotted(leaf.path): n for n, leaf in contents.leaves.items()}
            found = []
            for piece in (piece for piece in plan.homes.pieces if piece.leaf in leaves):
                if (number := numbers.get(_layout.dotted(plan.layout.path_of(piece)))) is not None:
                    shape = plan.structure.specs[plan.positions[piece.leaf]].shape
                    found.append((piece.leaf, _flaws_of(contents, number, shape, piece.box)))
            return _packed(found)
        except Unreachable:
            raise
        except CheckpointError:  # That step is damaged, so there is no good one to protect.
            return _packed([])


def _flaws_of(contents: Contents, leaf: int, shape: _layout.Shape, box: _layout.Box) -> int:
    spec = contents.leaves[leaf].spec
    box = box if spec.shape == shape else _layout.whole_box(spec.shape)
    if not (size := spec.nbytes(_layout.box_shape(box))):
        return 0
    contents.fill([target := TargetShard(leaf, box, spec.dtype, _layout.allocate(size))])
    return _layout.flaws_in(target.memory[:size], spec.dtype)


class ReplicaCheck:
    """Of one save. Each process must have offered its bundles."""

    def __init__(
        self, peers: Peers, mode: str, save: SaveInfo, template: Template, sampling: Sampling
    ) -> None:
        """`mode` is the option `check_replicas`."""
        self._peers, self._index, self._mode = peers, peers.topology.index, mode
        self.save, self._template, self._sampling = save, template, sampling
        self.suspect: tuple[_Shard, str] | None = None  # With the name of its leaf.
        self._describe = functools.cache(
            lambda process, bundle: peers.sources([process])[0].describe(save.id, bundle)
        )

    def compare(self) -> None:
        """Raises or warns, as the options say."""
        if self._mode == "off":
            return
        template, strict = self._template, self._mode == "raise"
        try:
            drifts = dict(self._drifts())
        except Unreachable as error:
            if strict:
                raise
            message = "Cannot compare replicas: %s"
            logging.log_every_n_seconds(logging.WARNING, message, 600, error)
            return
        if strict and (shard := next(iter(drifts), None)):
            self.suspect = shard, _layout.label(template.plan.layout.leaves[shard[1]].path)
        paths = {template.plan.layout.leaves[leaf].path: p for (_, leaf, _), p in drifts.items()}
        if not (paths := {p: o for p, o in paths.items() if strict or p not in template.drifted}):
            return
        template.drifted.update(paths)
        own, theirs = self._name(self._index), self._name(next(iter(paths.values())))
        where = f"two devices of {own}" if own == theirs else f"{theirs} and {own}"
        text = (
            f"the replicas of {_layout.some_names(paths)} differ between {where}, although the "
            f"sharding says that they are equal. {_ON_DRIFT}"
        )
        if strict:
            raise Drift(text)
        logging.warning("At step %d, %s. A restore may give either.", self.save.step, text)

    def compare_the_rest(self) -> None:
        """Before an upload that was not foreseen at the save, such as the last of a job."""
        taken = len(self._sampling.checksums)
        self._sampling.take_late(self._template.samples)
        if self.suspect or len(self._sampling.checksums) > taken:
            self.compare()

    def _name(self, process: int) -> str:
        return f"process {process} ({printable(self._peers.address(process).hostname)})"

    def _checksums(self, process: int, bundle: int) -> dict[_Shard, str]:
        plan = self._template.plan
        pieces = plan.pieces.get(bundle) or plan.layout.shared_pieces(bundle)
        description: Description = self._describe(process, bundle)
        return {(bundle, p.leaf, p.box): _reading.checksum_of(p, description) for p in pieces}

    def _drifts(self) -> Iterator[tuple[_Shard, int]]:
        """Each shard that differs, and the process that it differs from."""
        plan, index, taken = self._template.plan, self._index, self._sampling.checksums
        checksums = functools.cache(self._checksums)
        for bundle in plan.pieces:
            first = plan.routes[bundle].writers[0]
            own, theirs = (self._describe(p, bundle)["checksums"] for p in (index, first))
            if own != theirs:
                differing = checksums(index, bundle).items() - checksums(first, bundle).items()
                yield from ((shard, first) for shard, _ in sorted(differing))
        for replica, checksum in taken.items():
            if sample := self._template.sample_of.get(replica):
                bundle, shard = sample.bundle, (sample.bundle, sample.leaf, replica[1])
                writer = index if bundle in plan.pieces else plan.routes[bundle].writers[0]
                if checksum != checksums(writer, bundle)[shard]:
                    yield shard, writer

    def witnesses(self, shard: _Shard) -> list[_Witness]:
        plan, (bundle, leaf, box), index = self._template.plan, shard, self._index
        own = [s for s in self._template.samples if (s.bundle, s.leaf, s.replica[1]) == shard]
        self._sampling.take_late(own)
        found = {s.replica[2]: self._sampling.checksums.get(s.replica) for s in own}
        if bundle in plan.pieces:
            written = plan.structure.shards[plan.positions[leaf]][box][0]
            found[written] = self._checksums(index, bundle)[shard]
        return [
            (index, f"local device {number} of " * (len(found) > 1) + self._name(index), checksum)
            for number, checksum in sorted(found.items())
            if checksum
        ]


@contextlib.contextmanager
def explaining(check: ReplicaCheck | None, group: Group, problem: str) -> Iterator[None]:
    """Collective, around a vote on a comparison. It names the odd one out, if there is one."""
    try:
        yield
    except CheckpointError as error:
        own = check.suspect if check else None
        if not (suspects := group.vote("suspects", own, tuple[_Shard, str])):
            raise
        shard, leaf = suspects[0][1]
        testify = functools.partial(check.witnesses, shard) if check else list
        odd, processes = group.reduce(
            "witnesses", problem, testify, list[_Witness], _odd_ones, tuple[str, tuple[int, ...]]
        )
        text = (
            f"{problem}: the replicas of {leaf} differ, although the sharding says that they are "
            f"equal. Most agree, and the odd one out is {odd}. {_ON_DRIFT}"
        )
        drift = Drift(text if odd else str(error))
        drift.processes = processes
        raise drift from None


def _odd_ones(reports: list[list[_Witness]]) -> tuple[str, tuple[int, ...]]:
    """Those that differ from a majority, in words and by index. Empty if there is none."""
    witnesses = [witness for report in reports for witness in report]
    ((usual, count),) = collections.Counter(checksum for *_, checksum in witnesses).most_common(1)
    odd = [(process, who) for process, who, checksum in witnesses if checksum != usual]
    if count <= len(odd):
        return "", ()
    more = [f"{len(odd) - _MOST_NAMED} more"] if len(odd) > _MOST_NAMED else []
    named = dict.fromkeys(process for process, _ in odd[:_MOST_NAMED])
    return " and ".join([who for _, who in odd[:_MOST_NAMED]] + more), tuple(named)
