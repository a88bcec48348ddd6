"""The persistent steps that a user means to keep: milestones, and those of a rollback."""

import contextlib
import json
import os
import shutil
import threading
import time

import orbax.checkpoint as ocp
import pytest

from muster import barrier, checkpointing, testing
from muster.checkpointing import CheckpointError
from tests.checkpointing import scenario as s
from tests.checkpointing import seams
from tests.checkpointing.seams import is_down, store_that
from tests.helpers import logs


def slots(root):
    return len(list(s.host(root).rglob("*.own")))


def quick_steps_on_a_slow_store(root):
    settings = {"every": 5, "keep_period": 20, "max_to_keep": 2}
    with store_that(lambda _: time.sleep(0.02)), s.manager(root, **settings) as manager:
        for step in range(101):
            s.save(manager, [step])
            assert slots(root) <= 4
    stored = s.stored_values(root / "store")
    assert all(int(name) == value for name, value in stored.items())
    assert set(range(0, 101, 20)) <= set(stored.values()) and len(stored) <= 7


def test_every_milestone_is_uploaded_as_that_very_step(tmp_path):
    quick_steps_on_a_slow_store(tmp_path / "one")
    testing.run(quick_steps_on_a_slow_store, tmp_path / "two")


@testing.multiprocess(processes=2)
def test_a_milestone_outlasts_an_outage_of_the_store(tmp_path):
    with s.manager(tmp_path, every=2, keep_period=10) as manager:
        with store_that(is_down):
            s.save(manager, range(10, 19))
            with pytest.raises(CheckpointError, match="upload step 10"):
                manager.wait_until_finished()
        barrier.wait()
        assert slots(tmp_path) <= 4
        s.save(manager, [19])
    assert s.stored_steps(tmp_path) == [10, 19]
    s.recover(tmp_path, 19)


@testing.multiprocess(processes=2)
def test_forced_steps_wait_for_a_store_that_is_down_for_a_moment(tmp_path):
    def is_down_at_first(path):
        if time.monotonic() < mended:
            is_down(path)

    mended = time.monotonic() + 1
    with store_that(is_down_at_first), s.manager(tmp_path) as manager:
        for step in range(1, 10):
            manager.save(step, s.state(step), force=step in (2, 4))
            assert slots(tmp_path) <= 5
    assert {2, 4, 9} <= set(s.stored_values(tmp_path / "store").values())


@testing.multiprocess(processes=2)
@pytest.mark.parametrize("restarts", [False, True])
def test_a_long_outage_raises_and_drops_no_milestone(tmp_path, restarts):
    settings = {"every": 5, "keep_period": 5, "timeout": 12}
    manager = s.manager(tmp_path, **settings)
    with store_that(is_down):
        s.save(manager, range(5, 13))
        with pytest.raises(CheckpointError, match=r"steps \[5, 10\] must reach the store"):
            s.save(manager, [13])
        assert slots(tmp_path) <= 5
        if restarts:
            with pytest.raises(CheckpointError, match="the store is down"):
                manager.close()
    barrier.wait()
    with s.manager(tmp_path, **settings) if restarts else manager as manager:
        s.save(manager, [13])
    assert s.stored_steps(tmp_path) == [5, 10, 13]


def test_a_milestone_that_can_never_be_uploaded_makes_a_save_raise(tmp_path):
    with s.manager(tmp_path) as manager:
        (tmp_path / "store" / "2").mkdir()
        (tmp_path / "store" / "2" / "eval.json").touch()
        manager.save(2, s.state(2), force=True)
        with pytest.raises(CheckpointError, match=r"Cannot upload step 2.*Move it away"):
            s.save(manager, range(3, 10_000))


def test_a_milestone_that_can_never_be_uploaded_holds_up_no_later_step(tmp_path):
    with s.crashing(tmp_path, every=2, keep_period=10) as manager:
        (tmp_path / "store" / "10").mkdir()
        (tmp_path / "store" / "10" / "eval.json").touch()
        s.save(manager, [10])
        with pytest.raises(CheckpointError, match="Move it away"):
            manager.wait_until_finished()
        s.save(manager, [11])
    assert s.stored_values(tmp_path / "store") == {"11": 11}


