"""Metrics, Orbax's preservation policies, `best_step` and `delete`."""

import datetime
import json
import random
import shutil
import time

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import checkpoint_managers as policies

from muster import checkpointing, testing
from muster.checkpointing import CheckpointError, PersistentCheckpointOptions
from tests.checkpointing import scenario as s
from tests.checkpointing.seams import store_that
from tests.checkpointing.test_format import FIXTURES
from tests.helpers import MUSTER, command, logs


def lowest_loss(n, **options):
    return policies.BestN(get_metric_fn=lambda m: m["loss"], reverse=True, n=n, **options)


def best_two_on_a_slow_store(root):
    losses, answers = [5, 4, 6, 1, 7, np.nan, 2, 8, 9, 3, 9, 9], []
    settings = {"every": 1, "preservation_policy": lowest_loss(2)}
    for steps in (range(5), range(5, 12)):
        with store_that(lambda _: time.sleep(0.01)), s.manager(root, **settings) as manager:
            assert manager.best_step() == (3 if steps[0] else None)
            for step in steps:
                # Process 0's count. Its array is gone before the background reads it.
                loss = jnp.float32(losses[step] - 50 * step * jax.process_index())
                manager.save(step, s.state(step), metrics={"loss": loss, "epoch": np.int8(1)})
                loss.delete()
                answers.append(manager.best_step())
    assert answers == [0, 1, 1] + [3] * 9
    assert (manager.all_steps(), s.stored_steps(root)) == ([3, 6, 10, 11], [3, 6, 11])
    with s.manager(root, **settings) as manager:
        restored = manager.restore(s.state(0), step=manager.best_step())
    s.assert_same(restored.state, s.state(3))
    assert restored.metrics == {"loss": 1, "epoch": 1}


@pytest.mark.compat
def test_the_best_steps_are_kept_as_those_very_steps_and_orbax_reads_their_metrics(tmp_path):
    testing.run(best_two_on_a_slow_store, tmp_path)
    options = ocp.CheckpointManagerOptions(best_fn=lambda m: m["loss"], best_mode="min")
    with ocp.CheckpointManager(tmp_path / "store", options=options) as orbax:
        assert (orbax.best_step(), orbax.metadata(6).metrics) == (3, {"loss": 2, "epoch": 1})
    with ocp.v1.training.Checkpointer(tmp_path / "store") as orbax:
        assert [found.metrics["loss"] for found in orbax.checkpoints] == [1, 2, 9]
    assert "epoch=1 loss=2\n" in command(*MUSTER, "ls", tmp_path / "store").stdout.replace(
        " \n", "\n"
    )
    (run,) = json.loads(command(*MUSTER, "ls", s.host(tmp_path), "--json").stdout)
    assert run["steps"][-1]["metrics"] == {"loss": 9, "epoch": 1}


@pytest.mark.compat
@pytest.mark.parametrize("seed", range(6))
def test_a_policy_keeps_what_it_keeps_under_orbax_and_the_newest_step(tmp_path, seed):
    rng, state = random.Random(seed), {"w": np.ones(1)}
    choices = [
        lowest_loss(rng.randint(1, 3), keep_checkpoints_without_metrics=bool(seed % 2)),
        policies.EveryNSteps(4, max_to_keep=2),
        policies.CustomSteps([1, 5]),
        policies.EveryNStepsClosest(5),
        policies.EveryNSeconds(3600),
    ]
    policy = policies.AnyPreservationPolicy([*rng.sample(choices, 2), policies.LatestN(1)])
    metrics = [{"loss": rng.random()} if rng.random() < 0.8 else None for _ in range(9)]
    options = ocp.CheckpointManagerOptions(
        preservation_policy=policy, best_fn=lambda m: m["loss"], enable_async_checkpointing=False
    )
    with ocp.CheckpointManager(tmp_path / "orbax", options=options) as orbax:
        for step in range(9):
            orbax.save(step, args=ocp.args.StandardSave(state), metrics=metrics[step])
            if step == 3:  # Muster takes over what Orbax has begun.
                shutil.copytree(tmp_path / "orbax", tmp_path / "store")
    for steps in (range(4, 7), range(7, 9)):
        with s.manager(
            tmp_path,
            every=1,
            asynchronous=False,
            preservation_policy=policy,
            delete_orbax_steps=True,
        ) as manager:
            for step in steps:
                manager.save(step, state, metrics=metrics[step])
    assert s.stored_steps(tmp_path) == sorted(orbax.all_steps())


def test_a_policy_by_age_knows_the_age_of_steps_of_format_1(tmp_path):
    shutil.copytree(FIXTURES / "format-1" / "store", tmp_path / "store")
    for step, days, kept in ((3, 36500, [2, 3]), (4, 1e-12, [4])):
        policy = policies.LatestDuration(datetime.timedelta(days))
        with s.manager(tmp_path, preservation_policy=policy) as manager:
            s.save(manager, [step])
        assert s.stored_steps(tmp_path) == kept


def test_a_best_step_whose_upload_a_crash_cut_short_is_made_up(tmp_path):
    def unplugged(path):
        if "bundle" in path:
            raise OSError("unplugged")

    settings = {"every": 1, "preservation_policy": lowest_loss(1)}
    with store_that(unplugged), pytest.raises(s.Crash), s.manager(tmp_path, **settings) as manager:
        for step, loss in ((1, 0.1), (2, 0.2)):
            manager.save(step, s.state(step), metrics={"loss": loss})
        manager.best_step()
        raise s.Crash
    with s.manager(tmp_path, **settings) as manager:
        assert manager.best_step() == 1
    assert s.stored_steps(tmp_path) == [1, 2]


