"""Decides which processes keep which bundle. Pure functions, the same on every process."""

import collections
import heapq
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

Replicas = tuple[int, ...]  # The processes whose devices hold a shard.

_WEIGHTS = np.array([4, 8, 16])  # Of sharing a machine, a slice and a host with another keeper.
# In a larger job, a keeper is first sought among a few processes on the far side of the ring.
_SEARCHED, _WINDOW = 256, 16


class Location(NamedTuple):
    """Where a process keeps its files. Processes on one `host` share a directory."""

    slice: int
    machine: str
    host: int


class Route(NamedTuple):
    writers: tuple[int, ...]  # They copy the bundle from their own devices.
    receivers: tuple[int, ...]  # They fetch it from a writer.


class Placement(NamedTuple):
    leaf_maps: list[int]
    maps: list[list[int]]
    routes: list[Route]  # For the shared bundles, then for each process's private one.


def place_bundles(
    locations: Sequence[Location],
    copies: int,
    grids: Sequence[Sequence[Replicas]],
    leaves: Sequence[tuple[int, int]],
) -> Placement:
    """Groups shards into bundles, and puts each on `copies` hosts, or on all if there are fewer.

    Leaves that lie on different sets of processes are placed independently. So the processes of a
    pipeline stage know which of its shards to write, whatever other stages there are.

    Args:
        locations: One for each process.
        copies: How many hosts keep each bundle.
        grids: For each distinct sharding, the replicas of each cell.
        leaves: For each leaf, its grid and the bytes of one shard.
    """
    spans = [frozenset(itertools.chain(*grid)) for grid in grids]
    stages = collections.defaultdict(list)
    for i, (grid, _) in enumerate(leaves):
        stages[spans[grid]].append(i)
    whole, spreader = Placement([0] * len(leaves), [], []), _Spreader(locations, copies)
    for span in sorted(stages, key=len):
        spreader, used = (
            _Spreader(locations, copies),
            dict.fromkeys(leaves[i][0] for i in stages[span]),
        )
        stage = _place_stage(
            spreader, {n: grids[n] for n in used}, [leaves[i] for i in stages[span]]
        )
        for i, number in zip(stages[span], stage.leaf_maps, strict=True):
            whole.leaf_maps[i] = len(whole.maps) + number
        whole.maps.extend([len(whole.routes) + b for b in bundles] for bundles in stage.maps)
        whole.routes.extend(stage.routes)
    private = [(np.array([process]), 1) for process in range(len(locations))]
    whole.routes.extend(spreader.spread(private, tag_along=True))
    return whole


def _place_stage(
    spreader: "_Spreader",
    grids: Mapping[int, Sequence[Replicas]],
    leaves: Sequence[tuple[int, int]],
) -> Placement:
    portions = _deal({n: min(map(len, grid)) for n, grid in grids.items()}, leaves)
    weights: dict[tuple[int, int], int] = collections.defaultdict(int)
    for (grid, nbytes), portion in zip(leaves, portions, strict=True):
        weights[grid, portion] += nbytes
    numbers = {key: number for number, key in enumerate(weights)}

    groups: dict[Replicas, int] = {}
    grouped = {n: [groups.setdefault(r, len(groups)) for r in grid] for n, grid in grids.items()}
    bundles: dict[tuple[int, int], int] = {}
    sizes: dict[int, int] = collections.defaultdict(int)
    maps = []
    for (grid, portion), weight in weights.items():
        maps.append([bundles.setdefault((group, portion), len(bundles)) for group in grouped[grid]])
        for bundle in maps[-1]:
            sizes[bundle] += weight

    members = [np.array(replicas) for replicas in groups]
    shared = spreader.spread([(members[group], sizes[b]) for (group, _), b in bundles.items()])
    leaf_maps = [
        numbers[grid, portion] for (grid, _), portion in zip(leaves, portions, strict=True)
    ]
    return Placement(leaf_maps, maps, shared)


def _deal(replication: dict[int, int], leaves: Sequence[tuple[int, int]]) -> list[int]:
    """Deals leaves with n replicas into n equal portions, so that the replicas share the work."""
    heaps = {count: [(0, portion) for portion in range(count)] for count in replication.values()}
    portions = [0] * len(leaves)
    for i in sorted(range(len(leaves)), key=lambda i: -leaves[i][1]):
        grid, nbytes = leaves[i]
        heap = heaps[replication[grid]]
        load, portions[i] = heap[0]
        heapq.heapreplace(heap, (load + nbytes, portions[i]))
    return portions


