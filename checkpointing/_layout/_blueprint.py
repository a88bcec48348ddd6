"""From what each process passes to `save`, the table of the whole state. Pure functions.

Most processes pass the same tree, and each can then draw the blueprint alone. With pipeline stages
the trees differ, and the blueprint is drawn from all of them.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import msgspec

from muster.checkpointing._base import CheckpointError, dump_json, pack
from muster.checkpointing._layout._leaves import Path, Shape, Spec, dotted, label
from muster.checkpointing._layout._placement import Location, Replicas, Route, place_bundles
from muster.checkpointing._layout._shardings import ShardingRecord
from muster.checkpointing._layout._table import Leaf, Table

_MOST_DIFFERENCES = 3

T = TypeVar("T")


class Distinct(Generic[T]):
    """Numbers records, which cannot be hashed, in the order in which they are first seen."""

    def __init__(self, known: Sequence[T] = ()) -> None:
        self.values = list(known)
        self._numbers = {dump_json(value): number for number, value in enumerate(known)}

    def number(self, value: T) -> int:
        number = self._numbers.setdefault(dump_json(value), len(self.values))
        self.values += [value] * (number == len(self.values))
        return number


class Cut(msgspec.Struct):
    """What an array is, and how it lies on the job's devices. Many leaves have the same."""

    spec: Spec
    sharding: ShardingRecord
    shard: Shape
    grid: list[Replicas]  # The processes that hold each cell. Empty if it has no elements.
    span: Replicas  # All the processes whose devices it lies on.

    def __str__(self) -> str:
        weak, sharding = "weak " * self.spec.weak, self.sharding or {}
        return f"{weak}{self.spec} sharded {sharding.get('spec')} over {sharding.get('axes')}"


class Part(NamedTuple):
    path: Path
    cut: int | None = None  # An index into the cuts beside it. None for a host-local leaf.
    on_device: bool = False
    holders: Replicas | None = None  # The processes that have it, unless all do.


class Outline(msgspec.Struct):
    """The structure of a state."""

    parts: list[Part]
    cuts: list[Cut]
    empties: list[tuple[Path, str]]


class Blueprint(NamedTuple):
    table: Table
    routes: list[Route]


def draw(outline: Outline, locations: Sequence[Location], copies: int) -> Blueprint:
    cuts, parts = outline.cuts, outline.parts
    filled = {i: cut for i, (_, cut, *_) in enumerate(parts) if cut is not None and cuts[cut].grid}
    grids: dict[tuple[Replicas, ...], int] = {}
    sizes = [(grids.setdefault(tuple(c.grid), len(grids)), c.spec.nbytes(c.shard)) for c in cuts]
    placement = place_bundles(locations, copies, list(grids), [sizes[c] for c in filled.values()])
    maps = dict(zip(filled, placement.leaf_maps, strict=True))
    shardings = Distinct[ShardingRecord]()
    specs = [cut.spec._replace(sharding=shardings.number(cut.sharding)) for cut in cuts]
    leaves = [
        Leaf(path, holders=holders)
        if cut is None
        else Leaf(path, specs[cut], cuts[cut].shard, maps.get(i), holders)
        for i, (path, cut, _, holders) in enumerate(parts)
    ]
    table = Table(leaves, list(map(pack, placement.maps)), shardings.values, outline.empties)
    return Blueprint(table, placement.routes)


