"""Which steps count, after rollbacks, deletions, damage and changes to Orbax's directory."""

import errno
import os
import shutil
import threading
from unittest import mock

import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
import xxhash

from muster import testing
from muster.checkpointing import CheckpointError, PersistentCheckpointOptions
from tests.checkpointing import scenario as s
from tests.checkpointing.adapters.both import (
    V0,
    V1,
    broken_slot_files,
    crashing,
    either,
    either_ranked,
)
from tests.helpers import ROOT, logs


def crash_after(kind, root, steps, **settings):
    with crashing(kind(root, **settings)) as trainer:
        trainer.train(steps)


@pytest.mark.compat
@either
def test_a_restart_resumes_from_ram_and_a_close_gives_that_step_to_orbax(tmp_path, kind):
    crash_after(kind, tmp_path, range(4, 8))
    assert s.stored_steps(tmp_path) == [4]
    with logs() as said, kind(tmp_path) as trainer:
        assert trainer.steps() == [4, 6, 7]
        trainer.check(6, ask=6)
        trainer.check(7)
        assert not trainer.save(7, salt=100)
    assert not said and [path.name for path in sorted(trainer.store.iterdir())] == ["4", "7"]
    with kind(tmp_path, plain=True) as orbax:
        orbax.check(7)
    shutil.rmtree(trainer.store / "7")  # RAM must not bring it back.
    with logs() as said, kind(tmp_path) as trainer:
        assert trainer.steps() == [4] and not said


@either
def test_going_back_drops_the_later_steps_in_ram_but_only_looking_does_not(tmp_path, kind):
    with crashing(kind(tmp_path)) as trainer:
        trainer.train(range(4, 8))
        trainer.wait()
        trainer.check(4, ask=4)
        assert trainer.steps() == [4, 6, 7]
    with crashing(kind(tmp_path, save_interval_steps=2)) as trainer:
        trainer.check(4, ask=4)
        assert not trainer.manager.should_save(5) and not trainer.save(5)
    with crashing(kind(tmp_path)) as trainer:
        assert trainer.steps() == [4]
        trainer.train([5])
        trainer.check(4, ask=4)
        assert trainer.manager.should_save(5) and trainer.save(5, salt=100)
    with crashing(kind(tmp_path)) as trainer:
        trainer.check(5, salt=100)


@either
def test_deleted_steps_stay_deleted_and_superseded_ones_do_not_return(tmp_path, kind):
    with crashing(kind(tmp_path)) as trainer:
        trainer.train(range(4, 10))
        trainer.wait()
        assert trainer.steps() == [4, 8, 9]
        for step in (8, 9):
            trainer.manager.delete(step)
        assert trainer.steps() == [4]
    with crashing(kind(tmp_path)) as trainer:
        assert trainer.steps() == [4]


@either_ranked
def test_a_second_save_adds_its_metrics_and_a_forced_one_replaces_the_step(tmp_path, kind):
    with crashing(kind(tmp_path)) as trainer:
        trainer.train([1])
        assert trainer.save(1, 100, force=True, custom_metadata={"a": 1}, metrics={"loss": 2})
        assert trainer.steps() == [1]
        trainer.train([2])
        for metrics in ({"loss": 3}, {"loss": 9, "late": 4}):
            assert not trainer.save(2, 100, metrics=metrics)
        assert trainer.notes(2)[1] == {"loss": 3, "late": 4}
    assert s.stored_steps(tmp_path) == [1]
    kind(tmp_path).manager.close()
    with kind(tmp_path, plain=True) as orbax:
        orbax.check(1, salt=100, ask=1)
        orbax.check(2)
        assert orbax.notes(1) == ({"a": 1}, {"loss": 2})
        assert orbax.notes(2)[1] == {"loss": 3, "late": 4}


@either
def test_a_rollback_moves_orbaxs_later_steps_out_of_its_sight(tmp_path, kind):
    with logs() as said, crashing(kind(tmp_path)) as trainer:
        trainer.train([4, 8, 9])
        trainer.check(4, ask=4)
        assert trainer.save(6, force=True)  # To Orbax, that adds a step and abandons none.
        trainer.check(4, ask=4)
        assert trainer.manager.should_save(5)
        trainer.train([5], salt=100)
        assert trainer.steps() == [4, 5]
    assert "from step 4, so the steps [6, 8] have been moved" in said[-1]
    with kind(tmp_path) as trainer:
        trainer.check(5, salt=100)
    with kind(tmp_path, plain=True) as orbax:
        assert orbax.steps() == [4, 5]
    (moved,) = trainer.store.glob("muster-abandoned/*/8")
    with ocp.StandardCheckpointer() as reader:
        s.assert_same(reader.restore(moved / "state", s.state(0)), s.state(8))