@testing.multiprocess(processes=2)
@pytest.mark.parametrize("why", ["due", "milestone", "forced", "forced later"])
@pytest.mark.parametrize("restores", [True, False])
def test_an_upload_that_a_crash_cut_short_is_made_up(tmp_path, why, restores):
    over = threading.Event()
    settings = {"due": {"every": 10}, "milestone": {"every": 10, "keep_period": 10}}.get(why, {})

    def hangs(_):
        assert over.wait(60)
        raise OSError("killed")

    with (
        contextlib.suppress(s.Crash),
        store_that(hangs),
        s.manager(tmp_path, **settings) as manager,
    ):
        for force in {"forced": [True], "forced later": [False, True]}.get(why, [False]):
            manager.save(10, s.state(10), process_state=s.position(10), force=force)
        s.save(manager, range(11, 16))
        seams.wait_for_the_local_save(manager)
        barrier.wait()
        threading.Timer(0.05, over.set).start()
        raise s.Crash
    barrier.wait()
    assert s.stored_steps(tmp_path) == []
    with s.crashing(tmp_path, **settings) as manager:
        if restores:
            s.check(manager, 15)
        s.save(manager, range(16, 20))
    assert s.stored_steps(tmp_path) == [10]
    s.recover(tmp_path, 10, hosts=["a", "b"])


def test_a_step_that_retention_has_deleted_is_not_made_up_at_a_live_jobs_expense(tmp_path):
    with s.manager(tmp_path, max_to_keep=1) as manager:
        manager.save(3, s.state(3), force=True)
    with s.manager(tmp_path, hosts=[1], every=10, max_to_keep=1) as trainer:
        s.save(trainer, [10])
        trainer.wait_until_finished()
        with s.manager(tmp_path, max_to_keep=1) as evaluator:
            s.check(evaluator, 10)
        s.save(trainer, [20, 21])
    assert s.stored_steps(tmp_path) == [21]


def test_a_made_up_upload_brings_back_no_step_that_a_rollback_abandons(tmp_path):
    settings = {"keep": 5, "every": 100, "keep_period": 100}
    with s.manager(tmp_path, **settings) as manager:
        s.save(manager, range(100, 105))
    shutil.rmtree(tmp_path / "store" / "100")
    with s.manager(tmp_path, **settings) as manager:
        s.check(manager, 100, step=100)
        for step in range(101, 105):
            manager.wait_until_finished()
            s.save(manager, [step], salt=1000)
            assert manager.latest_step() == step
    assert sorted(s.stored_values(tmp_path / "store").values()) == [100, 104, 1104]


def test_a_rollback_warns_once_and_keeps_what_it_abandons(tmp_path):
    settings = {"every": 2, "max_to_keep": 3, "asynchronous": False}
    with s.manager(tmp_path, **settings) as manager:
        s.save(manager, [2, 4, 5])
    with logs() as messages:
        with s.manager(tmp_path, **settings) as manager:
            s.check(manager, 2, step=2)
            s.save(manager, [3, 4], salt=100)
        with s.manager(tmp_path, **settings) as manager:
            with pytest.raises(CheckpointError, match=r"abandoned it.*muster export"):
                manager.restore(s.state(0), step=5)
            s.check(manager, 4, salt=100)
            s.save(manager, [6, 8, 10], salt=100)
            assert manager.all_steps() == [6, 8, 10]
    assert [m for m in messages if "abandons" in m] == [m for m in messages if "[4, 5]" in m]
    assert sum("abandons" in message for message in messages) == 1
    assert sorted(s.stored_values(tmp_path / "store").values()) == [4, 5, 106, 108, 110]
    (aside,) = (tmp_path / "store").glob("muster-abandoned/*/4")
    with ocp.CheckpointManager(aside.parent) as orbax:
        assert orbax.all_steps() == [4]


