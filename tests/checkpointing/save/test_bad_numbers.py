"""NaNs, and replicas that have drifted apart."""

import socket

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from muster import barrier, checkpointing, testing
from muster.checkpointing import BadNumbers, CheckpointError
from tests.checkpointing import scenario as s
from tests.checkpointing import seams
from tests.checkpointing.pytree.test_leaves import DTYPES, every_leaf
from tests.helpers import logs


def poisoned(step, value=np.nan):
    """Only the last process's shard holds the NaN."""
    rows = s.values(step, (24, 5))
    rows[-1, -1] = value
    state = s.state(step)
    return state | {
        "rows": jax.make_array_from_callback(rows.shape, state["rows"].sharding, rows.__getitem__)
    }


@testing.multiprocess(processes=2)
@pytest.mark.parametrize(("bad", "parity"), [("nan", None), ("inf", None), ("-inf", 2)])
def test_by_default_bad_numbers_fail_the_save_and_the_last_good_step_is_stored(
    tmp_path, bad, parity
):
    text = f"step 51: rows holds {'a NaN' if bad == 'nan' else 'an infinity'}"
    with pytest.raises(BadNumbers, match=text), s.manager(tmp_path, parity=parity) as manager:
        s.save(manager, range(1, 51))
        for step in (51, 52, 53):
            manager.save(step, poisoned(step, float(bad)))
    barrier.wait()
    assert s.stored_values(tmp_path / "store") == {"50": 50}
    s.recover(tmp_path, 50, parity=parity)


def masked(step, bad=0.0):
    """With leaves that have always held a NaN or an infinity, and scalars that come and go."""
    mask = poisoned(0, -np.inf)["rows"]
    scalars = {"best": jnp.float32(np.inf if step % 2 else 1), "loss": np.nan if step > 1 else 0}
    return poisoned(step, bad) | scalars | {"mask": mask, "unseen": np.array([np.nan, step])}


def go_on_masked(root, hosts, restores):
    with s.crashing(root, hosts=hosts, asynchronous=False) as manager:
        step = manager.restore(masked(0)).step + 1 if restores else manager.latest_step() + 1
        with pytest.raises(BadNumbers, match="rows holds a NaN"):
            manager.save(step, masked(step, np.nan))
        with pytest.raises(BadNumbers, match="mask holds a NaN"):
            manager.save(step, masked(step) | {"mask": poisoned(0)["rows"]})
        assert manager.save(step, masked(step), force=True)


def test_what_has_always_held_one_passes_and_nothing_else_does_after_any_restart(tmp_path):
    with s.manager(tmp_path) as manager:
        for step in range(4):
            manager.save(step, masked(step))
    go_on_masked(tmp_path, None, True)
    go_on_masked(tmp_path, ["new"], False)
    testing.run(go_on_masked, tmp_path, ["a", "b"], True)
    testing.run(go_on_masked, tmp_path, ["a", "c"], True)
    assert checkpointing.load(tmp_path / "store").step == 7


def test_after_a_rollback_a_save_is_compared_with_the_restored_step(tmp_path):
    with s.manager(tmp_path, every=1, reject_nan=False) as manager:
        manager.save(1, s.state(1), force=True)
        assert manager.save(2, poisoned(2))
    with s.manager(tmp_path, asynchronous=False) as manager:
        assert manager.save(3, poisoned(3))
        manager.restore(step=1)
        with pytest.raises(BadNumbers):
            manager.save(2, poisoned(2))


@pytest.mark.compat
def test_the_first_save_after_orbax_is_compared_with_its_step(tmp_path):
    with ocp.CheckpointManager(tmp_path / "store") as orbax:
        orbax.save(1, args=ocp.args.StandardSave({"w": np.ones(2), "mask": np.full(2, -np.inf)}))
    with s.manager(tmp_path, asynchronous=False) as manager:
        state = manager.restore().state
        with pytest.raises(BadNumbers, match="w holds an infinity"):
            manager.save(2, state | {"w": state["mask"]})
        assert manager.save(2, state)


