"""`load` opens every kind of checkpoint, writes nothing, and reads only what it is asked for.

`fixtures/orbax-VERSION` holds `OLD_STATE` as that release of Orbax saved it, at step 7, with
`aggregate=True` for `small` and `name`.
"""

import contextlib
import shutil
import sys

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
import tensorstore as ts
from etils import epath

from muster import testing
from muster.checkpointing import CheckpointError, load
from tests.checkpointing import scenario as s
from tests.checkpointing import seams
from tests.checkpointing.formats.test_orbax import rich_state
from tests.checkpointing.test_format import FIXTURES, contents, fixture_state
from tests.helpers import MUSTER, command

OLD_STATE = {
    "params": {
        "w": np.arange(6, dtype=np.float32).reshape(2, 3),
        "layers": [np.arange(2, dtype=np.int32), np.ones(2, jnp.bfloat16)],
    },
    "small": np.arange(3.0),
    "step": 7,
    "name": "old",
    "none": None,
}


def plain(step):
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, s.state(step))


def test_a_run_a_step_and_an_item_load_without_a_target_and_nothing_is_written(tmp_path):
    root = tmp_path / "my run é"
    with s.manager(root, every=1, asynchronous=False) as manager:
        for step in (1, 2):
            manager.save(step, s.state(step), process_state=5, custom_metadata=[step])
    shutil.copytree(root / "store" / "1", tmp_path / "best")
    (tmp_path / "link").symlink_to(root / "store" / "1")
    before = contents(tmp_path), sorted(tmp_path.rglob("*"))
    for path, how, step in [
        (root / "store", {}, 2),
        (f"{root}/store/", {"step": np.int64(1)}, 1),
        (epath.Path(root) / "store" / "1", {"step": 1}, 1),
        (root / "store" / "1" / "state", {}, 1),
        (tmp_path / "best", {}, 1),
        (tmp_path / "link", {}, 1),
    ]:
        found = load(path, **how)
        s.assert_same(found.state, plain(step))
        assert (found.step, found.custom_metadata, found.process_state) == (step, [step], 5)
    s.assert_same(load(root / "store", s.state(0, 2)).state, s.state(2, 2))
    assert (contents(tmp_path), sorted(tmp_path.rglob("*"))) == before


def test_a_tree_without_a_target_keeps_lists_empty_nodes_and_odd_keys(tmp_path):
    state = {"a": 1, "a.b": 2, "n": {3: None, 4: {}}, "t": (np.ones(1), [], ("x",)), "0": {"0": 1}}
    with s.manager(tmp_path) as manager:
        manager.save(0, state)
        expected = state | {"n": {"3": None, "4": {}}, "t": [np.ones(1), [], ["x"]]}
        s.assert_same(manager.restore().state, expected)
        assert manager.restore(None, partial=True).state is None
    s.assert_same(load(tmp_path / "store", partial=True).state, expected)
    assert "n" not in load(tmp_path / "store", rename={"n": None}).state


