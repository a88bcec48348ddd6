"""One process, with no distributed runtime."""

import gc
import os
import pathlib
import signal
import stat
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from etils import epath

from muster import checkpointing, testing
from muster.checkpointing import (
    CheckpointError,
    CheckpointManager,
)
from muster.checkpointing import CheckpointManagerOptions as Options
from muster.checkpointing import LocalCheckpointOptions as Local
from muster.checkpointing import PersistentCheckpointOptions as Persistent
from tests.checkpointing import scenario as s
from tests.checkpointing import seams
from tests.helpers import logs


@pytest.mark.parametrize("asynchronous", [True, False])
def test_getters_retention_and_close(tmp_path, asynchronous):
    with s.manager(tmp_path, every=4, asynchronous=asynchronous) as manager:
        assert manager.restore(s.state(0)) is None
        assert (manager.latest_step(), manager.all_steps()) == (None, [])
        for step in range(1, 8):
            assert manager.should_save(step)
            s.save(manager, [step])
            assert manager.latest_step() == step and not manager.should_save(step)
            assert not manager.save(step, s.state(step))
        assert manager.all_steps() == [4, 6, 7]
        s.check(manager, 7)
    assert s.stored_steps(tmp_path) == [4, 7]
    with s.manager(tmp_path) as manager:
        assert manager.all_steps() == [4, 6, 7]
        s.check(manager, 4, step=np.int64(4))
        with pytest.raises(CheckpointError, match=r"step 5. The steps on hand are \[4, 6, 7\]"):
            manager.restore(s.state(0), step=5)


def test_intervals_functions_and_force(tmp_path):
    options = Options(
        local=Local(save_interval_steps=3, max_to_keep=1),
        persistent=Persistent(should_save_fn=lambda step, latest: step - (latest or 0) >= 5),
    )
    with CheckpointManager(tmp_path / "local", tmp_path / "store", options=options) as manager:
        saved = []
        for step in range(1, 13):
            saved += [step] * manager.save(step, {"x": step})
            manager.wait_until_finished()
        assert saved == [3, 5, 6, 9, 10, 12]
        assert manager.save(12, {"x": 12}, force=True)
        assert not manager.save(12, {"x": 12}, force=True)
        assert manager.save(13, {"x": 13}, force=True)
        manager.wait_until_finished()
        assert s.stored_steps(tmp_path) == [5, 10, 12, 13]


def test_persistent_retention(tmp_path):
    s.train(tmp_path, range(1, 10), every=1, max_to_keep=2, keep_period=4, asynchronous=False)
    assert s.stored_steps(tmp_path) == [4, 8, 9]


def test_retention_spares_a_directory_that_only_looks_like_a_step(tmp_path):
    with s.manager(tmp_path, every=1, max_to_keep=1, asynchronous=False) as manager:
        (tmp_path / "store" / "20261225").mkdir()
        (tmp_path / "store" / "20261225" / "eval.json").touch()
        s.save(manager, [1, 2, 3])
    assert s.stored_steps(tmp_path) == [3, 20261225]


def test_of_two_saves_of_one_step_the_later_wins(tmp_path):
    s.train(tmp_path, [0])
    with s.crashing(tmp_path, hosts=[1]) as manager:
        s.check(manager, 0)
        assert manager.save(0, s.state(5), process_state=s.position(5), force=True)
    s.train(tmp_path, [1], hosts=[1])
    with s.crashing(tmp_path, hosts=[1]) as manager:
        s.check(manager, 0, salt=5, step=0)


