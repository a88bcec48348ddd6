"""Saves share the pieces that have not changed."""

import contextlib
import gc
import os
import random
import shutil
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from muster import barrier, testing
from muster.checkpointing import CheckpointError
from tests.checkpointing import scenario as s
from tests.checkpointing import seams
from tests.checkpointing.seams import flip_in_slots
from tests.helpers import logs, until

BASE, ADAPTER = 1 << 18, 1 << 10  # Elements on each process.


def sharded(values):
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("x",)), PartitionSpec("x"))
    return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)


def model(step, base=None):
    """Large leaves that never change, between small ones that always do."""
    count = jax.process_count()
    base = base or [sharded(s.values(-leaf, (BASE * count,))) for leaf in range(4)]
    return [(w, sharded(s.values(step + i, (ADAPTER * count,)))) for i, w in enumerate(base)]


SHARE = 4 * 4 * (BASE + ADAPTER)


def in_use(root):
    return sum(path.stat().st_blocks * 512 for path in s.host(root).rglob("slot-*.[oc]*"))


def findings(*directories):
    run = seams.open_run(*directories)
    found = [f for entry in run.catalog.live for f in run.verify(entry, lambda _: None)]
    return run.problems + found


def flip(root, suffix, position=100_000):
    with open(next(s.host(root).rglob(f"slot-0-0.{suffix}")), "r+b") as file:
        (byte,) = os.pread(file.fileno(), 1, position)
        os.pwrite(file.fileno(), bytes([byte ^ 1]), position)


@testing.multiprocess(processes=4)
@pytest.mark.parametrize("parity", [None, 4])
@pytest.mark.parametrize("same_objects", [True, False])
def test_frozen_leaves_are_neither_sent_nor_held_again(tmp_path, same_objects, parity):
    base = [w for w, _ in model(0)] if same_objects else None
    factor = 4 / 3 if parity else 2
    for steps in (range(1, 6), range(6, 9)):
        with s.crashing(tmp_path, parity=parity, every=4) as manager:
            for step in steps:
                manager.save(step, model(step, base))
                assert in_use(tmp_path) <= 1.1 * factor * SHARE
            manager.wait_until_finished()
            first, *later = (stats.bytes for stats in manager.save_stats())
            assert all(0 < counts["copy"] <= 0.02 * SHARE for counts in later)
            read = 16 * ADAPTER if same_objects else SHARE
            assert [counts["snapshot"] for counts in later] == [read] * len(later)
            # After a restart the copies are checked where they lie, but parity is made again.
            expected = 16 * ADAPTER if steps[0] > 1 and not parity else SHARE
            assert first["copy"] == pytest.approx(expected, abs=1000)
    assert s.once(findings, *(s.host(tmp_path, n) for n in range(4))) == "[]"
    # Each save after a loss makes the step safe again.
    for step, victim in ((8, 1), (10, 2), (12, 1)):
        s.once(testing.wipe_host, s.host(tmp_path, victim))
        with s.crashing(tmp_path, parity=parity) as manager:
            restored = manager.restore(model(0))
            assert not restored.sources["persistent"]
            s.assert_same(restored.state, model(step))
            for later in (step + 1, step + 2):
                manager.save(later, model(later, [w for w, _ in restored.state]))
        assert in_use(tmp_path) <= 1.1 * factor * SHARE


@testing.multiprocess(processes=4)
@pytest.mark.parametrize(
    ("parity", "suffix"), [(n, f) for n in (None, 4) for f in ("own", "copies")]
)
def test_damage_to_shared_data_is_repaired_before_it_is_needed(tmp_path, parity, suffix):
    base = [w for w, _ in model(0)]
    with logs() as messages, s.crashing(tmp_path, parity=parity, store=False) as manager:
        for step in range(1, 12):
            manager.save(step, model(step, base))
            if step == 2:
                manager.wait_until_finished()
                if jax.process_index() == 1:
                    flip(tmp_path, suffix)
    repairs = [m for m in messages if "epair" in m]
    assert len(repairs) == (jax.process_index() == 1)
    assert all(m.startswith("Repaired") or (parity and suffix == "copies") for m in repairs)
    assert s.once(findings, *(s.host(tmp_path, n) for n in range(4))) == "[]"
    for victim in range(4):
        hosts = [9 + victim if host == victim else host for host in range(4)]
        with s.crashing(tmp_path, hosts=hosts, parity=parity, store=False) as manager:
            s.assert_same(manager.restore(model(0)).state, model(11))


