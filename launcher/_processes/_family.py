"""Finds and ends all that an attempt's processes have started, even in sessions of their own.

They are known by their limit on file locks, which Linux has ignored since 2.4. Unlike a process
group or a variable, a child keeps it whatever it does. This file is also run by path, after the
launcher has been killed.
"""

import contextlib
import os
import pathlib
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

_RLIMIT_LOCKS = 10
_PATIENCE = 30.0  # Seconds. A process in a stuck driver may never die.

_awaited: set[int] = set()  # The children whose exit status this process needs.
_starting = threading.Lock()


def new_mark() -> int:
    return int.from_bytes(os.urandom(7)) + (1 << 56)


def put_mark(pid: int, mark: int) -> None:
    with contextlib.suppress(OSError, ValueError):
        resource.prlimit(pid, _RLIMIT_LOCKS, (mark, resource.getrlimit(_RLIMIT_LOCKS)[1]))


def _has_ended(pid: int) -> bool:
    """A zombie's other threads may still hold the devices."""
    state = pathlib.Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
    return state in b"ZX" and len(os.listdir(f"/proc/{pid}/task")) == 1


def kill_marked(mark: int) -> bool:
    """Returns whether there was any."""
    found = False
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if resource.prlimit(pid, _RLIMIT_LOCKS)[0] == mark and not _has_ended(pid):
                os.kill(pid, signal.SIGKILL)
                found = True
    return found


def end_all(mark: int) -> None:
    """Returns once they have let go of their devices."""
    deadline = time.monotonic() + _PATIENCE
    while kill_marked(mark) and time.monotonic() < deadline:
        time.sleep(0.005)


def start(command: Sequence[str] | str, **options: Any) -> subprocess.Popen[bytes]:
    """A child that `reap_orphans` leaves to `wait`."""
    with _starting:
        _awaited.add((child := subprocess.Popen(command, **options)).pid)
    return child


def wait(child: subprocess.Popen[bytes]) -> int:
    status = child.wait()
    _awaited.discard(child.pid)
    return status


def reap_orphans() -> None:
    """For process 1 of a container, whose children they become."""

    def reap() -> None:
        while True:
            with _starting, contextlib.suppress(ChildProcessError):
                child = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT | os.WNOHANG)
                if child and child.si_pid not in _awaited:
                    os.waitpid(child.si_pid, 0)
                    continue
            time.sleep(0.2)

    threading.Thread(target=reap, name="muster-reaper", daemon=True).start()


if __name__ == "__main__":
    end_all(int(sys.argv[1]))
