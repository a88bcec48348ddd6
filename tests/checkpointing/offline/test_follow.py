"""An evaluator beside the trainer."""

import os
import subprocess
import sys
import threading
import time

import numpy as np
import orbax.checkpoint as ocp
import pytest

from muster import testing
from muster.checkpointing import follow
from tests.checkpointing import scenario as s
from tests.checkpointing import seams
from tests.helpers import WITH_TESTS, command, logs, until, write_script

KEEP_ONE = {"every": 1, "max_to_keep": 1, "asynchronous": False}


def steps_of(reader, count):
    return [next(reader).step for _ in range(count)]


def spared_until_the_next_is_asked_for(root, url):
    store = seams.open_store(url)

    def stored():
        return sorted(int(name) for name in store.directories() if name.isdigit())

    with s.manager(root, store=url, **KEEP_ONE) as manager:
        s.save(manager, [1])
        reader = follow(url, s.state(0), timeout=60)
        s.assert_same(next(reader).state, s.state(1))
        s.save(manager, [2, 3])
        assert stored() == [1, 2, 3]
        assert steps_of(reader, 1) == [2]
        s.save(manager, [4])
        assert stored() == [2, 3, 4]
        assert steps_of(reader, 2) == [3, 4]
    assert stored() == [4] and list(reader) == []
    assert not seams.claims_in(url)


def test_retention_spares_a_step_until_the_reader_asks_for_the_next(tmp_path):
    spared_until_the_next_is_asked_for(tmp_path, str(tmp_path / "my run é"))


def test_retention_spares_steps_in_a_bucket(tmp_path, bucket):
    testing.run(spared_until_the_next_is_asked_for, tmp_path, bucket, processes=1)


def test_a_reader_that_has_died_spares_nothing_and_a_slow_one_keeps_its_claim(tmp_path):
    script = write_script(
        tmp_path,
        """
        import sys, time
        from muster import checkpointing
        from tests.checkpointing import seams

        with seams.short_claims(3):
            for restored in checkpointing.follow(sys.argv[1]):
                print(restored.step, flush=True)
                time.sleep(600)
        """,
    )
    with s.manager(tmp_path, **KEEP_ONE) as manager:
        s.save(manager, [1])
        arguments = [sys.executable, script, tmp_path / "store"]
        with subprocess.Popen(arguments, stdout=-1, env=os.environ | WITH_TESTS) as reader:
            try:
                assert reader.stdout.readline() == b"1\n"
                time.sleep(3.5)
                s.save(manager, [2])
            finally:
                reader.kill()
        assert s.stored_steps(tmp_path) == [1, 2]
        time.sleep(3)
        s.save(manager, [3])
        assert s.stored_steps(tmp_path) == [3]


TRAINER = """
    import os, signal, sys
    from muster import checkpointing
    root, ending = sys.argv[1:]
    manager = checkpointing.CheckpointManager(f"{root}/local", f"{root}/store")
    try:
        for step in range((manager.latest_step() or 0) + 1, 7):
            if (ending, step) == ("preempted", 2):
                os.kill(os.getpid(), signal.SIGTERM)
            manager.save(step, {"step": step})
            if manager.reached_preemption(step):
                break
            if (ending, step) == ("raises", 4):
                raise ValueError
            if (ending, step) == ("gives up", 5):
                raise KeyError
    except KeyError:
        sys.exit(1)
    finally:
        if ending in ("preempted", "raises"):
            manager.close()
    sys.exit(0)
    """


