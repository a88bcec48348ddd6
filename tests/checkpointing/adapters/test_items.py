"""A step in RAM answers every request as the same step in Orbax's directory does."""

import contextlib
import dataclasses
import gc
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import v1

from muster.checkpointing import LocalCheckpointOptions, orbax_v0, orbax_v1
from tests.checkpointing import scenario as s
from tests.checkpointing.adapters.both import crashing, either
from tests.checkpointing.adapters.differential import contents
from tests.helpers import logs

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Pool:
    """A node without leaves, as a layer without weights is."""

    size: int = dataclasses.field(default=2, metadata={"static": True})


NEVER = ocp.checkpoint_managers.SpecificStepsPolicy([])
ROWS = s.state(1)["rows"]
OTHER = s.state(1, replicas=2)["rows"].sharding
TREE = {
    "rows": ROWS,
    "host": np.arange(3.0),
    "numbers": (7, 0.5),
    "count": jnp.array(3, np.int32),
    "key": jax.random.key(1),
    "empty": [(), {}, None, optax.EmptyState(), Pool(), {"only": Pool()}],
    "by_number": {1: 2},
}


def like(**changes):
    return TREE | changes


def shaped(dtype, shape=ROWS.shape, sharding=OTHER):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


SCALAR = shaped(np.int32, (), TREE["count"].sharding)
# Muster answers these itself, and hands the unusual ones to Orbax.
USUAL = [
    None,
    like(rows=shaped(jnp.bfloat16), host=np.zeros(3, np.float32), count=0, numbers=(SCALAR, 0.0)),
    like(rows=shaped(np.float32, sharding=None), host=shaped(np.float32, (3,), SCALAR.sharding)),
    like(key=shaped(np.uint32, (2,), jax.NamedSharding(OTHER.mesh, jax.P(None)))),
    like(rows=np.zeros(ROWS.shape, np.float32), numbers=(np.zeros((), np.int32), 0.0)),
]
UNUSUAL = [like(numbers=(0.0, 0)), like(rows=shaped(np.float32, (8, 5))), {"rows": ROWS}]


def local(root):
    return {"local_directory": root / "local", "local_options": LocalCheckpointOptions(copies=1)}


def outcome(load):
    try:
        return load()
    except (ValueError, KeyError) as error:
        return type(error).__name__


def assert_alike(load, orbax, adapter, is_usual):
    expected = outcome(lambda: load(orbax))
    with logs() as said:
        s.assert_same(outcome(lambda: load(adapter)), expected)
    assert is_usual != any("first writes it from RAM" in line for line in said)
    assert not (is_usual and isinstance(expected, str))
    assert [path.name for path in adapter.directory.iterdir()] == ["muster-anchor"]


