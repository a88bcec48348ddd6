"""Who holds the others up: the verdict on made-up samples, and on real processes."""

import json
import pathlib
import random
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from muster import barrier, checkpointing, runtime
from muster.runtime._monitor._stragglers import Batch, Stragglers
from tests.helpers import ONE_DEVICE, WITH_TESTS, write_script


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


def test_a_process_whose_xla_threads_work_twice_as_long_is_named():
    judge, shares = Stragglers(3), [0.3, 0.6, 0.3] * 6
    news = [s for n, d in enumerate(shares) for s in judge.add(n % 3, Batch(30, 0, {}, 0.1, d))]
    assert news == [(1, "its devices compute for 2.0 times as long as theirs")]


def load_slowly(seconds):
    time.sleep(seconds)


def think(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pass


def train(root, fault, reads_loss):
    """Process 0 writes down the alarms, and what the barriers say."""
    runtime.initialize()
    mesh, slow = Mesh(np.array(jax.devices()), "x"), jax.process_index() == 1
    sharding, alarms = NamedSharding(mesh, PartitionSpec("x")), []
    state = jax.make_array_from_callback((8,), sharding, np.ones(8).__getitem__)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=sharding.spec, out_specs=(sharding.spec, PartitionSpec()))
    def step_fn(x):
        turns = (fault == "device") * (1 + 3 * jax.lax.axis_index("x")) * 10**6
        x = jax.lax.fori_loop(0, turns, lambda _, x: jnp.sin(x), x)
        return x + jax.lax.pmean(x, "x"), jax.lax.psum(x.sum(), "x")

    def listen(event, message="", **_):
        if event == "/muster/events/straggler":
            alarms.append(message)

    jax.monitoring.register_event_listener(listen)
    with checkpointing.CheckpointManager(f"{root}/host-{jax.process_index()}") as manager:
        for step in range({"logs": 130, "device": 400}.get(fault, 30)):
            time.sleep(0.05)
            if fault == "logs" and not slow and step % 10 == 0:
                load_slowly(0.4)
            elif fault in ("sleeps", "thinks") and slow:
                (load_slowly if fault == "sleeps" else think)(0.4)
            state, loss = step_fn(jnp.sin(state))
            if reads_loss:
                np.asarray(loss)
            manager.save(step, state)
            if fault == "device" and barrier.broadcast(bool(alarms)):
                break
    ranking = list(barrier.stragglers())
    if not slow:
        pathlib.Path(root, "found").write_text(json.dumps([alarms, ranking]))


@pytest.mark.parametrize(
    ("fault", "reads_loss", "said"),
    [
        ("sleeps", False, " in load_slowly, "),
        ("thinks", True, " in think, "),
        ("device", True, " in train, "),  # XLA runs a small program on the thread that calls it.
        ("logs", True, None),
    ],
)
def test_only_a_slow_host_is_named_and_with_the_cause(tmp_path, cli, fault, reads_loss, said):
    source = f"import {__name__} as t; t.train({str(tmp_path)!r}, {fault!r}, {reads_loss})"
    result = cli("run", "-n", "2", write_script(tmp_path, source), **ONE_DEVICE, **WITH_TESTS)
    assert result.returncode == 0, result.stdout + result.stderr
    alarms, ranking = json.loads((tmp_path / "found").read_text())
    if said:
        (alarm,) = alarms
        assert alarm.startswith("process 1 (") and said in alarm and alarm in result.stderr
        assert ranking[:1] in ([], [1])
    else:
        assert not alarms
