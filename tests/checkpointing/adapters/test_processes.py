"""Both adapters on real processes: killed, wiped, preempted, and never closed."""

import functools
import os
import signal
import sys
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import v1

from muster import barrier, testing
from muster.checkpointing import BadNumbers, CheckpointError, orbax_v0
from tests.checkpointing import scenario as s
from tests.checkpointing.adapters.both import KINDS, V0, V1, RankedV0, Trainer, crashing, iterator
from tests.helpers import ROOT, command, logs, unsupervised, until, write_script


def train_until_killed(root):
    Trainer.before_commit = functools.partial(time.sleep, 100)  # Orbax never finishes step 4.
    trainers = [kind(root / name) for name, kind in KINDS.items()]
    for step in range(1, 8):
        for trainer in trainers:
            trainer.train([step])


def go_on(root):
    resumed = []
    for name, kind in KINDS.items():
        with kind(root / name, every=9) as trainer:
            resumed.append(trainer.steps()[-1])
            trainer.check(resumed[-1])
            trainer.train(range(resumed[-1] + 1, 12))
            trainer.wait()
            trainer.check(9, ask=9)
            trainer.train([10], salt=100)
            assert trainer.steps() == [4, 9, 10]
        with kind(root / name, plain=True) as orbax:
            orbax.check(10, salt=100)
            orbax.check(4, ask=4)
    return resumed


def test_a_job_is_killed_while_orbax_is_writing_and_a_host_is_wiped(tmp_path):
    with pytest.raises(testing.Killed):  # The first adapter has then committed step 6.
        testing.run(train_until_killed, tmp_path, faults=[testing.Kill(process=1, step=7)])
    for name, host in zip(KINDS, (0, 1), strict=True):
        testing.wipe_host(s.host(tmp_path / name, host))
    first, second = testing.run(go_on, tmp_path)
    assert first == second and first in ([6, 5], [6, 6])


class FailsOnOneProcess:
    async def save(self, directory):
        async def write():
            if jax.process_index() == 1:
                raise OSError("only here")

        return write()

    async def load(self, directory):
        raise AssertionError("It is never saved.")


def disagree(root):
    odd = jax.process_index() == 1
    with logs() as said, crashing(V1(root)) as trainer:
        trainer.train([1])
        items = {"state": s.state(2), "odd": FailsOnOneProcess()}
        assert not trainer.manager.save_checkpointables(2, items)
        if jax.process_index() == 0:  # One process alone may look.
            assert trainer.manager.metadata(1).step == trainer.manager.latest.step == 1
            assert trainer.manager.should_save(7) and "'odd' in RAM: OSError: only here" in said[0]
        assert trainer.manager.load(1, s.state(0) | {"step": 0.0})["step"] == 1.0  # By Orbax.
        barrier.wait()
    with crashing(V0(root / "v0")) as trainer:
        assert trainer.save(1, state=s.state(1) | {"step": 1 + 7 * jax.process_index()})
        barrier.wait()
    for name, kind in KINDS.items():
        with pytest.raises(BadNumbers, match="step 2"), kind(root / f"nan-{name}") as trainer:
            for step in range(1, 4):
                trainer.save(step, state={"w": np.full(2, np.nan if step > 1 and odd else 1.0)})
        assert s.stored_steps(root / f"nan-{name}") == [1]
    with logs() as said, V1(root / "back") as trainer:
        assert trainer.save(4, state=s.state(4) | {"step": 4 + odd})
        trainer.train([8, 9])
        trainer.load(4)
        trainer.train([5], salt=100)
        assert not trainer.save(5, metrics=None if odd else {"loss": 1})
    assert s.stored_steps(root / "back") == [4, 5]
    assert odd or "its own value of state.step, but Orbax" in said[0]
    with V1(root / "back", plain=True) as orbax:
        orbax.check(5, salt=100)
        assert orbax.notes(5)[1] == {"loss": 1}
    with pytest.raises((CheckpointError, barrier.BarrierError)), V0(root / "ahead") as trainer:
        trainer.train([1])
        for step in [] if odd else [2, 3]:  # The other process is closing, and must wait for these.
            args = ocp.args.Composite(state=ocp.args.StandardSave({"at": step}))
            assert trainer.manager.save(step, args=args)
    barrier.wait()
    assert s.stored_steps(root / "ahead") == [1]
    with pytest.raises((s.Crash, barrier.BarrierError)), V0(root / "alone") as trainer:
        trainer.train([1])
        trainer.wait()
        if jax.process_index() == 1:
            raise s.Crash