@either
def test_going_back_over_orbaxs_latest_step_alone_replaces_it(tmp_path, kind):
    with kind(tmp_path) as trainer:
        trainer.train([4, 8])
        trainer.check(4, ask=4)
        trainer.train([8], salt=100)
    with kind(tmp_path, plain=True) as orbax:
        orbax.check(8, salt=100)


@pytest.mark.parametrize(("kind", "name", "step"), [(V0, "v0", 2), (V1, "v1", 5)])
def test_the_steps_in_ram_of_an_earlier_release_still_count(tmp_path, kind, name, step):
    """A release of format 2 saved these with `Trainer`: v0 1 and 2, and v1 4 and 5."""
    shutil.copytree(ROOT / "tests/checkpointing/fixtures/adapters-format-2" / name, tmp_path / "a")
    root = (tmp_path / "a").resolve()
    run = xxhash.xxh3_64_hexdigest(os.fsencode(root / "store"))
    s.host(root).mkdir()
    (root / "ram").rename(s.host(root) / f"muster-run-{run}")
    (root / "store").mkdir(exist_ok=True)
    os.utime(root / "store", ns=(10**18, 10**18))  # As it was when those steps were saved.
    with crashing(kind(root)) as trainer:
        trainer.check(step)
        trainer.train([step + 1])
    with kind(root) as trainer:
        trainer.check(step, ask=step)
        trainer.check(step + 1)


@either
def test_a_look_at_an_old_step_abandons_nothing_if_the_run_then_goes_on(tmp_path, kind):
    with crashing(kind(tmp_path, max_to_keep=4)) as trainer:
        trainer.train(range(4, 8))
        trainer.check(4, ask=4)
        trainer.check(5, ask=5)
        trainer.train([9])
        assert trainer.steps() == [4, 5, 6, 7, 9]
    with crashing(kind(tmp_path, max_to_keep=4)) as trainer:
        trainer.check(7, ask=7)


@either
def test_deleting_orbaxs_latest_step_costs_no_later_one(tmp_path, kind):
    with crashing(kind(tmp_path)) as trainer:
        trainer.train([0, 4, 5])
        trainer.wait()
        trainer.manager.delete(4)
    with crashing(kind(tmp_path)) as trainer:
        assert trainer.steps() == [0, 5]
        trainer.manager.delete(0)
    with kind(tmp_path) as trainer:
        trainer.check(5)
    assert [path.name for path in trainer.store.iterdir()] == ["5"]


def test_overwrite_replaces_a_step_in_ram(tmp_path):
    with crashing(V1(tmp_path)) as trainer:
        trainer.train([1, 2])
        assert trainer.save(2, salt=100, overwrite=True)
        with pytest.raises(ValueError, match="only a whole step"):
            trainer.manager.delete(2, checkpointable_name="note")
    with crashing(V1(tmp_path)) as trainer:
        assert trainer.steps() == [1, 2]
        trainer.check(2, salt=100)


def emptied(root):
    for path in (root / "store").iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def configured_again(root):
    emptied(root)
    (root / "store" / "config.json").write_text("{}")


def trained_again(root):
    shutil.rmtree(root / "store")
    with V0(root, plain=True) as orbax:
        orbax.train([4], salt=100)


@pytest.mark.parametrize(
    ("steps", "change", "left"),
    [
        ([1, 2], emptied, []),
        ([1, 2], configured_again, []),
        ([4, 5], configured_again, []),
        ([0, 4, 5], lambda root: shutil.rmtree(root / "store" / "4"), [0]),
        ([4, 5], trained_again, [4]),
    ],
)
def test_steps_in_ram_do_not_outlive_a_change_to_the_directory(tmp_path, steps, change, left):
    with crashing(V0(tmp_path)) as trainer:
        for step in steps:
            trainer.train([step])
            trainer.wait()
    change(tmp_path)
    with logs() as said, V0(tmp_path) as trainer:
        assert trainer.steps() == left
    assert f"Ignoring step {steps[-1]} in RAM" in said[0] and s.stored_steps(tmp_path) == left
    with crashing(V0(tmp_path)) as trainer:
        trainer.train([steps[-1]], salt=200)
    with crashing(V0(tmp_path)) as trainer:
        assert trainer.steps() == [*left, steps[-1]]
        trainer.check(steps[-1], salt=200)


