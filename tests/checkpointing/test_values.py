"""Whatever `save` accepts comes back as it was, and Orbax gets the value or an error.

`fixtures/format-N-values` has the step that a release of that format stored for `odd_state`.
For a new one: `python -m tests.checkpointing.test_values`.
"""

import collections
import copy
import datetime
import enum
import pathlib
import random
import shutil
import tempfile
import warnings
import zoneinfo

import jax
import jax.extend
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest

from muster import testing
from muster.checkpointing import load
from tests.checkpointing import scenario as s
from tests.checkpointing.seams import FORMAT
from tests.checkpointing.test_format import FIXTURES

pytestmark = pytest.mark.compat

BITS = [np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64]
NARROW = ["int2", "int4", "uint2", "uint4", "float4_e2m1fn", "float8_e4m3", "float8_e4m3fn"]
ON_DEVICES = ["bool", "uint8", "bfloat16", "float32", "complex64", "float8_e3m4", *NARROW]
ON_HOSTS = [*ON_DEVICES, "float6_e2m3fn", "int64", ">i4", ">f8", ">c8", "S1", "S3", "<M8[s]"]
KEYS = ["{}", "{}/", "/{}", "{}//", "a//{}", "{}/c/0", "{}/zarr.json", "{}~1", "{}~", "é \0\\{}"]


