"""Muster's own manager takes over a directory that Orbax has been keeping."""

import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import v1

from muster import checkpointing
from tests.checkpointing import scenario as s
from tests.helpers import logs


def tree(step):
    return {"w": np.full(3, step), "step": step, "none": None}


def test_retention_spares_orbaxs_steps_until_asked_and_the_old_script_reads_on(tmp_path):
    options = ocp.CheckpointManagerOptions(max_to_keep=2, best_fn=lambda m: m["score"])
    with ocp.CheckpointManager(tmp_path / "store", options=options) as orbax:
        for step, score in enumerate([9, 1, 5]):
            orbax.save(step, args=ocp.args.StandardSave(tree(step)), metrics={"score": score})
    with logs() as said, s.manager(tmp_path, every=1, max_to_keep=1) as manager:
        assert manager.restore(tree(0)).step == 2
        for step in (3, 4):
            manager.save(step, tree(step), force=True)
        manager.wait_until_finished()
        assert manager.all_steps() == [0, 2, 3, 4]
    assert said[0] == (
        f"{tmp_path / 'store'} holds 2 step(s) that Orbax wrote: 0, 2. Their state is in "
        "'default'. Retention keeps them all, unless you pass delete_orbax_steps=True."
    )
    assert s.stored_steps(tmp_path) == [0, 2, 4]
    with ocp.CheckpointManager(tmp_path / "store", options=options) as orbax:
        assert (orbax.best_step(), orbax.latest_step()) == (0, 4)
        s.assert_same(orbax.restore(4, args=ocp.args.StandardRestore(tree(0))), tree(4))

    with s.manager(tmp_path, max_to_keep=2, delete_orbax_steps=True) as manager:
        manager.save(5, tree(5))
    with s.manager(tmp_path, max_to_keep=2) as manager:  # Only Muster's steps show the layout now.
        manager.save(6, tree(6))
    assert s.stored_steps(tmp_path) == [5, 6]
    with ocp.CheckpointManager(tmp_path / "store") as orbax:
        s.assert_same(orbax.restore(6), tree(6))


def test_a_v1_script_reads_on(tmp_path):
    with v1.training.Checkpointer(tmp_path / "store") as orbax:
        orbax.save_checkpointables(0, {"items": tree(0)})
    with s.manager(tmp_path) as manager:
        manager.save(1, tree(1))
    with v1.training.Checkpointer(tmp_path / "store") as orbax:
        s.assert_same(orbax.load_checkpointables(None, {"items": tree(0)})["items"], tree(1))


def test_several_trees_stay_several_items(tmp_path):
    def state(step):
        return {"params": s.state(step), "opt": tree(step)}

    with ocp.CheckpointManager(tmp_path / "store") as orbax:
        items = {name: ocp.args.StandardSave(own) for name, own in state(0).items()}
        orbax.save(0, args=ocp.args.Composite(**items, data=ocp.args.JsonSave({})))
    with logs() as said:
        for step in (1, 2):  # Each on a new host, which restores from the store.
            with s.manager(tmp_path, hosts=[step]) as manager:
                s.assert_same(manager.restore(state(-1)).state, state(step - 1))
                manager.save(step, state(step))
    assert "is in 'opt', 'params'. Muster neither restores nor saves 'data'." in said[0]
    s.assert_same(checkpointing.load(tmp_path / "store", state(-1)).state, state(2))
    with ocp.CheckpointManager(tmp_path / "store") as orbax:
        targets = {name: ocp.args.StandardRestore(own) for name, own in state(-1).items()}
        s.assert_same(dict(orbax.restore(2, args=ocp.args.Composite(**targets))), state(2))

    with logs() as said, s.manager(tmp_path) as manager:
        manager.save(3, state(3) | {"step": 3})
    assert any("saved as the one item 'state'" in line for line in said)
    assert checkpointing.load(tmp_path / "store").state["step"] == 3


@pytest.mark.parametrize("name", ["state", "model"])
def test_a_new_directory_gets_the_item_name(tmp_path, name):
    with logs() as said, s.manager(tmp_path, copies=1, item_name=name) as manager:
        manager.save(0, tree(0))
    assert (tmp_path / "store" / "0" / name).is_dir() and not said