@testing.multiprocess(processes=3)
@pytest.mark.parametrize("restarts", [False, True])
def test_parity_is_never_made_from_a_damaged_frozen_leaf(tmp_path, restarts):
    """The small leaf shares its unit of parity with one that changes."""
    norms = [np.full(3 * 256, 1234.5 + i, np.float32) for i in range(24)]
    frozen = [(sharded(norm), sharded(s.values(i, (3 * BASE,)))) for i, norm in enumerate(norms)]

    def state(step):
        return [(sharded(s.values(step, (3 * ADAPTER,))), *layer) for layer in frozen]

    with contextlib.ExitStack() as stack:
        manager = stack.enter_context(s.manager(tmp_path, parity=3, store=False))
        for step in range(1, 7):
            if step == 3 and restarts:
                stack.close()
                manager = stack.enter_context(s.manager(tmp_path, parity=3, store=False))
            manager.save(step, state(step))
            if step == 3:
                manager.wait_until_finished()
                s.once(flip_in_slots, s.host(tmp_path, 1), norms[7][:256])
    for victim in range(3):
        hosts = [9 + victim if host == victim else host for host in range(3)]
        with s.manager(tmp_path, hosts=hosts, parity=3, store=False) as manager:
            s.assert_same(manager.restore(state(0)).state, state(6))


def test_damage_that_an_upload_has_found_is_shared_no_more(tmp_path):
    frozen = jnp.arange(1 << 24, dtype=jnp.float32)
    with s.manager(tmp_path) as manager:
        for step in (1, 2):
            manager.save(step, [frozen, step])
        manager.wait_until_finished()
        flip_in_slots(s.host(tmp_path), np.arange(1000, 1010, dtype=np.float32))
        manager.save(3, [frozen, 3], force=True)
        with pytest.raises(CheckpointError, match="Cannot upload step 3"):
            manager.wait_until_finished()
        manager.save(4, [frozen, 4])
    for hosts in (None, ["new"]):
        with s.manager(tmp_path, hosts=hosts) as manager:
            s.assert_same(manager.restore([frozen, 0]).state, [frozen, 4])


@testing.multiprocess(processes=2)
@pytest.mark.parametrize("parity", [None, 2])
def test_a_sliding_window_of_unchanged_leaves_takes_no_more_room_as_it_goes(tmp_path, parity):
    rng, window, counts = random.Random(0), {}, []
    with s.manager(tmp_path, parity=parity, every=25) as manager:
        for step in range(80):
            window[step] = sharded(s.values(step, (rng.choice([2048, 2048, 5000]),)))
            window.pop(step - 20, None)
            manager.save(step, {"window": window, "hot": sharded(s.values(step, (64,)))})
            counts.append(len(list(s.host(tmp_path).rglob("*.own"))))
        assert max(counts) <= 5 and in_use(tmp_path) < 1 << 20
    assert s.once(findings, s.host(tmp_path, 0), s.host(tmp_path, 1)) == "[]"
    with s.manager(tmp_path, hosts=[0, "new"], parity=parity) as manager:
        restored = manager.restore({"window": window}, partial=True)
        s.assert_same(restored.state, {"window": window})
        assert not restored.sources["persistent"]


@pytest.mark.parametrize("harm", ["flip", "cut", "cut and refill", "replace", "delete"])
def test_without_another_copy_a_damaged_piece_is_read_again(tmp_path, harm):
    base = [w for w, _ in model(0)]
    with s.manager(tmp_path, store=False, asynchronous=False) as manager:
        for step in (1, 2):
            manager.save(step, model(step, base))
        path = next(s.host(tmp_path).rglob("slot-0-0.own"))
        if harm == "flip":
            flip(tmp_path, "own")
        elif harm in ("replace", "delete"):
            path.unlink()
        else:
            os.truncate(path, 4096)
        if harm in ("cut and refill", "replace"):
            path.write_bytes(bytes(SHARE))
        last = 9 if harm in ("flip", "cut and refill") else 3  # Those take a round of checks.
        for step in range(3, last + 1):
            manager.save(step, model(step, base))
        s.assert_same(manager.restore(model(0)).state, model(last))


