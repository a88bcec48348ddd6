"""`muster run` with no `--rendezvous`, and what must be the same with one."""

import contextlib
import os
import re
import signal
import subprocess

import psutil
import pytest

from tests.helpers import MUSTER, ONE_DEVICE, command, gone, until, write_script


@pytest.fixture(params=["alone", "with a rendezvous"])
def either_way(request, tmp_path):
    """The flags of a job on one machine, or of a cluster of one host."""
    cluster = ["--rendezvous", tmp_path / "job", "--address", "127.0.0.1"]
    return [] if request.param == "alone" else cluster


@contextlib.contextmanager
def launched(root, source, *options, arguments=()):
    """Yields a launcher. Its `.log` file has all its output."""
    launch = [*MUSTER, "run", *options, write_script(root, source), *arguments]
    with (root / "log").open("w") as log:
        pipes = {"stdout": log, "stderr": subprocess.STDOUT}
        with subprocess.Popen(launch, env=os.environ | ONE_DEVICE, **pipes) as launcher:
            launcher.log = root / "log"
            try:
                yield launcher
            finally:
                launcher.kill()
                print(launcher.log.read_text())


def reached(root, mark, processes=2):
    """Waits until the processes have left this mark, and returns their ids."""
    until(lambda: len(list(root.glob(f"{mark}-*"))) == processes)
    return {int(path.name.split("-")[-1]) for path in root.glob(f"{mark}-*")}


def pythons(launcher):
    children = psutil.Process(launcher.pid).children()
    with contextlib.suppress(psutil.NoSuchProcess):
        return {child.pid for child in children if child.name() != "sh"}
    return pythons(launcher)


def all_end(family):
    until(lambda: all(gone(process.pid) for process in family), 20)


def test_a_script_that_never_makes_a_step_gets_three_attempts(tmp_path, cli, either_way):
    source = "import os; print(n := os.environ['MUSTER_RESTART_COUNT']); exit(3 + int(n))"
    result = cli("run", "--restarts", "6", *either_way, write_script(tmp_path, source))
    assert (result.returncode, result.stdout) == (3, "[0] 0\n[0] 1\n[0] 2\n")
    host = f", on {os.uname().nodename}" if either_way else ""
    assert re.findall(r"(?m)^[\d-]{10} [\d:]{8} (muster: .*)", result.stderr) == [
        f"muster: process 0 exited with status 3{host}. Restart 1 of 6.",
        f"muster: process 0 exited with status 4{host}. Restart 2 of 6.",
        "muster: the job has failed 3 times in a row before its first step, so it stops. "
        f"First cause: process 0 exited with status 3{host}.",
    ]


def test_a_script_that_gets_further_each_time_uses_every_restart_and_leaks_no_descriptor(
    tmp_path, either_way
):
    script = write_script(
        tmp_path,
        """
        import os, time
        from muster import barrier

        attempt, counts = int(os.environ["MUSTER_RESTART_COUNT"]), []
        barrier.progress(attempt)
        for _ in range(10):  # The launcher opens a file now and then.
            counts.append(len(os.listdir(f"/proc/{os.getppid()}/fd")))
            time.sleep(0.01)
        print(min(counts))
        os._exit(3 + attempt)
        """,
    )
    result = command(*MUSTER, "run", "--restarts", "3", *either_way, script)
    counts = [int(line.split()[1]) for line in result.stdout.splitlines()]
    assert result.returncode == 3 and len(counts) == 4 and len(set(counts)) == 1, result
    assert "No restart is left. First cause: process 0 exited with status 3" in result.stderr


def test_a_process_that_raises_ends_a_job_that_would_hang_and_the_first_status_counts(
    tmp_path, cli
):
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
    result = cli("run", "-n", "2", "--restarts", "1", script)
    assert result.returncode == 7
    assert "[1] ValueError: second" in result.stdout and "bootstrap" not in result.stdout


