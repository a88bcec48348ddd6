"""Pieces that are too large to hold, on their way to the store, between hosts, and back."""

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from muster import testing
from tests.checkpointing import scenario as s
from tests.checkpointing import seams

BLOCK = 256


OWN_SIZES = (3, 1001, 5, 777)
SHAPES = {"prime": (2 * 1009,), "rows": (2 * 307, 2), "wide": (4, 2 * 1009), "even": (64, 6, 2)}


def large(step, axis):
    """With `axis=-1`, `prime` and `wide` have shards that no chunk divides."""
    mesh = Mesh(np.array(jax.devices()), ("x",))

    def array(shape):
        spec = [None] * len(shape)
        spec[axis] = "x"
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        return jax.make_array_from_callback(shape, sharding, s.values(step, shape).__getitem__)

    own = [s.values(step + jax.process_index(), (size,), np.int16) for size in OWN_SIZES]
    return {name: array(shape) for name, shape in SHAPES.items()} | {"own": own}


def through_every_tier(root, axis):
    with seams.small_blocks(BLOCK):
        with s.crashing(root) as manager:
            manager.save(1, large(1, axis))
            manager.wait_until_finished()
            s.once(testing.damage_file, s.host(root, 0))
            manager.save(1, large(1, axis), force=True)
        for hosts, tier in (([0, 1], "local"), ([5, 1], "peer"), ([6, 7], "persistent")):
            with s.crashing(root, hosts=hosts) as manager:
                for other in (0, -1):
                    restored = manager.restore(large(0, other))
                    s.assert_same(restored.state, large(1, other))
                    assert restored.sources[tier] or jax.process_index()


@pytest.mark.compat
@pytest.mark.parametrize("axis", [0, -1])
def test_large_pieces_go_block_by_block_also_past_damage_and_orbax_reads_them(tmp_path, axis):
    testing.run(through_every_tier, tmp_path, axis)
    assert len(list((tmp_path / "store" / "1" / "muster").glob("*.data"))) > 20
    expected = {name: s.values(1, shape) for name, shape in SHAPES.items()}
    expected["own"] = [s.values(1, (size,), np.int16) for size in OWN_SIZES]  # Process 0's.
    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), expected)
    with ocp.PyTreeCheckpointer() as orbax:
        found = orbax.restore(tmp_path / "store" / "1" / "state", restore_args=as_numpy)
    np.testing.assert_equal(found, expected)