@pytest.mark.parametrize(("kind", "steps"), [(V0, [1, 2]), (V1, [4, 5])])
@pytest.mark.parametrize("mount", ["data", "data/store"])
def test_a_restart_without_its_directory_raises_and_costs_no_step(tmp_path, kind, steps, mount):
    crash_after(kind, tmp_path, steps, store="data/store")
    (tmp_path / mount).rename(tmp_path / "data/away" if "/" in mount else tmp_path / "away")
    for _ in range(2):  # The first start makes an empty directory.
        with pytest.raises(CheckpointError, match=f"Step {steps[-1]} is in RAM, but .* no trace"):
            kind(tmp_path, store="data/store")
    shutil.rmtree(tmp_path / mount)
    next(tmp_path.rglob("away")).rename(tmp_path / mount)
    with crashing(kind(tmp_path, store="data/store")) as trainer:
        trainer.check(steps[-1])


def test_a_directory_that_was_moved_elsewhere_is_not_taken_for_a_deleted_one(tmp_path):
    crash_after(V0, tmp_path, [4, 5])
    (tmp_path / "archive").mkdir()
    (tmp_path / "store").rename(tmp_path / "archive/run")
    with pytest.raises(CheckpointError, match=r"Step 5 is in RAM, but .* no trace"):
        V0(tmp_path)
    (tmp_path / "archive/run").replace(tmp_path / "store")
    with crashing(V0(tmp_path)) as trainer:
        trainer.check(5)


def test_a_deleted_run_is_never_resumed(tmp_path):
    """The new directory may get the inode of the old one, and only that proves the deletion."""
    crash_after(V0, tmp_path, [1, 2])
    shutil.rmtree(tmp_path / "store")
    try:
        trainer = V0(tmp_path)
    except CheckpointError as error:
        assert "To start afresh, run `muster clean" in str(error)
        shutil.rmtree(s.host(tmp_path))
        trainer = V0(tmp_path)
    with trainer:
        assert trainer.steps() == []


def test_a_job_whose_only_steps_are_damaged_does_not_start_over(tmp_path):
    crash_after(V1, tmp_path, [1])
    testing.damage_file(s.host(tmp_path), step=1)
    for _ in range(2):
        with pytest.raises(CheckpointError, match=r"cannot be recovered, and .* has none"):
            V1(tmp_path)


def test_recreate_goes_on_from_ram_without_the_directory(tmp_path):
    crash_after(V0, tmp_path, [4, 5])
    (tmp_path / "store").rename(tmp_path / "away")
    with V0(tmp_path, more={"persistent": PersistentCheckpointOptions(recreate=True)}) as trainer:
        trainer.check(5)
    assert s.stored_steps(tmp_path)[-1] == 5
    with pytest.raises(ValueError, match=r"persistent\.max_to_keep=1, but Orbax's own options"):
        V0(tmp_path, more={"persistent": PersistentCheckpointOptions(max_to_keep=1)})


def test_a_reload_sees_a_rollback(tmp_path):
    crash_after(V0, tmp_path, [4, 5])
    with V0(tmp_path) as trainer:
        trainer.manager.reload()
        assert trainer.steps() == [4, 5]
        shutil.rmtree(tmp_path / "store" / "4")
        trainer.manager.reload()
        assert trainer.steps() == []


def test_two_experiments_take_turns_at_one_local_directory(tmp_path):
    crash_after(V0, tmp_path, [1, 2])
    with logs() as said, crashing(V0(tmp_path, store="other")) as other:
        assert other.steps() == [] and "of another run" in said[0]
        other.train([1, 2, 3], salt=100)
    unclosed = V0(tmp_path)
    with crashing(V0(tmp_path)) as trainer:  # Orbax allows this, so the new one takes over.
        trainer.check(2)
        assert unclosed.steps() == []


def refuse():
    raise OSError(errno.EIO, "the store is down")


