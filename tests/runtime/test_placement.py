import jax
import jax.numpy as jnp
import numpy as np
import pytest

from muster import runtime

pytestmark = pytest.mark.compat
NEW_PMAP = getattr(jax.config, "jax_pmap_shmap_merge", None)  # None where there is no choice.


def test_pmap_moves_nothing():
    devices = jax.devices()[::-1]
    xs = [{"w": np.full((2, 3), i, np.float32), "n": i, "j": jnp.ones(2)} for i in range(4)]
    stacked = runtime.device_put_sharded(xs, devices, "batch")
    double = jax.pmap(lambda tree: jax.tree.map(lambda x: 2 * x, tree), "batch", devices=devices)
    with jax.transfer_guard("disallow_explicit"):
        doubled = double(stacked)
    assert doubled["n"].tolist() == [0, 2, 4, 6]
    assert stacked["w"].sharding.is_equivalent_to(doubled["w"].sharding, 3)
    assert {
        shard.device: int(np.ravel(shard.data)[0]) for shard in stacked["w"].addressable_shards
    } == {device: i for i, device in enumerate(devices)}
    if NEW_PMAP is not False:
        assert stacked["w"].sharding == doubled["w"].sharding


@pytest.mark.skipif(NEW_PMAP is None, reason="this JAX has only the new pmap")
def test_the_old_pmap_gets_its_own_sharding():
    before = jax.config.jax_pmap_shmap_merge
    jax.config.update("jax_pmap_shmap_merge", False)
    try:
        stacked = runtime.device_put_sharded([np.ones(2)] * 4, jax.devices(), "batch")
        assert type(stacked.sharding).__name__ == "PmapSharding"
        assert jax.pmap(jnp.negative, "batch")(stacked).sharding == stacked.sharding
    finally:
        jax.config.update("jax_pmap_shmap_merge", before)


def test_pieces_that_differ_are_named():
    with pytest.raises(ValueError, match="found 1 for 4 devices"):
        runtime.device_put_sharded([1], jax.devices(), "i")
    with pytest.raises(ValueError, match="distinct devices of this process"):
        runtime.device_put_sharded([1, 2], jax.devices()[:1] * 2, "i")
    with pytest.raises(ValueError, match=r"xs\[1\]\['a'\] is float32\[3\]"):
        runtime.device_put_sharded([{"a": np.ones(2)}, {"a": np.ones(3)}], jax.devices()[:2], "i")


@pytest.mark.parametrize(
    "make_key", [jax.random.key, jax.random.PRNGKey, lambda i: jax.random.key(i, impl="rbg")]
)
def test_stripped_keys_feed_a_pmap_over_other_devices(make_key):
    keys = runtime.device_put_sharded([make_key(i) for i in range(4)], jax.devices(), "i")
    split = jax.pmap(lambda key: jax.random.split(key)[0], "i")(keys)
    stripped = runtime.strip_sharding({"keys": split[:2], "other": "text"})
    drawn = jax.pmap(jax.random.uniform, "j", devices=jax.devices()[2:])(stripped["keys"])
    assert drawn.tolist() == [
        jax.random.uniform(jax.random.split(make_key(i))[0]) for i in range(2)
    ]
    assert stripped["other"] == "text" and stripped["keys"].dtype == split.dtype
