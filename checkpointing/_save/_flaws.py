"""Refuses a save in which an array has got a NaN or an infinity that it did not have before."""

import cmath
import collections
from collections.abc import Callable, Iterable

import numpy as np

from muster.checkpointing import _base, _layout
from muster.checkpointing._base import BadNumbers, CheckpointError, Packed, Unreachable
from muster.checkpointing._history import Entry
from muster.checkpointing._layout import INFINITY, NAN, PieceMap, TargetShard
from muster.checkpointing._peers import Group
from muster.checkpointing._pytree import Contents, Plan, Snapshot
from muster.checkpointing._save._tiers import Tiers

_ADVICE = "`restore` gives the last good step"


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
        raise BadNumbers(f"{_layout.label(paths[0])} holds a NaN. {_ADVICE}")


def report(piece_map: PieceMap) -> Packed:
    """The flaws of this process's arrays, for a ballot. A scalar is taken for a metric."""
    pairs = [
        (piece_map.homes.pieces[n], int(piece_map.flaws[n]))
        for n in np.flatnonzero(piece_map.flaws)
    ]
    return _packed((piece.leaf, flaws) for piece, flaws in pairs if piece.box)


def _packed(flaws: Iterable[tuple[int, int]]) -> Packed:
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
                    f"none in the step before. {_ADVICE}. If that is intended, pass "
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
