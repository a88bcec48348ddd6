import os
import signal
import subprocess

import psutil
import pytest

from tests.helpers import MUSTER, ONE_DEVICE, command, until, write_script


def test_output_is_prefixed_arguments_pass_and_a_restart_resumes(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, signal, sys
        assert "jax" not in sys.modules
        import jax
        from muster import checkpointing, runtime

        assert runtime.initialize().launcher == "muster"
        with checkpointing.CheckpointManager(f"{__file__}.{jax.process_index()}") as manager:
            restored = manager.restore({"x": 0})
            print("restored", restored and restored.step, sys.argv[1:])
            manager.save(restored.step + 1 if restored else 1, {"x": 0})
            manager.wait_until_finished()
            if os.environ["MUSTER_RESTART_COUNT"] == "0" and jax.process_index() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
        """,
    )
    result = command(*MUSTER, "run", "-n", "2", "--restarts", "1", script, "-n", "a b", "--help")
    assert result.returncode == 0, result.stdout
    assert (
        "[1] restored None ['-n', 'a b', '--help']" in result.stdout
        and "[0] restored 1" in result.stdout
    )
    assert "process 1 was killed by SIGKILL. Restart 1 of 1." in result.stderr


def test_a_process_that_raises_ends_a_job_that_would_hang_and_the_first_status_counts(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, sys, time
        from muster import runtime

        runtime.initialize()
        if os.environ["MUSTER_PROCESS_ID"] == "0":
            time.sleep(600)
        if os.environ["MUSTER_RESTART_COUNT"] == "0":
            sys.exit(7)
        raise ValueError("second")
        """,
    )
    result = command(*MUSTER, "run", "-n", "2", "--restarts", "1", script, timeout=90)
    assert result.returncode == 7
    assert "[1] ValueError: second" in result.stdout and "bootstrap" not in result.stdout


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, 5), (signal.SIGINT, 5), (signal.SIGKILL, -9)]
)
def test_signals_are_forwarded_and_no_child_is_left(tmp_path, number, status):
    script = write_script(
        tmp_path,
        """
        import os, signal, subprocess, sys, time
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: sys.exit(5))
        helper = subprocess.Popen(["sleep", "600"])
        open(f"{__file__}-{os.getpid()}-{helper.pid}", "w").close()
        time.sleep(600)
        """,
    )
    arguments = [*MUSTER, "run", "-n", "2", "--restarts", "3", script]
    with subprocess.Popen(arguments, env=os.environ | ONE_DEVICE) as launcher:
        try:
            until(lambda: len(list(tmp_path.glob("script.py-*"))) == 2)
            family = psutil.Process(launcher.pid).children(recursive=True)
            launcher.send_signal(number)
            assert launcher.wait(30) == status
        finally:
            launcher.kill()
    assert len(family) == 5 and len(list(tmp_path.glob("script.py-*"))) == 2
    until(
        lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in family), 20
    )