def test_v0_restores(tmp_path):
    def arguments(**more):
        return {"options": ocp.CheckpointManagerOptions(save_decision_policy=NEVER), **more}

    def items():
        return ocp.args.Composite(
            standard=ocp.args.StandardSave(TREE, custom_metadata={"a": 1}),
            tree=ocp.args.PyTreeSave(like(text="é", half=np.float16(2))),
            array=ocp.args.ArraySave(np.arange(2)),
            key=ocp.args.JaxRandomKeySave(TREE["key"]),
            rng=ocp.args.NumpyRandomKeySave(np.random.RandomState(0).get_state()),
            note=ocp.args.JsonSave({1: (2,)}),
        )

    orbax = ocp.CheckpointManager(tmp_path / "orbax", **arguments())
    orbax.save(1, args=items(), force=True)
    first = orbax_v0.CheckpointManager(tmp_path / "store", **arguments(**local(tmp_path)))
    assert first.save(1, args=items())
    adapter = orbax_v0.CheckpointManager(tmp_path / "store", **arguments(**local(tmp_path)))

    def check(is_usual, **args):
        def load(manager):
            return dict(manager.restore(1, args=ocp.args.Composite(**args)))

        assert_alike(load, orbax, adapter, is_usual)

    check(False)
    for target in USUAL + UNUSUAL:
        check(any(target is own for own in USUAL), standard=ocp.args.StandardRestore(target))
    check(False, standard=ocp.args.StandardRestore(UNUSUAL[1], strict=False))
    part = {
        "rows": shaped(jnp.bfloat16),
        "text": "",
        "count": np.zeros((), int),
        "key": TREE["key"],
    }
    for restore_args in (None, ocp.checkpoint_utils.construct_restore_args(part)):
        check(True, tree=ocp.args.PyTreeRestore(part, restore_args, partial_restore=True))
    check(True, tree=ocp.args.PyTreeRestore(), note=ocp.args.JsonRestore())
    rename = {"new": ocp.Transform(original_key="host")}
    target, restore_args = {"new": 0}, {"new": ocp.RestoreArgs()}
    check(False, tree=ocp.args.PyTreeRestore(target, restore_args, transforms=rename))
    with pytest.raises(KeyError, match=r"lacks \['other'\]"):
        adapter.restore(1, args=ocp.args.Composite(other=ocp.args.JsonRestore()))

    def facts(manager):
        found = manager.item_metadata(1)["standard"]
        leaves = jax.tree.map(lambda x: (type(x), x.name, x.shape, x.dtype, x.sharding), found.tree)
        return found.custom_metadata, leaves, manager.metadata(1).item_handlers

    assert facts(adapter) == facts(orbax)
    adapter.close()  # It has saved nothing, and yet writes what Orbax did.
    for found in (theirs := contents(tmp_path / "orbax"), ours := contents(tmp_path / "store")):
        del found["1/array/checkpoint"]
    assert ours == theirs


def test_v1_loads(tmp_path):
    orbax = v1.training.Checkpointer(tmp_path / "orbax")
    adapter = orbax_v1.Checkpointer(
        tmp_path / "store", save_decision_policy=NEVER, **local(tmp_path)
    )
    extras = {"metrics": {"loss": 0.5}, "custom_metadata": {"a": [1]}}
    context = v1.Context()
    context.checkpointables.registry = v1.handlers.local_registry().add(
        v1.handlers.JsonHandler, checkpointable_name="config"
    )
    for checkpointer in (orbax, adapter):
        with context:
            items = {"state": TREE, "note": Note("a"), "config": {"rate": 1}}
            assert checkpointer.save_checkpointables(1, items, **extras)

    def check(is_usual, target, context=None):
        def load(checkpointer):
            with context or contextlib.nullcontext():
                return checkpointer.load(1, target)

        assert_alike(load, orbax, adapter, is_usual)

    for target in [*USUAL, like(count=int, numbers=(int, float))]:
        check(True, target)
    for target in [*UNUSUAL, like(rows=...)]:
        check(False, target)
    context = v1.Context()
    context.pytree.loading.partial_load = True
    check(True, {"rows": ROWS}, context)
    check(False, {"rows": ROWS, "new": 5}, context)
    ours, theirs = adapter.metadata(), orbax.metadata()
    assert (ours.step, ours.metrics, ours.custom_metadata) == (1, *extras.values())
    assert jax.tree.map(type, ours.metadata) == jax.tree.map(type, theirs.metadata)
    check(True, ours.metadata)
    assert (adapter.checkpointables_metadata(1).path / "note/a/b.txt").read_text() == "a"
    assert adapter.load_checkpointables(1, {"note": Note("")})["note"] == Note("a")
    adapter.close()
    assert contents(tmp_path / "store") == contents(tmp_path / "orbax")


@dataclasses.dataclass
class Note:
    """An object that saves itself."""

    text: str

    async def save(self, directory):
        async def write():
            folder = await directory.await_creation() / "a"
            folder.mkdir()
            (folder / "b.txt").write_text(self.text)

        return write()

    async def load(self, directory):
        async def read():
            self.text = (directory / "a/b.txt").read_text()

        return read()


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        (Note("x" * (9 << 20)), "step 2 with the item 'extra' in RAM: its handler writes 9"),
        (object(), "step 2 in RAM: NoEntryError"),
    ],
    ids=["large", "unknown"],
)
def test_an_item_that_ram_cannot_hold_gets_one_message_and_no_part_is_saved(tmp_path, item, cause):
    arguments = {"save_decision_policy": NEVER, **local(tmp_path)}
    with logs() as said, orbax_v1.Checkpointer(tmp_path / "store", **arguments) as checkpointer:
        assert checkpointer.save_checkpointables(1, {"state": {"at": 1}, "extra": Note("1")})
        for step in (2, 3):
            assert not checkpointer.save_checkpointables(step, {"state": {"at": 2}, "extra": item})
        loaded = checkpointer.load_checkpointables(None, {"state": None, "extra": Note("")})
        assert loaded == {"state": {"at": 1}, "extra": Note("1")}
    assert len(said) == 1 and cause in said[0] and s.stored_steps(tmp_path) == [1]


