"""A second save of the latest step, and a save after a look at an earlier one."""

import os
import time
from unittest import mock

import fsspec
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from muster import checkpointing, testing
from muster.checkpointing import CheckpointError, load, orbax_v0
from tests.checkpointing import scenario as s
from tests.checkpointing.seams import store_that


@testing.multiprocess(processes=2)
@pytest.mark.parametrize("parity", [None, 2])
@pytest.mark.parametrize("first", ["local", "uploading", "stored", "of an earlier job"])
def test_a_forced_save_replaces_the_latest_step_in_every_tier(tmp_path, first, parity):
    settings = {"every": 1000 if first == "local" else 5, "parity": parity}
    extras = {"custom_metadata": {"kind": "raw"}, "metrics": {"loss": 2}}
    manager = s.manager(tmp_path, **settings)
    with store_that(lambda _: time.sleep(0.02)):
        manager.save(5, s.state(5), process_state=s.position(55), **extras)
        if first == "stored":
            manager.wait_until_finished()
        if first == "of an earlier job":
            manager.close()
            manager = s.manager(tmp_path, **settings)
        assert manager.save(5, s.state(55), custom_metadata={"kind": "averaged"}, force=True)
        assert s.check(manager, 5, salt=50).custom_metadata == {"kind": "averaged"}
        manager.close()
    for hosts in ([0, 1], [0, "new"], ["a", "b"]):
        restored = s.recover(tmp_path, 5, salt=50, hosts=hosts, **settings)
        assert (restored.custom_metadata, restored.metrics) == ({"kind": "averaged"}, None)
    assert s.stored_values(tmp_path / "store")["5"] == 55


def test_a_forced_save_replaces_a_step_in_a_bucket_and_a_failed_one_loses_nothing(tmp_path, bucket):
    def fails(path):
        if "bundle" in path:
            raise OSError("unplugged")

    manager = s.manager(tmp_path, store=bucket, every=5)
    s.save(manager, [5])
    manager.wait_until_finished()
    with store_that(fails), pytest.raises(CheckpointError, match="unplugged"), manager:
        manager.save(5, s.state(55), process_state=s.position(55), force=True)
    s.recover(tmp_path, 5, store=bucket, hosts=["new"])
    with s.manager(tmp_path, store=bucket) as manager:
        s.check(manager, 5, salt=50)
    s.recover(tmp_path, 5, salt=50, store=bucket, hosts=["new"])


def test_a_step_is_in_the_store_at_every_instant_of_its_replacement(tmp_path):
    rename, seen = os.rename, []

    def look_after(*paths):
        rename(*paths)
        seen.append(load(tmp_path / "store").state["step"])

    with s.manager(tmp_path, every=1, asynchronous=False) as manager:
        s.save(manager, [1, 5])
        with mock.patch("os.rename", look_after):
            manager.save(5, s.state(55), force=True)
    assert set(seen) == {5, 55} and seen == sorted(seen)


def test_neither_replaced_saves_nor_the_notes_of_ended_jobs_pile_up(tmp_path):
    for step in range(5):
        with s.manager(tmp_path, every=1, max_to_keep=2, asynchronous=False) as manager:
            manager.save(step, {"step": step})
            manager.save(step, {"step": step + 100}, force=True)
    assert sorted(s.stored_values(tmp_path / "store").values()) == [3, 4, 103, 104]
    assert len(list(tmp_path.glob("store/muster-*ed/*"))) == 2
    assert len(list(tmp_path.glob("store/muster-notes/closed/*"))) == 1


def test_a_forced_save_of_the_same_state_uploads_nothing_again(tmp_path):
    with s.manager(tmp_path, every=1) as manager:
        s.save(manager, [1])
        manager.wait_until_finished()
        with store_that(pytest.fail):
            assert not manager.save(1, s.state(1), force=True)
            manager.wait_until_finished()


@testing.multiprocess(processes=2)
@pytest.mark.parametrize("every", [1, 1000])
@pytest.mark.parametrize("force", [False, True])
def test_the_metrics_of_a_second_call_are_kept(tmp_path, every, force):
    with store_that(lambda _: time.sleep(0.01)), s.manager(tmp_path, every=every) as manager:
        manager.save(1, s.state(1), process_state=s.position(1), metrics={"loss": 3})
        late = None if jax.process_index() else {"loss": 3, "accuracy": 0.5}
        manager.save(1, s.state(1), metrics=late, force=force)
    for hosts in ([0, 1], ["a", "b"]):
        assert s.recover(tmp_path, 1, hosts=hosts).metrics == {"loss": 3, "accuracy": 0.5}


@testing.multiprocess(processes=2)
@pytest.mark.parametrize("restarts", [False, True])
def test_a_save_past_the_newest_step_abandons_nothing(tmp_path, restarts):
    manager = s.manager(tmp_path, every=1000)
    for step in (1000, 2000, 3000):
        s.save(manager, [step])
        manager.wait_until_finished()
    if restarts:
        manager.close()
        manager = s.manager(tmp_path, every=1000)
    with manager:
        s.check(manager, 1000, step=1000)
        s.save(manager, [3001])
        assert manager.all_steps() == [1000, 2000, 3000, 3001]
    with s.manager(tmp_path, hosts=["a", "b"]) as manager:
        for step in (2000, 3000, 3001):
            s.check(manager, step, step=step)


def roll_back(root, store):
    options = checkpointing.CheckpointManagerOptions(enable_async_checkpointing=False)
    with checkpointing.CheckpointManager(root / "local", store, options=options) as manager:
        for step in (1000, 2000, 3000):
            manager.save(step, {"w": np.full(2, step)}, force=True)
        manager.restore(step=1000)
        manager.save(1100, {"w": np.full(2, 1100)})
    assert load(store).step == 1100


@pytest.mark.compat
def test_orbax_never_takes_an_abandoned_step_for_the_latest(tmp_path):
    roll_back(tmp_path, store := tmp_path / "store")
    with ocp.CheckpointManager(store) as orbax:
        assert orbax.all_steps() == [1000, 1100]
    with orbax_v0.CheckpointManager(store, local_directory=tmp_path / "front") as adapter:
        assert adapter.latest_step() == 1100
    assert len(list(store.glob("muster-abandoned/*/[23]000/commit_success.txt"))) == 2


def test_a_bucket_shows_no_abandoned_step_either(tmp_path, bucket):
    roll_back(tmp_path, bucket)
    files = fsspec.filesystem(bucket.partition(":")[0], use_listings_cache=False).find(bucket)
    steps = [name.split("/")[-4:-1] for name in files if name.endswith("/_CHECKPOINT_METADATA")]
    shown = {int(path[-1]): path[0] != "muster-abandoned" for path in steps}
    assert shown == {1000: True, 1100: True, 2000: False, 3000: False}
