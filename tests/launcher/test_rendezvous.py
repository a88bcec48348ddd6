"""Real launchers on loopback, with scripts that need no JAX: stores, secrets and status."""

import contextlib
import hmac
import json
import os
import pathlib
import signal
import socket
import subprocess

import psutil
import pytest

from tests.checkpointing import seams
from tests.helpers import MUSTER, STRONG_SECRET, need, until, write_script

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


def test_launchers_meet_in_a_bucket_which_holds_no_secret(bucket, tmp_path, cli, monkeypatch):
    script = write_script(tmp_path, SCRIPT)
    launch = "run", "--rendezvous", bucket, "--address", "127.0.0.1", script
    for secret, text in (("", "needs MUSTER_SECRET"), ("hunter2", "too easy"), ("ab" * 20, "easy")):
        refused = cli(*launch, MUSTER_SECRET=secret)
        assert refused.returncode == 2 and text in refused.stderr
    monkeypatch.setenv("MUSTER_SECRET", STRONG_SECRET)
    with launchers(2, bucket, script, "--hosts", " 2 ", "-n", "2", "--restarts", "1") as started:
        until(lambda: len(list(tmp_path.glob("script.py.0-*"))) == 4)
        (tmp_path / "script.py.go").touch()
        assert [launcher.wait(60) for launcher in started] == [0, 0]
    places = {path.suffix for path in tmp_path.glob("script.py.1-*")}
    assert places == {f".1-{process}-4" for process in range(4)}
    status = json.loads(cli("status", bucket, "--json").stdout)
    assert status["state"] == "finished"
    assert (
        seams.open_store(bucket).directories()
        and "private" not in seams.open_store(bucket).entries()
    )
    assert "process 3 exited with status 3" in status["restarts"][0]["cause"]


def test_only_holders_of_the_secret_are_heard(tmp_path, cli):
    script, directory = write_script(tmp_path, SCRIPT), tmp_path / "job"
    with launchers(1, directory, script, "--restarts", "1") as (launcher,):
        until((tmp_path / "script.py.0-0-1").exists)
        assert (directory / "private").stat().st_mode & 0o077 == 0
        (listener,) = psutil.Process(launcher.pid).net_connections("udp")
        head = json.loads((directory / "log" / "000000001").read_bytes()[64:8192])
        sender = {"id": "0", "name": "stranger", "address": "127.0.0.1", "port": 9}
        stop = {"type": "Lead", "rank": -1, "gathering": True}
        order = json.dumps({"job": head["job"], "index": 1, "sender": sender, "message": stop})
        forged = hmac.new(b"a guess", order.encode(), "sha256").hexdigest() + order
        with socket.socket(type=socket.SOCK_DGRAM) as stranger:
            for packet in (forged.encode(), b"", os.urandom(2000)):
                stranger.sendto(packet, listener.laddr)
        launch = ["run", "--rendezvous", directory, "--address", "localhost", script]
        other = cli(*launch, MUSTER_SECRET=STRONG_SECRET)
        assert other.returncode == 2 and "It has another secret" in other.stderr
        (tmp_path / "script.py.go").touch()
        assert launcher.wait(60) == 0
    assert not json.loads(cli("status", directory, "--json").stdout)["restarts"]


def test_a_secret_that_others_can_read_is_refused(tmp_path, cli):
    (tmp_path / "private").mkdir()
    (tmp_path / "private").chmod(0o755)
    script = write_script(tmp_path, "")
    result = cli("run", "--rendezvous", tmp_path, "--address", "127.0.0.1", script)
    assert result.returncode == 2 and "must be yours and closed to others" in result.stderr


def test_status_says_that_a_directory_holds_no_job_and_does_not_create_it(tmp_path, cli):
    result = cli("status", tmp_path / "typo")
    assert result.returncode == 2 and "holds no job" in result.stderr
    assert not list(tmp_path.iterdir())


def test_status_reads_format_1(cli):
    directory = pathlib.Path(__file__).with_name("fixtures") / "format-1"
    status = json.loads(cli("status", directory, "--json").stdout)
    assert (status["state"], status["hosts"]) == ("finished", ["north", "south"])
    assert [restart["kind"] for restart in status["restarts"]] == ["exited"]


def test_a_standby_and_a_later_launch_compile_nothing(tmp_path, cli):
    script = write_script(
        tmp_path,
        """
        import os, pathlib, time, jax
        from muster import barrier, runtime

        runtime.initialize()
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        jax.jit(lambda x: x + 1)(1)
        barrier.progress(int(os.environ["MUSTER_RESTART_COUNT"]))
        with open(f"{__file__}.hits", "a") as file:
            print(events.count("/jax/compilation_cache/cache_hits"), os.getppid(), file=file)
        while not os.path.exists(f"{__file__}.go"):
            time.sleep(0.02)
        """,
    )
    (hits := tmp_path / "script.py.hits").touch()
    with launchers(2, tmp_path / "job", script, "--spare", "none") as started:
        until(lambda: list(tmp_path.glob("job/cache/*")) and hits.read_text().endswith("\n"))
        os.kill(int(hits.read_text().split()[1]), signal.SIGTERM)
        until(lambda: len(hits.read_text().splitlines()) == 2)
        (tmp_path / "script.py.go").touch()
        assert sorted(launcher.wait(60) for launcher in started) == [0, 143]
    (restart,) = json.loads(cli("status", tmp_path / "job", "--json").stdout)["restarts"]
    assert restart["seconds_lost"]["compiling"] > 0
    launch = "run", "--rendezvous", tmp_path / "job", "--address=127.0.0.1", script
    assert not cli(*launch, JAX_NUM_CPU_DEVICES=os.environ["JAX_NUM_CPU_DEVICES"]).returncode
    assert hits.read_text().split()[::2] == ["0", "1", "1"]


def test_a_job_restarts_and_ends_in_a_directory_that_is_full(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], check=False)
    need(mount.returncode == 0, "root")
    script, flags = write_script(tmp_path, SCRIPT), ["--hosts", "2", "-n", "2", "--restarts", "1"]
    try:
        with launchers(2, disk / "job", script, *flags) as started:
            until(lambda: len(list(tmp_path.glob("script.py.0-*"))) == 4)
            until((disk / "job" / "reserve").exists)
            with pytest.raises(OSError, match="No space"):
                (disk / "filler").write_bytes(bytes(2 << 20))
            (tmp_path / "script.py.go").touch()
            assert [launcher.wait(60) for launcher in started] == [0, 0]
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
    assert len(list(tmp_path.glob("script.py.1-*"))) == 4