def test_processes_agree_and_one_process_goes_on_from_two(tmp_path):
    testing.run(disagree, tmp_path)
    assert s.stored_steps(tmp_path) == s.stored_steps(tmp_path / "alone") == []
    with V1(tmp_path, host=1) as trainer:
        s.assert_same(trainer.manager.load(None, s.state(0)), s.state(1))
    # Its processes had different values of `step`. Orbax would have stored that of process 0.
    V0(tmp_path / "v0", host=0).manager.close()  # No load has said how to shard the state here.
    for root in (tmp_path, tmp_path / "v0"):
        with ocp.StandardCheckpointer() as orbax:
            s.assert_same(orbax.restore(root / "store/1/state", s.state(0)), s.state(1))
        position = (root / "store/1/data/process_1-of-2.json").read_text()
        assert position.split() == ["{", '"next_index":', "11", "}"]


PRELUDE = f"""
    import os, pathlib, signal, sys
    sys.path.insert(0, {str(ROOT)!r})
    import jax
    from muster import runtime
    from tests.checkpointing.adapters.both import V0, V1, RankedV0
    root = pathlib.Path(sys.argv[1])
"""


def test_a_sigterm_during_a_hang_then_the_agreed_step_then_an_exit_each_store_a_step(tmp_path):
    source = """
    runtime.initialize()
    import numpy as np
    from jax.experimental import multihost_utils
    from orbax.checkpoint import v1
    from muster.checkpointing import orbax_v1
    from tests.helpers import until
    trainers = [RankedV0(root / "v0", every=10**6), V1(root / "v1", every=10**6)]
    me = jax.process_index()
    usual = orbax_v1.Checkpointer(root / "usual", local_directory=root / f"usual-{me}")
    wide = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P())
    wide = jax.make_array_from_callback((4, 2), wide, lambda _: np.ones((4, 2), np.float32))
    for step in range(1, 5000):
        for trainer in trainers:
            assert trainer.save(step, metrics={"loss": step}, custom_metadata={"at": step})
        if step <= 5:
            usual.save_async(step, {"at": step, "wide": wide})
        if step == 3 and me == 0:  # Getters are local.
            assert all(m.should_save(4) for m in (usual, *(t.manager for t in trainers)))
        if step == 5:
            if me == 1:
                (root / "stuck").touch()
                until((root / "go").exists)
            multihost_utils.sync_global_devices("process 0 hangs in a collective")
            assert trainers[1].save(5, salt=100, force=True)
        if trainers[0].manager.reached_preemption(step):
            break
    print("stopped at", step)
    trainers[1].train([step + 1])
    """
    stores = [tmp_path / "v0/store", tmp_path / "v1/store", tmp_path / "usual"]
    with unsupervised(write_script(tmp_path, PRELUDE + source), 2, tmp_path) as children:
        until(lambda: (tmp_path / "stuck").exists() or children[1].poll())
        children[0].terminate()
        until(lambda: all((store / "5").exists() for store in stores), 25)
        for name, kind in [("v0", RankedV0), ("v1", V1)]:
            with kind(tmp_path / name, plain=True) as orbax, ocp.StandardCheckpointer() as reader:
                assert orbax.steps() == [5] and orbax.notes(5) == ({"at": 5}, {"loss": 5})
                s.assert_same(reader.restore(orbax.store / "5/state", s.state(0)), s.state(5))
                assert "51" in (orbax.store / "5/data/process_1-of-2.json").read_text()
        target = {"at": 0, "wide": np.zeros((4, 2), np.float32)}
        s.assert_same(v1.load(stores[2] / "5", target), {"at": 5, "wide": target["wide"] + 1})
        (tmp_path / "go").touch()
        statuses, outputs = [c.wait(60) for c in children], [c.log.read_text() for c in children]
    assert statuses == [0, 0], outputs
    (step,) = {int(output.partition("stopped at ")[2].split()[0]) for output in outputs}
    assert s.stored_steps(tmp_path / "v0") == sorted({5, step})
    assert s.stored_steps(tmp_path / "v1") == sorted({5, step, step + 1})
    with ocp.StandardCheckpointer() as reader:
        last = reader.restore(stores[1] / f"{step + 1}/state", s.state(0))
        s.assert_same(last, s.state(step + 1))
        s.assert_same(reader.restore(stores[1] / "5/state", s.state(0)), s.state(105))


