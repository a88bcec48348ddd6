"""What accelerators need: bounded memory on both sides, loops that never block, JAX's settings."""

import contextlib
import functools
import os
import signal
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

from muster import barrier, checkpointing, runtime, testing
from muster.checkpointing import CheckpointManagerOptions as Options
from muster.checkpointing import LocalCheckpointOptions as Local
from tests.checkpointing import scenario as s
from tests.checkpointing import seams
from tests.checkpointing.seams import as_on

pytestmark = pytest.mark.compat
LEAF = 4 << 12


def leaves(step, count=12):
    return [jnp.asarray(s.values(step + leaf, (LEAF // 4,))) for leaf in range(count)]


def live_bytes(kind="device"):
    arrays = [x for x in jax.live_arrays() if x.sharding.memory_kind == kind and x.nbytes >= LEAF]
    arrays = [x for x in arrays if len(x.devices()) == 1]  # Other tests may have left sharded ones.
    return sum({x.unsafe_buffer_pointer(): x.nbytes for x in arrays}.values())


def test_donation_frees_the_target_wave_by_wave_also_through_a_fall_back(tmp_path):
    with s.manager(tmp_path, store=False, asynchronous=False) as manager:
        for step in (1, 2):
            manager.save(step, leaves(step))
        newest = sorted(s.host(tmp_path).rglob("*.own"))[1]
        newest.write_bytes(newest.read_bytes()[:-4] + bytes(4))
        before, target, waves = live_bytes(), leaves(0), []

        with (
            seams.small_restore_waves(3 * LEAF),
            seams.before_each_restore_wave(lambda n: waves.append((n, live_bytes() - before))),
        ):
            restored = manager.restore(target, donate=True)
    assert [host for host, _ in waves] == [3 * LEAF] * 8
    assert max(device for _, device in waves) == 12 * LEAF
    assert all(leaf.is_deleted() for leaf in target) and restored.sources["local"] == 12 * LEAF
    s.assert_same(restored.state, leaves(1))


def test_donation_spares_what_is_kept_and_a_target_that_gets_nothing(tmp_path):
    tied = jnp.zeros(2)
    with s.manager(tmp_path) as manager:
        assert manager.restore([tied], donate=True) is None
        manager.save(1, {"a": jnp.ones(2), "b": jnp.ones(2)})
        with pytest.raises(ValueError, match="but the target is"):
            manager.restore({"a": tied, "b": jnp.ones(3)}, donate=True)
    target = {"a": tied, "b": (other := jnp.zeros(2)), "new": tied}
    state = checkpointing.load(tmp_path / "store", target, donate=True, keep_missing=True).state
    assert [state[name].sum() for name in target] == [2, 2, 0] and other.is_deleted()


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_a_save_beyond_the_bound_goes_in_waves(tmp_path, platform):
    bump = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1000, tree), donate_argnums=0)
    peaks = []

    @contextlib.contextmanager
    def watched(in_flight):
        peaks.append((in_flight()[0], live_bytes("pinned_host")))
        yield

    def initial(step):
        return [*leaves(step), jnp.asarray(s.values(step, (LEAF + 1,)))]

    options, state = Options(local=Local(staging_bytes=4 * LEAF)), initial(0)
    before = live_bytes("pinned_host")
    with (
        as_on(platform),
        seams.around_deliveries(watched),
        checkpointing.CheckpointManager(tmp_path, options=options) as manager,
    ):
        for step in (1, 2, 3):
            manager.save(step, state := bump(state))
        state = bump(state)
        for step in (3, 2):
            s.assert_same(manager.restore(state, step=step).state, initial(step))
    assert max(moving for moving, _ in peaks) == 4 * LEAF + 4  # The large one, by itself.
    assert max(pinned for _, pinned in peaks) - before == 4 * LEAF * (platform == "gpu")


def test_a_thread_that_outlives_an_interrupted_save_cannot_touch_the_next(tmp_path):
    stuck, go, done = (threading.Event() for _ in range(3))

    @contextlib.contextmanager
    def interrupted(_):
        if threading.current_thread() is threading.main_thread():
            assert stuck.wait(60)
            raise KeyboardInterrupt
        stuck.set()
        assert go.wait(60)
        yield
        done.set()

    @contextlib.contextmanager
    def then_the_straggler(in_flight):
        yield
        if in_flight()[1]:
            go.set()
            assert done.wait(60)

    with (
        as_on("tpu"),
        seams.on_cores(4),
        s.manager(tmp_path, store=False) as manager,
    ):
        with (
            seams.around_deliveries(interrupted),
            pytest.raises(KeyboardInterrupt),
        ):
            manager.save(1, leaves(1))
        with seams.around_deliveries(then_the_straggler):
            manager.save(2, leaves(50))
        s.assert_same(manager.restore(leaves(0)).state, leaves(50))
    assert done.is_set()


@functools.partial(jax.jit, donate_argnums=0)
def slow_step(state):
    return jax.lax.fori_loop(0, 40, lambda _, x: jnp.tanh(x @ x), state)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_the_pacer_sees_the_devices_time_in_a_loop_that_never_blocks(tmp_path, platform):
    state, ready = jnp.ones((256, 256)), []
    options = Options(local=Local(max_overhead=0.5))
    with (
        as_on(platform),
        checkpointing.CheckpointManager(tmp_path, options=options) as manager,
        seams.before_staging(manager, lambda: ready.append(state.is_ready())),
    ):
        for step in range(12):
            manager.save(step, state := slow_step(state))
    # The step is over before the save's clock starts, so it counts for the step, not the save.
    assert len(ready) >= 3 and all(ready)
    assert all("device" in stats.seconds for stats in manager.save_stats())


def test_without_a_pacer_a_staged_save_leaves_the_wait_for_the_step_to_the_background(tmp_path):
    with (
        as_on("gpu"),
        seams.before_waiting_for_the_step(await_step := mock.Mock()),
        s.manager(tmp_path, store=False) as manager,
    ):
        manager.save(0, slow_step(jnp.ones((256, 256))))
    assert not await_step.called
    assert list(manager.save_stats()[0].seconds)[:4] == ["wait", "snapshot", "device", "checksum"]


def never_block(root):
    """Saves by the clock under a watchdog, until a SIGTERM."""
    rows = s.state(0)["rows"]
    step_once = jax.jit(
        lambda rows, x: (rows + 1000 + (x.sum() + rows.min() > 1e30), slow_step(x)),
        donate_argnums=0,
    )
    local = Local(max_overhead=0.2)
    persistent = checkpointing.PersistentCheckpointOptions(save_interval_seconds=0.5)
    options, x, sent = (
        Options(local=local, persistent=persistent),
        np.ones((128, 128), np.float32),
        False,
    )
    with (
        as_on("gpu"),
        barrier.watchdog(60),
        checkpointing.CheckpointManager(s.host(root), root / "store", options=options) as manager,
    ):
        for step in range(1, 16000):
            rows, x = step_once(rows, x)
            manager.save(step, rows)
            if manager.reached_preemption(step):
                break
            if jax.process_index() and not sent and len(s.stored_steps(root)) >= 2:
                sent = os.kill(os.getpid(), signal.SIGTERM) is None
    assert manager.latest_step() == step < 15999
    return step


def test_the_clock_the_watchdog_and_a_preemption_in_a_loop_that_never_blocks(tmp_path):
    with testing.reuse_processes():  # JAX takes only one notice in a job's life.
        first, second = testing.run(never_block, tmp_path)
    steps = s.stored_steps(tmp_path)
    assert first == second == steps[-1] and len(steps) >= 3
    for step in steps:
        found = checkpointing.load(tmp_path / "store", step=step).state["value"]
        np.testing.assert_array_equal(found, s.values(step, (24, 5)))


def under_a_transfer_guard(root, platform):
    state = s.state(1) | {"key": jax.random.key(1), "ref": jax.new_ref(jnp.ones(2))}
    loss, devices = jnp.float32(0.5), jax.local_devices()
    jax.config.update("jax_transfer_guard", "disallow_explicit")
    try:
        runtime.wait_for_devices_ready(60)
        runtime.strip_sharding(
            runtime.device_put_sharded([np.ones(2)] * len(devices), devices, "x")
        )
        barrier.all_gather([loss, state["key"]])
        with as_on(platform), s.manager(root, reject_nan=True) as manager:
            manager.save(1, state, metrics={"loss": loss}, process_state=loss)
            found = [manager.restore(state), None]
        found[1] = checkpointing.load(root / "store", state)
    finally:
        jax.config.update("jax_transfer_guard", "allow")
    for restored in found:
        s.assert_same(restored.state | {"ref": 0}, state | {"ref": 0})


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_everything_works_under_a_transfer_guard(tmp_path, platform):
    testing.run(under_a_transfer_guard, tmp_path, platform)


def keep_layouts(root):
    rows = s.state(1)["rows"]
    custom = Format(Layout((1, 0)), rows.sharding)
    with s.manager(root) as manager:
        manager.save(1, [rows, rows])
        for target in (
            jax.device_put(rows, custom),
            jax.ShapeDtypeStruct(rows.shape, rows.dtype, sharding=custom),
        ):
            restored = manager.restore([target, s.state(0)["rows"]], donate=True).state
            assert [x.format.layout.major_to_minor for x in restored] == [(1, 0), (0, 1)]
            s.assert_same(restored, [rows, rows])


def test_a_targets_layout_is_kept(tmp_path):
    keep_layouts(tmp_path / "alone")
    testing.run(keep_layouts, tmp_path)