@pytest.mark.compat
@pytest.mark.parametrize("staged", [False, True])
def test_the_state_may_be_donated_deleted_or_changed_right_after_save(tmp_path, staged):
    """`staged` is the path of accelerators, through pinned host memory."""
    bump = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1000, tree), donate_argnums=0)
    with seams.as_on("gpu" if staged else "cpu"), s.manager(tmp_path) as manager:
        assert seams.is_staged() == staged
        arrays = {k: v for k, v in s.state(0).items() if k != "step"} | {"big": jnp.zeros(1 << 21)}
        host, extra = np.zeros(3), {"list": []}
        for step in range(1, 6):
            arrays = bump(arrays)
            host[:] = step
            extra["list"].append(step)
            manager.save(step, (arrays, host), process_state=extra, custom_metadata=extra)
        target = jax.eval_shape(lambda: (arrays, host))
        jax.tree.map(lambda x: x.delete(), bump(arrays))
        host[:] = -1
        extra["list"].clear()
        for step in (5, 4):
            restored = manager.restore(target, step=step)
            np.testing.assert_array_equal(restored.state[0]["rows"], s.values(step, (24, 5)))
            assert (restored.state[0]["big"] == 1000 * step).all()
            assert restored.state[1].tolist() == [step] * 3
            assert (
                restored.process_state
                == restored.custom_metadata
                == {"list": [*range(1, step + 1)]}
            )


@pytest.mark.compat
def test_save_leaves_the_donated_buffer_reusable_and_restored_values_alias_nothing(tmp_path):
    bump = jax.jit(lambda x: x + 1, donate_argnums=0)
    with s.manager(tmp_path) as manager:
        x = bump(jnp.zeros(1 << 18))
        address = x.unsafe_buffer_pointer()
        manager.save(1, {"x": x, **s.state(1)})
        x = bump(x)
        assert x.unsafe_buffer_pointer() == address
        kept = manager.restore(s.state(0), partial=True).state
        donated = bump(manager.restore(s.state(0), partial=True).state["replicated"][0])
        s.save(manager, range(2, 8))
        s.assert_same(kept, s.state(1))
        assert all(
            (shard.data == s.values(1, (7,)) + 1).all() for shard in donated.addressable_shards
        )


def test_bad_steps_and_a_closed_manager(tmp_path):
    with s.manager(tmp_path) as manager:
        manager.save(jnp.int32(5), {"x": 5})
        for step, error, message in [
            (-1, ValueError, "at least 0"),
            (6.0, TypeError, "integer"),
            ("6", TypeError, "integer"),
            (True, TypeError, "integer"),
            (2**70, ValueError, "below"),
            (4, ValueError, "latest step is 5"),
        ]:
            with pytest.raises(error, match=message):
                manager.save(step, {"x": 0})
        assert manager.restore({"x": 0}).state == {"x": 5}
    manager.close()
    for call in (lambda: manager.save(6, {}), lambda: manager.restore({})):
        with pytest.raises(CheckpointError, match="closed"):
            call()
    assert manager.latest_step() == 5


def test_bad_leaves_name_their_path_and_lose_nothing(tmp_path):
    with s.manager(tmp_path) as manager:
        gone = jnp.ones(2)
        manager.save(1, {"a": [gone]})
        gone.delete()
        for state, extra, error, message in [
            ({"a": [gone]}, None, ValueError, r"a\.0: it has been donated"),
            ({"a": {"b": object()}}, None, TypeError, r"a\.b: it is a object"),
            ({"a": np.array([{}])}, None, TypeError, "a: arrays of dtype object"),
            ({"a": np.ma.array([1])}, None, TypeError, "MaskedArray"),
            ({"a": {"b": 1}, "a.b": 2}, None, ValueError, "Rename one"),
            ({}, {1, 2}, TypeError, "process_state must be a JSON value"),
            ({}, {"a": {1: 2}}, TypeError, "key 1"),
            ({}, bytes(17 << 20), ValueError, "limit of 16.0 MiB"),
        ]:
            with pytest.raises(error, match=message):
                manager.save(2, state, process_state=extra)
            assert manager.all_steps() == [1]
        assert manager.restore({"a": [np.zeros(2, np.float32)]}).state["a"][0].tolist() == [1, 1]
        assert manager.save(2, {}, process_state={"offset": np.int64(3)})
        assert manager.restore({}).process_state == {"offset": 3}