def observed(value):
    """Equal for two values only if they have the same types, and the same bits or draws."""
    if isinstance(value, dict):
        return {key: observed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [*map(observed, value)]
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, np.asarray(value).tobytes()
    if isinstance(value, random.Random):
        return type(value), value.getstate()
    if isinstance(value, np.random.RandomState):
        return type(value), observed(value.get_state(legacy=False))
    if isinstance(value, np.random.Generator):
        return type(value), observed(value.bit_generator)
    if isinstance(value, np.random.BitGenerator):
        return type(value), observed(value.state), observed(value.seed_seq)
    if isinstance(value, np.random.SeedSequence):
        return type(value), copy.deepcopy(value).spawn(1)[0].generate_state(2).tolist()
    return type(value), hex(value) if type(value) is int else ascii(value)


def generators(rng):
    """Each is part of the way through its draws, and has spawned some children."""
    plain, legacy = random.Random(rng.random()), np.random.RandomState(rng.choice(BITS)(1))
    seeds = [rng.getrandbits(200), [1, rng.getrandbits(9)], np.arange(3), np.int64(5), 0]
    new = [np.random.Generator(kind(seed)) for kind, seed in zip(BITS, seeds, strict=True)]
    for _ in range(rng.randrange(4)):
        plain.gauss(), legacy.normal()
        for generator in new:
            generator.integers(9, dtype=np.uint32), generator.spawn(1)
    (child,), keyed = new[0].spawn(1), np.random.Generator(np.random.Philox(key=7))
    seed = np.random.SeedSequence(3, pool_size=8)
    return [plain, legacy, *new, child, keyed, new[1].bit_generator, seed]


def any_leaves(rng):
    def noise(dtype):
        return np.frombuffer(rng.randbytes(4 * np.dtype(dtype).itemsize), dtype).copy()

    def finite(dtype):
        values = noise(dtype)
        with np.errstate(invalid="ignore"):
            if jnp.issubdtype(dtype, jnp.inexact):
                values[~np.isfinite(values)] = 1
        return values

    autumn = datetime.datetime(2024, 10, 27, 2, 30, fold=1)
    zones = [None, zoneinfo.ZoneInfo("Europe/Berlin"), datetime.UTC]
    zones += [datetime.timezone(datetime.timedelta(hours=-5), "EST")]
    return [
        *(jax.device_put(finite(np.dtype(name))) for name in ON_DEVICES),
        *(finite(np.dtype(name)) for name in ON_HOSTS),
        *(np.array(["é", "text"]), np.ones(2, np.longdouble), np.zeros((0, 2), "uint4")),
        *(np.str_("é"), np.str_(""), np.bytes_(b"a"), np.float32(2), np.True_),
        *(ml_dtypes.bfloat16(3), np.array([True, False]), jnp.array([True, False])),
        *(True, -(2**63), 2**64 - 1, 2**64, 10**5000, -0.0, 1j, b"\xff", {1}, autumn.date()),
        *("é\0", "", "\udc80", "\ud83d" + "\ude00", pathlib.Path("\ud83d" + "\ude00")),
        np.ones((1,) * 32),
        *(autumn.replace(tzinfo=zone) for zone in zones),
        *generators(rng),
    ]


def any_state(seed):
    rng = random.Random(seed)
    return {rng.choice(KEYS).format(i): leaf for i, leaf in enumerate(any_leaves(rng))}


def any_extras(seed):
    plain, legacy, new, *others = generators(random.Random(seed))
    states = [plain.getstate(), np.random.RandomState(seed).get_state(), new.bit_generator.state]
    metadata = {"shape": (1, [2.5, (None,)]), "\udc80": "\ud83d" + "\ude00", "big": 2**70}
    scalars = np.int8(3), np.str_(""), b"", float("nan")
    return (states, [plain, legacy, new, *others], scalars, metadata), metadata


def through_every_tier(root, seed):
    me = jax.process_index()
    state, (own, metadata) = any_state(seed), any_extras(seed + me)
    with s.manager(root) as manager:
        manager.save(1, state, process_state=own, custom_metadata=metadata, metrics={"\udc80": 1})
    for hosts, tier in (([0, 1], "local"), ([7, 8], "persistent")):
        with s.crashing(root, hosts=hosts) as manager:
            found = manager.restore(state)
        assert found.sources[tier] and found.metrics == {"\udc80": 1}
        assert observed(found.state) == observed(state)
        assert observed([found.process_state, found.custom_metadata]) == observed([own, metadata])


@pytest.mark.parametrize("seed", range(2))
def test_any_value_comes_back_from_every_tier(tmp_path, seed):
    through_every_tier(tmp_path, seed)
    on_host = {
        k: np.asarray(x) if isinstance(x, jax.Array) else x for k, x in any_state(seed).items()
    }
    assert observed(load(tmp_path / "store").state) == observed(on_host)


def test_any_value_comes_back_on_two_processes(tmp_path):
    testing.run(through_every_tier, tmp_path, 4)


def from_orbax(orbax, path, key, how=None):
    """None if Orbax raises."""
    args = ocp.args.PyTreeRestore({key: 0}, how and {key: how}, partial_restore=True)
    try:
        with warnings.catch_warnings(action="ignore"):
            return [orbax.restore(path, args=args)[key]]
    except Exception:
        return None


def is_equal(found, value):
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        return observed(found) == observed(value)
    return bool(np.array_equal(found, value)) and (np.ndim(value) == 0 or np.shape(found))


def test_orbax_gets_the_value_or_an_error_and_all_that_it_can_read_from_its_own_save(tmp_path):
    state = any_state(0) | {"/": np.arange(2), "x/": np.ones(2), "text/": "é"}
    with s.manager(tmp_path) as manager:
        manager.save(1, state)
    ours, read = tmp_path / "store" / "1" / "state", 0
    with ocp.PyTreeCheckpointer() as orbax:
        for number, (key, value) in enumerate(state.items()):
            if found := from_orbax(orbax, ours, key):
                assert is_equal(found[0], value), (key, found)
                read += 1
                continue
            # A target must not turn the error into some other value.
            assert not from_orbax(orbax, ours, key, ocp.RestoreArgs(np.ndarray, np.float32)), key
            if isinstance(value, jax.Array | np.ndarray | np.generic | int | str | bytes):
                with pytest.raises(Exception):  # noqa: B017
                    orbax.save(tmp_path / str(number), {key: value})
                    orbax.restore(tmp_path / str(number))
        assert read > 25
        assert observed(from_orbax(orbax, ours, key_of(state, np.float32))) == observed([2.0])
        with pytest.raises(ValueError, match=r"only muster\.checkpointing\.load can read"):
            orbax.restore(
                ours, args=ocp.args.PyTreeRestore({key_of(state, bytes): 0}, partial_restore=True)
            )
    with ocp.CheckpointManager(tmp_path / "store") as manager:
        args = ocp.args.PyTreeRestore({"x/": np.zeros(2)}, partial_restore=True)
        assert manager.restore(1, args=ocp.args.Composite(state=args)).state["x/"].all()


def key_of(state, kind):
    return next(key for key, value in state.items() if type(value) is kind)


def test_an_array_that_orbax_saved_under_a_name_with_a_final_slash_loads(tmp_path):
    with ocp.PyTreeCheckpointer() as orbax:
        orbax.save(tmp_path / "a", state := {"a/": np.ones(2), "/": np.zeros(1)})
    assert observed(load(tmp_path / "a").state) == observed(state)


def test_an_item_that_was_copied_alone_gives_each_value_or_an_error(tmp_path):
    with s.manager(tmp_path) as manager:
        manager.save(1, {"a": b"", "b": jnp.ones(2, "float8_e4m3"), "c": 1})
    item = shutil.copytree(tmp_path / "store" / "1" / "state", tmp_path / "item")
    assert load(item, {"c": 0}, partial=True).state == {"c": 1}
    for target in (None, {"a": b"", "b": np.ones(2), "c": 0}):
        with pytest.raises(ValueError, match=r"a is of a type.*Likewise b\."):
            load(item, target)


def test_what_could_not_come_back_is_refused_at_the_save(tmp_path):
    class Zone(datetime.tzinfo):
        def utcoffset(self, _):
            return datetime.timedelta()

    own = jax.extend.random.define_prng_impl(
        key_shape=(1,), seed=None, split=None, random_bits=None, fold_in=None, name="own"
    )
    key = jax.random.wrap_key_data(jnp.ones(1, "uint32"), impl=own)
    clash = enum.Enum("Clash", {"A": (1, 2), "B": "A"})
    with s.manager(tmp_path) as manager:
        for state, extra, message in [
            ({"a": clash.B}, None, "which would come back as <Clash.A"),
            ({"a": np.ones((1,) * 33)}, None, "a: it has 33 axes"),
            ({"a": jnp.ones((1,) * 33)}, None, "a: it has 33 axes"),
            ({"a" * 16_001: 1}, None, "its path has 16001 characters"),
            ({"a": key}, None, "which JAX cannot make again"),
            ({}, jax.random.key(0), "process_state must be"),
            ({"a": {"\udc80": jnp.ones(2)}}, None, "has a surrogate"),
            ({"a": np.ones(2), "a/": np.zeros(2)}, None, "Rename one"),
            ({"": np.ones(2), "/": np.zeros(2)}, None, "Rename one"),
            ({"a": np.ones((2, 2)).view(np.recarray)}, None, "a: it is a recarray"),
            ({"a": datetime.datetime(2020, 1, 1, tzinfo=Zone())}, None, "a: its time zone is"),
            ({}, collections.namedtuple("Place", "row")(1), "it holds a Place"),
            ({}, [collections.defaultdict(int)], "it holds a defaultdict"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                manager.save(1, state, process_state=extra)
        assert manager.all_steps() == []


def test_the_longest_name_reaches_the_store(tmp_path):
    with s.manager(tmp_path) as manager:
        manager.save(1, state := {"\U0001f600" * 16_000: np.ones((1,) * 32)})
    assert observed(load(tmp_path / "store").state) == observed(state)


@pytest.mark.parametrize("saved", range(2))
def test_pythons_random_state_restores_into_one_that_has_drawn_otherwise(tmp_path, saved):
    def after(draws):
        generator = random.Random(draws)
        for _ in range(draws):
            generator.gauss()
        return generator.getstate()

    with s.manager(tmp_path) as manager:
        manager.save(1, {"rng": after(saved)})
        for draws in (2, 3):
            for how in ({}, {"partial": True}, {"keep_missing": True}):
                found = manager.restore({"rng": after(draws)}, **how)
                assert (found.state, found.kept) == ({"rng": after(saved)}, [])
            target = {"rng": after(draws), "new": after(draws)}
            assert manager.restore(target, keep_missing=True).state["new"] == after(draws)
            assert manager.restore(after(draws), rename={"rng": ""}).state == after(saved)


def test_a_tree_without_a_target_has_every_leaf_whatever_the_renaming(tmp_path):
    with s.manager(tmp_path) as manager:
        manager.save(1, {"layers": {"0": {"a": 1}}, "b": 2, "c": 3, "d": 4, "c.x": {"y": 5}})
        found = manager.restore(rename={"b": "layers.0.b", "d": "c.x"}).state
    assert found == {"layers": {"0": {"a": 1, "b": 2}}, "c": 3, "c.x": 4, "c.x.y": 5}


def odd_state(version):
    state = {name: jnp.array([1, -1]).astype(name) for name in NARROW} | {"a/": jnp.ones(2)}
    if version >= 2:
        state["flags"] = jax.device_put(np.array([2, 0], np.uint8).view(bool))
        state["when"] = datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)
        state["legacy"] = np.random.RandomState(np.random.SFC64(1))
    return state


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_the_values_that_each_format_stored_open_whole(version):
    path, state = FIXTURES / f"format-{version}-values", odd_state(version)
    found = load(path, state, partial=True)
    assert observed(found.state) == observed(state)
    assert found.process_state == ([1, [2]] if version < 3 else (1, (2,)))
    if version >= 2:  # Format 2 kept no seed, but the children of two restores are still alike.
        first, second = (load(path).state["generator"] for _ in range(2))
        assert first.spawn(1)[0].random() == second.spawn(1)[0].random()
        assert first.random() == np.random.default_rng(5).random()
    if version >= 3:
        assert observed(load(path).state["generator"]) == observed(np.random.default_rng(5))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        with s.manager(root := pathlib.Path(folder)) as manager:
            state = odd_state(FORMAT) | {"generator": np.random.default_rng(5)}
            manager.save(0, state, process_state=(1, (2,)))
        shutil.copytree(root / "store" / "0", FIXTURES / f"format-{FORMAT}-values")