def test_every_shared_byte_is_checked_within_a_round_and_little_at_each_save(tmp_path):
    state, checked = [jnp.full(1 << 10, leaf) for leaf in range(256)], []
    with (
        seams.before_checking_shared_pieces(checked.append),
        seams.scrub_by_saves_alone(),
        s.manager(tmp_path, store=False) as manager,
    ):
        for step in range(65):
            manager.save(step, state)
    assert max(map(len, checked)) == 4 and {n for turn in checked for n in turn} == set(range(256))


def test_what_can_change_in_place_is_always_read_and_no_array_is_kept_alive(tmp_path):
    numbers, ref, frozen = np.zeros(5000), jax.new_ref(jnp.zeros(5000)), jnp.ones(5000)
    with s.manager(tmp_path, store=False, keep=9) as manager:
        for step in range(7):
            if step % 3 == 0:
                numbers[-1] = ref[-1] = float(step)
            manager.save(step, [numbers, ref, frozen])
        manager.wait_until_finished()
        frozen = weakref.ref(frozen)
        gc.collect()
        assert frozen() is None
        for step in range(7):
            found = manager.restore(step=step).state
            assert (found[0][-1], found[1][-1]) == (step - step % 3,) * 2


def test_the_same_array_is_refused_once_it_has_been_donated(tmp_path):
    state = {"w": jnp.ones(3)}
    with s.manager(tmp_path, store=False) as manager:
        manager.save(0, state)
        manager.wait_until_finished()
        state["w"].delete()
        with pytest.raises(ValueError, match="Cannot save w: it has been donated"):
            manager.save(1, state)


def test_a_nan_is_found_among_shared_pieces(tmp_path):
    state = {"a": jnp.ones(3), "b": jnp.full(3, jnp.nan), "c": jnp.ones(3)}
    with s.manager(tmp_path, store=False) as manager:
        manager.save(0, state)
    with s.manager(tmp_path, store=False, reject_nan=True, asynchronous=False) as manager:
        for step, name in ((1, "b"), (3, "c")):
            with pytest.raises(CheckpointError, match=f"{name} holds a NaN"):
                manager.save(step, state | {name: jnp.full(3, jnp.nan)})
            manager.save(step + 1, state := state | {"b": jnp.ones(3)})


@pytest.mark.parametrize("seed", range(8))
def test_any_changes_restarts_and_rollbacks_leave_every_kept_step_whole(tmp_path, seed):
    rng, saved, step, keep = random.Random(seed), {}, 0, 1 + seed % 3
    rates = [rng.choice([0, 0.1, 0.5, 1]) for _ in range(7)]
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("x",)), PartitionSpec("x"))

    def changed(leaf, old):
        if old is not None and rng.random() >= rates[leaf]:
            return old if rng.random() < 0.7 else old.copy()
        size = old.size if old is not None and rng.random() < 0.9 else rng.choice([4, 1000, 5004])
        values = np.zeros(size, np.int32)
        values[rng.choice([0, -1])] = rng.randrange(3)
        return values if leaf % 3 == 0 else jax.device_put(values, sharding)

    state = [None] * len(rates)
    for _ in range(3):
        with (
            seams.as_on("gpu" if seed % 2 else "cpu"),
            s.crashing(tmp_path, store=False, keep=keep) as manager,
        ):
            for _ in range(25):
                state, step = [changed(*pair) for pair in enumerate(state)], step + 1
                manager.save(step, state)
                saved[step] = state
                if rng.random() < 0.2:
                    for step in reversed(manager.all_steps()):
                        s.assert_same(manager.restore(saved[step], step=step).state, saved[step])
        assert findings(s.host(tmp_path)) == []
        assert len(list(s.host(tmp_path).rglob("*.own"))) <= 2 * (keep + 1)


