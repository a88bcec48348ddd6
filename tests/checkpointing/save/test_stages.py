"""Pipelines: leaves that lie on only some of the processes."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from muster import checkpointing, testing
from muster.checkpointing import CheckpointError
from tests.checkpointing import scenario as s
from tests.helpers import MUSTER, command


def on(processes, values, *spec):
    devices = [device for device in jax.devices() if device.process_index in processes]
    sharding = NamedSharding(Mesh(np.array(devices), ("x",)), PartitionSpec(*spec))
    indices = sharding.addressable_devices_indices_map(values.shape)
    shards = [jax.device_put(values[index], device) for device, index in indices.items()]
    return jax.make_array_from_single_device_arrays(
        values.shape, sharding, shards, dtype=values.dtype
    )


def stage_values(step, number):
    seed = 10 * step + number
    return {
        "w": s.values(seed, (8, 3)),
        "copies": [s.values(seed + leaf, (5 + leaf,)) for leaf in range(4)],
        "count": seed,
        "host": np.full(step + 1, seed),
    }


def pipeline(step, homes, only_own, size=None):
    """`homes` has the processes of each stage."""

    def stage(number, home):
        if only_own and jax.process_index() not in home:
            return None
        values = stage_values(step, number)
        copies = [on(home, leaf) for leaf in values["copies"]]
        host = values["host"] if size is None else np.zeros(size + 1, int)
        return values | {"w": on(home, values["w"], "x"), "copies": copies, "host": host}

    return {"stages": [stage(*pair) for pair in enumerate(homes)], "shared": s.state(step)["rows"]}


def whole(step):
    return {"stages": [stage_values(step, n) for n in (0, 1)], "shared": s.values(step, (24, 5))}


def survive_a_lost_host(root, homes, only_own):
    with s.crashing(root, every=2, check_replicas="raise") as manager:
        for step in (1, 2, 3):
            manager.save(step, pipeline(step, homes, only_own))
    s.once(testing.wipe_host, s.host(root, homes[1][0]))
    for layout in (homes, homes[::-1], [range(jax.process_count())] * 2):
        with s.crashing(root) as manager:
            restored = manager.restore(pipeline(0, layout, only_own, size=3))
        s.assert_same(restored.state, pipeline(3, layout, only_own))
        assert restored.sources["persistent"] == 0
    loaded = checkpointing.load(root / "store", pipeline(0, homes, only_own, 2), partial=only_own)
    s.assert_same(loaded.state, pipeline(2, homes, only_own))


@pytest.mark.compat
@pytest.mark.parametrize("only_own", [False, True])
@pytest.mark.parametrize("homes", [[[0], [1]], [[1, 2], [0, 3]]], ids=["two", "four"])
def test_stages_survive_a_lost_host_move_and_open_anywhere(tmp_path, homes, only_own):
    size = len(homes[0]) * 2
    testing.run(
        survive_a_lost_host,
        tmp_path,
        homes,
        only_own,
        processes=size,
        devices_per_process=4 // size,
    )
    s.assert_same(checkpointing.load(tmp_path / "store").state, whole(2))
    with s.crashing(tmp_path, hosts=[9]) as manager:
        s.assert_same(manager.restore(whole(2)).state, whole(2))
    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), whole(2))
    with ocp.PyTreeCheckpointer() as orbax:
        found = orbax.restore(tmp_path / "store" / "2" / "state", restore_args=as_numpy)
    np.testing.assert_equal(found, whole(2))
    if only_own:
        file = tmp_path / "whole.safetensors"
        command(*MUSTER, "export", *(s.host(tmp_path, n) for n in range(size)), "--to", file)
        s.assert_same(checkpointing.load(file).state, whole(3))


@testing.multiprocess(processes=2)
def test_one_stage_changes_while_the_other_stays(tmp_path):
    me = jax.process_index()

    def state(step, size):
        return {"ab"[me]: jnp.full(size if me else 3, step + me), "seed": jnp.full(2, me)}

    with s.manager(tmp_path, keep=4) as manager:
        for step, size in enumerate([2, 2, 5000, 1]):
            manager.save(step, state(step, size))
        for step, size in enumerate([2, 2, 5000, 1]):
            s.assert_same(manager.restore(state(0, size), step=step).state, state(step, size))
        with pytest.raises(ValueError, match="the checkpoint has b, but not the target"):
            manager.restore({"seed": jnp.zeros(2, int)} | ({} if me else state(0, 1)))
        manager.save(4, same := {"a": jnp.full(3, me), "seed": jnp.full(2, me)})
        s.assert_same(manager.restore(same).state, same)


@testing.multiprocess(processes=4)
def test_states_that_differ_in_more_than_their_stages_are_refused(tmp_path):
    me, ones = jax.process_index(), np.ones(4, np.float32)
    with s.manager(tmp_path, asynchronous=False) as manager:
        for state, message in [
            (
                {"w": on([0, 1], ones)} if me == 0 else {},
                "w is float32.* 0, but absent on process 1",
            ),
            (
                {"w": on([0, 1] if me < 2 else [2, 3], ones)},
                "w is float32.* on process 0, but float32",
            ),
            ({"w": on([1], ones)} if me == 0 else {}, "a process that does not pass it"),
            ({"w": jnp.ones(1) if me else {"x": jnp.ones(1)}}, "Every process must save a state"),
            ({"a": {"w": jnp.ones(1)} | ({"n": 1} if me else {})}, "a.n is absent on process 0"),
        ]:
            with pytest.raises(CheckpointError, match=message):
                manager.save(1, state)
        s.save(manager, [1])
