"""Every kind of leaf comes back as it was, from every tier."""

import collections
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from muster import testing
from tests.checkpointing import scenario as s

pytestmark = pytest.mark.compat

Moments = collections.namedtuple("Moments", "mean count")
DTYPES = [
    "bool",
    "int8",
    "uint16",
    "int32",
    "float16",
    "bfloat16",
    "float32",
    "complex64",
    "int4",
    "uint4",
    "int2",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3b11fnuz",
    "float8_e8m0fnu",
    "float4_e2m1fn",
]


def every_leaf():
    devices = np.array(jax.devices()).reshape(min(2, jax.device_count()), -1)
    mesh = Mesh(devices, ("x", "y"))
    explicit = Mesh(devices[::-1], ("x", "y"), axis_types=(AxisType.Explicit,) * 2)
    me = jax.process_index()

    def shared(array, *spec, on=mesh, memory=None):
        sharding = NamedSharding(on, PartitionSpec(*spec), memory_kind=memory)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    numbers = np.arange(32).reshape(8, 4) % 15 - 7
    keys = np.asarray(jax.random.key_data(jax.random.split(jax.random.key(1), 4)))
    own_devices = NamedSharding(Mesh(jax.local_devices(), ("z",)), PartitionSpec("z"))
    return {
        "dtypes": {name: shared(numbers.astype(name), "x", "y") for name in DTYPES},
        "both axes": shared(s.values(1, (8, 3)), ("y", "x")),
        "explicit": shared(s.values(2, (4, 4)), "x", on=explicit),
        "offloaded": shared(s.values(3, (4, 4)), "y", memory="pinned_host"),
        "no elements": [shared(np.zeros((0, 4), np.float32)), np.zeros((3, 0))],
        "keys": [
            jax.random.wrap_key_data(shared(keys, "x")),
            jax.random.key(me),
            jax.random.key(5, impl="rbg"),
            jax.random.PRNGKey(2),
        ],
        "host-local": [
            jnp.full(3, me),
            jnp.asarray(1.5),
            jax.device_put(s.values(me, (8,)), own_devices),
        ],
        "numpy": [
            s.values(me, (3, 4), np.float64).T,
            np.array(7),
            np.float32(me),
            np.array(["é", "text"]),
            np.array([1, 2], ">i4"),
            np.array(["2020-01-01"], "datetime64[D]"),
        ],
        "python": [me, True, 2**100, float("nan"), -0.0, 1j, f"process {me} é\0", b"\xff", ""],
        "nodes": Moments(None, {3: (), 4: {}, 5: [1]}),
    }


def round_trip(root):
    state = every_leaf()
    with s.manager(root) as manager:
        manager.save(
            1, state, process_state=b"\x00" * jax.process_index(), custom_metadata={"a": [1]}
        )
    for tier in ("local", "persistent"):
        with s.manager(
            root, hosts=[f"{jax.process_index()}{tier * (tier != 'local')}"] * 2
        ) as manager:
            abstract = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, jax.Array) else x,
                state,
            )
            for target in (state, abstract):
                restored = manager.restore(target)
                s.assert_same(restored.state, state)
                assert not restored.state["host-local"][0].committed
                assert restored.sources[tier] > 0 and restored.custom_metadata == {"a": [1]}
                assert restored.process_state == b"\x00" * jax.process_index()


def test_every_leaf_in_a_single_process(tmp_path):
    round_trip(tmp_path)


def test_every_leaf_on_two_processes(tmp_path):
    testing.run(round_trip, tmp_path, processes=2, devices_per_process=2)


def test_a_typed_key_restores_into_an_eval_shape_target(tmp_path):
    def init():
        return {"key": jax.random.key(3), "w": jnp.ones(2), "step": 4, "host": np.arange(3)}

    with s.manager(tmp_path) as manager:
        manager.save(0, init())
        restored = manager.restore(jax.eval_shape(init)).state
    s.assert_same(restored, init())
    assert jax.random.uniform(restored["key"]) == jax.random.uniform(jax.random.key(3))


def test_a_bare_array_and_a_changing_structure(tmp_path):
    states = [
        jnp.arange(3),
        {"a": np.ones(2)},
        {"a": np.ones(9000)},
        {"a": "text"},
        {"a": jnp.ones(5)},
    ]
    for step, state in enumerate(states):
        with s.manager(tmp_path) as manager:
            manager.save(step, state)
            s.assert_same(manager.restore(state).state, state)
    with s.manager(tmp_path) as manager:
        for step, state in enumerate(states):
            s.assert_same(manager.restore(state, step=step).state, state)
        for step, state in enumerate(states, 10):
            manager.save(step, state)
            s.assert_same(manager.restore(state).state, state)


def test_an_array_that_is_not_row_major(tmp_path):
    from jax.experimental.layout import Format, Layout

    plain = jnp.asarray(s.values(1, (4, 6)))
    with s.manager(tmp_path) as manager:
        manager.save(1, jax.device_put(plain, Format(Layout((1, 0)), plain.sharding)))
        np.testing.assert_array_equal(manager.restore(plain).state, plain)


def big_round_trip(root):
    size = 2**31 + 4096
    big = np.broadcast_to(np.arange(256, dtype=np.uint8), (size // 256, 256))
    state = {"big": big if jax.process_index() == 0 else big[:1]}
    with s.crashing(root, store=False) as manager:
        manager.save(1, state)
    s.once(testing.wipe_host, s.host(root, 0))
    with s.crashing(root, store=False) as manager:
        restored = manager.restore(state)
    assert (restored.state["big"][::4099] == big[0]).all() and (
        restored.state["big"][-1] == big[0]
    ).all()
    assert restored.sources["peer"] == (size if jax.process_index() == 0 else 0)
    s.once(testing.wipe_host, s.host(root, 1))


@pytest.mark.skipif(os.sysconf("SC_PHYS_PAGES") * 4096 < 12 << 30, reason="needs 12 GiB of memory")
def test_an_array_over_two_gibibytes_goes_to_a_partner_and_back(tmp_path):
    testing.run(big_round_trip, tmp_path, timeout=300)
