import contextlib
import os
import re
import signal
import subprocess

import psutil
import pytest

from muster.launcher import _internal as _launcher
from muster.runtime._spare import Point
from tests.helpers import MUSTER, ONE_DEVICE, command, gone, until, write_script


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
    all_end(family)


def all_end(family):
    until(lambda: all(gone(process.pid) for process in family), 20)


SAVING = """
    import os, pathlib, time
    import jax
    from muster import checkpointing, runtime

    runtime.initialize()
    attempt, me = os.environ["MUSTER_RESTART_COUNT"], jax.process_index()
    root = pathlib.Path(__file__).parent
    print("setting up", attempt)
    (root / f"setup-{attempt}-{me}-{os.getpid()}").touch()
    with checkpointing.CheckpointManager(root / f"host-{me}") as manager:
        restored = manager.restore({"x": 0})
        manager.save(restored.step + 1 if restored else 0, {"x": 0})
        manager.wait_until_finished()
        (root / f"saved-{attempt}-{me}-{os.getpid()}").touch()
        while not (root / "finish").exists():
            time.sleep(0.05)
        print("finished at step", manager.latest_step())
    """


@contextlib.contextmanager
def launched(root, *options):
    """Yields the launcher of SAVING, and a function that waits for both processes' marks."""

    def reached(mark):
        until(lambda: len(list(root.glob(f"{mark}-*"))) == 2)
        return {int(path.name.split("-")[-1]) for path in root.glob(f"{mark}-*")}

    arguments = [*MUSTER, "run", "-n", "2", *options, write_script(root, SAVING)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(arguments, env=os.environ | ONE_DEVICE, **pipes) as launcher:
        try:
            yield launcher, reached
        finally:
            launcher.kill()


def pythons(launcher):
    children = psutil.Process(launcher.pid).children()
    return {child.pid for child in children if child.name() != "sh"}


@pytest.mark.compat
def test_spares_take_over_one_after_another_and_a_dead_one_costs_no_restart(tmp_path):
    with launched(tmp_path, "--restarts", "2", "--spare", "setup") as (launcher, reached):
        spare = reached("setup-1")
        assert not list(tmp_path.glob("saved-1-*"))
        os.kill(min(reached("saved-0")), signal.SIGKILL)
        assert reached("saved-1") == spare

        doomed = reached("setup-2")
        os.kill(min(doomed), signal.SIGKILL)
        until(lambda: not any(map(psutil.pid_exists, doomed)))
        os.kill(min(spare), signal.SIGKILL)
        last = reached("saved-2")
        assert not last & doomed and pythons(launcher) == last
        (tmp_path / "finish").touch()
        output = launcher.communicate(timeout=60)[0]
    assert launcher.returncode == 0 and output.count("finished at step 2") == 2
    assert output.index("Restart 1 of 2") < output.index("[0] setting up 1")
    assert output.count("the spare job has ended") == 1


def test_by_default_a_spare_runs_none_of_the_script_early_and_dies_with_the_launcher(tmp_path):
    with launched(tmp_path, "--restarts", "2") as (launcher, reached):

        def spare_beside(job):
            until(lambda: len(pythons(launcher) - job) == 2)
            return pythons(launcher) - job

        spare = spare_beside(reached("saved-0"))
        assert not list(tmp_path.glob("setup-1-*"))
        os.kill(min(reached("saved-0")), signal.SIGKILL)
        assert reached("saved-1") == spare
        spare_beside(spare)
        family = psutil.Process(launcher.pid).children(recursive=True)
    all_end(family)


@pytest.mark.parametrize("preempted", [False, True])
def test_a_job_goes_on_without_a_spare_that_cannot_start_or_is_not_needed(tmp_path, preempted):
    script = write_script(
        tmp_path,
        """
        import os, signal, sys, threading
        from muster import checkpointing

        forwarded = threading.Event()
        if sys.argv[1] == "True":
            signal.signal(signal.SIGTERM, lambda *_: forwarded.set())
            os.kill(os.getppid(), signal.SIGTERM)
            assert forwarded.wait(30)
        with checkpointing.CheckpointManager(f"{__file__}.local") as manager:
            manager.save(0, {"x": 0})
        """,
    )
    attempts = []

    def start(attempt, held_at):
        attempts.append(attempt)
        if held_at:
            raise OSError("no more processes")
        return _launcher.LocalJob([str(script), str(preempted)], 1, print, ONE_DEVICE)

    assert _launcher.supervise(start, 1, Point.IMPORTS, print) is None
    assert attempts == ([0] if preempted else [0, 1])


def test_restarts_leak_no_descriptors(tmp_path):
    source = "import os; print(len(os.listdir(f'/proc/{os.getppid()}/fd'))); exit(1)"
    result = command(*MUSTER, "run", "--restarts", "20", write_script(tmp_path, source))
    counts = [int(line.split()[1]) for line in result.stdout.splitlines()]
    assert len(counts) == 21 and max(counts) - min(counts) < 8


def test_a_script_that_exits_after_a_sigterm_may_finish_a_slow_last_upload(tmp_path):
    script = write_script(
        tmp_path,
        """
        import sys, time
        from muster import checkpointing
        from muster.checkpointing._persistent._store import Store

        manager = checkpointing.CheckpointManager(f"{__file__}.local", f"{__file__}.store")
        manager.save(7, {"x": 1})
        rename = Store.rename
        Store.rename = lambda *arguments: (time.sleep(1.5), rename(*arguments))
        sys.exit(143)
        """,
    )
    assert command(*MUSTER, "run", script).returncode == 143
    assert (tmp_path / "script.py.store" / "7").is_dir()


def test_a_restart_of_one_process_reuses_what_was_compiled(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, jax
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        jax.jit(lambda x: x + 1)(1)
        print("hits", events.count("/jax/compilation_cache/cache_hits"))
        raise SystemExit(os.environ["MUSTER_RESTART_COUNT"] == "0")
        """,
    )
    result = command(*MUSTER, "run", "--restarts", "1", script)
    assert re.findall(r"hits (\d)", result.stdout) == ["0", "1"] and result.returncode == 0