@testing.multiprocess(processes=2)
def test_nans_fail_the_save_everywhere_and_evict_nothing(tmp_path):
    failed = []
    with s.manager(tmp_path, every=4, reject_nan=True) as manager:
        s.save(manager, [1, 2])
        for step in range(3, 10):
            try:
                manager.save(step, poisoned(step))
            except CheckpointError as error:
                failed.append(str(error))
        assert failed == [
            f"Cannot save step {step}: process 1: rows holds a NaN. "
            "`restore` gives the last good step"
            for step in (3, 5, 7)
        ]
        s.check(manager, 2)
        assert manager.all_steps() == [1, 2]
        s.save(manager, [3])  # The restore has dealt with the failure of step 9.
    assert checkpointing.load(tmp_path / "store").step == 3


@testing.multiprocess(processes=2)
def test_close_after_a_nan_raises_and_uploads_the_last_good_step(tmp_path):
    manager = s.manager(tmp_path, reject_nan=True)
    s.save(manager, [1])
    manager.save(2, poisoned(2))
    with pytest.raises(CheckpointError, match="rows holds a NaN"):
        manager.close()
    assert s.stored_steps(tmp_path) == [1]


def test_a_restore_that_finds_nothing_also_clears_the_error(tmp_path):
    with s.manager(tmp_path, reject_nan=True) as manager:
        manager.save(0, poisoned(0))
        assert manager.restore(s.state(0)) is None
        s.save(manager, [0])


def test_the_strict_check_refuses_every_nan_and_the_check_can_be_turned_off(tmp_path):
    with s.manager(tmp_path, reject_nan=True, asynchronous=False) as manager:
        fine = [jnp.array([np.inf, -np.inf], d) for d in ("float32", "bfloat16", "float16")]
        manager.save(1, [*fine, np.inf, np.array(["nan"]), jnp.full(2, -1)], metrics={"a": np.nan})
        for bad in (
            np.nan,
            complex(0, np.nan),
            np.float64("nan"),
            jax.new_ref(jnp.full(2, np.nan)),
        ):
            with pytest.raises(CheckpointError, match=r"x\.1 holds a NaN"):
                manager.save(2, {"x": [jnp.ones(3), bad, jnp.ones(3)]})
    with s.manager(tmp_path, reject_nan=False, asynchronous=False) as manager:
        assert manager.save(2, s.state(2)) and manager.save(3, poisoned(3))


@pytest.mark.parametrize("position", [0, (1 << 19) - 1, 1 << 19, -1])
def test_a_large_leaf_is_searched_to_its_edges_and_keeps_its_checksum(tmp_path, position):
    values = np.ones((1 << 20) + 3, np.float32)
    with s.manager(tmp_path, store=False, asynchronous=False) as manager:
        manager.save(1, [values])
        values[position] = np.inf
        with pytest.raises(BadNumbers):
            manager.save(2, [values])
        assert (manager.restore().state[0] == 1).all()


def replicated(step, odd=(), leaves=6, size=9):
    """Leaves on every device. `odd` names the leaves and devices that have drifted."""
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("x",)), PartitionSpec())

    def leaf(number):
        drifted = {
            device: (number, jax.devices().index(device)) in odd for device in jax.local_devices()
        }
        shards = [jax.device_put(s.values(step + bad, (size,)), d) for d, bad in drifted.items()]
        return jax.make_array_from_single_device_arrays((size,), sharding, shards)

    return {f"w{number}": leaf(number) for number in range(leaves)}


