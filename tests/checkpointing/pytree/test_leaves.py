"""Every kind of leaf comes back as it was, from every tier."""

import collections
import copy
import datetime
import enum
import fractions
import functools
import os
import pathlib
import random
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from muster import checkpointing, testing
from tests.checkpointing import scenario as s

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


@pytest.mark.compat
def test_every_leaf_in_a_single_process(tmp_path):
    round_trip(tmp_path)


@pytest.mark.compat
def test_every_leaf_on_two_processes(tmp_path):
    testing.run(round_trip, tmp_path, processes=2, devices_per_process=2)


@pytest.mark.compat
def test_a_typed_key_restores_into_an_eval_shape_target(tmp_path):
    def init():
        return {"key": jax.random.key(3), "w": jnp.ones(2), "step": 4, "host": np.arange(3)}

    with s.manager(tmp_path) as manager:
        manager.save(0, init())
        restored = manager.restore(jax.eval_shape(init)).state
    s.assert_same(restored, init())
    assert jax.random.uniform(restored["key"]) == jax.random.uniform(jax.random.key(3))


@pytest.mark.compat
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


@pytest.mark.compat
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
    with s.crashing(root, store=False, timeout=200) as manager:
        manager.save(1, state)
    s.once(testing.wipe_host, s.host(root, 0))
    with s.crashing(root, store=False, timeout=200) as manager:
        restored = manager.restore(state)
    assert (restored.state["big"][::4099] == big[0]).all() and (
        restored.state["big"][-1] == big[0]
    ).all()
    assert restored.sources["peer"] == (size if jax.process_index() == 0 else 0)
    s.once(testing.wipe_host, s.host(root, 1))


@pytest.mark.skipif(os.sysconf("SC_PHYS_PAGES") * 4096 < 12 << 30, reason="needs 12 GiB of memory")
def test_an_array_over_two_gibibytes_goes_to_a_partner_and_back(tmp_path):
    testing.run(big_round_trip, tmp_path, timeout=300)


class Phase(enum.IntEnum):
    WARM_UP = 0
    DECAY = 1


class Precision(enum.Enum):
    HALF = (16,)
    NAMED = "HALF"


def everyday_state(n):
    generator, old, plain = np.random.default_rng(n), np.random.RandomState(n), random.Random(n)
    generator.integers(9, dtype=np.uint32), old.normal(), plain.gauss()  # Each holds half a draw.
    return {
        "model": eqx.nn.MLP(2, 2, 2, 1, activation=jax.nn.relu, key=jax.random.key(n)),
        "code": [jnp.tanh, jax.jit(abs), functools.partial(jax.nn.gelu, approximate=False)],
        "dtypes": [jnp.bfloat16, np.dtype("int8")],
        "refs": [jax.new_ref(s.state(n)["rows"]), jax.new_ref(jax.random.key(n))],
        "enums": [Phase(n), [Precision.NAMED, Precision.HALF][n], re.IGNORECASE | n * re.DOTALL],
        "random": [generator, old, plain],
        "times": [datetime.datetime(2020, 1, 1 + n), datetime.timedelta(n, 2, 3)],
        "sets": [{n, "a"}, frozenset([n]), collections.deque([0.5] * n, 3), range(n, 9, 2)],
        "others": [pathlib.Path(f"é {n}"), bytearray([n]), fractions.Fraction(n, 3)],
    }


def observed(leaf):
    if isinstance(leaf, jax.Ref):
        return "ref", observed(leaf[...])
    if isinstance(leaf, jax.Array):
        raw = jax.random.key_data(leaf) if leaf.dtype == jax.random.key(0).dtype else leaf
        return leaf.dtype, [np.asarray(shard.data).tobytes() for shard in raw.addressable_shards]
    if isinstance(leaf, np.random.Generator | np.random.RandomState | random.Random):
        twin = copy.deepcopy(leaf)
        draws = [getattr(twin, name, None) for name in ("gauss", "normal", "random")]
        return type(leaf), [draw() for draw in draws if draw]
    return type(leaf), None if callable(leaf) else copy.copy(leaf)


def everyday_round_trip(root):
    with s.manager(root, check_replicas="raise", reject_nan=True) as manager:
        manager.save(1, state := everyday_state(1))
        expected = [*map(observed, jax.tree.leaves(state))]
        state["refs"][0][...] += 1
        state["sets"][0].clear()
    for host in (jax.process_index(), 7):
        with s.manager(root, hosts=[host] * 2) as manager:
            restored = manager.restore(target := everyday_state(0))
        assert [*map(observed, jax.tree.leaves(restored.state))] == expected
        assert restored.state["code"] == target["code"] and not restored.kept


@pytest.mark.compat
def test_functions_references_enums_and_what_else_trainers_keep(tmp_path):
    everyday_round_trip(tmp_path)
    testing.run(everyday_round_trip, tmp_path / "two")
    plain = checkpointing.load(tmp_path / "store").state
    assert (plain["enums"], plain["code"]) == ([1, "HALF", 18], [None] * 3)
    abstract = {"refs": [jax.ShapeDtypeStruct((24, 5), np.float32)]}
    found = checkpointing.load(tmp_path / "store", abstract, partial=True)
    assert observed(found.state["refs"][0]) == observed(everyday_state(1)["refs"][0])
    with pytest.raises(ValueError, match=r"enums.2 is 18, which Phase does not have"):
        checkpointing.load(tmp_path / "store", {"enums": [None, None, Phase(0)]}, partial=True)


def test_a_callable_that_may_hold_weights_is_refused_and_not_skipped(tmp_path):
    class Model:
        def __call__(self):
            pass

    with s.manager(tmp_path) as manager:
        for leaf in (Model(), functools.partial(jnp.dot, jnp.ones(2)), {(1, 2)}, {Phase(0)}):
            with pytest.raises(TypeError, match="Cannot save model: it"):
                manager.save(0, {"model": leaf})
