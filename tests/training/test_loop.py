"""The loop, in this process. Each run is compared with a clean one, bit for bit."""

import contextlib
import shutil

import grain
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from orbax.checkpoint import checkpoint_managers

from muster import checkpointing, training
from muster.checkpointing._save import Disk
from muster.checkpointing._supervisor import Supervisor
from tests.checkpointing.scenario import Crash, stored_steps
from tests.training import job

SAVES = {
    "defaults": {},
    "sparse": {"save_interval_steps": 7},
    "synchronous": {"asynchronous": False},
    "one slot and no store": {"max_to_keep": 1, "store": False},
}


def kinds(run):
    return [event["event"] for event in run.events]


def test_a_healthy_run_gives_step_s_batch_s_and_a_finished_one_gives_none(tmp_path):
    run = job.train(tmp_path, 12)
    assert run.turns == [(n, n, False) for n in range(12)] and not run.events
    assert run.bits == job.clean(12) and stored_steps(tmp_path) == [0, 11]
    again = job.train(tmp_path, 12)
    assert not again.turns and again.bits == run.bits


@pytest.mark.parametrize("saves", SAVES)
@pytest.mark.parametrize("fault", ["nan", "hidden", "report"])
def test_a_fault_that_passes_is_replayed_and_one_that_stays_is_skipped(tmp_path, saves, fault):
    once, always = dict.fromkeys([1, 9, 25], fault), dict.fromkeys([0, 15, 16, 22, 26], fault)
    run = job.train(tmp_path, 23, once, always, options=SAVES[saves])
    assert run.skipped == (0, 15, 16, 22, 26) and run.bits == job.clean(23, run.skipped)
    assert [step for step, _, is_repeat in run.turns if not is_repeat] == list(range(23))
    skips = [event["message"] for event in run.events if event["event"] == "skipped"]
    cause = {"nan": "loss is nan", "hidden": ": w ", "report": "loss is inf"}[fault]
    assert len(skips) == 5 and all(cause in text for text in skips)


def test_a_spike_is_bad_only_if_asked_and_a_restart_remembers_the_losses(tmp_path):
    assert job.train(tmp_path / "unasked", 50, always={45: "spike"}).skipped == ()
    job.train(tmp_path, 45, spike_sigmas=6)
    run = job.train(tmp_path, 60, {50: "spike"}, {45: "spike"}, spike_sigmas=np.float32(6))
    assert run.skipped == (45,) and run.bits == job.clean(60, [45])


def rot(root, steps, cause, delay, **options):
    """Batch `cause` does damage that shows `delay` steps later."""
    with job.manager(root, **options) as manager:
        state = {"sum": jnp.zeros(2), "age": -1}
        loop = training.Loop(manager, state, int, steps=steps)
        for _, batch in loop:
            age = loop.state["age"]
            age = 0 if batch == cause else age + (age >= 0)
            loop.state = {"sum": loop.state["sum"] + batch, "age": age}
            loop.report(loss=np.nan if age >= delay else 1.0)
    kept = [batch for batch in range(steps + len(loop.skipped)) if batch not in loop.skipped]
    assert loop.state["age"] == -1 and loop.state["sum"].tolist() == [sum(kept)] * 2
    return loop.skipped


@pytest.mark.parametrize("has_room", [True, False])
def test_damage_that_shows_late_is_undone_from_ram_or_else_from_the_store(
    tmp_path, monkeypatch, has_room
):
    monkeypatch.setattr(Disk, "has_room_for_fallbacks", lambda *_: has_room)
    rot(tmp_path, 150, None, 0, save_interval_steps=10, asynchronous=False)
    skipped = rot(tmp_path, 420, 160, 70, save_interval_steps=10, asynchronous=False)
    assert skipped == tuple(range(101, 239))
    assert stored_steps(tmp_path) == ([0, 419] if has_room else [0, 300, 400, 419])
    assert len(list(tmp_path.glob("host-0/*/slot-*.own"))) <= (6 if has_room else 4)


def test_a_kill_between_a_decision_and_the_next_save_changes_nothing(tmp_path, monkeypatch):
    write = Supervisor.write_journal

    def write_and_die(self, journal):
        write(self, journal)
        raise Crash

    monkeypatch.setattr(Supervisor, "write_journal", write_and_die)
    for _ in range(20):
        with contextlib.suppress(Crash):
            skipped = rot(tmp_path, 140, 110, 20, save_interval_steps=10)
            break
    assert skipped == tuple(range(1, 139))