SIGNALLED = """
    import os, pathlib, signal, subprocess, sys, time

    def note(mark):
        pathlib.Path(__file__).with_name(f"{mark}-{os.getpid()}").touch()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: note("ignored") if sys.argv[1:] else sys.exit(5))
    helper = subprocess.Popen(["sleep", "600"])
    note("started")
    while True:
        time.sleep(0.05)
    """


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130), (signal.SIGKILL, -9)]
)
def test_signals_are_forwarded_no_child_is_left_and_no_port_is_open(tmp_path, number, status):
    with launched(tmp_path, SIGNALLED, "-n", "2", "--restarts", "3") as launcher:
        started = reached(tmp_path, "started")
        family = psutil.Process(launcher.pid).children(recursive=True)
        assert not psutil.Process(launcher.pid).net_connections("inet")
        launcher.send_signal(number)
        assert launcher.wait(30) == status
    assert len(family) == 5 and reached(tmp_path, "started") == started
    all_end(family)


def test_a_second_ctrl_c_kills_the_job(tmp_path, either_way):
    with launched(tmp_path, SIGNALLED, *either_way, arguments=["stubborn"]) as launcher:
        reached(tmp_path, "started", 1)
        family = psutil.Process(launcher.pid).children(recursive=True)
        launcher.send_signal(signal.SIGINT)
        reached(tmp_path, "ignored", 1)
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait(30) == 130
    all_end(family)


SAVING = """
    import os, pathlib, sys, time
    assert "jax" not in sys.modules  # So the script can still configure it.
    import jax
    from muster import checkpointing, runtime

    assert runtime.initialize().launcher == "muster"
    attempt, me = os.environ["MUSTER_RESTART_COUNT"], jax.process_index()
    root = pathlib.Path(__file__).parent
    print("setting up", attempt)
    (root / f"setup-{attempt}-{me}-{os.getpid()}").touch()
    with checkpointing.CheckpointManager(root / f"host-{me}") as manager:
        restored = manager.restore({"x": 0})
        print("restored", restored and restored.step, sys.argv[1:])
        manager.save(restored.step + 1 if restored else 0, {"x": 0})
        manager.wait_until_finished()
        (root / f"saved-{attempt}-{me}-{os.getpid()}").touch()
        while not (root / "finish").exists():
            time.sleep(0.05)
        print("finished at step", manager.latest_step())
    """


def test_a_restart_resumes_in_a_spare_that_ran_none_of_the_script_and_dies_with_the_launcher(
    tmp_path,
):
    options, arguments = ["-n", "2", "--restarts", "2"], ["-n", "a b", "--help"]
    with launched(tmp_path, SAVING, *options, arguments=arguments) as launcher:

        def spare_beside(job):
            return until(lambda: len(others := pythons(launcher) - job) == 2 and others)

        spare = spare_beside(reached(tmp_path, "saved-0"))
        assert not list(tmp_path.glob("setup-1-*"))
        os.kill(*reached(tmp_path, "saved-0-1", 1), signal.SIGKILL)
        assert reached(tmp_path, "saved-1") == spare
        spare_beside(spare)
        family = psutil.Process(launcher.pid).children(recursive=True)
        until(lambda: f"[0] restored 0 {arguments}\n" in launcher.log.read_text())
    all_end(family)
    output = launcher.log.read_text()
    assert f"[1] restored None {arguments}\n" in output
    assert "muster: process 1 was killed by SIGKILL. Restart 1 of 2.\n" in output


@pytest.mark.compat
def test_spares_take_over_one_after_another_and_a_dead_one_costs_no_restart(tmp_path):
    with launched(tmp_path, SAVING, "-n", "2", "--restarts", "2", "--spare", "setup") as launcher:
        spare = reached(tmp_path, "setup-1")
        assert not list(tmp_path.glob("saved-1-*"))
        os.kill(min(reached(tmp_path, "saved-0")), signal.SIGKILL)
        assert reached(tmp_path, "saved-1") == spare

        doomed = reached(tmp_path, "setup-2")
        assert "setting up 2" not in launcher.log.read_text()
        os.kill(min(doomed), signal.SIGKILL)
        until(lambda: "the spare job has ended" in launcher.log.read_text())
        assert launcher.log.read_text().count("setting up 2") == 2
        assert not any(map(psutil.pid_exists, doomed))
        os.kill(min(spare), signal.SIGKILL)
        last = reached(tmp_path, "saved-2")
        assert not last & doomed and pythons(launcher) == last
        (tmp_path / "finish").touch()
        assert launcher.wait(60) == 0
    output = launcher.log.read_text()
    assert output.count("finished at step 2") == 2
    assert output.index("Restart 1 of 2") < output.index("[0] setting up 1")
    assert output.count("the spare job has ended") == 1