def test_an_error_after_a_sigterm_stores_a_step_although_the_peer_saves_on_and_hangs(tmp_path):
    source = """
    import os, signal, sys
    import jax, numpy as np, orbax.checkpoint as ocp
    from jax.experimental import multihost_utils
    from muster import runtime
    from muster.checkpointing import orbax_v0
    runtime.initialize()
    root, me = sys.argv[1], jax.process_index()
    never = ocp.checkpoint_managers.SpecificStepsPolicy([])
    options = ocp.CheckpointManagerOptions(save_decision_policy=never)
    with orbax_v0.CheckpointManager(
        f"{root}/store", options=options, local_directory=f"{root}/host-{me}"
    ) as manager:
        for step in (1, 2, 3):
            if (step, me) == (3, 1):
                os.kill(os.getpid(), signal.SIGTERM)
                raise RuntimeError("The same signal has ended the data loader.")
            manager.save(step, args=ocp.args.StandardSave({"w": np.full(2, step)}))
        multihost_utils.sync_global_devices("the next step")
    """
    with unsupervised(write_script(tmp_path, source), 2, tmp_path) as children:
        until(lambda: (tmp_path / "store/2").exists() or children[1].poll(), 120)
    with ocp.CheckpointManager(tmp_path / "store") as orbax:
        restored = orbax.restore(2, args=ocp.args.StandardRestore({"w": np.zeros(2, int)}))
    assert restored["w"].tolist() == [2, 2]


ENDINGS = """
    import ctypes, threading, time
    import numpy as np, orbax.checkpoint as ocp
    from muster.checkpointing import orbax_v0
    from tests.helpers import until

    def killed_after_a_synchronous_save(root):
        never = ocp.checkpoint_managers.SpecificStepsPolicy([])
        options = ocp.CheckpointManagerOptions(
            save_decision_policy=never, enable_async_checkpointing=False
        )
        manager = orbax_v0.CheckpointManager(root, options=options, local_directory=f"{root}-ram")
        assert manager.save(1, args=ocp.args.StandardSave({"w": np.ones(1 << 22)}))
        os.kill(os.getpid(), signal.SIGKILL)

    def terminated(root):
        trainer = V1(root, every=100, keep=ocp.checkpoint_managers.EveryNSteps(100))
        for step in range(1, 20):
            trainer.train([step])
            if step == 2:
                os.kill(os.getpid(), signal.SIGTERM)

    def terminated_while_stuck_in_c(root):
        def scheduler():
            until(lambda: mutex.raw != bytes(64))
            time.sleep(0.2)  # Too early is harmless: Python would then run the handler.
            os.kill(os.getpid(), signal.SIGTERM)
            until((root / "store/2").exists)
            os.kill(os.getpid(), signal.SIGKILL)

        V0(root).train([1, 2])
        mutex = ctypes.create_string_buffer(64)
        threading.Thread(target=scheduler).start()
        for _ in range(2):
            ctypes.CDLL(None).pthread_mutex_lock(mutex)

    def last_write_fails(root):
        V0.before_commit = staticmethod(lambda: 1 / 0)
        V0(root).train([1])

    def milestone_fails(root):
        V1.before_commit = staticmethod(lambda: 1 / 0)
        V1(root).save(1, force=True)

    def last_step_is_bad(root):
        trainer = V1(root)
        for step, value in [(1, 1.0), (2, np.nan)]:
            trainer.save(step, state={"w": np.full(2, value)})

    def crashes_on_a_bad_step(root):
        last_step_is_bad(root)
        raise FloatingPointError

    # They share the imports. JAX has started nothing yet, so each child is a script of its own.
    for name in sys.argv[2:]:
        if not (child := os.fork()):
            signal.alarm(60)
            globals()[name](root / name)
            break
        print(name, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def test_each_way_for_a_lone_script_to_end_stores_its_step_or_fails(tmp_path):
    expected = {
        "killed_after_a_synchronous_save": (-signal.SIGKILL, None),
        "terminated": (-signal.SIGTERM, [3]),  # A step later, and whatever retention says.
        "terminated_while_stuck_in_c": (-signal.SIGKILL, [2]),
        "last_write_fails": (1, []),
        "milestone_fails": (1, []),
        "last_step_is_bad": (1, [1]),
        "crashes_on_a_bad_step": (1, [1]),
    }
    result = command(sys.executable, write_script(tmp_path, PRELUDE + ENDINGS), tmp_path, *expected)
    statuses = dict(line.split() for line in result.stdout.splitlines())
    for name, (status, steps) in expected.items():
        assert int(statuses[name]) == status, (name, result.stderr)
        assert steps is None or s.stored_steps(tmp_path / name) == steps, (name, result.stderr)
    assert result.stderr.count("newest step may be in RAM only") == 3, result.stderr
    root = tmp_path / "killed_after_a_synchronous_save"
    with orbax_v0.CheckpointManager(root, local_directory=f"{root}-ram") as manager:
        assert manager.restore(1)["w"].sum() == 1 << 22


def test_an_error_after_a_sigterm_makes_the_newest_step_persistent(tmp_path):
    with pytest.raises(s.Crash), V0(tmp_path) as trainer:
        trainer.train([1, 2])
        os.kill(os.getpid(), signal.SIGTERM)
        raise s.Crash
    with V0(tmp_path, plain=True) as orbax:
        assert orbax.load(2)[1].get_state() == iterator(2).get_state()
