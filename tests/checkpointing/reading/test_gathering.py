import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from muster import barrier, testing
from tests.checkpointing import scenario as s
from tests.checkpointing import seams


@testing.multiprocess(processes=2)
def test_many_cores_save_and_restore_the_same_bytes_also_past_damage(tmp_path):
    own = 100 * jax.process_index()
    state = [jax.device_put(s.values(own + leaf, (1 << 20,), np.int32)) for leaf in range(12)]
    with (
        seams.on_cores(16),
        seams.as_on("gpu"),
        s.manager(tmp_path, store=False, asynchronous=False) as manager,
    ):
        manager.save(1, state)
        s.once(testing.damage_file, s.host(tmp_path, 0))
        restored = manager.restore(state)
    s.assert_same(restored.state, state)
    assert restored.sources["peer"] == (0 if jax.process_index() else 4 << 20)


def square(spec, step=0):
    sharding = NamedSharding(Mesh(np.array(jax.devices()), "x"), PartitionSpec(*spec))
    return jax.make_array_from_callback((64, 96), sharding, s.values(step, (64, 96)).__getitem__)


@testing.multiprocess(processes=4)
@pytest.mark.parametrize("block", [1 << 20, 200])
@pytest.mark.parametrize("fault", [None, "slot", "wire"])
def test_from_rows_to_columns_a_process_receives_only_what_it_keeps_all_checked(
    tmp_path, block, fault
):
    received = []

    def count(buffers):
        is_data = len(buffers) > 1 and len(buffers[0]) == 8
        received.append(sum(map(len, buffers[1:])) * is_data)
        if fault == "wire" and is_data:
            buffers[1][0] ^= 1

    with seams.small_blocks(block), s.manager(tmp_path, store=False, asynchronous=False) as manager:
        manager.save(1, square(["x"], 1))
        manager.restore(square([None, "x"]))  # What was good then must be checked again.
        if fault == "slot" and jax.process_index() == 2:
            seams.flip_in_slots(s.host(tmp_path), s.values(1, (64, 96))[32:48])
        barrier.wait()
        with seams.after_receiving(count):
            restored = manager.restore(square([None, "x"]))
    s.assert_same(restored.state, square([None, "x"], 1))
    if not fault:  # It has two of the four shards in its own slots.
        assert sum(received) == restored.sources["peer"] == 2 * 16 * 24 * 4


def test_the_waves_of_a_restore_on_a_gpu_take_turns_in_two_pinned_buffers(tmp_path):
    state = [jax.device_put(s.values(leaf, (1000,))) for leaf in range(12)] + [s.values(0, (9,))]
    pinned = []

    def look(_):
        arrays = (x for x in jax.live_arrays() if x.sharding.memory_kind == "pinned_host")
        pinned.append({x.unsafe_buffer_pointer(): np.array(x) for x in arrays if x.size == 8064})

    with seams.as_on("gpu"), s.manager(tmp_path, store=False, asynchronous=False) as manager:
        manager.save(1, state)
        with seams.small_restore_waves(8100), seams.before_each_restore_wave(look):
            restored = manager.restore(state)
    s.assert_same(restored.state, state)
    assert len(pinned) == 6 and len({address for wave in pinned for address in wave}) == 2
    assert any(np.array(state[8]).tobytes() in x.tobytes() for x in pinned[-1].values())
