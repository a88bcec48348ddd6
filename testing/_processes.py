"""Runs a function on real processes."""

import collections
import contextlib
import dataclasses
import functools
import os
import signal
import sys
import time
import unittest
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import connection as ipc
from typing import Any

from muster.launcher import _internal as _launcher
from muster.runtime._internal import check_integer, check_seconds, describe_processes
from muster.testing import _messages
from muster.testing._faults import Fault, Kill

_KEPT_JOBS = 4  # Idle jobs of different sizes or environments. The longest idle is closed first.
_KEPT_LINES = 200
_ECHO_SECONDS = 0.2  # For the reports of other processes that failed at the same time.

inside_worker = False
_kept: list[dict[Any, "_Pool"]] = []


class ProcessFailure(AssertionError):
    """A process raised, died or timed out. The message has its traceback and its output.

    Attributes:
        process: Its index.
    """

    def __init__(self, message: str, process: int = 0) -> None:
        super().__init__(message)
        self.process = process


class Killed(ProcessFailure):
    """The job ended through a `Kill` fault, as asked."""


def run(
    fn: Callable[..., Any],
    *args: Any,
    processes: int = 2,
    devices_per_process: int = 1,
    timeout: float = 120,
    faults: Sequence[Fault] = (),
) -> list[Any]:
    """Calls `fn(*args)` on real processes that form a JAX job on CPU, and returns their results.

    No process outlives the call, unless `reuse_processes` keeps it. To restart a job, call again.

    Args:
        fn: A function at the top level of a file, or a `functools.partial` of one.
        *args: JSON values, bytes, arrays, paths, or top-level functions. The same for results.
        processes: How many to start.
        devices_per_process: How many CPU devices each has.
        timeout: Seconds for the whole call.
        faults: `Kill` and `Delay` faults. One that never fires is a failure.

    Raises:
        ProcessFailure: As soon as any process fails.
        Killed: A `Kill` fault has fired.
    """
    __tracebackhide__ = True
    size, devices, timeout = check_shape(processes, devices_per_process, timeout)
    if beyond := [fault for fault in faults if fault.process >= size]:
        raise ValueError(f"{beyond[0]} names a process that a job of {size} does not have.")
    if isinstance(fn, functools.partial):
        args = fn.func, (*fn.args, *args), fn.keywords
        fn = _call
    request = {
        "call": _messages.encode((fn, args)),
        "path": [os.path.abspath(entry) for entry in sys.path],
        "test": os.environ.get("PYTEST_CURRENT_TEST", ""),
        "faults": [dataclasses.asdict(fault) for fault in faults],
    }
    environment = {k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"}
    key = size, devices, os.getcwd(), frozenset(environment.items())
    pool = (_kept[-1].pop(key, None) if _kept else None) or _Pool(size, devices)
    try:
        results = pool.call(_messages.encode(request), timeout, faults)
    except BaseException:
        pool.close()
        raise
    if _kept:
        _kept[-1][key] = pool
        if len(_kept[-1]) > _KEPT_JOBS:
            _kept[-1].pop(next(iter(_kept[-1]))).close()
    else:
        pool.close()
    return results


def check_shape(processes: int, devices: int, timeout: float) -> tuple[int, int, float]:
    return (
        check_integer("processes", processes, 1),
        check_integer("devices_per_process", devices, 1),
        check_seconds("timeout", timeout),
    )


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


@contextlib.contextmanager
def reuse_processes() -> Iterator[None]:
    """Lets the calls and cases inside the `with` block share launches, which saves seconds each.

    They then share imports and global state too, as cases in one process do. Processes are
    replaced after any failure, and all end with the block.
    """
    _kept.append({})
    try:
        yield
    finally:
        for pool in _kept.pop().values():
            pool.close()


class _Pool:
    def __init__(self, size: int, devices: int) -> None:
        self._lines = [collections.deque[str](maxlen=_KEPT_LINES) for _ in range(size)]
        self._connections, theirs = zip(*(ipc.Pipe() for _ in range(size)), strict=True)
        descriptors = [end.fileno() for end in theirs]
        self._job = _launcher.LocalJob(
            ["-m", "muster.testing._worker", *map(str, descriptors)],
            size,
            self._on_line,
            {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)},
            descriptors,
        )
        for end in theirs:
            end.close()

    def _on_line(self, process: int, line: str) -> None:
        self._lines[process].append(line)
        with contextlib.suppress(ValueError):  # A test runner may have closed its capture.
            print(f"[{process}] {line}")

    def call(self, request: bytes, timeout: float, faults: Sequence[Fault]) -> list[Any]:
        __tracebackhide__ = True
        deadline = time.monotonic() + timeout
        for lines, connection in zip(self._lines, self._connections, strict=True):
            lines.clear()
            with contextlib.suppress(OSError):  # Its death is reported below.
                connection.send_bytes(request)
        replies: dict[int, dict[str, Any]] = {}
        while len(replies) < len(self._connections):
            self._collect(replies, 0.02)
            # After a skip the rest go on, since one of them may yet fail.
            skipped = any("skip" in reply for reply in replies.values())
            errors = [reply for reply in replies.values() if "error" in reply]
            failed = any(not (skipped and reply["secondary"]) for reply in errors)
            failed |= skipped and len(replies) == len(self._connections)
            self._check_deaths(faults, _ECHO_SECONDS if failed else 0)
            if failed:
                self._collect(replies, 0)
                self._raise_for(replies)
            if time.monotonic() > deadline and len(replies) < len(self._connections):
                self._time_out([p for p in range(len(self._lines)) if p not in replies], timeout)
        for process, reply in replies.items():
            if reply["unfired"]:
                raise self._failure(process, f"never reached the fault {reply['unfired'][0]}.")
        return [_messages.decode(replies[process]["result"]) for process in sorted(replies)]

    def _collect(self, replies: dict[int, dict[str, Any]], timeout: float) -> None:
        waiting = {c: p for p, c in enumerate(self._connections) if p not in replies}
        for connection in ipc.wait(waiting, timeout):
            with contextlib.suppress(EOFError, OSError):
                replies[waiting[connection]] = _messages.decode(connection.recv_bytes())  # type: ignore[union-attr,unused-ignore]

    def _check_deaths(self, faults: Sequence[Fault], timeout: float) -> None:
        try:
            death = self._job.wait(timeout) or _launcher.FailedProcess(0, 0)
        except TimeoutError:
            return
        kills = [f for f in faults if isinstance(f, Kill) and f.process == death.process]
        if kills and death.status == -signal.SIGKILL:
            raise Killed(f"{kills[0]} fired.", death.process)
        raise self._failure(death.process, f"did not finish: {death}.")

    def _raise_for(self, replies: dict[int, dict[str, Any]]) -> None:
        __tracebackhide__ = True
        errors = {process: reply for process, reply in replies.items() if "error" in reply}
        skips = [reply["skip"] for reply in replies.values() if "skip" in reply]
        # A wait that failed because of another process is not the cause.
        first = min(errors, key=lambda process: errors[process]["secondary"], default=None)
        if first is None or (skips and errors[first]["secondary"]):
            raise unittest.SkipTest(skips[0])
        raise self._failure(first, f"failed:\n{errors[first]['error']}")

    def _time_out(self, late: list[int], timeout: float) -> None:
        for process in late:
            self._job.send_signal(signal.SIGUSR1, process)  # It prints its threads' stacks.
        time.sleep(2 * _ECHO_SECONDS)
        self.close()
        outputs = "".join(self._output(process) for process in late[:4])
        message = f"Timed out after {timeout:g} s, waiting for {describe_processes(late)}.{outputs}"
        raise ProcessFailure(message, late[0])

    def _failure(self, process: int, what: str) -> ProcessFailure:
        self.close()
        return ProcessFailure(f"Process {process} {what}{self._output(process)}", process)

    def _output(self, process: int) -> str:
        lines = self._lines[process]
        return "\n".join(["", f"Output of process {process}:", *lines]) if lines else ""

    def close(self) -> None:
        self._job.close()
        for connection in self._connections:
            connection.close()