def test_mistakes_with_metrics_are_explained_and_delete_nothing(tmp_path):
    with (
        logs() as messages,
        s.manager(tmp_path, every=2, preservation_policy=lowest_loss(1)) as manager,
    ):
        for step in range(5):
            manager.save(step, {}, metrics={"lsos": 1})
        for metrics, error, text in [
            (0.5, TypeError, "metrics must be a dict"),
            ({"loss": jnp.ones(2)}, TypeError, "metrics must be a JSON value"),
            ({"text": "x" * 20_000}, ValueError, "limit of 16.0 KiB"),
        ]:
            with pytest.raises(error, match=text):
                manager.save(5, {}, metrics=metrics)
    assert s.stored_steps(tmp_path) == [0, 2, 4]
    assert sum("Step 1 has metrics, but is not due" in text for text in messages) == 1
    assert "Could not delete an old step: KeyError: 'loss'" in messages
    with s.manager(tmp_path) as manager, pytest.raises(ValueError, match="BestN"):
        manager.best_step()
    with pytest.raises(ValueError, match="picks the steps to keep"):
        PersistentCheckpointOptions(preservation_policy=lowest_loss(1), max_to_keep=1)
    with pytest.raises(TypeError, match="must be one of Orbax's"):
        PersistentCheckpointOptions(preservation_policy=policies.LatestN)


@testing.multiprocess(processes=2)
@pytest.mark.parametrize("store", [True, False])
def test_delete_removes_a_step_from_every_tier_and_no_stale_host_brings_it_back(tmp_path, store):
    with s.crashing(tmp_path, store=store, every=2, keep=3) as manager:
        s.save(manager, [1, 2, 3, 4], 2)
        manager.wait_until_finished()
        s.once(shutil.copytree, s.host(tmp_path, 1), s.host(tmp_path, 5))
        manager.delete(np.int32(4))
        assert (manager.all_steps(), manager.latest_step()) == ([2, 3], 3)
        with pytest.raises(CheckpointError, match=r"step 4. The steps on hand are \[2, 3\]"):
            manager.delete(4)
        with pytest.raises(CheckpointError, match="different steps"):
            manager.delete(2 + jax.process_index())
    assert len(list(s.host(tmp_path).rglob("slot-*.json"))) == 2
    assert not store or s.stored_steps(tmp_path) == [2]
    with s.crashing(tmp_path, store=store, hosts=[0, 5], keep=3) as manager:
        s.check(manager, 3, 2)
        s.save(manager, [4], 2, salt=7)
        manager.delete(2)
    s.recover(tmp_path, 4, 2, salt=7, store=store, hosts=[5, 1])
    with s.manager(tmp_path, store=store, hosts=[0, 5]) as manager:
        for step in (3, 4):
            manager.delete(step)
        assert manager.restore(s.state(0)) is None
        s.save(manager, [0])
    assert not store or s.stored_steps(tmp_path) == [0]


def test_delete_after_a_rollback_abandons_nothing_else(tmp_path):
    s.train(tmp_path, [1, 2, 3, 4], every=1, asynchronous=False)
    with s.crashing(tmp_path) as manager:
        s.check(manager, 1, step=1)
        manager.delete(4)
        assert manager.latest_step() == 1
    s.recover(tmp_path, 3)


def test_a_replaced_job_deletes_nothing(tmp_path):
    s.train(tmp_path, [0])
    with s.crashing(tmp_path) as old:
        s.train(tmp_path, [1], hosts=[1], every=1)
        with pytest.raises(CheckpointError, match="Another job has started saving"):
            old.delete(0)
    assert s.stored_steps(tmp_path) == [0, 1]


def test_delete_from_a_new_host_abandons_no_step_that_it_cannot_see(tmp_path):
    s.train(tmp_path, [5, 10, 13], every=5, asynchronous=False)
    with s.manager(tmp_path, hosts=[1]) as manager:
        manager.delete(5)
    assert s.stored_steps(tmp_path) == [10]
    s.recover(tmp_path, 13)


@testing.multiprocess(processes=2)
def test_a_forced_save_adds_metrics_to_a_step_in_any_tier(tmp_path):
    policy = lowest_loss(1, keep_checkpoints_without_metrics=False)
    with s.manager(tmp_path, preservation_policy=policy) as manager:
        for step, loss in ((1, 0.5), (2, 0.1), (3, 0.9)):
            s.save(manager, [step])
            metrics = None if jax.process_index() else {"loss": loss}
            assert manager.save(step, s.state(step), metrics=metrics, force=True)
        assert manager.best_step() == 2
        manager.wait_until_finished()
        assert s.stored_steps(tmp_path) == [2, 3]
        assert checkpointing.load(tmp_path / "store", step=2).metrics == {"loss": 0.1}
        assert manager.save(3, s.state(3), metrics={"loss": 0}, force=True)
        assert manager.best_step() == 3
    assert s.stored_steps(tmp_path) == [3]


def test_steps_that_stand_in_for_skipped_uploads_do_not_pile_up_beside_the_best(tmp_path):
    settings = {"every": 10, "preservation_policy": lowest_loss(2)}
    with store_that(lambda _: time.sleep(0.03)), s.manager(tmp_path, **settings) as manager:
        for step in range(1, 151):
            metrics = None if step % 10 else {"loss": abs(step - 24)}
            manager.save(step, {"step": step}, metrics=metrics)
            time.sleep(0.005)
    assert s.stored_steps(tmp_path) == [20, 30, 150]