def test_a_path_with_nothing_to_load_says_why_and_is_not_created(tmp_path):
    s.train(tmp_path, [1, 2], every=2)
    s.train(tmp_path / "young", [1])
    shutil.copytree(tmp_path / "store" / "2", tmp_path / "2.orbax-checkpoint-tmp-1")
    (tmp_path / "cut.safetensors").write_bytes(b"\x40\0\0\0\0\0\0\0{")
    for path, how, message in [
        ("stroe", {}, "no checkpoint in .*stroe: it is empty or absent"),
        ("young", {}, "it has host-0, store. Check the path"),
        ("young/store", {}, "has no persistent step yet"),
        ("host-0", {}, "is a local directory.*muster export"),
        ("store", {"step": 1}, r"has no step 1. It has \[2\]"),
        ("store/2", {"step": 1}, "holds step 2, not step 1"),
        ("store/muster-run.json", {}, "muster-run.json"),
        ("2.orbax-checkpoint-tmp-1", {}, "is unfinished"),
        ("absent.safetensors", {}, "does not exist"),
        ("cut.safetensors", {}, "cut.safetensors"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            load(tmp_path / path, **how)
    assert not (tmp_path / "stroe").exists()


def test_damage_raises_and_never_gives_an_older_step(tmp_path):
    s.train(tmp_path, [1, 2], every=1, asynchronous=False)
    for file in (tmp_path / "store" / "2").rglob("d/*"):
        file.write_bytes(bytes(file.stat().st_size))
    for path in ("store", "store/2/state"):
        with pytest.raises(CheckpointError, match=r"Cannot load .*store/2"):
            load(tmp_path / path)
    (tmp_path / "store" / "2" / "muster" / "metadata").unlink()
    with pytest.raises(CheckpointError, match=r"is missing. To read an earlier step, pass step="):
        load(tmp_path / "store")
    assert load(tmp_path / "store", step=1).state["step"] == 1


def test_abandoned_steps_are_not_the_newest(tmp_path):
    s.train(tmp_path, [1, 5], every=1, asynchronous=False)
    with s.manager(tmp_path) as manager:
        s.check(manager, 1, step=1)
        s.save(manager, [2])
    (abandoned,) = tmp_path.glob("store/muster-abandoned/*/5")
    assert [load(path).step for path in (tmp_path / "store", abandoned)] == [2, 5]


def test_a_step_that_a_live_job_deletes_under_the_reader_gives_way_to_the_next(tmp_path):
    with s.manager(tmp_path, every=1, max_to_keep=1, asynchronous=False) as manager:
        s.save(manager, [1])
        with seams.before_reading_a_stored_step(lambda: manager.save(2, s.state(2))):
            s.assert_same(load(tmp_path / "store").state, plain(2))


def bytes_from_files():
    metrics = ts.experimental_collect_matching_metrics("/tensorstore/kvstore/file/bytes_read")
    return sum(value["value"] for metric in metrics for value in metric["values"])


@pytest.mark.compat
@pytest.mark.parametrize("writer", ["muster", "muster, from NumPy", "orbax", "safetensors"])
def test_params_beside_adam_moments_cost_a_third_of_the_bytes(tmp_path, writer):
    rng, path = np.random.default_rng(0), tmp_path / "store"
    place = np.asarray if "NumPy" in writer else jnp.asarray

    def noise(_=None):
        return place(rng.integers(2**31, size=1 << 16, dtype=np.int32))

    layers = {f"layer{i}": {"mu": noise(), "nu": noise(), "params": noise()} for i in range(8)}
    if writer == "orbax":
        with ocp.CheckpointManager(path) as orbax:
            orbax.save(0, args=ocp.args.StandardSave(layers))
    else:
        with s.manager(tmp_path) as manager:
            manager.save(0, layers)
    if writer == "safetensors":
        command(*MUSTER, "export", path, "--to", path := tmp_path / "a.safetensors")
    params = {name: {"params": layer["params"]} for name, layer in layers.items()}
    dropped = {f"{name}.{moment}": None for name in layers for moment in ("mu", "nu")}
    for how in ({"target": params, "partial": True}, {"rename": dropped}):
        before = bytes_from_files()
        found = load(path, **how)
        assert 0.3 < (bytes_from_files() - before) / (24 << 18) < 0.36
        assert found.sources == {"local": 0, "peer": 0, "persistent": 8 << 18}
        np.testing.assert_equal(jax.device_get(found.state), jax.device_get(params))


@pytest.mark.compat
@pytest.mark.parametrize("version", ["0.2.7", "0.4.8", "0.5.20"])
def test_the_layouts_of_old_releases_of_orbax(tmp_path, version):
    store = shutil.copytree(FIXTURES / f"orbax-{version}", tmp_path / "store")
    shutil.copytree(store / "7" / "default", tmp_path / "flax" / "checkpoint_7")
    with ocp.PyTreeCheckpointer() as orbax:
        theirs = orbax.restore(store / "7" / "default")
    for path in (store, store / "7", store / "7" / "default", tmp_path / "flax"):
        found = load(path)
        assert found.step == 7 or path.name == "default"
        for expected in (OLD_STATE, jax.device_get(theirs)):
            np.testing.assert_equal(found.state, expected)
        assert found.state["params"]["layers"][1].dtype == jnp.bfloat16
    on_devices = OLD_STATE | {"params": jax.device_put(OLD_STATE["params"])}
    with s.manager(tmp_path, max_to_keep=1) as manager:
        s.assert_same(manager.restore(on_devices).state["params"], on_devices["params"])
        manager.save(8, on_devices)
    assert load(store).step == 8


@pytest.mark.compat
def test_what_each_of_todays_orbax_apis_writes(tmp_path):
    state, tree = rich_state(3), {"w": np.arange(3, dtype=np.float32), "b": [np.ones(2, np.int8)]}
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "alone", state, custom_metadata={"a": 1})
    found = load(tmp_path / "alone", rich_state(0))
    s.assert_same(found.state, state)
    assert (found.step, found.custom_metadata) == (-1, {"a": 1})

    with ocp.v1.training.Checkpointer(tmp_path / "v1") as checkpointer:
        checkpointer.save(4, tree, metrics={"loss": 0.5})
    found = load(tmp_path / "v1")
    s.assert_same(found.state, tree)
    assert (found.step, found.metrics) == (4, {"loss": 0.5})

    options = ocp.CheckpointManagerOptions(step_prefix="step")
    with ocp.CheckpointManager(tmp_path / "items", options=options) as manager:
        items = dict.fromkeys(["params", "ema"], ocp.args.StandardSave(tree))
        manager.save(5, args=ocp.args.Composite(**items, config=ocp.args.JsonSave({})))
    s.assert_same(load(tmp_path / "items").state, {"ema": tree, "params": tree})
    s.assert_same(load(tmp_path / "items" / "step_5" / "ema").state, tree)

    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)) as checkpointer:
        checkpointer.save(tmp_path / "bare", {"a": {"w": tree["w"]}})
    for file in (tmp_path / "bare").iterdir():
        if file.is_file():
            file.unlink()
    s.assert_same(load(tmp_path / "bare").state, {"a": {"w": tree["w"]}})


