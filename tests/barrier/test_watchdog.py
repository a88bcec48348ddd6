"""Hangs away from any barrier, with no help from `muster run` unless a test is about its flags."""

import re
import signal
import socket
import sys

import numpy as np
import pytest

from muster import barrier
from tests.helpers import MUSTER, WITH_TESTS, command, unsupervised, until, write_script

HOST = socket.gethostname()

HANGING = """
    import ctypes, os, signal, sys, time
    import jax
    from jax.experimental import multihost_utils
    from muster import barrier, runtime

    def sleeps():
        time.sleep(600)

    def stops():
        os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(600)

    def holds():
        while True:
            ctypes.PyDLL(None).sleep(600)

    runtime.initialize()
    multihost_utils.process_allgather(0)
    with barrier.watchdog(timeout=2):
        for step in range(10):
            if step == 5 and jax.process_index() == int(sys.argv[2]):
                globals()[sys.argv[1]]()
            multihost_utils.process_allgather(step)
            barrier.progress(step)
    """


@pytest.mark.compat
@pytest.mark.parametrize(
    ("function", "odd", "condition"),
    [("sleeps", 1, "is"), ("stops", 0, "is stopped"), ("holds", 0, "holds the GIL")],
)
def test_the_report_names_the_odd_process_and_every_process_exits(
    tmp_path, function, odd, condition
):
    with unsupervised(write_script(tmp_path, HANGING), 3, function, str(odd)) as job:
        statuses = [child.wait(60) for child in job]
        logs = [child.log.read_text() for child in job]
    assert set(statuses) <= {124, -signal.SIGKILL} and statuses[2] == 124, logs
    culprit = (
        rf"process {odd} \({HOST}\) {condition} at script.py:\d+ in {function}, .*after step 4"
    )
    others = rf"processes {'0, 2' if odd else '1-2'} \({HOST}\) are at .*script.py:\d+ in <module>"
    assert re.search(rf"no progress for 2 s, so the job ends.\n  {culprit}\n  {others}", logs[0]), (
        logs
    )
    assert all(re.search(culprit, log) for log in logs)


def test_slow_phases_are_spared_and_a_watchdog_may_only_report(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, time
        from muster import barrier, runtime

        runtime.initialize()
        barrier.wait()
        with barrier.watchdog(1.5):
            if os.environ["RANK"] == "0":
                with barrier.watchdog(60):  # The other process waits for it outside this block.
                    time.sleep(3)
            barrier.wait()
        time.sleep(2)
        print("quiet so far")
        with barrier.watchdog(0.5, exit=False):
            while not os.path.exists(f"{__file__}.go"):
                time.sleep(0.05)
        """,
    )
    with unsupervised(script, 2) as job:
        until(lambda: "no progress" in job[0].log.read_text())
        script.with_suffix(".py.go").touch()
        assert [child.wait(60) for child in job] == [0, 0]
        before, _, after = job[0].log.read_text().partition("quiet so far")
    assert "no progress" not in before and after.count("no progress for 0.5 s.\n") == 1


def test_no_watchdog_cuts_short_an_upload_that_is_being_waited_for(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, time
        from muster import barrier, checkpointing, runtime
        from tests.checkpointing import seams

        seams.before_publishing(lambda step: time.sleep(3)).start()
        runtime.initialize()
        me = os.environ["MUSTER_PROCESS_ID"]
        manager = checkpointing.CheckpointManager(f"{__file__}.{me}", f"{__file__}.store")
        manager.save(0, {"x": 0})
        if me == "0":
            manager.wait_until_finished()
        barrier.wait()
        manager.save(1, {"x": 0})
        """,
    )
    result = command(*MUSTER, "run", "-n", "2", "--hang-timeout", "2", script, **WITH_TESTS)
    assert result.returncode == 0 and (tmp_path / "script.py.store" / "1").is_dir(), result


def test_forked_children_have_watchdogs_of_their_own_and_a_monitor_is_nobodys_child(tmp_path):
    script = write_script(
        tmp_path,
        """
        import multiprocessing, os, time
        import psutil
        vars(os).pop("memfd_create", None)  # As in the Python of conda-forge.
        from muster import barrier

        def trial(seconds):
            with barrier.watchdog(1):
                time.sleep(seconds)

        with barrier.watchdog(60):
            for seconds in (600, 0.3):
                child = multiprocessing.get_context("fork").Process(target=trial, args=[seconds])
                child.start()
                child.join()
                print(child.exitcode)
            print(psutil.Process().children())
        """,
    )
    result = command(sys.executable, script)
    assert (result.returncode, result.stdout.split()) == (0, ["124", "0", "[]"]), result


def test_a_process_alone_has_a_watchdog_too(tmp_path):
    source = "from muster import barrier\nimport time\nwith barrier.watchdog(0.5): time.sleep(600)"
    result = command(sys.executable, write_script(tmp_path, source))
    assert result.returncode == 124 and "is at script.py:3 in <module>" in result.stderr


def test_the_flags_time_the_start_and_the_steps_apart(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, time
        attempt = os.environ["MUSTER_RESTART_COUNT"]
        from muster import barrier

        def compile_for(seconds):
            time.sleep(seconds)

        if attempt == "0":
            compile_for(600)
        compile_for(1.5)
        print("first step")
        barrier.progress(7)
        time.sleep(600 * (attempt == "1"))
        """,
    )
    flags = ["--restarts", "2", "--hang-timeout", "0.8", "--start-timeout", "8"]
    result = command(*MUSTER, "run", *flags, script)
    assert result.returncode == 0 and result.stdout.count("first step") == 2, result.stdout
    first, second = (line for line in result.stderr.splitlines() if " muster: " in line)
    assert "no progress within the first 8 s" in first and "in compile_for" in first
    assert "no progress for 0.8 s" in second and "after step 7. Restart 2 of 2." in second


def test_the_start_timeout_holds_for_a_script_that_hangs_before_it_imports_muster(tmp_path):
    script = write_script(tmp_path, "import time; time.sleep(600)")
    result = command(*MUSTER, "run", "--start-timeout", "0.1", script)
    assert result.returncode == 124 and "no progress within the first 0.1 s" in result.stderr


def test_bad_arguments_are_refused():
    barrier.progress(np.int32(3))
    with pytest.raises(TypeError, match="step must be an integer"):
        barrier.progress(1.5)
    with pytest.raises(ValueError, match="positive number of seconds"), barrier.watchdog(0):
        pass