def test_handlers_and_items_in_the_old_style_with_a_state_that_is_donated(tmp_path):
    def manager():
        handlers = {"params": ocp.PyTreeCheckpointHandler(use_zarr3=True)}
        handlers["config"] = ocp.JsonCheckpointHandler("config.json")
        options = ocp.CheckpointManagerOptions(save_decision_policy=NEVER)
        return orbax_v0.CheckpointManager(
            tmp_path / "store", None, options, item_handlers=handlers, **local(tmp_path)
        )

    with manager() as opened:
        params, config = {"w": ROWS + 0}, {"rate": 1}
        casts = {"params": {"save_args": {"w": ocp.SaveArgs(dtype=np.dtype(jnp.bfloat16))}}}
        assert opened.save(1, {"params": params, "config": config}, casts)
        params["w"].delete()
        config["rate"] = 2
        restored = opened.restore(1, items={"params": {"w": 0}, "config": None})
        s.assert_same(dict(restored), {"params": {"w": ROWS}, "config": {"rate": 1}})
    assert json.loads((tmp_path / "store/1/params/_METADATA").read_text())["use_zarr3"]
    with manager() as opened:
        expected = {"params": {"w": ROWS.astype(jnp.bfloat16)}, "config": {"rate": 1}}
        s.assert_same(dict(opened.restore(1)), expected)


def test_a_state_whose_leaves_come_and_go_makes_nothing_grow(tmp_path):
    arguments = {"save_decision_policy": NEVER, **local(tmp_path)}
    with orbax_v1.Checkpointer(tmp_path / "store", **arguments) as checkpointer:
        for step in range(10):
            assert checkpointer.save_async(step, {f"at {step}": ROWS})
        tables = [table for table in gc.get_objects() if type(table) is dict]
        keys = {step: (f"state.at {step}", ROWS.shape) for step in range(10)}
        assert [n for n, key in keys.items() if any(key in table for table in tables)] == [8, 9]


def test_a_reader_leaves_ram_alone_and_bad_options_are_named(tmp_path):
    read_only = ocp.CheckpointManagerOptions(read_only=True)
    orbax_v0.CheckpointManager(tmp_path, options=read_only, **local(tmp_path)).close()
    orbax_v1.Checkpointer(tmp_path, local_directory=None).close()
    with pytest.raises(TypeError, match=r"local_options must be a .*LocalCheckpointOptions"):
        orbax_v1.Checkpointer(tmp_path / "store", local_directory=tmp_path, local_options={})
    assert not list(tmp_path.iterdir())


@either
def test_a_restart_that_only_closes_writes_nodes_without_leaves(tmp_path, kind):
    state = {"pool": Pool(), "layers": (Pool(), ROWS, Pool())}
    with crashing(kind(tmp_path)) as trainer:
        assert trainer.save(1, state=state)
    kind(tmp_path).manager.close()
    with ocp.StandardCheckpointer() as orbax:
        s.assert_same(orbax.restore(tmp_path / "store/1/state", state), state)


@either
@pytest.mark.parametrize("is_left_over", [False, True])
def test_no_other_user_can_read_the_items(tmp_path, kind, is_left_over):
    items = s.host(tmp_path) / "muster-items"
    for folder in (items.parent, *[items] * is_left_over):
        folder.mkdir()
        folder.chmod(0o755)
    with kind(tmp_path) as trainer:
        for step in (1, 2):
            trainer.train([step])
            assert list(items.rglob("*.json")) and items.stat().st_mode & 0o077 == 0
            shutil.rmtree(items)  # As a clean-up of /dev/shm may.
