"""Spans, chunks, paths, the search for bad numbers and the advice on room."""

import math
import random

import jax
import numpy as np
import pytest

from muster.checkpointing import LocalCheckpointOptions, _layout
from muster.checkpointing._layout import _chunks, _table
from tests.checkpointing import scenario as s
from tests.checkpointing.pytree.test_leaves import DTYPES


@pytest.mark.parametrize("seed", range(20))
def test_spans_behave_as_sets(seed):
    rng = random.Random(seed)

    def ranges():
        starts = np.array([rng.randrange(40) for _ in range(rng.randrange(6))], int)
        return starts, starts + [rng.randrange(1, 9) for _ in starts]

    def members(pairs):
        return {byte for start, stop in pairs for byte in range(start, stop)}

    one, other, probes = _layout.Spans(*ranges()), _layout.Spans(*ranges()), ranges()
    a, b = members(one), members(other)
    assert [members(x) for x in (one | other, one - other, one & other)] == [a | b, a - b, a & b]
    each = [members([pair]) for pair in zip(*(p.astype(int) for p in probes), strict=True)]
    assert list(one.overlaps(*probes)) == [bool(probe & a) for probe in each]
    assert list(one.covers(*probes)) == [probe <= a for probe in each]


@pytest.mark.parametrize("hosts", [1, 2, 3, 4, 9, 64])
@pytest.mark.parametrize("chosen", [{}, {"copies": 3}, {"parity": 8}, {"max_to_keep": 3}])
def test_each_fit_respects_the_options_survives_a_host_and_needs_less_than_the_last(hosts, chosen):
    fits = _layout.fits(LocalCheckpointOptions(**chosen), hosts, has_persistent=True)
    shares = [f.slots(True) * (f.parity / (f.parity - 1) if f.parity else f.copies) for f in fits]
    assert shares == sorted(set(shares), reverse=True)
    for fit in fits:
        assert fit.copies > 1 or fit.parity
        found = {"copies": fit.copies, "parity": fit.parity, "max_to_keep": fit.keep}
        assert found.items() >= chosen.items()
    assert chosen or hosts < 3 or shares[-1] <= 3


@pytest.mark.parametrize("seed", range(30))
def test_a_plain_tree_is_rebuilt_from_its_paths_and_a_rename_can_be_undone(seed):
    rng = random.Random(seed)

    def tree(depth):
        if not depth or rng.random() < 0.3:
            return rng.random()
        children = [tree(depth - 1) for _ in range(rng.randint(1, 3))]
        return children if rng.random() < 0.5 else dict(zip(["a", "ab", "c.d"], children))  # noqa: B905

    state = {"top": tree(4)}
    leaves = [(_layout.path_of(k), v) for k, v in jax.tree.leaves_with_path(state)]
    assert _layout.plain_tree(leaves, []) == state
    path = rng.choice(leaves)[0]
    old = _layout.dotted(path[: rng.randint(1, len(path))])
    there, back = (
        _layout.MatchOptions(rename={old: "x.y"}),
        _layout.MatchOptions(rename={"x.y": old}),
    )
    assert there.moved(path)[:2] == ("x", "y")
    assert all(_layout.dotted(back.moved(there.moved(p))) == _layout.dotted(p) for p, _ in leaves)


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


@pytest.mark.parametrize("name", [*DTYPES, "float64", "complex128", "float8_e3m4", ">f2", ">f4"])
def test_the_fast_search_agrees_with_numpy(name):
    dtype, rng = np.dtype(name), np.random.default_rng(0)
    values = np.frombuffer(rng.bytes(3000 * dtype.itemsize), dtype)
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.complex128)
    flaws = _layout.NAN * np.isnan(wide) + _layout.INFINITY * np.isinf(wide)
    name = _layout.dtype_name(dtype)
    assert [_layout.flaws_in(values[i : i + 1].tobytes(), name) for i in range(3000)] == list(flaws)
    clean = np.resize(values[flaws == 0], 600_000).astype(dtype)
    assert not _layout.flaws_in(clean.tobytes(), name)
    for index in np.flatnonzero(flaws)[:4]:
        clean[-7] = values[index]
        assert _layout.flaws_in(clean.tobytes(), name) == flaws[index]