def test_an_export_to_safetensors_comes_back_as_it_was_saved(tmp_path):
    state, file = rich_state(3) | {"nan": float("nan")}, tmp_path / "my model.safetensors"
    with s.manager(tmp_path) as manager:
        manager.save(3, state, metrics={"loss": 1}, custom_metadata="é")
    assert command(*MUSTER, "export", tmp_path / "store", "--to", file).returncode == 0
    found = load(file, rich_state(0) | {"nan": 0.0})
    s.assert_same(found.state, state)
    assert (found.step, found.metrics, found.custom_metadata) == (3, {"loss": 1}, "é")
    s.assert_same(load(file).state, load(tmp_path / "store").state)


def test_safetensors_from_earlier_formats_and_from_other_programs(tmp_path):
    state = fixture_state(2, version=2)
    found = load(FIXTURES / "format-2.safetensors", fixture_state(0, version=2), partial=True)
    s.assert_same(found.state, state)
    found = load(FIXTURES / "format-1.safetensors", fixture_state(0), cast=True)
    s.assert_same(found.state, fixture_state(2))
    rows = s.values(1, (24, 5))
    safetensors.numpy.save_file({"h.0.w": rows}, tmp_path / "1-of-2.safetensors", {"format": "pt"})
    safetensors.numpy.save_file({"h.1.w": rows[0, 0, ...]}, tmp_path / "2-of-2.safetensors")
    s.assert_same(load(tmp_path).state, {"h": [{"w": rows}, {"w": rows[0, 0, ...]}]})
    sharded = load(tmp_path, {"h.0.w": s.state(0)["rows"]}, partial=True)
    s.assert_same(sharded.state, {"h.0.w": s.state(1)["rows"]})
    index = '{"weight_map": {"h.0.w": "1-of-2.safetensors", "h.2.w": "lost.safetensors"}}'
    (tmp_path / "model.safetensors.index.json").write_text(index)
    with pytest.raises(CheckpointError, match=r"lost\.safetensors does not exist"):
        load(tmp_path)


def load_alone_and_together(root):
    me = jax.process_index()
    with s.manager(root, every=1) as manager:
        manager.save(1, s.state(1) | {"seed": np.array(me)}, process_state=me)
    if me == 1:
        assert (found := load(root / "store")).state["seed"] == found.process_state == 1
    s.assert_same(load(root / "store", s.state(0, 2), partial=True).state, s.state(1, 2))
    with pytest.raises(ValueError, match=r"Cannot load .*rows is float32"):
        load(root / "store", s.state(0) | {"rows": 0} if me else s.state(0), partial=True)
    with pytest.raises(ValueError, match="saved shardings span processes"):
        load(root / "store", {"rows": jax.ShapeDtypeStruct((24, 5), np.float32)}, partial=True)
    failing = seams.before_connecting_to_the_store(seams.raises(OSError("unplugged")))
    with (
        failing if me else contextlib.nullcontext(),
        pytest.raises(CheckpointError, match="unplugged"),
    ):
        load(root / "store", s.state(0), partial=True)


def test_load_is_collective_only_for_a_target_that_spans_processes(tmp_path):
    testing.run(load_alone_and_together, tmp_path)
    for target in (None, {"seed": np.array(0)}):
        with pytest.raises(ValueError, match="seed differed between processes"):
            load(tmp_path / "store", target, partial=True)


def test_load_without_a_target_starts_no_back_end(tmp_path):
    s.train(tmp_path, [0])
    code = (
        "import sys; from muster import checkpointing; from jax._src import xla_bridge as x;"
        "print(checkpointing.load(sys.argv[1]).state['step'], x.backends_are_initialized())"
    )
    assert command(sys.executable, "-c", code, tmp_path / "store").stdout == "0 False\n"
