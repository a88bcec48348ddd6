"""Who holds the others up: the verdict on made-up samples, and on real processes."""

import random
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from muster import barrier, checkpointing, testing
from muster.runtime._monitor._stragglers import Batch, Stragglers


def rounds(judge, shares, count, dice):
    """The news of each round, for processes that work for these shares of the time."""
    for _ in range(count):
        news = []
        for process, share in reversed(list(enumerate(shares))):
            working = sum(dice.random() < share for _ in range(30))
            news += judge.add(process, Batch(30, working, {"here": working}, 0.1, None))
        yield news


@pytest.mark.parametrize("size", [2, 16])
@pytest.mark.parametrize("share", [0.05, 0.5, 0.9])
def test_equal_processes_raise_no_alarm_in_hours(size, share):
    assert not any(rounds(Stragglers(size), [share] * size, 8000 // size, random.Random(1)))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("share", "within"), [(0.8, 3), (0.25, 18)])
def test_a_slow_process_is_named_once_and_so_is_its_recovery(seed, share, within):
    judge, dice = Stragglers(4), random.Random(seed)
    assert not any(rounds(judge, [0.03] * 4, 20, dice))
    news = list(rounds(judge, [0.03, 0.03, share, 0.03], 40, dice))
    assert any(news[:within]) and [s.process for found in news for s in found] == [2]
    assert [s for found in rounds(judge, [0.03] * 4, 20, dice) for s in found] == [(2, None)]


def load_slowly(seconds):
    time.sleep(seconds)


def think(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pass


def train(root, fault, reads_loss):
    """Returns the events of process 0, each with the step at which it came."""
    mesh, slow = Mesh(np.array(jax.devices()), "x"), jax.process_index() == 1
    sharding, events, step = NamedSharding(mesh, PartitionSpec("x")), [], 0
    state = jax.make_array_from_callback((8,), sharding, np.ones(8).__getitem__)
    step_fn = jax.jit(lambda x: (x + x.mean(), x.sum()), out_shardings=(sharding, None))

    def listen(event, message="", **_):
        if event == "/muster/events/straggler":
            events.append([step, message])

    jax.monitoring.register_event_listener(listen)
    with checkpointing.CheckpointManager(root / f"host-{jax.process_index()}") as manager:
        for step in range(30 if fault != "logs" else 130):
            time.sleep(0.05)
            if fault == "logs" and not slow and step % 10 == 0:
                load_slowly(0.4)
            elif fault != "logs" and slow:
                (load_slowly if fault == "sleeps" else think)(0.4)
            state, loss = step_fn(jnp.sin(state))
            if reads_loss:
                np.asarray(loss)
            manager.save(step, state)
    jax.monitoring.unregister_event_listener(listen)
    return events, list(barrier.stragglers())


@pytest.mark.parametrize(
    ("fault", "reads_loss", "function"),
    [("sleeps", False, "load_slowly"), ("thinks", True, "think")],
)
def test_a_slow_host_is_named_with_its_function(tmp_path, fault, reads_loss, function):
    with testing.reuse_processes():  # Those of another test may have a history.
        (((_, message),), ranking), _ = testing.run(train, tmp_path, fault, reads_loss, processes=2)
    assert message.startswith("process 1 (") and f" in {function}, " in message
    assert ranking[:1] in ([], [1])


def test_process_0_may_write_logs_now_and_then(tmp_path):
    assert testing.run(train, tmp_path, "logs", True, processes=2)[0][0] == []