def test_it_waits_for_the_run_and_ends_with_it_but_not_at_a_preemption_or_a_crash(tmp_path):
    script, seen = write_script(tmp_path, TRAINER), []
    reader = follow(tmp_path / "store", timeout=100)
    thread = threading.Thread(target=lambda: seen.extend(r.step for r in reader), daemon=True)
    with logs() as messages:
        thread.start()
        until(lambda: any("Waiting for a run to start" in text for text in messages))
    assert not (tmp_path / "store").exists()
    for ending, last in (("preempted", 2), ("raises", 4), ("gives up", 5)):
        command(sys.executable, script, tmp_path, ending)
        with pytest.raises(TimeoutError, match=r"No new step has appeared in .* for 0.1 s"):
            assert [r.step for r in follow(tmp_path / "store", timeout=0.1, start=last)] == [last]
    command(sys.executable, script, tmp_path, "exits")
    thread.join(60)
    assert seen == [2, 4, 5, 6] and not thread.is_alive()
    assert [r.step for r in follow(tmp_path / "store", start=np.int32(3))] == [4, 5, 6]
    # It stays finished, whatever has opened the directory since.
    with s.manager(tmp_path, hosts=["reader"]) as manager:
        manager.restore()
        manager.delete(2)
    with pytest.raises(s.Crash), s.manager(tmp_path, hosts=["reader"]):
        raise s.Crash
    assert [r.step for r in follow(tmp_path / "store", timeout=60)] == [4, 5, 6]


def test_after_a_rollback_it_yields_the_new_saves_and_none_that_were_abandoned(tmp_path):
    with s.manager(tmp_path, every=1, asynchronous=False) as manager:
        s.save(manager, [1, 2, 3])
        reader = follow(tmp_path / "store", timeout=60)
        assert steps_of(reader, 2) == [1, 2]
        s.check(manager, 1, step=1)
        s.save(manager, [2], salt=7)
    assert [(r.step, r.state["step"]) for r in reader] == [(2, 9)]


def test_a_manager_that_only_reads_does_not_end_the_run(tmp_path):
    with s.manager(tmp_path, **KEEP_ONE) as manager:
        s.save(manager, [1])
        with s.manager(tmp_path, hosts=[1]) as other:
            s.check(other, 1)
        with pytest.raises(TimeoutError):
            list(follow(tmp_path / "store", timeout=0.1))
        s.save(manager, [2])


def test_only_the_trainer_ends_the_run_even_if_it_has_deleted_its_newest_step(tmp_path):
    s.train(tmp_path, [1], every=1)
    s.manager(tmp_path).close()
    with pytest.raises(TimeoutError):
        list(follow(tmp_path / "store", timeout=0.1))
    with s.manager(tmp_path, keep=1) as manager:
        s.save(manager, [2])
        manager.delete(2)
    assert [r.step for r in follow(tmp_path / "store", timeout=60)] == [1]


def test_a_reader_that_cannot_write_is_warned_and_goes_on(tmp_path):
    with s.manager(tmp_path) as manager:
        s.save(manager, [1])
    (tmp_path / "store" / "muster-notes" / "readers").touch()
    with logs() as messages:
        assert [r.step for r in follow(tmp_path / "store")] == [1]
    assert len(messages) == 1 and "Retention may delete steps before" in messages[0]


@pytest.mark.compat
def test_it_follows_a_trainer_that_uses_orbax(tmp_path):
    reader = follow(tmp_path, timeout=60)
    with ocp.CheckpointManager(tmp_path) as orbax:
        for step in (1, 2):
            orbax.save(step, args=ocp.args.StandardSave({"w": np.full(2, step)}))
            assert next(reader).state["w"].tolist() == [step] * 2
    assert not (tmp_path / "muster-notes").exists()


@testing.multiprocess(processes=2)
def test_an_evaluator_on_several_processes_gets_the_same_steps_on_each(tmp_path):
    with s.manager(tmp_path, **KEEP_ONE) as manager:
        s.save(manager, [1])
        reader = follow(tmp_path / "store", s.state(0, 2), timeout=60)
        s.assert_same(next(reader).state, s.state(1, 2))
        s.save(manager, [2, 3])
    for restored, step in zip(reader, [2, 3], strict=True):
        s.assert_same(restored.state, s.state(step, 2))