def test_it_gives_up_with_the_last_good_step_in_the_store_and_a_mended_script_goes_on(tmp_path):
    def attempt(is_mended):
        with job.manager(tmp_path) as manager:
            loop = training.Loop(manager, jnp.zeros(2), int, steps=30)
            try:
                for step, _ in loop:
                    loop.state += 1
                    loop.report(norm=np.nan if step == 12 and not is_mended else 0)
            except training.Diverged as error:
                assert stored_steps(tmp_path)[-1] == 11 and loop.state.tolist() == [12, 12]
                return str(error), loop.skipped
        return loop.finished, loop.skipped

    text, skipped = attempt(False)
    assert "norm is nan" in text and "Going back to step 0" in text and "not helped" in text
    assert skipped == tuple(range(1, 21)) and attempt(False)[1] == skipped
    assert attempt(True) == (True, skipped)


def test_max_skips_counts_the_whole_run(tmp_path):
    job.train(tmp_path, 5, always={2: "nan"}, max_skips=1)
    with pytest.raises(training.Diverged, match="would exceed max_skips=1"):
        job.train(tmp_path, 10, always={8: "nan"}, max_skips=1)
    assert checkpointing.load(tmp_path / "store").step == 6


def test_skips_outlast_the_ram_and_an_export(tmp_path, cli):
    with pytest.raises(OSError, match="unreadable"):
        job.train(tmp_path, 20, always={4: "nan", 12: "raise"})
    shutil.rmtree(tmp_path / "host-0")
    run = job.train(tmp_path, 20)
    assert run.turns[0][:2] == (1, 1) and run.skipped == (4,) and run.bits == job.clean(20, [4])
    cli("export", tmp_path / "store", "--to", tmp_path / "copy" / "store").check_returncode()
    run = job.train(tmp_path / "copy", 22)
    assert run.skipped == (4,) and run.bits == job.clean(22, [4])


class Counter:
    def __init__(self, unreadable=()):
        self.next, self.unreadable = 0, unreadable

    def __next__(self):
        if self.next in self.unreadable:
            raise OSError("unreadable")
        self.next += 1
        return self.next - 1

    def get_state(self):
        return {"next": self.next}

    def set_state(self, state):
        self.next = state["next"]


class Opaque(Counter):
    def __next__(self):
        self.next += 1
        if self.next - 1 in self.unreadable:
            raise OSError("unreadable")
        return self.next - 1

    def get_state(self):
        return b"%d" % self.next

    def set_state(self, state):
        self.next = int(state)


def grains(unreadable):
    reading = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)
    return iter(grain.MapDataset.range(100).map(function(unreadable)).to_iter_dataset(reading))


def function(unreadable):
    def read(index):
        if index in unreadable:
            raise OSError("unreadable")
        return index

    return read


def until_finished(attempt):
    for failures in range(10):
        with contextlib.suppress(OSError):
            return failures, attempt(failures)
    pytest.fail("it never finished")


@pytest.mark.parametrize("saves", ["defaults", "sparse"])
@pytest.mark.parametrize("source", [function, Counter, Opaque, grains])
def test_a_batch_that_fails_twice_in_the_loader_or_the_step_is_skipped(tmp_path, source, saves):
    def attempt(_):
        faults = {3: "nan", 14: "raise"}
        return job.train(tmp_path, 20, always=faults, data=source([9]), options=SAVES[saves])

    failures, run = until_finished(attempt)
    assert failures == 4 and run.skipped == (3, 9, 14) and run.bits == job.clean(20, run.skipped)


@pytest.mark.parametrize("poison", [[0], [7], [3, 4]])
def test_poison_comes_first_last_or_in_a_row(tmp_path, poison):
    _, run = until_finished(lambda _: job.train(tmp_path, 8, data=function(poison)))
    assert run.skipped == tuple(poison) and run.bits == job.clean(8, poison)


@pytest.mark.parametrize("length", [1, 2, 3, 6])
def test_an_outage_of_any_length_skips_nothing(tmp_path, length):
    def attempt(failures):
        return job.train(tmp_path, 10, data=function(range(5, 99) if failures < length else ()))

    failures, run = until_finished(attempt)
    assert failures == length and run.skipped == () and run.bits == job.clean(10)


