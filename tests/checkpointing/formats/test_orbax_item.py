"""Pieces that are too large to hold, on their way to the store, between hosts, and back."""

import contextlib
import math
import random
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from muster import testing
from muster.checkpointing import _layout, _reading
from muster.checkpointing._layout import _chunks, _table
from muster.checkpointing._reading import _reader
from tests.checkpointing import scenario as s

BLOCK = 256


@pytest.mark.parametrize("seed", range(20))
def test_chunks_are_bounded_and_few_and_blocks_tile_their_piece(seed):
    rng = random.Random(seed)
    for _ in range(30):
        shard = tuple(
            rng.choice([1, 6, 97, 768, 50257, 10**7 + 19]) for _ in range(rng.randrange(3))
        )
        shape = tuple(size * rng.choice([1, 4]) for size in shard)
        chunk = _layout.chunk_shape(shape, shard, 4, limit := 2 ** rng.randint(12, 26))
        assert min(limit / 32, 4 * math.prod(shard)) <= 4 * math.prod(chunk) <= limit
    shard = tuple(rng.randint(1, 9) for _ in range(rng.randint(1, 3)))
    values, box = s.values(1, shard), tuple((size, 2 * size) for size in shard)
    piece = _layout.Piece(0, box, "float32", 0, 64, values.nbytes, _table.pad(values.nbytes))
    found = np.zeros_like(values)
    for block in _layout.blocks(piece, _chunks.rows_within(shard, 4, limit := rng.randint(4, 99))):
        assert block.nbytes <= limit
        _layout.paste(found, box, block.box, block.view(values.tobytes(), block.offset - 64))
    np.testing.assert_array_equal(found, values)


@contextlib.contextmanager
def small_blocks():
    with contextlib.ExitStack() as stack:
        names = {
            _chunks: "BLOCK_BYTES",
            _layout: "BLOCK_BYTES",
            _reader: "LARGE",
            _reading: "LARGE",
        }
        for module, name in names.items():
            stack.enter_context(mock.patch.object(module, name, BLOCK))
        stack.enter_context(mock.patch.object(_reader.batches, "__defaults__", (BLOCK,)))
        yield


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
    with small_blocks():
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