def opened(root, store="store", remove=False, **persistent):
    options = checkpointing.CheckpointManagerOptions(
        local=checkpointing.LocalCheckpointOptions(remove_other_runs=remove),
        persistent=checkpointing.PersistentCheckpointOptions(**persistent),
    )
    return checkpointing.CheckpointManager(s.host(root), root / store, options=options)


@testing.multiprocess(processes=2)
@pytest.mark.parametrize("left", ["nothing", "a mount point", "an empty run"])
def test_a_missing_store_raises_beside_local_steps_of_that_path(tmp_path, left):
    s.train(tmp_path, [1, 2, 3], every=2)
    s.once(shutil.rmtree, tmp_path / "store")
    s.once(testing.wipe_host, s.host(tmp_path, 0))
    if left == "a mount point":
        s.once((tmp_path / "store").mkdir)
    if left == "an empty run":
        s.manager(tmp_path, hosts=["a", "b"]).close()
    with pytest.raises(CheckpointError, match=r"no longer there(.|\n)*recreate=True(.|\n)*afresh"):
        opened(tmp_path, remove=True)
    assert (tmp_path / "store").exists() == (left != "nothing")
    with opened(tmp_path, "new path") as manager:
        assert manager.restore(s.state(0)) is None
    with opened(tmp_path, remove=True, recreate=True) as manager:
        s.check(manager, 3)
        s.save(manager, [4])
        manager.wait_until_finished()
        assert 4 in manager.all_steps() and s.stored_steps(tmp_path)
    s.recover(tmp_path, 4, hosts=["c", "d"])


def test_a_store_that_has_lost_only_its_record_goes_on_with_the_local_steps(tmp_path):
    s.train(tmp_path, [2, 3], every=2)
    (tmp_path / "store" / "muster-run.json").unlink()
    with opened(tmp_path, remove=True) as manager:
        s.check(manager, 3)


@pytest.mark.compat
@pytest.mark.parametrize("written", ["the directory", "the metadata", "everything else"])
def test_an_unfinished_orbax_step_on_a_mounted_bucket_blocks_nothing(tmp_path, written):
    in_place = ocp.path.atomicity.CommitFileTemporaryPath
    options = ocp.CheckpointManagerOptions(temporary_path_class=in_place)
    arrays = {"rows": s.state(1)["rows"]}
    with ocp.CheckpointManager(tmp_path / "store", options=options) as orbax:
        for step in (1, 2):
            orbax.save(step, args=ocp.args.StandardSave(arrays))
    step = tmp_path / "store" / "2"
    metadata = json.loads((step / "_CHECKPOINT_METADATA").read_text())
    (step / "commit_success.txt").unlink()
    if written != "everything else":
        shutil.rmtree(step)
        step.mkdir()
    if written != "the directory":
        unfinished = metadata | {"commit_timestamp_nsecs": None}
        (step / "_CHECKPOINT_METADATA").write_text(json.dumps(unfinished))
    with s.manager(tmp_path) as manager:
        assert manager.restore(arrays).step == 1
        s.save(manager, [2])
    s.recover(tmp_path, 2, hosts=["empty"])
    assert len(list(tmp_path.glob("store/muster-abandoned/*/2"))) == 1


def test_colons_in_a_persistent_path_work_and_a_backslash_is_explained(tmp_path):
    s.train(tmp_path, [1, 2], store=tmp_path / "a::b", every=1, max_to_keep=1, asynchronous=False)
    s.recover(tmp_path, 2, store=tmp_path / "a::b", hosts=["empty"])
    for name in ("a\\b", "a.__lock", "\udcff"):
        with pytest.raises(ValueError, match=r"in its path, which tensorstore.*Rename it"):
            s.manager(tmp_path, store=tmp_path / name)
    assert sorted(os.listdir(tmp_path)) == ["a::b", "host-0", "host-empty"]
