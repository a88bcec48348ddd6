"""What launchers do with their hosts' RAM, for each kind of manager. The hosts share loopback."""

import contextlib
import os
import re
import subprocess

import numpy as np
import orbax.checkpoint as ocp
import pytest

from muster import checkpointing
from tests.helpers import MUSTER, ONE_DEVICE, until, write_script

# It never asks about preemption, and has no `close`. Orbax never finishes a step that is due.
TRAINER = """
    import itertools, os, pathlib, sys, time
    import jax, numpy as np, orbax.checkpoint as ocp
    from muster import checkpointing, runtime
    from muster.checkpointing import orbax_v0, orbax_v1

    root, (kind, host) = pathlib.Path(__file__).parent, sys.argv[1:]
    runtime.initialize()
    local, store = root / f"{host}-{os.environ['MUSTER_LOCAL_PROCESS_ID']}", root / "store"
    split = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("x",)), jax.P("x"))

    def state(step):
        return {"x": jax.make_array_from_callback((12,), split, lambda i: np.arange(12)[i] + step)}

    def hold_up_orbax(event, arguments):
        if event == "os.rename" and "orbax-checkpoint-tmp" in str(arguments[0]):
            time.sleep(600 * (os.fspath(arguments[1]) == str(store / "run_003")))

    if os.environ.get("HOLD"):
        sys.addaudithook(hold_up_orbax)
    names = ocp.step.standard_name_format(step_prefix="run", step_format_fixed_length=3)
    due = ocp.checkpoint_managers.SpecificStepsPolicy([3])
    if kind == "v0":
        options = ocp.CheckpointManagerOptions(step_name_format=names, save_decision_policy=due)
        manager = orbax_v0.CheckpointManager(store, options=options, local_directory=local)
        start = manager.latest_step()
        found = start and manager.restore(start, args=ocp.args.StandardRestore(state(0)))
        save = lambda step: manager.save(step, args=ocp.args.StandardSave(state(step)))
    elif kind == "v1":
        manager = orbax_v1.Checkpointer(
            store, local_directory=local, step_name_format=names, save_decision_policy=due
        )
        start = manager.latest and manager.latest.step
        found = start and manager.load(start, state(0))
        save = lambda step: manager.save_async(step, state(step))
    else:
        sparse = {"parity": 2, "save_interval_steps": 5} if kind == "parity" else {}
        options = checkpointing.CheckpointManagerOptions(
            local=checkpointing.LocalCheckpointOptions(**sparse),
            persistent=checkpointing.PersistentCheckpointOptions(step_name_format=names),
        )
        manager = checkpointing.CheckpointManager(local, store, options=options)
        restored = manager.restore(state(0))
        start, found = (restored.step, restored.state) if restored else (None, None)
        save = lambda step: manager.save(step, state(step))
    assert not start or (found["x"] == state(start)["x"]).all()
    for step in itertools.count((start or 0) + 1):
        print("step", step)
        save(step)
        if step == int(os.environ.get("CRASH", 0)):
            os._exit(7) if jax.process_index() else time.sleep(600)
        if (root / "finish").exists() and step % 10 == 0:
            break
        time.sleep(0.03)
    """


def values(path):
    (item,) = (path / name for name in ("default", "state") if (path / name).exists())
    target = {"x": np.zeros(12, np.int32)}
    return ocp.StandardCheckpointer().restore(item, target)["x"].tolist()


@pytest.mark.parametrize("kind", ["native", "v0", "v1"])
def test_a_launcher_that_gives_up_stores_the_newest_step(tmp_path, cli, kind):
    script = write_script(tmp_path, TRAINER)
    result = cli("run", "-n", "2", script, kind, "host", CRASH="9", HOLD="1")
    step = int(re.search(r"Step (\d+) is in the store", result.stderr)[1])
    assert result.returncode == 7 and step in (8, 9)
    for number in [step] if kind == "native" else [3, step]:
        assert values(tmp_path / "store" / f"run_{number:03}") == list(range(number, number + 12))
    assert list(tmp_path.glob("host-0/*/slot-*")) and not list(tmp_path.glob("*/*/finished"))


@pytest.mark.parametrize("kind", ["parity", "v0", "v1"])
def test_two_of_three_hosts_hand_over_and_the_last_frees_its_ram(tmp_path, kind):
    script, logs = write_script(tmp_path, TRAINER), [tmp_path / f"log-{n}" for n in range(3)]
    flags = "--rendezvous", tmp_path / "job", "--address=127.0.0.1", "--hosts=1:3", "--spare=none"

    def steps():
        return [int(step) for step in re.findall(r"step (\d+)\n", logs[2].read_text())]

    with contextlib.ExitStack() as stack:
        launchers = []
        for host, log in enumerate(logs):
            launcher = subprocess.Popen(
                [*MUSTER, "run", *flags, f"--host-arg=host{host}", script, kind],
                env=os.environ | ONE_DEVICE,
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
            )
            stack.callback(lambda log=log: print(log.read_text()))
            stack.callback(stack.enter_context(launcher).kill)
            launchers.append(launcher)
        until(lambda: len(steps()) > 5, 120)
        for launcher in launchers[:2]:
            launcher.terminate()
        assert [launcher.wait(60) for launcher in launchers[:2]] == [143, 143]
        assert len(list(tmp_path.glob("host[01]-0/*/finished"))) == 2
        assert {path.name for path in (tmp_path / "store").glob("run_???")} <= {"run_003"}
        (tmp_path / "finish").touch()
        assert launchers[2].wait(60) == 0
    last = steps()[-1]
    assert steps() == list(range(1, last + 1))
    assert values(tmp_path / "store" / f"run_{last:03}") == list(range(last, last + 12))
    assert not list(tmp_path.glob("host2-0/*/slot-*"))


def test_a_run_that_opens_a_directory_frees_the_finished_ones_and_no_other(tmp_path):
    def train(name):
        manager = checkpointing.CheckpointManager(tmp_path / "ram", tmp_path / name)
        manager.save(1, {"x": np.zeros(3)})
        manager.wait_until_finished()
        return manager

    def runs():
        return {path.parent for path in tmp_path.glob("ram/*/slot-*")}

    with pytest.raises(ZeroDivisionError), train("crashed"):
        raise ZeroDivisionError
    crashed = runs()
    for name in "abc":
        train(name).close()
        assert len(runs()) == 2 and crashed < runs()
    with checkpointing.CheckpointManager(tmp_path / "ram", tmp_path / "a") as manager:
        assert manager.restore().step == 1
