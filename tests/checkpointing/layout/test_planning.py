"""Seeded properties of placement and restore planning. No process is started."""

import collections
import math
import random

import numpy as np
import pytest

from muster.checkpointing._history import _catalog
from muster.checkpointing._history._catalog import Holding, Inventory
from muster.checkpointing._history._timeline import SaveInfo, Timeline
from muster.checkpointing._layout import _placement, _table
from muster.checkpointing._layout._leaves import Spec
from muster.checkpointing._layout._placement import Location
from muster.checkpointing._layout._table import Layout, Leaf, TargetShard
from muster.checkpointing._reading import _gathering

SIZES = [1, 2, 3, 4, 6, 8, 12, 30, 64]
JOBS = [(seed, SIZES[seed % len(SIZES)]) for seed in range(54)] + [(100, 1000), (101, 1000)]


def divisors(number):
    return [d for d in range(1, number + 1) if number % d == 0]


def random_locations(rng, size):
    """Whole hosts in whole machines in whole slices, under shuffled process ids."""
    per_host = rng.choice([d for d in divisors(size) if d <= 4])
    per_machine = per_host * rng.choice(divisors(size // per_host))
    per_slice = per_machine * rng.choice(divisors(size // per_machine))
    locations = [
        Location(p // per_slice, str(p // per_machine), p // per_host) for p in range(size)
    ]
    rng.shuffle(locations)
    return locations


def random_save(rng, locations, copies):
    size = len(locations)
    order = rng.sample(range(size), size)
    cuts = []
    for cells in [size, 1, rng.choice(divisors(size))]:
        rows = rng.choice(divisors(cells))
        cuts.append(((rows, cells // rows), [tuple(sorted(order[c::cells])) for c in range(cells)]))
    leaves = [
        (rng.randrange(3), (rng.randint(1, 3), rng.randint(1, 3)))
        for _ in range(rng.randint(1, 12))
    ]
    grids = [replicas for _, replicas in cuts]
    placement = _placement.place_bundles(
        locations, copies, grids, [(g, 4 * math.prod(s)) for g, s in leaves]
    )
    table = [
        Leaf(
            (i,),
            Spec("jax", "int32", tuple(np.multiply(cuts[g][0], shard).tolist())),
            shard,
            number,
        )
        for i, ((g, shard), number) in enumerate(zip(leaves, placement.leaf_maps, strict=True))
    ]
    return (
        Layout(_table.Table(table, placement.maps, [], [])),
        placement.routes,
        [grids[g] for g, _ in leaves],
    )


@pytest.mark.parametrize(("seed", "size"), JOBS)
def test_every_shard_is_on_enough_hosts_as_far_apart_as_can_be(seed, size):
    rng = random.Random(seed)
    locations, copies = random_locations(rng, size), rng.randint(1, 3)
    layout, routes, replicas = random_save(rng, locations, copies)
    assert len(routes) == layout.shared + size
    available = [len(set(level)) for level in zip(*locations, strict=True)]
    for route in routes:
        keepers = [locations[process] for process in route.writers + route.receivers]
        assert len(keepers) == min(copies, available[2]) and route.writers
        spread = [len(set(level)) for level in zip(*keepers, strict=True)]
        assert spread == [min(copies, count) for count in available]
    for leaf, grid in zip(layout.leaves, replicas, strict=True):
        for cell, holders in enumerate(grid):
            assert set(routes[layout.maps[leaf.map][cell]].writers) <= set(holders)
    assert [route.writers for route in routes[layout.shared :]] == [(p,) for p in range(size)]


@pytest.mark.parametrize("size", [2, 3, 4, 5, 7, 16, 30, 1000])
@pytest.mark.parametrize("copies", [2, 3])
@pytest.mark.parametrize("replicas", [1, 2])
def test_no_host_carries_much_more_than_its_share(size, copies, replicas):
    locations = [Location(0, str(p), p) for p in range(size * replicas)]
    sharded = [tuple(range(cell, len(locations), size)) for cell in range(size)]
    leaves = [(0, 1000)] * 24 + [(1, 4)] * 5
    placement = _placement.place_bundles(
        locations, copies, [sharded, [tuple(range(len(locations)))]], leaves
    )
    load = collections.Counter()
    for (_, nbytes), number in zip(leaves, placement.leaf_maps, strict=True):
        for route in map(placement.routes.__getitem__, placement.maps[number]):
            load.update(dict.fromkeys(route.writers + route.receivers, nbytes))
            assert copies > replicas or not route.receivers
    assert max(load.values()) <= 1.1 * load.total() / len(locations)


@pytest.mark.parametrize(("seed", "size"), JOBS)
def test_the_newest_covered_step_is_found_and_each_target_is_covered_exactly(seed, size):
    rng = random.Random(seed)
    locations, timeline = random_locations(rng, size), Timeline.first()
    layout, routes, _ = random_save(rng, locations, 2)
    held = collections.defaultdict(list)
    for bundle, route in enumerate(routes):
        for process in route.writers + route.receivers:
            held[process].append(bundle)
    inventories = [Inventory([timeline], [], []) for _ in locations]
    covered = []
    for step in range(5):
        save = SaveInfo(f"save {step}", timeline.id, step, size, layout.shared, True)
        survivors = rng.sample(range(size), size - min(size, rng.choice([0, 1, 2, size // 2])))
        witness = rng.choice([None, *survivors[:3]])
        for p in survivors:
            inventories[p].holdings.append(Holding(save, p == witness, held[p]))
        alive = set(survivors)
        if witness is not None and all(alive & {*r.writers, *r.receivers} for r in routes):
            covered.append(step)
    rng.shuffle(inventories)
    assert _catalog.join_catalog(inventories, None).latest == max(covered, default=None)

    for number, leaf in enumerate(layout.leaves):
        box = tuple(tuple(sorted(rng.sample(range(n + 1), 2))) for n in leaf.spec.shape)
        target = TargetShard(number, box, "int32", None)
        counts = np.zeros(_table.box_shape(box), int)
        for bundle, shards in _gathering.needed_shards(layout, {}, [target]).items():
            assert shards.keys() <= {(p.leaf, p.box) for p in layout.shared_pieces(bundle)}
            for _, shard in shards:
                part = counts[_table.box_slices(_table.overlap(shard, box), box)]
                assert part.size  # Nothing is fetched in vain.
                part += 1
        assert (counts == 1).all()


@pytest.mark.parametrize("seed", range(30))
def test_exactly_the_saves_of_the_current_history_count(seed):
    rng = random.Random(seed)
    timeline, history, every = Timeline.first(), [], []
    for number in range(25):
        for _ in range(rng.randrange(4)):
            step = history[-1].step + rng.randint(1, 3) if history else 0
            history.append(SaveInfo(str(len(every)), timeline.id, step))
            every.append(history[-1])
        assert [save for save in every if timeline.counts(save)] == history
        history = history[: rng.randint(len(history) // 2, len(history))]
        timeline = timeline.branch(f"t{number}", history[-1].step if history else None, every)
    assert len(timeline.branch("last", 10**6, history[-2:]).ancestors) <= 2


def test_a_timeline_that_was_only_half_recorded_does_not_beat_one_with_commits():
    first = Timeline.first()
    base = SaveInfo("a", first.id, 5)
    stray = first.branch("stray", 5, [base]).branch("stray again", 5, [base])
    real = first.branch("real", 5, [base])

    def inventory(timeline, save):
        return Inventory([timeline], [Holding(save, True, [])], [])

    hosts = [inventory(stray, base), inventory(real, SaveInfo("b", "real", 9))]
    assert _catalog.join_catalog(hosts, None).latest == 9


@pytest.mark.parametrize("seed", range(20))
def test_replicated_leaves_and_own_values_survive_whatever_the_sharded_ones_do(seed):
    rng, shards = random.Random(seed), 2 + seed % 3
    locations = [Location(0, "machine", p) for p in range(2 * shards)]
    pairs = [(cell, cell + shards) for cell in range(shards)]
    leaves = [(grid, rng.randint(1, 1000)) for grid in [0, *rng.choices([0, 1], k=seed)]]
    placement = _placement.place_bundles(
        locations, 2, [pairs, [tuple(range(len(locations)))]], leaves
    )
    assert {tuple(sorted(r.writers + r.receivers)) for r in placement.routes} == set(pairs)