def merge(outlines: Sequence[tuple[Outline, Replicas]]) -> Outline:
    """The whole state, from the distinct outlines and the processes that have each.

    An array that lies on one process has no cut yet: see `with_stages`.

    Raises:
        CheckpointError: The outlines differ in more than their stages.
    """
    everyone = {process for _, processes in outlines for process in processes}
    versions: dict[Path, dict[int, Part]] = collections.defaultdict(dict)
    for number, (outline, processes) in enumerate(outlines):
        for part in outline.parts:
            if part.cut is None or set(processes) & set(outline.cuts[part.cut].span):
                versions[part.path][number] = part
    # A node that a process lacks is a stage if there is an array on a device below it.
    with_arrays = {p[:n] for p, v in versions.items() for n in range(len(p) + 1) if _on_device(v)}
    nodes: dict[int, set[Path]] = collections.defaultdict(set)
    for path, found in versions.items():
        for number in found:
            nodes[number].update(path[:n] for n in range(len(path) + 1))

    def phrase(path: Path, number: int) -> str:
        if (part := versions[path].get(number)) is None:
            return "absent"
        return "host-local" if part.cut is None else str(outlines[number][0].cuts[part.cut])

    def odd_one(path: Path, cut: Cut | None) -> int | None:
        """An outline whose version of a leaf does not go with the first."""
        for number, (outline, processes) in enumerate(outlines):
            if part := versions[path].get(number):
                fits = cut == (None if part.cut is None else outline.cuts[part.cut])
            elif cut:
                fits = not set(processes) & set(cut.span)
            else:
                lacking = (path[:n] for n in range(len(path) + 1) if path[:n] not in nodes[number])
                fits = next(lacking, None) in with_arrays
            if not fits:
                return number
        return None

    cuts = Distinct[Cut]()
    whole, differences = Outline([], cuts.values, []), []
    for path, found in versions.items():
        first, part = next(iter(found.items()))
        cut = None if part.cut is None else outlines[first][0].cuts[part.cut]
        if (other := odd_one(path, cut)) is not None:
            sides = [
                f"{phrase(path, n)} on process {outlines[n][1][0]}" for n in sorted((first, other))
            ]
            differences.append(f"{label(path)} is {sides[0]}, but {sides[1]}")
        holders = cut.span if cut else tuple(sorted(p for n in found for p in outlines[n][1]))
        partial = holders if len(holders) < len(everyone) else None
        place = cuts.number(cut) if cut else None
        whole.parts.append(Part(path, place, _on_device(found), partial))
    differences += [
        f"{label(part.path)} lies on the devices of a process that does not pass it"
        for outline, _ in outlines
        for part in outline.parts
        if part.path not in versions
    ]
    if differences := differences or _clashes(list(versions)):
        raise CheckpointError("; ".join(differences[:_MOST_DIFFERENCES]))
    whole.empties = _empties([outline for outline, _ in outlines], set(versions))
    return whole


def _on_device(versions: Mapping[int, Part]) -> bool:
    return any(part.on_device for part in versions.values())


def _clashes(paths: list[Path]) -> list[str]:
    parents = {path[:n] for path in paths for n in range(len(path))}
    names = collections.Counter(map(dotted, paths))
    odd = [path for path in paths if path in parents or names[dotted(path)] > 1]
    return [f"{label(path)} is not the same kind of node on every process" for path in odd]


def _empties(outlines: list[Outline], leaves: set[Path]) -> list[tuple[Path, str]]:
    """Without those that only hold the place of another process's stage."""
    kinds = {path: kind for outline in outlines for path, kind in outline.empties}
    taken = leaves | {path[:n] for path in (*leaves, *kinds) for n in range(len(path))}
    return [(path, kind) for path, kind in kinds.items() if path not in taken]


def lone_arrays(whole: Outline, process: int) -> list[Path]:
    """The arrays on devices that only this process has."""
    parts = whole.parts
    return [p.path for p in parts if p.cut is None and p.on_device and p.holders == (process,)]


def with_stages(whole: Outline, stages: Sequence[Outline]) -> Outline:
    """Makes the lone arrays shared leaves, given each process's outline of its own."""
    cuts = Distinct(whole.cuts)
    numbers: dict[Path, int | None] = {}
    for stage in stages:
        found = [cuts.number(cut) for cut in stage.cuts]
        numbers |= {part.path: found[part.cut or 0] for part in stage.parts}
    parts = [part._replace(cut=numbers.get(part.path, part.cut)) for part in whole.parts]
    return Outline(parts, cuts.values, whole.empties)
