"""Finds out where a process is, without any help from its Python code."""

import asyncio
import contextlib
import ctypes
import os
import pathlib
import re
import signal
import time
from collections.abc import Sequence

from muster.runtime._monitor._progress import ProgressPage

_LIBRARY = re.compile(r"/lib(64)?/python3|/(site|dist)-packages/|^<frozen ")
_MUSTER = tuple(
    f"{pathlib.Path(__file__).parents[2] / name}/"
    for name in ("runtime", "barrier", "checkpointing", "training", "launcher", "testing")
)
_OWN_FRAMES = 3
# The process has registered `faulthandler` for it, whose handler needs no GIL.
STACK_SIGNAL = signal.SIGRTMIN + 9

_TGKILL = {"x86_64": 234, "aarch64": 131}  # glibc has a function for it only since 2.30.
_PATIENCE = 1.0
_HEAD_START = 0.2
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


async def inspect(pid: int, stacks: int, progress_page: ProgressPage) -> tuple[str, list[str]]:
    """What is wrong with a process, if anything shows, and the frames of its main thread.

    `stacks` is the file to which its `faulthandler` writes.
    """
    state = _state(pid)
    silent = time.monotonic() - progress_page.awake > _PATIENCE
    condition = {
        "T": "is stopped",
        "t": "is stopped by a debugger",
        "D": "is blocked in the kernel",
    }.get(state, "holds the GIL" if silent else "")
    start = os.fstat(stacks).st_size
    if state == "T":
        # It must run for a moment to answer, which may free the others. So let them answer first.
        await asyncio.sleep(_HEAD_START)
    # Aimed at the main thread, whose frames cannot change while it runs the handler.
    ctypes.CDLL(None).syscall(_TGKILL[os.uname().machine], pid, pid, STACK_SIGNAL)
    with contextlib.suppress(ProcessLookupError):
        if state == "T":
            os.kill(pid, signal.SIGCONT)
        deadline, size = time.monotonic() + _PATIENCE, start
        while time.monotonic() < deadline:
            await asyncio.sleep(0.01)
            before, size = size, os.fstat(stacks).st_size
            if start < before == size:
                break
        if state == "T":
            os.kill(pid, signal.SIGSTOP)
    dump = os.pread(stacks, 1 << 16, start).decode("unicode_escape", "replace")
    return condition, describe_stack(_FRAME.findall(dump))


def describe_stack(stack: Sequence[tuple[str, object, str]]) -> list[str]:
    """The innermost frame, and then the innermost few of the user's own code.

    `stack` has the path, line and function of each frame, innermost first.
    """
    callers = [f for f in stack[1:] if not f[0].startswith((*_MUSTER, "<frozen "))]
    own = [frame for frame in callers if not _LIBRARY.search(frame[0])]
    if not own and stack and (_LIBRARY.search(stack[0][0]) or stack[0][0].startswith(_MUSTER)):
        own = callers  # The trainer is an installed package too.
    shown = [*stack[:1], *own[:_OWN_FRAMES]]
    return [f"{os.path.basename(path)}:{line} in {function}" for path, line, function in shown]


def is_library(path: str) -> bool:
    return bool(_LIBRARY.search(path))


def is_musters(path: str) -> bool:
    return path.startswith(_MUSTER)


def device_seconds(pid: int) -> float:
    """The CPU time of the threads on which XLA's CPU back end computes."""
    nanoseconds = 0
    for thread in pathlib.Path(f"/proc/{pid}/task").glob("*"):
        with contextlib.suppress(OSError):
            if (thread / "comm").read_bytes().startswith(b"tf_XLA"):
                nanoseconds += int((thread / "schedstat").read_bytes().split()[0])
    return nanoseconds / 1e9


def is_alive(pid: int) -> bool:
    return _state(pid) not in ("", "Z", "X")


def _state(pid: int) -> str:
    with contextlib.suppress(OSError):
        return pathlib.Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2][1:2].decode()
    return ""
