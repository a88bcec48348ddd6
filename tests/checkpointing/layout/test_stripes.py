"""The groups and the arithmetic of parity."""

import itertools
import random

import numpy as np
import pytest

from muster.checkpointing import _layout, _reading
from muster.checkpointing._layout import Location, ParityMember, Stripes, _table


@pytest.mark.parametrize("seed", range(30))
def test_groups_are_large_enough_and_span_machines_and_slices(seed):
    rng = random.Random(seed)
    size, slices, machines, hosts = (
        rng.randint(low, high) for low, high in [(2, 6), (1, 4), (1, 5), (1, 4)]
    )
    places = list(itertools.product(range(slices), range(machines), range(hosts)))
    locations = [Location(a, f"{a} {b}", n) for n, (a, b, _) in enumerate(places)] * 2
    rng.shuffle(locations)
    groups = _layout.parity_groups(locations, size)
    assert sorted(p for group in groups for own in group for p in own) == [*range(len(locations))]
    for group in groups:
        assert min(size, len(places)) <= len(group) < 2 * size
        for level, count in ((0, slices), (1, slices * machines)):
            spread = {locations[own[0]][level] for own in group}
            assert len(spread) == min(count, len(group)) or len(places) % size


@pytest.mark.parametrize("seed", range(30))
def test_any_range_of_any_host_is_the_xor_of_the_rest(seed):
    rng, numbers = random.Random(seed), itertools.count()
    group = [
        ParityMember(*([next(numbers) for _ in range(rng.randint(n, 3))] for n in (0, 1)))
        for _ in range(rng.randint(2, 6))
    ]
    sizes = [1, 64, 1000, 5000, 70_000] + [5_000_000] * (seed % 10 == 0)
    pieces = {
        bundle: _layout.unit_pieces([(0, rng.choice(sizes)) for _ in range(rng.randrange(5))])
        for member in group
        for bundle in member.bundles
    }
    data = {b: bytearray(rng.randbytes(_table.bundle_size(own))) for b, own in pieces.items()}
    stripes = Stripes(group, pieces)

    def xor(terms, size, forbidden):
        def fetch(bundle, spans, buffers):
            assert bundle not in forbidden.bundles + forbidden.parity
            for (offset, count), buffer in zip(spans, buffers, strict=True):
                buffer[:] = data[bundle][offset : offset + count]

        total = np.empty(size, np.uint8)
        _reading.combine(stripes, terms, fetch, total, total.copy())
        return total.tobytes()

    longest = max(sum(len(data[b]) for b in member.bundles) for member in group)
    for keeper, member in enumerate(group):
        for parity in member.parity:
            data[parity] = b"".join(
                xor(stripes.terms_of_unit(keeper, row, 0), size, member)
                for row, (_, size) in stripes.units(parity).items()
            )
        kept = sum(len(data[parity]) for parity in member.parity)
        assert kept <= longest / (len(group) - 1) + 64 * len(stripes.cuts)
    for bundle in pieces:  # Padding may be anything, at any time.
        for position in stripes.padding(bundle):
            data[bundle][position] = rng.randrange(256)
    for member in group:
        for bundle, piece in ((b, piece) for b in member.bundles for piece in pieces[b]):
            skip = rng.randrange(piece.nbytes)
            start, size = piece.offset + skip, piece.nbytes - skip
            rebuilt = xor(stripes.terms_of_lost(bundle, start, size, 0), size, member)
            assert rebuilt == data[bundle][start : start + size]