def test_a_bug_at_one_step_and_a_break_skip_nothing(tmp_path):
    def attempt(ending):
        with job.manager(tmp_path) as manager:
            loop = training.Loop(manager, jnp.zeros(2), int, steps=8)
            for step, batch in loop:
                if ending == "bug" and step == 5:
                    raise Crash
                if ending == "break" and batch == 3:
                    break
        return loop.finished, loop.skipped

    assert [attempt("break") for _ in range(3)] == [(False, ())] * 3
    for _ in range(4):
        with pytest.raises(Crash):
            attempt("bug")
    assert attempt(None) == (True, ())


@pytest.mark.parametrize("data", [lambda: int, Counter])
def test_an_audit_keeps_the_result_that_two_runs_give(tmp_path, data):
    run = job.train(tmp_path, 12, {7: "w"}, data=data(), audit_every=4)
    assert run.bits == job.clean(12) and kinds(run) == ["corrupted"]
    assert "on process 0, in w" in run.events[0]["message"].replace("'", "")
    assert [step for step, _, is_repeat in run.turns if is_repeat] == [3, 7, 7, 11]


def test_audits_stop_if_steps_are_not_deterministic(tmp_path, caplog):
    with job.manager(tmp_path) as manager:
        loop, steps = training.Loop(manager, np.zeros(2), int, steps=6, audit_every=2), []
        for step, _ in loop:
            steps.append(step)
            loop.state += len(steps)
    assert steps == [0, 1, 1, 1, 2, 3, 4, 5] and loop.state.tolist() == [1 + 4 + 26] * 2
    assert caplog.text.count("not deterministic") == 1


def test_reports_are_read_late_even_if_donated_and_rank_the_stored_steps(tmp_path):
    step_of = jax.jit(lambda s: {"loss": (s["n"] - 5.0) ** 2, "n": s["n"] + 1}, donate_argnums=0)
    best = checkpoint_managers.BestN(
        get_metric_fn=lambda metrics: metrics["loss"], reverse=True, n=1
    )
    persistent = {"save_interval_steps": 5, "preservation_policy": best}
    with job.manager(tmp_path, persistent=persistent, save_interval_steps=5) as manager:
        state = {"loss": jnp.float32(0), "n": jnp.float32(0)}
        for _ in (loop := training.Loop(manager, state, int, steps=18)):
            loop.state = step_of(loop.state)
            loop.report(loss=loop.state["loss"])
        assert manager.best_step() == 5


def test_it_goes_on_from_a_hand_written_loop(tmp_path):
    with job.manager(tmp_path) as manager:
        state, _ = job.train_step(job.first_state(), 0)
        manager.save(0, state, process_state={"next": 1}, custom_metadata="mine")
    assert job.train(tmp_path, 4, data=Counter()).bits == job.clean(4)


def test_bad_input_names_its_cause(tmp_path):
    with job.manager(tmp_path) as manager:

        def loop_of(data=int, state=1.0, **arguments):
            return training.Loop(manager, state, data, **{"steps": 3} | arguments)

        for arguments, error, text in [
            ({"data": [1, 2]}, TypeError, "data.__getitem__"),
            ({"steps": 1e5}, TypeError, "steps must be an integer"),
            ({"spike_sigmas": 0}, ValueError, "spike_sigmas must be a positive"),
            ({"audit_every": 0}, ValueError, "audit_every must be at least 1"),
            ({"state": jax.ShapeDtypeStruct((1,), "int8")}, TypeError, "Initialise it"),
        ]:
            with pytest.raises(error, match=text):
                list(loop_of(**arguments))
        for step, _ in (loop := loop_of(steps=np.int64(2))):
            with pytest.raises(TypeError, match=r"loss is a float32\[2\]"):
                loop.report(loss=jnp.zeros(2))
            with pytest.raises(checkpointing.CheckpointError, match="leave save to it"):
                manager.save(step, 1.0)
        with pytest.raises(RuntimeError, match="runs once"):
            iter(loop)
        with pytest.raises(ValueError, match="without an iterator's position"):
            loop_of(Counter())
        assert manager.save(2, 1.0)