def _numbered(values: Sequence[Hashable]) -> Any:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values])


class _Spreader:
    def __init__(self, locations: Sequence[Location], copies: int) -> None:
        self._slices, self._machines, self._hosts = map(_numbered, zip(*locations, strict=True))
        self._copies = min(copies, int(self._hosts.max()) + 1)
        self._ring = np.argsort(np.lexsort((self._hosts, self._machines, self._slices)))
        self._in_ring = np.tile(np.argsort(self._ring), 2)  # Twice round.
        self._everyone = np.arange(len(locations))
        self._levels = np.array([self._machines, self._slices, self._hosts])
        # By the number of keepers so far, the nearness that the next cannot avoid.
        self._least = [_WEIGHTS @ (self._levels.max(axis=1) < n) for n in range(self._copies)]
        # For each writer, the replication and the keepers of its least replicated bundle.
        self._fellows: dict[int, tuple[int, list[int]]] = {}

    def spread(self, bundles: list[tuple[Any, int]], tag_along: bool = False) -> list[Route]:
        """Places one copy of every bundle at a time, on the least loaded.

        A bundle that could go to more places, or that may `tag_along`, follows the keepers of its
        first writer's other bundles. Then hosts that can restore those can restore it too, even
        after more losses than `copies` allows for, such as one in each replica.
        """
        load = np.zeros(len(self._ring), np.int64)
        keepers: list[list[int]] = [[] for _ in bundles]
        order = sorted(
            range(len(bundles)),
            key=lambda b: (len(bundles[b][0]), -bundles[b][1], self._ring[bundles[b][0][0]]),
        )
        for _ in range(self._copies):
            for bundle in order:
                replicas, size = bundles[bundle]
                if chosen := keepers[bundle]:
                    replication, fellows = self._fellows[chosen[0]]
                    follow = fellows if tag_along or replication < len(replicas) else []
                    keeper = self._next(chosen, replicas, follow, load, size)
                else:
                    keeper = int(replicas[load[replicas].argmin()])
                chosen.append(keeper)
                load[keeper] += size
                known = self._fellows.get(keeper)
                if keeper in replicas and (
                    not known or (len(replicas) < known[0] and not tag_along)
                ):
                    self._fellows[keeper] = len(replicas), chosen
        return [
            Route(
                tuple(keeper for keeper in chosen if keeper in replicas),
                tuple(keeper for keeper in chosen if keeper not in replicas),
            )
            for chosen, (replicas, _) in zip(keepers, bundles, strict=True)
        ]

    def _next(
        self, chosen: list[int], replicas: Any, follow: list[int], load: Any, size: int
    ) -> int:
        """Picks the next keeper of a bundle.

        It prefers the farthest from `chosen`, then a process that has the data on its devices, then
        one to `follow`, and then the least loaded.
        """
        pool, size_of_job = self._everyone, len(load)
        if size_of_job > _SEARCHED:
            start = self._ring[chosen[-1]] + size_of_job // self._copies
            across = self._in_ring[start : start + _WINDOW].tolist()
            pool = np.array(sorted({*replicas.tolist(), *follow, *across}))
        nearness = self._nearness(chosen, pool)
        # No other can be better than one that shares no more with `chosen` than it must.
        if pool is not self._everyone and nearness.min() > self._least[len(chosen)]:
            nearness = self._nearness(chosen, pool := self._everyone)
        nearness[pool.searchsorted(replicas)] -= 2
        nearness[pool.searchsorted(follow)] -= 1
        candidates = pool[nearness == nearness.min()]
        # Among those with about the least load, take the next in a ring. Always taking the very
        # least could leave the last bundles with only their own host unloaded.
        candidates = candidates[load[candidates] <= load[candidates].min() + size // 2]
        distance = (self._ring[candidates] - self._ring[chosen[-1]]) % size_of_job
        return int(candidates[distance.argmin()])

    def _nearness(self, chosen: list[int], pool: Any) -> Any:
        levels = self._levels.take(pool, axis=1)
        shares = levels == self._levels[:, chosen[0], None]
        for keeper in chosen[1:]:
            shares |= levels == self._levels[:, keeper, None]
        return _WEIGHTS @ shares
