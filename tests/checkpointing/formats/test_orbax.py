"""Orbax opens what Muster wrote, and the other way round."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

from muster import testing
from muster.checkpointing import CheckpointError
from tests.checkpointing import scenario as s

pytestmark = pytest.mark.compat


def rich_state(step):
    arrays = {"half": jnp.full((2, 3), step, jnp.bfloat16), "int4": jnp.array([-3, 5], jnp.int4)}
    host = {"numpy": np.arange(3.0), "text": "é", "a/b": "slash", "rate": 0.5, "flag": True}
    empty = {"none": None, "dict": {}, "list": []}
    optimizer = optax.adam(1.0).init({"w": jnp.ones(2)})
    return (
        s.state(step)
        | arrays
        | host
        | empty
        | {"key": jax.random.key(step), "optimizer": optimizer}
    )


def orbax_restore(target):
    restore_args = ocp.checkpoint_utils.construct_restore_args(target)
    return ocp.args.PyTreeRestore(target, restore_args=restore_args)


def test_orbax_alone_opens_a_persistent_step(tmp_path):
    with s.manager(tmp_path) as manager:
        manager.save(3, rich_state(3), custom_metadata={"note": "x"}, process_state=1)
    with ocp.CheckpointManager(tmp_path / "store") as orbax:
        assert orbax.all_steps() == [3] and orbax.metadata(3).custom_metadata == {"note": "x"}
        restored = orbax.restore(3, args=ocp.args.Composite(state=orbax_restore(rich_state(0))))
        s.assert_same(restored.state, rich_state(3))
    with ocp.StandardCheckpointer() as checkpointer:
        without_target = checkpointer.restore(tmp_path / "store" / "3" / "state")
    s.assert_same(without_target["rows"], s.state(3)["rows"])
    assert without_target["key"] == jax.random.key(3)


@testing.multiprocess(processes=4)
def test_orbax_opens_what_four_processes_wrote_and_muster_goes_on_from_it(tmp_path):
    s.train(tmp_path, [4], 2, every=4)
    with ocp.CheckpointManager(tmp_path / "store") as orbax:
        args = ocp.args.Composite(state=ocp.args.StandardRestore(s.state(0)))
        s.assert_same(orbax.restore(4, args=args).state, s.state(4))
        orbax.save(9, args=ocp.args.Composite(state=ocp.args.StandardSave(s.state(9))))
    with s.manager(tmp_path) as manager:
        s.assert_same(manager.restore(s.state(0, 2)).state, s.state(9, 2))


@pytest.mark.parametrize(
    ("item", "handler", "padding"),
    [
        ("state", {}, None),
        ("default", {"use_zarr3": True}, 8),
        ("items", {"use_ocdbt": False}, 3),
        ("anything", {"use_ocdbt": False, "use_zarr3": True}, None),
    ],
)
def test_muster_opens_what_orbax_wrote(tmp_path, item, handler, padding):
    options = ocp.CheckpointManagerOptions(step_format_fixed_length=padding)
    handlers = {item: ocp.PyTreeCheckpointHandler(**handler)}
    with ocp.CheckpointManager(
        tmp_path / "store", options=options, item_handlers=handlers
    ) as orbax:
        for step in (10, 20):
            args = ocp.args.Composite(**{item: ocp.args.PyTreeSave(rich_state(step))})
            orbax.save(step, args=args, custom_metadata={"step": step})
    (tmp_path / "store" / "30.orbax-checkpoint-tmp-1").mkdir()
    with s.manager(tmp_path) as manager:
        restored = manager.restore(rich_state(0))
        s.assert_same(restored.state, rich_state(20))
        assert (restored.custom_metadata, restored.process_state) == ({"step": 20}, None)
        abstract = {"rows": jax.ShapeDtypeStruct((24, 5), np.float32)}
        s.assert_same(
            manager.restore(abstract, step=10, partial=True).state, {"rows": s.state(10)["rows"]}
        )
        manager.save(11, rich_state(11))
    with s.manager(tmp_path, hosts=[5]) as manager:
        assert manager.all_steps() == [10, 11]  # The rollback has abandoned Orbax's step 20.
        manager.save(20, rich_state(77))
    with s.manager(tmp_path, hosts=[6]) as manager:
        s.assert_same(manager.restore(rich_state(0)).state, rich_state(77))
    assert s.stored_steps(tmp_path) == [10, 11, 20]
    with ocp.CheckpointManager(tmp_path / "store", options=options) as orbax:
        args = orbax_restore(rich_state(0))
        if item == "default":  # This is Orbax's name for a lone item, which takes no Composite.
            restored = orbax.restore(20, args=args)
        else:
            restored = orbax.restore(20, args=ocp.args.Composite(**{item: args}))[item]
        s.assert_same(restored, rich_state(77))


def test_checkpoints_that_are_not_recognised_raise(tmp_path):
    name_format = ocp.step.standard_name_format(step_prefix="step", step_format_fixed_length=4)
    s.train(tmp_path, [0], step_name_format=name_format)
    assert (tmp_path / "store" / "step_0000").is_dir()
    with pytest.raises(CheckpointError, match=r"step_0000 is a checkpoint.*step_name_format"):
        s.manager(tmp_path)
    (tmp_path / "store" / "step_0007" / "weights").mkdir(parents=True)
    with (
        s.crashing(tmp_path, step_name_format=name_format) as manager,
        pytest.raises(
            CheckpointError, match="step_0007 is not a checkpoint that Muster recognises"
        ),
    ):
        manager.restore(s.state(0))


def test_an_array_without_a_name(tmp_path):
    state = {"": jnp.arange(2.0), "x": jnp.ones(2)}
    with s.manager(tmp_path) as manager:
        manager.save(0, state)
    with s.manager(tmp_path, hosts=[1]) as manager, ocp.StandardCheckpointer() as orbax:
        s.assert_same(manager.restore(state).state, state)
        s.assert_same(orbax.restore(tmp_path / "store" / "0" / "state", state), state)


def test_a_step_copied_into_a_new_directory_starts_a_new_run(tmp_path):
    s.train(tmp_path, [2, 3], every=2)
    shutil.copytree(tmp_path / "store" / "2", tmp_path / "new" / "2")
    s.recover(tmp_path, 2, store=tmp_path / "new")