@pytest.mark.parametrize(("kind", "later"), [(V0, []), (V1, [5, 6, 7])])
def test_a_step_that_orbax_failed_to_write_is_raised_and_written_by_a_restart(
    tmp_path, kind, later
):
    with (
        mock.patch.object(kind, "before_commit", staticmethod(refuse)),
        pytest.raises(OSError, match="the store is down"),
        kind(tmp_path, max_to_keep=1) as trainer,
    ):
        trainer.train([3, 4, *later])
    assert s.stored_steps(tmp_path) == []
    with crashing(kind(tmp_path, max_to_keep=1)) as trainer:
        trainer.check(max([4, *later]))
        trainer.train([9])
    assert s.stored_steps(tmp_path) == [4]
    with kind(tmp_path) as trainer:
        trainer.check(9)
        trainer.check(4, ask=4)


def test_a_close_in_an_except_block_raises_its_failure(tmp_path):
    with mock.patch.object(V0, "before_commit", staticmethod(refuse)):
        trainer = V0(tmp_path)
    trainer.train([1])
    with pytest.raises(OSError, match="the store is down"):
        try:
            raise s.Crash
        except s.Crash:
            trainer.manager.close()


def test_a_due_step_that_ram_has_lost_too_is_made_up_for(tmp_path):
    with (
        mock.patch.object(V0, "before_commit", staticmethod(refuse)),
        pytest.raises(OSError, match="the store is down"),
        V0(tmp_path) as trainer,
    ):
        trainer.train([4, 5])
    testing.damage_file(s.host(tmp_path), step=4)
    with logs() as said, crashing(V0(tmp_path)) as trainer:
        trainer.check(5)
        trainer.train([6, 7])
    assert any("did not finish step 4" in line for line in said)
    assert s.stored_steps(tmp_path) == [6]


def test_a_step_that_is_deleted_is_not_taken_for_one_that_orbax_did_not_finish(tmp_path):
    may_commit = threading.Event()
    with (
        mock.patch.object(V0, "before_commit", staticmethod(lambda: may_commit.wait(60))),
        crashing(V0(tmp_path, max_to_keep=1)) as trainer,
    ):
        trainer.train([4, 5])
        may_commit.set()
        trainer.wait()
        trainer.manager.delete(4)
    V0(tmp_path, max_to_keep=1).manager.close()
    assert s.stored_steps(tmp_path) == [5]


def test_a_cancelled_step_does_not_return_from_ram(tmp_path):
    with crashing(V1(tmp_path)) as trainer:
        trainer.train([3, 4])
        trainer.manager.cancel(4)
        assert 4 not in trainer.steps()
    with V1(tmp_path) as trainer:
        assert 4 not in trainer.steps()


def test_a_damaged_step_is_passed_over_with_all_its_items(tmp_path):
    with V1(tmp_path) as trainer:
        trainer.train([4])
    crash_after(V1, tmp_path, [5, 6])
    for step in (6, 5):
        testing.damage_file(s.host(tmp_path), step=step)
        with logs() as said, crashing(V1(tmp_path)) as trainer:
            assert trainer.steps()[-1] == step - 1
            trainer.check(step - 1)
    assert any("cannot be recovered" in line for line in said)
    crash_after(V1, tmp_path, [5])
    with crashing(V1(tmp_path)) as trainer:
        trainer.check(5)


def test_a_failed_save_is_raised_once_the_last_good_step_is_persistent(tmp_path):
    trainer = V0(tmp_path, max_to_keep=1)
    trainer.train([1])
    trainer.wait()
    with broken_slot_files():
        trainer.train([2])
        with pytest.raises(CheckpointError, match="Cannot save step 2"):
            trainer.manager.close()
    with V0(tmp_path, plain=True) as orbax:
        orbax.check(1)


def test_a_step_that_retention_drops_at_once_is_kept_by_a_close(tmp_path):
    keep = ocp.checkpoint_managers.EveryNSteps(4)
    with V1(tmp_path, keep=keep) as trainer:
        trainer.train([4, 5])
        assert trainer.save(6, force=True)
    with V1(tmp_path, plain=True) as orbax:
        assert orbax.steps() == [4, 6]
        orbax.check(6)


def test_a_late_save_of_an_earlier_step_leaves_ram_as_it_is(tmp_path):
    with crashing(V0(tmp_path)) as trainer:
        trainer.train([4, 5])
        assert trainer.save(2, force=True)
        trainer.wait()
        trainer.train([6])
    with crashing(V0(tmp_path)) as trainer:
        assert trainer.steps() == [2, 4, 5, 6]
        trainer.check(5, ask=jnp.array(5))
