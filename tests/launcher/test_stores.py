"""Real launchers on loopback, with scripts that need no JAX: stores, secrets and flags."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess

import psutil
import pytest
from typer.testing import CliRunner

from muster.cli import _main
from muster.cli._terminal import UsageError
from muster.launcher import _records
from muster.launcher._agreement import _files
from muster.launcher._internal import launch_name, read_status
from muster.launcher._records import Envelope, Host, Lead
from tests.helpers import MUSTER, ROOT, command, until, write_script

SCRIPT = """
    import os, pathlib, sys, time
    names = "RESTART_COUNT", "PROCESS_ID", "NUM_PROCESSES"
    place = [os.environ[f"MUSTER_{name}"] for name in names]
    pathlib.Path(f"{__file__}.{'-'.join(place)}").touch()
    while not os.path.exists(f"{__file__}.go"):
        time.sleep(0.02)
    sys.exit(3 * (place[:2] == ["0", "3"]))
    """


@contextlib.contextmanager
def launchers(count, directory, script, *options):
    launch = [*MUSTER, "run", "--rendezvous", directory, "--address", "127.0.0.1", *options, script]
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(subprocess.Popen(launch)) for _ in range(count)]
        for launcher in started:
            stack.callback(launcher.kill)
        yield started


def test_launchers_meet_in_a_bucket(bucket, tmp_path):
    script = write_script(tmp_path, SCRIPT)
    with launchers(2, bucket, script, "--hosts", " 2 ", "-n", "2", "--restarts", "1") as started:
        until(lambda: len(list(tmp_path.glob("script.py.0-*"))) == 4)
        (tmp_path / "script.py.go").touch()
        assert [launcher.wait(60) for launcher in started] == [0, 0]
    places = {path.suffix for path in tmp_path.glob("script.py.1-*")}
    assert places == {f".1-{process}-4" for process in range(4)}
    status = json.loads(command(*MUSTER, "status", bucket, "--json").stdout)
    assert status["state"] == "finished"
    assert "process 3 exited with status 3" in status["restarts"][0]["cause"]


def test_only_holders_of_the_secret_are_heard(tmp_path):
    script, directory = write_script(tmp_path, SCRIPT), tmp_path / "job"
    with launchers(1, directory, script, "--restarts", "1") as (launcher,):
        until((tmp_path / "script.py.0-0-1").exists)
        assert (directory / "private").stat().st_mode & 0o077 == 0
        (listener,) = psutil.Process(launcher.pid).net_connections("udp")
        head = (directory / "log" / "000000001").read_bytes()[:8192]
        job = _records.unseal(None, head, _records.LogEntry).job
        order = Envelope(job, 1, Host("0", "stranger", "127.0.0.1", 9), Lead(-1, gathering=True))
        with socket.socket(type=socket.SOCK_DGRAM) as stranger:
            for packet in (_records.seal(b"a guess", order), b"", os.urandom(2000)):
                stranger.sendto(packet, listener.laddr)
        launch = [*MUSTER, "run", "--rendezvous", directory, "--address", "localhost", script]
        other = command(*launch, MUSTER_SECRET="a guess")
        assert other.returncode == 2 and "It has another secret" in other.stderr
        (tmp_path / "script.py.go").touch()
        assert launcher.wait(60) == 0
    assert not read_status(str(directory)).restarts


def test_a_secret_that_others_can_read_is_refused(tmp_path):
    (tmp_path / "private").mkdir()
    (tmp_path / "private").chmod(0o755)
    with pytest.raises(OSError, match="must be yours and closed to others"):
        asyncio.run(_files.job_secret(_files.StoredFiles(tmp_path), 0))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hosts 2", "--hosts needs --rendezvous"),
        ("--grow", "--grow needs --rendezvous"),
        ("--hosts 3:2 --rendezvous job", "MIN:MAX, such as 12:16, but is '3:2'"),
        ("--hosts 0 --rendezvous job", "but is '0'"),
        ("--hosts a,b --rendezvous job", "but is 'a,b'"),
        ("--rendezvous http://job", "must be a path, gs://"),
        ("--rendezvous job --host-timeout 0.1", "at least 1 second"),
        ("--hang-timeout nan", "--hang-timeout must be at least"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    error = CliRunner().invoke(_main.app, ["run", *flags.split(), __file__]).exception
    assert isinstance(error, UsageError | ValueError) and message in str(error)
    assert not list(tmp_path.iterdir())


def test_status_says_that_a_directory_holds_no_job_and_does_not_create_it(tmp_path):
    with pytest.raises(ValueError, match="holds no job"):
        read_status(str(tmp_path / "typo"))
    assert not list(tmp_path.iterdir())


def test_status_reads_format_1():
    status = read_status(str(ROOT / "tests" / "launcher" / "fixtures" / "format-1"))
    assert (status.state, len(status.hosts)) == ("finished", 2)
    assert [restart.kind for restart in status.restarts] == ["exited"]


def test_a_launch_is_named_only_where_the_next_one_gets_another_name():
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    requeued = step | {"SLURM_RESTART_COUNT": "1"}
    names = [launch_name(e, ["a.py"]) for e in (step, requeued, step | {"SLURM_STEP_ID": "1"})]
    names.append(launch_name(step, ["a.py", "--phase=2"]))
    assert all(names) and len(set(names)) == 4
    assert launch_name(step | {"SLURM_STEP_NUM_TASKS": "1"}, []) == launch_name({}, []) == ""
