import contextlib
import functools
import os
import pathlib
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils

from muster import checkpointing, testing
from tests.checkpointing import seams
from tests.helpers import gone, until


def echo(*args, **kwargs):
    return jax.process_index(), args, kwargs


def test_run_carries_arguments_and_returns_one_result_per_process():
    values = (
        pathlib.Path("a b/é"),
        b"\0",
        {1, 2},
        range(3),
        echo,
        np.dtype("int8"),
        jax.P("x", None),
    )
    results = testing.run(functools.partial(echo, 1, key="k"), *values)
    assert results == [(process, (1, *values), {"key": "k"}) for process in range(2)]


def test_bad_calls_are_refused_before_any_launch():
    with pytest.raises(TypeError, match="top level"):
        testing.run(lambda: 0)
    with pytest.raises(TypeError, match="type object"):
        testing.run(echo, object())
    with pytest.raises(ValueError, match="processes must be at least 1"):
        testing.run(echo, processes=0)
    with pytest.raises(ValueError, match="does not have"):
        testing.run(echo, faults=[testing.Kill(process=2, step=0)])
    with pytest.raises(ValueError, match="after must be one of"):
        testing.Kill(process=0, step=0, after="lunch")
    with pytest.raises(TypeError, match="parentheses"):
        testing.multiprocess(echo)


def misbehave(how, directory):
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    (directory / f"{os.getpid()} {helper.pid}").touch()
    multihost_utils.sync_global_devices("started")
    if jax.process_index() == 1:
        print("last words")
        {
            "raise": lambda: 1 / 0,
            "die": lambda: os._exit(3),
            "hang": lambda: time.sleep(600),
            "pass": int,
        }[how]()
    multihost_utils.sync_global_devices("a collective, which nothing can interrupt")


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", r"Process 1 failed(.|\n)*in misbehave(.|\n)*ZeroDivisionError(.|\n)*last words"),
        ("die", r"process 1 exited with status 3(.|\n)*last words"),
        ("hang", r"Timed out after 15 s(.|\n)*in misbehave"),
        ("pass", None),
    ],
)
def test_a_failure_is_reported_and_no_child_outlives_the_call(tmp_path, how, message):
    failure = (
        pytest.raises(testing.ProcessFailure, match=message)
        if message
        else contextlib.nullcontext()
    )
    with seams.without_shared_launches(), failure:
        testing.run(misbehave, how, tmp_path, timeout=15 if how == "hang" else 300)
    pids = [int(pid) for path in tmp_path.iterdir() for pid in path.name.split()]
    assert len(pids) == 4
    until(lambda: all(map(gone, pids)), timeout=10)


def skip_or_fail():
    if jax.process_index() == 1:
        pytest.skip("not here")
    time.sleep(1)
    raise ValueError("but here")


def test_a_skip_on_one_process_hides_no_failure_on_another():
    with pytest.raises(testing.ProcessFailure, match="but here"):
        testing.run(skip_or_fail)


def process_id():
    return os.getpid()


def test_reused_processes_end_with_their_block():
    with testing.reuse_processes():
        pids = testing.run(process_id)
        assert testing.run(process_id) == pids
    assert all(map(gone, pids))


def save_twice(root):
    with checkpointing.CheckpointManager(root / str(jax.process_index())) as manager:
        manager.save(1, 0)
        manager.save(2, 0)
    return manager.save_stats()[0].seconds["agree"]


def test_a_delay_holds_up_its_process_and_a_fault_that_never_fires_fails(tmp_path):
    delay = testing.Delay(process=1, step=1, after="checksum", seconds=1)
    waited = testing.run(save_twice, tmp_path / "a", faults=[delay])
    assert waited[0] > waited[1]
    with pytest.raises(testing.ProcessFailure, match="never reached the fault"):
        testing.run(save_twice, tmp_path / "b", faults=[testing.Kill(process=0, step=9)])


def test_only_a_managers_directory_can_be_wiped_or_damaged(tmp_path):
    for fault in (testing.wipe_host, testing.damage_file):
        with pytest.raises(ValueError, match="has never been one"):
            fault(tmp_path)
    assert tmp_path.exists()