WAITING = """
    import pathlib, signal, time
    from muster import checkpointing

    root = pathlib.Path(__file__).parent

    def wait_for(order):
        (root / f"before-{order}").touch()
        while not (root / order).exists():
            time.sleep(0.02)

    signal.signal(signal.SIGTERM, lambda *_: (root / "save").touch())
    wait_for("save")
    with checkpointing.CheckpointManager(root / "local") as manager:
        manager.save(0, {"x": 0})
    wait_for("finish")
    """


def test_a_job_goes_on_without_a_spare_that_cannot_start(tmp_path):
    with launched(tmp_path, WAITING, "--restarts", "1") as launcher:
        until((tmp_path / "before-save").exists)
        # Leave the launcher one descriptor. That is too few for a pipe.
        used = {int(name) for name in os.listdir(f"/proc/{launcher.pid}/fd")}
        limit = sorted(set(range(len(used) + 2)) - used)[1]
        psutil.Process(launcher.pid).rlimit(psutil.RLIMIT_NOFILE, (limit, limit))
        (tmp_path / "save").touch()
        until(lambda: "cannot start a spare job: [Errno 24]" in launcher.log.read_text())
        (tmp_path / "finish").touch()
        assert launcher.wait(60) == 0


def test_a_job_that_has_been_told_to_end_gets_no_spare(tmp_path):
    with launched(tmp_path, WAITING, "--restarts", "1") as launcher:
        until((tmp_path / "before-save").exists)
        job = pythons(launcher)
        launcher.terminate()
        until((tmp_path / "before-finish").exists)
        with pytest.raises(AssertionError, match="never held"):
            until(lambda: pythons(launcher) != job, 0.6)
        (tmp_path / "finish").touch()
        assert launcher.wait(60) == 143
    assert launcher.log.read_text().endswith("muster: the job was preempted.\n")


def test_a_script_that_exits_after_a_sigterm_may_finish_a_slow_last_upload(tmp_path, cli):
    script = write_script(
        tmp_path,
        """
        import os, sys, time
        from muster import checkpointing

        def slow_store(event, arguments):
            if event == "os.rename" and os.fspath(arguments[1]) == f"{__file__}.store/7":
                print("publishing slowly")
                time.sleep(1.5)

        manager = checkpointing.CheckpointManager(f"{__file__}.local", f"{__file__}.store")
        manager.save(7, {"x": 1})
        sys.addaudithook(slow_store)
        sys.exit(143)
        """,
    )
    result = cli("run", script)
    assert result.returncode == 143 and "publishing slowly" in result.stdout
    assert (tmp_path / "script.py.store" / "7").is_dir()


def test_a_restart_of_one_process_reuses_what_was_compiled(tmp_path, cli):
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
    result = cli("run", "--restarts", "1", script)
    assert re.findall(r"hits (\d)", result.stdout) == ["0", "1"] and result.returncode == 0


def test_a_check_that_takes_too_long_is_killed_and_the_script_never_starts(tmp_path, cli):
    check = f"echo stuck; sleep 600 & echo $! > '{tmp_path}/pid'; wait"
    script = write_script(tmp_path, "print('started')")
    result = cli("run", "--check", check, "--check-timeout", "0.5", script)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.search(r"its check took more than 0.5 s.\n.* muster: check: stuck\n", result.stderr)
    until(lambda: gone(int((tmp_path / "pid").read_text())))