def test_a_target_that_does_not_match_gets_path_expected_and_found(tmp_path):
    saved = {"params": {"embed": jnp.ones((4, 2)), "key": jax.random.key(0)}, "name": "x"}
    with s.manager(tmp_path) as manager:
        manager.save(12, saved)
        for change, message in [
            (
                {"embed": jnp.ones((5, 2))},
                r"step 12: params.embed is float32\[4, 2\].*is float32\[5, 2\]",
            ),
            ({"embed": jnp.ones((4, 2), jnp.bfloat16)}, r"target is bfloat16\[4, 2\]"),
            ({"embed": 3}, "target is a Python int"),
            ({"embed": None}, "checkpoint has params.embed, but not the target"),
            ({"new": 1}, "target has params.new, but not the checkpoint"),
            ({"key": jax.random.key(0, impl="rbg")}, r"key<threefry2x32>\[\].*key<rbg>\[\]"),
        ]:
            with pytest.raises(ValueError, match=message):
                manager.restore(saved | {"params": saved["params"] | change})
        part = {"params": {"embed": saved["params"]["embed"]}}
        s.assert_same(manager.restore(part, partial=True).state, part)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Local(copies=0),
        lambda: Local(max_to_keep=1.5),
        lambda: Local(max_overhead=3),
        lambda: Local(max_overhead=0.1, save_interval_steps=5),
        lambda: Persistent(item_name="../x"),
        lambda: Persistent(step_name_format="%d"),
        lambda: Options(timeout=-1),
        lambda: Options(local={}),
    ],
)
def test_bad_options_are_refused(make):
    with pytest.raises((TypeError, ValueError), match=r"must|picks"):
        make()


def test_directories_as_users_type_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    name = "my run é [1] 100%"
    with CheckpointManager(f"{name}/local/", f"{name}/store/") as manager:
        manager.save(1, {"../../x": np.ones(2), "a/b": "text"})
    for spell in (pathlib.Path, epath.Path, "~/{}".format, lambda path: f"{tmp_path}//{path}/"):
        for local, tier in (("local", "local"), ("elsewhere", "persistent")):
            with CheckpointManager(spell(f"{name}/{local}"), spell(f"{name}/store")) as manager:
                restored = manager.restore({"../../x": np.zeros(2), "a/b": ""})
            assert restored.state["a/b"] == "text" and restored.sources[tier] == 16
    assert os.listdir(tmp_path) == [name]
    for local, store in [
        ("", None),
        ("gs://b/x", None),
        ("x", ""),
        ("x", pathlib.Path("gs://b/x")),
    ]:
        with pytest.raises(ValueError, match="directory must be a path"):
            CheckpointManager(local, store)


def test_an_unwritable_directory_is_reported_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match=r"local directory.*Not a directory"):
        CheckpointManager(tmp_path / "file" / "x")
    with pytest.raises(CheckpointError, match="file/x"):
        CheckpointManager(tmp_path / "local", tmp_path / "file" / "x")


def test_files_are_private_and_few_and_everything_stays_flat(tmp_path):
    def usage():
        gc.collect()
        files = [path for path in s.host(tmp_path).rglob("*") if path.is_file()]
        data = sum(path.stat().st_size for path in files if path.suffix == ".own")
        return len(files), data, psutil.Process().num_fds(), threading.active_count()

    state = {f"leaf{i}": np.full(100, i) for i in range(200)}
    seen = []
    for restart in range(4):
        with s.crashing(tmp_path) as manager:
            manager.restore(state)
            for step in range(30):
                manager.save(1 + 30 * restart + step, state)
        seen.append(usage())
    assert seen[0][:2] == seen[-1][:2] == (3 * 2 + 1, 3 * 200 * 832)
    assert seen[-1][2] <= seen[0][2] and seen[-1][3] <= seen[0][3] + 1
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in s.host(tmp_path).rglob("*")} == {
        0
    }


