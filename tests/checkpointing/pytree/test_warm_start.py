"""A target that differs from the checkpoint: by name, by dtype, or by a new head."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from muster import checkpointing, testing
from tests.checkpointing import scenario as s


def base():
    arrays = s.state(1)
    return {
        "encoder": {"rows": arrays["rows"], "layers": arrays["replicated"]},
        "encoder2": jnp.ones(2),
        "head": {"w": jnp.ones((2, 10))},
        "moments": arrays["columns"],
    }


def fine_tuning(step, replicas):
    arrays = s.state(step, replicas)
    encoder = {"rows": arrays["rows"], "layers": arrays["replicated"]}
    return {
        "model": {"encoder": jax.tree.map(lambda x: x.astype(jnp.bfloat16), encoder)},
        "encoder2": jnp.full(2, float(step), jnp.float32),
        "head": {"w": jnp.zeros((2, 3)), "b": jnp.zeros(3)},
    }


@testing.multiprocess(processes=2)
def test_a_cast_a_new_head_and_a_new_name_from_every_tier(tmp_path):
    leeway = {"partial": True, "cast": True, "keep_missing": True}
    leeway["rename"] = {"encoder": "model.encoder", "head": None}
    with s.manager(tmp_path) as manager:
        manager.save(1, base())
        results = [manager.restore(fine_tuning(0, 2), **leeway)]
    results.append(checkpointing.load(tmp_path / "store", fine_tuning(0, 2), **leeway))
    for restored in results:
        s.assert_same(restored.state, fine_tuning(1, 2))
        assert restored.kept == ["head.b", "head.w"]


@pytest.fixture
def load(tmp_path):
    def save_and_load(state, *arguments, **options):
        with s.manager(tmp_path) as manager:
            manager.save(len(manager.all_steps()), state)
        return checkpointing.load(tmp_path / "store", *arguments, **options).state

    return save_and_load


def test_every_difference_is_listed_at_once_with_its_option(load):
    target = fine_tuning(0, 1) | {"encoder2": jnp.ones(2, jnp.bfloat16)}
    with pytest.raises(ValueError) as caught:
        load(base(), target)
    assert str(caught.value).split(": ", 1)[1].split("\n  ") == [
        "encoder2 is float32[2] in the checkpoint, but the target is bfloat16[2]. "
        "Pass cast=True to convert it.",
        "head.w is float32[2, 10] in the checkpoint, but the target is float32[2, 3]. "
        "To keep the target's own value, pass rename={'head.w': None} and keep_missing=True.",
        "the target has head.b, model.encoder.layers.0, model.encoder.layers.1, "
        "model.encoder.rows, but not the checkpoint. "
        "Pass keep_missing=True to keep the target's own values.",
        "the checkpoint has encoder.layers.0, encoder.layers.1, encoder.rows, moments, but not the "
        "target. Pass partial=True to restore only what the target has.",
        "If they have only moved, pass rename={'encoder': 'model.encoder'}.",
    ]
    with pytest.raises(ValueError, match=r"Likewise .*layers.0, .*layers.1, .*rows. Pass cast"):
        load(base(), target, rename={"encoder": "model.encoder"})


def test_a_rename_that_would_go_wrong_silently_is_refused(load):
    state = {"a": {"w": 1}, "b": {"w": 2}}
    with pytest.raises(ValueError, match=r"rename has 'A', which fits no saved leaf.* has a, b"):
        load(state, state, rename={"A": None})
    with pytest.raises(ValueError, match=r"rename gives a.w, b.w one path, b.w"):
        load(state, rename={"a": "b"})
    with pytest.raises(ValueError, match="nothing would be read"):
        load(state, {"model": state}, partial=True, keep_missing=True)
    with pytest.raises(TypeError, match="rename must map"):
        load(state, rename=[("a", "b")])
    assert load(state, rename={"a": "b", "b": "a"}) == {"a": {"w": 2}, "b": {"w": 1}}
    assert load(state, rename={"": "model", "b": None}) == {"model": {"a": {"w": 1}}}
    assert load(state, rename={"a": "", "b.w": "x.0"}) == {"w": 1, "x": [2]}


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.float32(1e6), "float16"),
        (np.float32(1e3), "float8_e4m3fn"),
        (np.float32(1e3), "float4_e2m1fn"),
        (np.float32("nan"), "float4_e2m1fn"),
        (np.float32(0.5), "int32"),
        (np.float32("nan"), "int32"),
        (np.int64(2**40), "int32"),
        (np.int32(-1), "uint32"),
        (np.int32(9), "int4"),
        (np.int32(2), "bool"),
        (np.int32(257), "bfloat16"),
    ],
)
def test_a_cast_that_changes_a_number_beyond_rounding_raises(load, value, dtype):
    with pytest.raises(
        ValueError, match=f"w cannot be cast: it holds {value}, which {dtype}".replace("+", r"\+")
    ):
        load({"w": np.array([0, value], value.dtype)}, {"w": np.zeros(2, dtype)}, cast=True)


def test_casts_that_keep_the_numbers(load):
    state = [np.array([1 / 3, np.inf, np.nan]), jnp.array([-3, 5], jnp.int4), np.array(2**20)]
    target = [jnp.zeros(3, jnp.bfloat16), jnp.zeros(2, jnp.float8_e5m2), jnp.zeros((), jnp.int32)]
    expected = [
        jnp.array(np.asarray(x).tolist(), t.dtype) for x, t in zip(state, target, strict=True)
    ]
    s.assert_same(load(state, target, cast=True), expected)
    key = jax.random.key(4)
    s.assert_same(load([jax.random.key_data(key)], [jax.random.key(0)], cast=True), [key])
    with pytest.raises(ValueError, match="is complex64"):
        load([jnp.ones(1, jnp.complex64)], [jnp.ones(1)], cast=True)