@testing.multiprocess(processes=2)
def test_copies_that_are_written_anyway_are_compared_at_every_save(tmp_path):
    host = socket.gethostname()
    text = f"the replicas of w3 differ between process . \\({host}\\) and process . \\({host}\\)"
    with s.manager(tmp_path, asynchronous=False) as manager:
        manager.save(1, replicated(1))
        with pytest.raises(CheckpointError, match=f"Cannot save step 2: process .: {text}"):
            manager.save(2, replicated(2, {(3, 1)}))
        s.assert_same(manager.restore(replicated(0)).state, replicated(1))
    for mode, warnings in (("warn", 1), ("off", 0)):
        with logs() as messages, s.manager(tmp_path / mode, check_replicas=mode) as manager:
            for step in range(5):
                assert manager.save(step, replicated(step, {(3, 1)}))
        found = [m for own in barrier.all_gather(messages).values() for m in own]
        assert len(found) == warnings and all("At step 0, the replicas of w3" in m for m in found)


@testing.multiprocess(processes=3)
@pytest.mark.parametrize("odd", range(3))
@pytest.mark.parametrize("why", ["due", "forced", "last"])
def test_no_step_is_uploaded_with_one_corrupt_replica_and_that_one_is_named(tmp_path, odd, why):
    """The leaves are too large and too many for the saves that come before to reach them all."""
    states = [replicated(1, size=1 << 16), replicated(2, {(4, odd)}, size=1 << 16)]
    text = rf"replicas of w4 differ.*the odd one out is process {odd} \("
    manager = s.manager(tmp_path, every=2 if why == "due" else 1000)
    with pytest.raises(CheckpointError, match=text), manager:
        manager.save(1, states[0])
        manager.save(2, states[1], force=why == "forced")
    barrier.wait()
    assert s.stored_steps(tmp_path) == [1]
    with s.crashing(tmp_path) as manager:
        s.assert_same(manager.restore(states[0]).state, states[0])


def test_the_rotation_goes_on_while_another_leaf_changes_shape_at_every_save(tmp_path):
    with (
        pytest.raises(CheckpointError, match="replicas of w0 differ"),
        s.manager(tmp_path, store=False) as manager,
    ):
        for step in range(100):
            manager.save(step, replicated(step, {(0, 2)}, 1, 1 << 18) | {"log": np.zeros(step)})


def catch_every_replica(root, staged):
    with (
        seams.as_on("gpu" if staged else "cpu"),
        s.manager(root, store=False, check_replicas="raise", asynchronous=False) as manager,
    ):
        step = 0
        for odd in [(leaf, device) for leaf in range(2) for device in range(jax.device_count())]:
            with pytest.raises(CheckpointError, match=f"replicas of w{odd[0]} differ"):
                for step in range(step + 1, step + 12):  # noqa: B020
                    manager.save(step, replicated(step, {odd}, leaves=2))
            with pytest.raises(CheckpointError, match="differ"):  # It does not move on.
                manager.save(step, replicated(step, {odd}, leaves=2))
            assert manager.save(step, replicated(step, leaves=2))


@pytest.mark.parametrize("staged", [False, True])
def test_the_rotation_reaches_every_other_replica(tmp_path, staged):
    catch_every_replica(tmp_path / "alone", staged)
    testing.run(catch_every_replica, tmp_path, staged, processes=4)


def no_false_alarm(root):
    with s.manager(root, store=False, check_replicas="raise") as manager:
        mesh = Mesh(np.array(jax.devices()), ("x",))
        narrow = {name: np.arange(-3, 4).astype(name) for name in DTYPES}
        narrow = (
            jax.device_put(narrow, NamedSharding(mesh, PartitionSpec()))
            if len(jax.devices()) == jax.local_device_count()
            else {}
        )
        state = every_leaf() | {"narrow": narrow}
        for step in range(60):
            manager.save(step, state)


@pytest.mark.compat
def test_equal_replicas_of_every_kind_of_leaf_raise_no_alarm(tmp_path):
    no_false_alarm(tmp_path / "alone")
    testing.run(no_false_alarm, tmp_path, processes=2, devices_per_process=2)