def test_a_second_live_manager_is_refused_and_a_dropped_one_lets_go(tmp_path):
    first = s.manager(tmp_path)
    s.save(first, [1])
    with pytest.raises(CheckpointError, match="in use by another live job"):
        s.manager(tmp_path)
    s.save(first, [2])
    del first
    s.recover(tmp_path, 2)


def test_a_job_whose_store_another_has_taken_over_stops_uploading(tmp_path):
    first = s.manager(tmp_path)
    s.save(first, [1])
    with s.manager(tmp_path, hosts=[1]) as second:
        s.save(second, [2])
    with pytest.raises(CheckpointError, match="Another job has started saving"):
        first.close()
    assert s.stored_steps(tmp_path) == [2]


def test_another_runs_files_are_reported_and_removed_only_on_request(tmp_path):
    s.train(tmp_path, [1], store=tmp_path / "old")
    (old,) = s.host(tmp_path).glob("muster-run-*")
    (old / "notes.txt").write_text("mine")
    with logs() as messages, s.manager(tmp_path) as manager:
        assert manager.restore(s.state(0)) is None
    assert any(str(old) in m and "KiB of another run" in m for m in messages)
    assert sum("copies=2, but the job has 1 host" in m for m in messages) == 1
    assert list(old.glob("slot-*"))
    options = Options(local=Local(remove_other_runs=True))
    CheckpointManager(s.host(tmp_path), tmp_path / "store", options=options).close()
    assert os.listdir(old) == ["notes.txt"]


def test_saving_goes_on_after_the_directory_is_wiped_or_cut_under_it(tmp_path):
    with s.manager(tmp_path) as manager:
        s.save(manager, range(1, 5))
        manager.wait_until_finished()
        for path in s.host(tmp_path).rglob("*.own"):
            os.truncate(path, 0)
        s.save(manager, range(5, 9))
        manager.wait_until_finished()
        testing.wipe_host(s.host(tmp_path))
        s.save(manager, range(9, 12))
        s.check(manager, 11)


def test_sigterm_in_a_single_process_forces_a_save(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    options = Options(local=Local(save_interval_steps=100))
    with CheckpointManager(tmp_path / "local", tmp_path / "store", options=options) as manager:
        for step in range(1, 10):
            saved = manager.save(step, {"x": step})
            if step == 3:
                os.kill(os.getpid(), signal.SIGTERM)
            if manager.reached_preemption(step):
                break
        manager.wait_until_finished()
        assert (step, saved, s.stored_steps(tmp_path)) == (4, True, [4])
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.compat
def test_phases_reach_the_manager_monitoring_and_the_profiler(tmp_path):
    events = []

    def listener(event, duration, **details):
        events.append((event.removeprefix("/muster/checkpointing/"), details.get("step")))

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        with jax.profiler.trace(tmp_path / "trace"), s.manager(tmp_path) as manager:
            manager.save(7, np.ones(1024, np.uint8), force=True)
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert [name for name, step in events if step == 7] == list(seams.PHASES)
    (stats,) = manager.save_stats()
    assert isinstance(stats, checkpointing.SaveStats) and tuple(stats.seconds) == seams.PHASES
    assert stats.bytes == {"snapshot": 1024, "copy": 0, "upload": 1024}
    (trace,) = tmp_path.rglob("*.xplane.pb")
    assert b"muster.snapshot" in trace.read_bytes() and b"muster.checksum" in trace.read_bytes()


def test_a_spare_job_is_invited_only_once_training_has_moved_on(tmp_path):
    s.train(tmp_path, [1])
    with s.manager(tmp_path) as manager, seams.before_inviting_a_spare(invite := mock.Mock()):
        assert not manager.save(1, s.state(1)) and not invite.called
        assert manager.save(2, s.state(2)) and invite.called
