import math
import random

from muster.checkpointing._persistent import _orbax_item


def test_chunks_divide_their_shard():
    rng = random.Random(0)
    for _ in range(300):
        shard = tuple(rng.choice([1, 6, 97, 768, 50257]) for _ in range(rng.randrange(4)))
        chunk = _orbax_item.chunk_shape(shard, 4, limit := 2 ** rng.randint(12, 26))
        assert all(size % part == 0 for size, part in zip(shard, chunk, strict=True))
        assert 4 * math.prod(chunk) <= max(limit, 4 * 1733 ** shard.count(50257))
