"""After `initialize`, one failure ends every process, with no help from `muster run`.

Left to JAX, each of these jobs would last 100 s or more. `benchmarks/cluster.py` has the times.
"""

import contextlib
import signal
import textwrap

import pytest

from tests.helpers import WITH_TESTS, unsupervised, until, write_script

PRELUDE = """
import atexit, ctypes, os, signal, sys, threading, time
import jax
from jax.experimental import multihost_utils
from muster import barrier, checkpointing, runtime
me = int(os.environ["RANK"])
runtime.initialize()
print("connected")
multihost_utils.process_allgather(0)
"""


def start(tmp_path, body, processes, **environment):
    script = write_script(tmp_path, PRELUDE + textwrap.dedent(body))
    return unsupervised(script, processes, **WITH_TESTS, **environment)


@pytest.mark.compat
@pytest.mark.parametrize("raiser", [0, 2])
def test_a_process_that_raises_ends_the_job_and_each_names_the_cause(tmp_path, raiser):
    body = f"""
        sys.excepthook = sys.__excepthook__  # As many libraries do.
        if me == {raiser}:
            atexit.register(print, "exit handlers ran")
            raise ValueError("the loss is NaN")
        while me == 1:
            ctypes.PyDLL(None).sleep(600)  # It holds the GIL.
        multihost_utils.process_allgather(1)
        """
    with start(tmp_path, body, 3) as job:
        statuses = [child.wait(60) for child in job]
        assert 0 not in statuses and statuses[raiser] == 1
        for child in job:
            until(lambda child=child: "ValueError: the loss is NaN" in child.log.read_text(), 5)
        assert f"because process {raiser} (" in job[1].log.read_text()
        assert "exit handlers ran" in job[raiser].log.read_text()


def test_an_error_inside_a_manager_is_named_before_the_errors_that_it_causes(tmp_path):
    body = """
        with checkpointing.CheckpointManager(f"{__file__}.{me}", f"{__file__}.store") as manager:
            for step in range(1000):
                manager.save(step, {"x": 0})
                if (me, step) == (1, 5):
                    raise ValueError("the loss is NaN")
        """
    with start(tmp_path, body, 2) as job:
        assert 0 not in [child.wait(60) for child in job]
        assert "raised ValueError: the loss is NaN" in job[0].log.read_text()


def test_a_process_that_is_slow_to_finalise_still_exits_with_status_1(tmp_path):
    body = """
        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(600)

        sys.slow = Slow()
        raise ValueError("the loss is NaN")
        """
    with start(tmp_path, body, 2) as job:
        assert [child.wait(60) for child in job] == [1, 1]


# In each of these jobs, the processes do nothing but wait for 8 s or more.
IDLE = {
    "rescue": """
        from tests.checkpointing import seams

        seams.before_publishing(lambda step: time.sleep(8 * (step == 0))).start()
        manager = checkpointing.CheckpointManager(f"{__file__}.{me}", f"{__file__}.store")
        for step in range(1000 if me else 2):
            manager.save(step, {"x": 0})
        """,
    "killed": "time.sleep(600) if me == 0 else os.kill(os.getpid(), signal.SIGKILL)",
    "recoverable": """
        import psutil

        other = psutil.Process(barrier.all_gather(os.getpid())[1])
        if me == 1:
            raise ValueError("the loss is NaN")
        while other.is_running() and other.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.05)
        time.sleep(7)
        print("survived")
        time.sleep(600)
        """,
    "shut down": """
        jax.distributed.shutdown()
        if me == 1:
            raise ValueError("this is no longer the job's concern")
        time.sleep(8)
        """,
}


@pytest.fixture(scope="module")
def idle(tmp_path_factory):
    """The jobs of `IDLE`, which run side by side so that they wait at the same time."""
    with contextlib.ExitStack() as stack:
        jobs = {}
        for name, body in IDLE.items():
            variables = {"JAX_ENABLE_RECOVERABILITY": "1"} if name == "recoverable" else {}
            job = start(tmp_path_factory.mktemp("job"), body, 2, **variables)
            jobs[name] = first, _ = stack.enter_context(job)
            # One at a time, since eight imports of JAX at once would starve the first jobs.
            until(lambda first=first: "connected" in first.log.read_text())
        yield jobs


def test_an_error_that_a_rescue_causes_does_not_cut_the_rescue_short(idle):
    job = idle["rescue"]
    assert [child.wait(60) for child in job] == [0, 1]
    assert (job[0].log.parent / "script.py.store" / "1").is_dir()


def test_a_killed_process_ends_the_others(idle):
    job = idle["killed"]
    assert [child.wait(60) for child in job] == [1, -signal.SIGKILL]
    assert "the job ends, because process 1 (" in job[0].log.read_text()


def test_with_recoverability_survivors_outlive_an_error_until_a_sigterm_ends_them(idle):
    job = idle["recoverable"]
    until(lambda: "survived" in job[0].log.read_text())
    assert job[1].wait(60) == 1
    job[0].terminate()
    assert job[0].wait(20) == -signal.SIGTERM


def test_an_error_after_the_job_has_shut_down_ends_no_other_process(idle):
    assert [child.wait(60) for child in idle["shut down"]] == [0, 1]
