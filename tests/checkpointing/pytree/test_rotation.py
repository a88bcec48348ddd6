"""The order in which saves compare replicas."""

import random

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from muster.checkpointing import _layout
from muster.checkpointing._pytree import Plan, Rotation, Structure, samples_of


@pytest.mark.parametrize("seed", range(5))
def test_the_rotation_is_complete_and_reads_a_small_share_of_what_is_saved(seed):
    rng = random.Random(seed)
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("x",)), PartitionSpec())
    sizes = [rng.choice([1, 1 << 10, 1 << 22]) for _ in range(8)]
    structure = Structure(state := [jax.device_put(np.zeros(n, "i1"), sharding) for n in sizes], 1)
    plan = Plan(structure, _layout.draw(structure.outline, [_layout.Location(0, "", 0)], 2), 0)
    rotation, samples = Rotation(), samples_of(plan)
    taken = [t for _ in range(400) for t in rotation.take(plan, samples, state, False).wanted]
    shards = {(t.position, t.replica[2]) for t in taken}
    assert shards == {(p, d) for p in range(8) for d in (1, 2, 3)}
    assert sum(sample.nbytes for sample in taken) <= 400 * (plan.size + (7 << 20)) / 32
