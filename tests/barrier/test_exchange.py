import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax._src import distributed

from muster import barrier, testing

on_two = testing.multiprocess(processes=2)
Pair = collections.namedtuple("Pair", "left right")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Metrics:
    loss: float
    format: object = dataclasses.field(
        default=lambda loss: f"{loss:.2f}", metadata={"static": True}
    )


@on_two
def test_values_arrive_as_they_were_sent():
    plain = [
        None,
        True,
        2**80,
        "é\ud83d\ude00",
        -0.0,
        "é\n\0",
        b"\xff\n",
        (1, [2]),
        {1: "a", "1": {}},
        Pair(1, 2),
        [],
    ]
    assert repr(barrier.broadcast(plain if jax.process_index() else None, source=1)) == repr(plain)
    arrays = {
        "bf16": jnp.arange(6, dtype=jnp.bfloat16).reshape(2, 3),
        "strided": np.arange(12).reshape(3, 4).T,
        "empty": np.zeros((0, 2)),
        "scalar": np.float16(1.5),
    }
    for got in barrier.all_gather(arrays).values():
        for name, sent in arrays.items():
            np.testing.assert_array_equal(got[name], np.asarray(sent), strict=True)
    key = barrier.broadcast(jax.random.key(jax.process_index() + 7))
    assert key == jax.random.key(7)
    assert barrier.all_gather(Metrics(jax.process_index())) == {0: Metrics(0), 1: Metrics(1)}


@on_two
def test_a_value_that_cannot_be_sent_fails_on_every_member():
    circular = []
    circular.append(circular)
    for bad, message in [
        (object(), "type object"),
        (np.array([None]), "dtype object"),
        (b"x" * (2**20 + 1), "limit of 1.0 MiB"),
        (np.broadcast_to(np.int8(0), 2**40), "limit of 1.0 MiB"),
        (circular, "holds itself"),
    ]:
        with pytest.raises(barrier.BarrierError, match=f"Process 1 cannot send.*{message}"):
            barrier.all_gather(bad if jax.process_index() else 0, "values")
    big = bytes(2**20 - 100)
    assert barrier.all_gather(big, "values") == {0: big, 1: big}


@on_two
def test_an_array_that_would_arrive_as_another_is_refused():
    with pytest.raises(barrier.BarrierError, match="MaskedArray are not supported"):
        barrier.broadcast(np.ma.masked_array([1, 2], [True, False]))


@pytest.mark.compat
@on_two
def test_exchanges_under_ever_new_names_leave_no_values_at_the_coordinator():
    for step in range(20):
        assert barrier.all_gather(step, f"loss-{step}") == {0: step, 1: step}
    barrier.wait()
    assert not distributed.global_state.client.key_value_dir_get_bytes("muster/values")
    barrier.wait()


@on_two
def test_members_that_disagree_on_the_source_raise():
    with pytest.raises(barrier.BarrierError, match="same source"):
        barrier.broadcast(1, source=jax.process_index())


@pytest.mark.compat
@on_two
def test_orbax_async_checkpointer_runs_on_our_barriers(tmp_path):
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
    state = {"w": jax.make_array_from_callback((8,), sharding, lambda i: np.arange(8.0)[i])}
    before = {entry.name for entry in barrier.wait_times()}
    options = ocp.options.AsyncOptions(barrier_sync_fn=barrier.barrier_sync_fn)
    with ocp.AsyncCheckpointer(ocp.StandardCheckpointHandler(), async_options=options) as saver:
        for name in ("one", "two"):
            saver.save(tmp_path / name, args=ocp.args.StandardSave(state))
        saver.wait_until_finished()
        restored = saver.restore(tmp_path / "two", args=ocp.args.StandardRestore(state))
    np.testing.assert_array_equal(restored["w"].addressable_data(0), state["w"].addressable_data(0))
    used = {entry.name for entry in barrier.wait_times()} - before
    assert any("async_write_complete" in name for name in used), used