@testing.multiprocess(processes=2, devices_per_process=2)
def test_one_changed_shard_of_a_host_local_array_keeps_the_others(tmp_path):
    sharding = NamedSharding(Mesh(np.array(jax.local_devices()), ("x",)), PartitionSpec(None, "x"))
    values = s.values(jax.process_index(), (30, 40))
    with s.manager(tmp_path, store=False) as manager:
        for step in range(4):
            values[0, -1] += step == 2
            manager.save(step, state := jax.device_put(values.copy(), sharding))
        s.assert_same(manager.restore(state).state, state)
        sent = [stats.bytes["copy"] for stats in manager.save_stats()]
    assert sent == [values.nbytes, 0, values.nbytes, 0]


def test_a_leaf_that_stops_changing_gives_its_memory_back(tmp_path):
    with s.manager(tmp_path, store=False, asynchronous=False) as manager:
        for step in range(4 + seams.SAVES_BEFORE_A_LEAF_COUNTS_AS_FROZEN + 1):
            manager.save(step, np.full(BASE, min(step, 3)))
            assert step != 3 or in_use(tmp_path) == 3 * 8 * BASE
        assert in_use(tmp_path) == 8 * BASE


def test_shared_data_is_put_back_and_stays_put_for_a_reader(tmp_path):
    with s.manager(tmp_path, store=False, asynchronous=False) as manager:
        for step in range(1, 5):
            manager.save(step, model(step))
        shutil.rmtree(s.host(tmp_path))
        s.assert_same(manager.restore(model(0), step=3).state, model(3))
        assert findings(s.host(tmp_path)) == [] and in_use(tmp_path) <= 1.1 * SHARE
        run = seams.open_run(s.host(tmp_path))
        with run.reading(run.catalog.live[-1]) as reader:
            for step in range(4, 10):
                manager.save(step, jax.tree.map(lambda x, step=step: x + step, model(0)))
            assert len(reader.load(0, reader.pieces(0))) == 8 * jax.device_count()


@pytest.mark.parametrize("abstract", [False, True])
def test_a_restore_readies_the_first_saves(tmp_path, abstract):
    target = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), model(0)
    )
    with s.manager(tmp_path, store=False) as manager:
        manager.restore(model(0))
    assert in_use(tmp_path) == 0
    with s.manager(tmp_path, store=False) as manager:
        assert manager.restore(target if abstract else model(0)) is None
        until(lambda: in_use(tmp_path) >= 3 * SHARE)
        with seams.without_planning_again(manager):
            for step in (1, 2, 3):
                manager.save(step, model(step))
        manager.wait_until_finished()
        assert in_use(tmp_path) <= 1.1 * SHARE


@testing.multiprocess(processes=2, devices_per_process=2)
def test_shards_are_where_the_sharding_says_on_any_mesh(tmp_path):
    mesh = Mesh(np.array(jax.devices())[[3, 0, 2, 1]], ("x",))
    sharding, values = NamedSharding(mesh, PartitionSpec("x")), s.values(1, (8, 2))
    places = sharding.addressable_devices_indices_map(values.shape)
    shards = [jax.device_put(values[index], device) for device, index in places.items()]
    state = [
        jax.make_array_from_single_device_arrays(values.shape, sharding, order)
        for order in (shards, shards[::-1])
    ]
    state.append(jax.jit(lambda x: x + 0)(state[1]))
    with s.manager(tmp_path, store=False) as manager:
        manager.save(0, state)
        assert all(np.array_equal(found, values) for found in manager.restore().state)
    barrier.wait()


def test_the_slot_of_an_upload_is_held_only_while_uploads_need_it(tmp_path):
    gate, counts = threading.Event(), {}

    def slow_write(_):
        assert gate.wait(60)

    with seams.store_that(slow_write), s.manager(tmp_path) as manager:
        gate.set()
        for step in range(1, 46):
            if step in (5, 13):  # Each upload takes five saves.
                gate.clear()
            manager.save(step, np.full(9, step), force=step in (5, 13))
            seams.wait_for_the_local_save(manager)
            counts[step] = len(list(s.host(tmp_path).rglob("*.own")))
            if step in (9, 17):
                gate.set()
                manager.wait_until_finished()
    # After the second it stays for a while, since a third may follow as closely.
    assert [counts[step] for step in (4, 9, 12, 17, 21, 45)] == [3, 4, 3, 4, 4, 3]
