"""The loop on several processes, which must all decide alike."""

import os
import signal
import time

import grain
import jax
import numpy as np
import pytest

from muster import barrier, testing, training
from tests.checkpointing.scenario import stored_steps
from tests.training import job
from tests.training.test_loop import Counter


def blamed(run):
    return [event["process"] for event in run.events if event["event"] == "blamed"]


@testing.multiprocess(processes=3)
@pytest.mark.parametrize("options", [{}, {"save_interval_steps": 5}, {"parity": 3}])
def test_what_one_process_sees_decides_for_all(tmp_path, options):
    once, always = {3: "report", 12: "shared"}, {7: "report", 17: "shared"}
    run = job.train(tmp_path, 22, once, always, process=1, options=options)
    assert run.skipped == (7, 17) and run.bits == job.clean(22, run.skipped)
    assert blamed(run)[:2] == [1, 1] and set(blamed(run)) == {1}


@testing.multiprocess(processes=3)
def test_a_wrong_replica_that_is_found_late_is_not_kept(tmp_path):
    """Process 0 writes its replica, and a save compares only one of these 20."""
    with job.manager(tmp_path) as manager:
        state = [job.first_state()["shared"] for _ in range(20)]
        loop, is_due = training.Loop(manager, state, int, steps=40), True
        for step, _ in loop:
            loop.state = jax.jit(lambda xs: [x + 1 for x in xs])(loop.state)
            if step == 5 and is_due:
                loop.state[7], is_due = job.nudged(loop.state[7], 0), False
    values = {np.asarray(leaf.addressable_data(0)).tobytes() for leaf in loop.state}
    assert len(values) == 1 and not loop.skipped


@testing.multiprocess(processes=3)
def test_an_audit_names_and_blames_the_process_that_was_wrong(tmp_path):
    run = job.train(tmp_path, 8, {5: "w"}, process=2, audit_every=3)
    assert run.bits == job.clean(8) and blamed(run) == [2]
    assert "on process 2, in w" in run.events[0]["message"]


@testing.multiprocess(processes=3)
def test_all_give_up_together_and_refuse_other_arguments(tmp_path):
    with pytest.raises(training.Diverged, match="max_skips=0"):
        job.train(tmp_path, 8, always={4: "report"}, process=2, max_skips=0)
    assert stored_steps(tmp_path)[-1] == 3
    with pytest.raises(ValueError, match="steps is 8 on process 0, but 9 on process 2"):
        job.train(tmp_path, 8 + (jax.process_index() == 2))


def train(root, *arguments, **named):
    run = job.train(root, *arguments, **named)
    assert run.bits == job.clean(arguments[0], run.skipped)
    return list(run.skipped)


def test_a_skip_outlasts_a_lost_host_and_a_batch_that_kills_twice_is_skipped(tmp_path):
    def attempt(always):
        return testing.run(train, tmp_path, 14, (), always, 1, processes=2)

    for faults in [(3, "nan"), (9, "kill")], [(9, "kill")]:
        with pytest.raises(testing.ProcessFailure):
            attempt(faults)
    testing.wipe_host(tmp_path / "host-0")
    assert attempt([(9, "kill")]) == [[3, 9]] * 2


def preempted(root):
    with job.manager(root) as manager:
        loop = training.Loop(manager, job.first_state(), int, steps=10**6)
        for step, batch in loop:
            job.spoil(None, loop, batch, None)
            if step == 3 and jax.process_index() == 1:
                os.kill(os.getpid(), signal.SIGTERM)
    assert not loop.finished and stored_steps(root)[-1] == step
    resumed = job.train(root, step + 3)
    assert resumed.turns == [(step + 1, step + 1, False), (step + 2, step + 2, False)]


def test_a_preemption_ends_the_loop_at_a_stored_step(tmp_path):
    testing.run(preempted, tmp_path, processes=2)


def count_examples(root, source, steps):
    """The state counts how often each example has been used."""
    index, size = jax.process_index(), jax.process_count()
    data = {
        "function": lambda: lambda batch: np.arange(6 * batch, 6 * batch + 6)[index::size],
        "elastic": lambda: grain.experimental.ElasticIterator(
            grain.MapDataset.range(120), 6, grain.sharding.ShardOptions(index, size)
        ),
    }[source]()
    with job.manager(root) as manager:
        counts = jax.make_array_from_callback((120,), job.sharding(), lambda _: np.zeros(120, int))
        loop = training.Loop(manager, counts, data, steps=steps)
        for _, batch in loop:
            used = np.concatenate(list(barrier.all_gather(batch).values()))
            loop.state = jax.jit(lambda c, u: c.at[u].add(1))(loop.state, used)
            loop.report(loss=np.nan if 20 in batch else 0)
    return np.asarray(loop.state.addressable_data(0)).tolist()


@pytest.mark.parametrize("source", ["function", "elastic"])
def test_every_example_is_used_once_across_resizes(tmp_path, source):
    for processes, steps in (3, 6), (2, 13), (3, 19):
        counts, *_ = testing.run(count_examples, tmp_path, source, steps, processes=processes)
    assert counts == [1] * 18 + [0] * 6 + [1] * 96


def count(root, steps):
    return [batch for _, batch, _ in job.train(root, steps, data=Counter()).turns]


def test_any_other_iterator_goes_on_with_as_many_processes_and_refuses_others(tmp_path):
    testing.run(count, tmp_path, 3, processes=2)
    with pytest.raises(ValueError, match=r"iterators of 2 processes.*Run on 2 again"):
        count(tmp_path, 5)
    assert testing.run(count, tmp_path, 5, processes=2) == [[3, 4]] * 2


def preempted_while_it_starts(root):
    with job.manager(root) as manager:
        loop = training.Loop(manager, job.first_state(), int, steps=30)
        if jax.process_index() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(2)  # As in a compile. JAX agrees on a step meanwhile.
        for _, batch in loop:
            job.spoil(None, loop, batch, None)
    return loop.finished, stored_steps(root)[-1]


def test_a_sigterm_before_the_first_step_of_a_resumed_job_stops_it(tmp_path):
    testing.run(train, tmp_path, 5, processes=2)
    with testing.reuse_processes():  # New ones, which have not yet asked JAX about any step.
        first, second = testing.run(preempted_while_it_starts, tmp_path, processes=2)
    assert first == second and not first[0]
