"""Models in safetensors, as Hugging Face's libraries write and expect them."""

import json
import struct

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file

from muster.checkpointing import CheckpointError, CheckpointManager, load

FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))


@pytest.fixture
def model(tmp_path):
    save_file({"a": np.zeros(2), "b": np.zeros(2)}, tmp_path / FIRST)
    save_file({"b": np.ones(2), "stale": np.ones(2)}, tmp_path / SECOND)
    return index(tmp_path, a=FIRST, b=SECOND)


def index(folder, name="model", **homes):
    (folder / f"{name}.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def test_the_index_says_which_tensors_count(model):
    for path in model, model / "model.safetensors.index.json":
        assert {k: v.tolist() for k, v in load(path).state.items()} == {"a": [0, 0], "b": [1, 1]}


def test_an_incomplete_or_ambiguous_model_raises(model):
    def raises(text, path=model):
        with pytest.raises(CheckpointError, match=text):
            load(path)

    raises("only a part of a model", model / FIRST)
    raises("lacks the tensor 'a'", index(model, a=SECOND))
    raises("several models", index(model, "other", a=FIRST))
    for path in model.glob("*.json"):
        path.unlink()
    raises("in two files")
    (model / SECOND).rename(model / "model.safetensors")
    raises(f"also has {SECOND}")
    raises("does not exist", index(model, a=FIRST, b=SECOND))


def test_every_8_bit_float_is_read_and_an_unknown_type_fails_only_its_own_tensor(tmp_path):
    codes = {"e8m0fnu": "F8_E8M0", "e4m3fnuz": "F8_E4M3FNUZ", "e5m2fnuz": "F8_E5M2FNUZ", "x": "F4"}
    header = {
        name: {"dtype": code, "shape": [2], "data_offsets": [2 * n, min(2 * n + 2, 7)]}
        for n, (name, code) in enumerate(codes.items())
    }
    values = {name: np.array([1, 4], f"float8_{name}") for name in list(codes)[:3]}
    text, path = json.dumps(header).encode(), tmp_path / "m.safetensors"
    data = b"".join(array.tobytes() for array in values.values()) + b"0"
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    state = load(path, rename={"x": None}).state
    assert all(state[n].dtype == v.dtype and (state[n] == v).all() for n, v in values.items())
    with pytest.raises(CheckpointError, match="'x' is F4"):
        load(path)


@pytest.fixture
def export(tmp_path, cli):
    params = {"encoder": {"w": jnp.arange(6.0), "ids": jnp.arange(6)}, "head": jnp.full(6, 1e5)}
    with CheckpointManager(tmp_path / "local", tmp_path / "run") as manager:
        manager.save(3, {"params": params | {"none": {}}, "opt": jnp.ones(3), "step": 3})
    place = tmp_path / "run", "--to", tmp_path / "out" / "model.safetensors"
    return lambda *flags: cli("export", *place, *flags)


def test_an_export_keeps_renames_and_casts_a_subtree(tmp_path, export):
    export(
        "--only=params", "--rename", "encoder=bert.encoder", "--cast=bfloat16"
    ).check_returncode()
    with safetensors.safe_open(tmp_path / "out" / "model.safetensors", "flax") as file:
        assert file.metadata()["format"] == "pt"
        dtypes = {name: file.get_slice(name).get_dtype() for name in file.offset_keys()}
    assert dtypes == {"bert.encoder.ids": "I32", "bert.encoder.w": "BF16", "head": "BF16"}
    state = load(tmp_path / "out").state
    assert state["bert"]["encoder"]["w"].tolist() == [0, 1, 2, 3, 4, 5] and state["none"] == {}


def test_a_large_export_has_shards_and_loads_by_the_name_that_was_given(tmp_path, export):
    export("--shard-gb=40e-9", "--rename=params.head=None").check_returncode()
    assert sorted(p.name for p in (tmp_path / "out").glob("*.safetensors")) == [FIRST, SECOND]
    restored = load(tmp_path / "out" / "model.safetensors")
    assert restored.step == restored.state["step"] == 3 and restored.state["opt"].sum() == 3
    assert restored.state["params"]["encoder"]["ids"].tolist() == [0, 1, 2, 3, 4, 5]
    assert "exists" in export().stderr


@pytest.mark.parametrize(
    ("flag", "text"),
    [
        ("--only=param", "fits no saved leaf. The step has opt, params, step"),
        ("--rename=encoder=x", "fits no saved leaf"),
        ("--rename=params", "must be OLD=NEW"),
        ("--cast=bf16", "must be one of bfloat16"),
        ("--cast=float16", "Cannot cast params.head: it holds 100000"),
    ],
)
def test_a_bad_choice_is_named_and_leaves_no_file(tmp_path, export, flag, text):
    result = export(flag)
    assert result.returncode == 2 and text in result.stderr and not list(tmp_path.glob("out/*"))
