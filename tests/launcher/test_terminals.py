"""`muster run` on terminals, pipes and full disks, and what it leaves behind."""

import contextlib
import os
import pty
import re
import select
import signal
import subprocess

import psutil
import pytest

from muster.launcher import _tpus
from muster.launcher._processes import _output
from tests.helpers import MUSTER, command, gone, need, running, until, write_script

RESTARTS = """
    import os, pathlib, sys, time
    root, attempt = pathlib.Path(__file__).parent, os.environ["MUSTER_RESTART_COUNT"]
    (root / f"started-{attempt}").touch()
    while not (root / "go").exists():
        time.sleep(0.02)
    for n in range(1000):
        print(attempt, n, "x" * 100)
    (root / f"printed-{attempt}").touch()
    sys.exit(attempt == "0")
    """
EVERY_LINE = [(a, str(n)) for a in "01" for n in range(1000)]


def restarting(root):
    hook = f"cat >> '{root}/events'"
    return *MUSTER, "run", "--restarts", "1", "--on-event", hook, write_script(root, RESTARTS)


def test_a_closed_terminal_stops_no_restart_and_the_loss_is_an_event(tmp_path):
    ours, theirs = pty.openpty()
    with running(*restarting(tmp_path), stdout=theirs, stderr=theirs) as launcher:
        until((tmp_path / "started-0").exists)
        os.close(ours), os.close(theirs)
        (tmp_path / "go").touch()
        assert launcher.wait(60) == 0 and (tmp_path / "printed-1").exists()
    assert (tmp_path / "events").read_text().count("output_lost") == 1


def test_a_reader_that_stalls_holds_nothing_up_and_loses_nothing(tmp_path):
    (tmp_path / "go").touch()
    with running(*restarting(tmp_path), stdout=subprocess.PIPE, text=True) as launcher:
        until(lambda: (tmp_path / "printed-1").exists() and "finished" in events(tmp_path))
        with pytest.raises(subprocess.TimeoutExpired):
            launcher.wait(2)
        assert re.findall(r"\[0] (\d) (\d+) x{100}\n", launcher.stdout.read()) == EVERY_LINE
        assert launcher.wait(60) == 0


def events(root):
    return (root / "events").read_text()


def test_the_log_goes_on_whole_once_its_disk_has_room_again(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    need(not command("mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk).returncode, "root")
    try:
        with contextlib.suppress(OSError):
            (disk / "filler").write_bytes(bytes(2 << 20))
        (tmp_path / "go").touch()
        with (disk / "log").open("w") as log, running(*restarting(tmp_path), stdout=log) as job:
            until((tmp_path / "printed-1").exists)
            (disk / "filler").unlink()
            assert job.wait(60) == 0
        assert re.findall(r"\[0] (\d) (\d+) x{100}\n", (disk / "log").read_text()) == EVERY_LINE
    finally:
        command("umount", "--lazy", disk)


def test_output_past_the_limit_is_counted(capfd, monkeypatch):
    monkeypatch.setattr(_output, "MOST_BYTES", 100)
    with contextlib.closing(_output.Console()) as console:
        console.echo(0, "x" * 2043 + "\n")
    assert "2.0 KiB of standard output could not be written" in capfd.readouterr().err


def test_process_0_has_the_terminal_and_bars_stay_on_one_line(tmp_path):
    source = """
        import os, time
        for n in range(3):
            print(f"\\r{n}%", end="")
            time.sleep(0.2)
        if os.environ["MUSTER_PROCESS_ID"] == "0":
            time.sleep(1)
            secret = 6 * 7
            breakpoint()
        """
    ours, theirs = pty.openpty()
    launch, seen = [*MUSTER, "run", "-n", "2", write_script(tmp_path, source)], bytearray()

    def shows(text):
        if select.select([ours], [], [], 0.1)[0]:
            seen.extend(os.read(ours, 4096))
        return text in seen

    ends = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with running("setsid", "--ctty", "--wait", *launch, **ends) as launcher:
        until(lambda: shows(b"(Pdb) "))
        os.write(ours, b"p secret\n")
        until(lambda: shows(b"42"))
        os.write(ours, b"c\n")
        assert launcher.wait(60) == 0
    os.close(ours), os.close(theirs)
    first_line = seen.partition(b"\n")[0]
    assert b"\r[0] 1%" in first_line and b"\r[1] 1%" in first_line


LEAVES_A_DAEMON = """
    import os, pathlib, signal, subprocess, sys, time
    root, attempt = pathlib.Path(__file__).parent, os.environ["MUSTER_RESTART_COUNT"]
    for earlier in root.glob("daemon-*"):
        state = pathlib.Path(f"/proc/{earlier.read_text().strip()}/stat")
        if state.exists() and ") Z " not in state.read_text():
            (root / "overlap").touch()
    daemon = f"(setsid env -i sleep 600 >/dev/null 2>&1 & echo $! > '{root}/daemon-{attempt}')"
    subprocess.run(daemon, shell=True)
    if attempt != "2":
        sys.exit(1)
    for number in signal.SIGUSR1, signal.SIGQUIT:
        signal.signal(number, signal.SIG_IGN)
        os.killpg(0, number)
    (root / "ready").touch()
    time.sleep(600)
    """


def test_children_in_sessions_of_their_own_end_with_each_attempt_and_the_launcher(tmp_path):
    script = write_script(tmp_path, LEAVES_A_DAEMON)
    with running(*MUSTER, "run", "--restarts", "2", script):
        until((tmp_path / "ready").exists)
    until(lambda: all(gone(int(path.read_text())) for path in tmp_path.glob("daemon-*")))
    assert not (tmp_path / "overlap").exists()


def test_as_process_1_it_leaves_no_zombie(tmp_path):
    alone = "unshare", "--pid", "--fork", "--mount-proc", "--kill-child"
    need(not command(*alone, "true").returncode, "root")
    script = write_script(tmp_path, LEAVES_A_DAEMON)
    with running(*alone, *MUSTER, "run", "--restarts", "2", script) as outer:
        until((tmp_path / "ready").exists)
        (launcher,) = psutil.Process(outer.pid).children()
        until(lambda: not any(gone(child.pid) for child in launcher.children()), 10)
        launcher.send_signal(signal.SIGTERM)
        assert outer.wait(60) == 143


def test_only_a_job_that_gives_up_has_the_failure_status(tmp_path, cli):
    for source, status in {"exit(137)": 42, "": 0}.items():
        result = cli("run", "--failure-status", "42", write_script(tmp_path, source))
        assert result.returncode == status


def test_what_a_tpu_slice_cannot_do_is_refused():
    workers = {"TPU_WORKER_HOSTNAMES": "a,b"}
    for shape, variables, text in [
        ((1, 1, 2), {}, "-n is 2"),
        ((1, 2, 1), {}, "cannot shrink"),
        ((1, 1, 1), workers, "Pass --hosts 2"),
        ((2, 2, 1), workers | {"MEGASCALE_NUM_SLICES": "2"}, "Pass --hosts 4"),
    ]:
        with pytest.raises(ValueError, match=text):
            _tpus.slice_name(*shape, "a", variables)
    hosts = "t1v-n-ab-w-0", "t1v-n-ab-w-1", "t1v-n-cd-w-0"
    first, second, other = (_tpus.slice_name(2, 2, 1, host, {}) for host in hosts)
    assert first == second != other
