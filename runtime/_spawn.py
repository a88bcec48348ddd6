"""The launcher of local jobs, behind `muster run`, the demo and `muster.testing`."""

import contextlib
import dataclasses
import os
import pathlib
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Self

from muster.runtime import _rendezvous

_BOOTSTRAP = pathlib.Path(__file__).with_name("_bootstrap.py")
_AFTERSHOCKS = 0.03  # Seconds in which one death brings down the others, in any order.
_LAST_WORDS = 1.0  # Seconds that a process which raised gets for its exit handlers.

Output = Callable[[int, str], None]


@dataclasses.dataclass(frozen=True)
class Failure:
    process: int
    status: int  # Negative for a signal.

    @property
    def exit_code(self) -> int:
        """The status as a shell reports it."""
        return self.status if self.status > 0 else 128 - self.status

    def __str__(self) -> str:
        if self.status > 0:
            return f"process {self.process} exited with status {self.status}"
        known = {int(number): number.name for number in signal.Signals}
        return f"process {self.process} was killed by {known.get(-self.status, -self.status)}"


class LocalJob:
    """Python processes on this machine that find each other through `runtime.initialize()`.

    None of them, and nothing that they start, outlives `close` or the launching process.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        processes: int,
        output: Output,
        environment: Mapping[str, str] | None = None,
        descriptors: Sequence[int] = (),
    ) -> None:
        """Starts `python *arguments`. Its lines go to `output`, one at a time, from threads."""
        self._children: list[subprocess.Popen[str]] = []
        self._readers: list[threading.Thread] = []
        self._ends: queue.SimpleQueue[tuple[int, int]] = queue.SimpleQueue()
        self._running = set(range(processes))
        self._output, self._printing = output, threading.Lock()
        with contextlib.ExitStack() as stack:
            address = stack.enter_context(_rendezvous.reserve(_rendezvous.LOOPBACK))
            # The guard leads the job's process group, and kills it when its input closes, which
            # happens however this process ends.
            self._guard = subprocess.Popen(
                ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -s KILL 0"],
                stdin=subprocess.PIPE,
                process_group=0,
            )
            stack.callback(self._end)
            reports, report = os.pipe()
            stack.callback(os.close, report)
            _start(self._read_reports, reports)
            shared = {
                **os.environ,
                "PYTHONUNBUFFERED": "1",
                **(environment or {}),
                "MUSTER_COORDINATOR_ADDRESS": address,
                "MUSTER_NUM_PROCESSES": str(processes),
            }
            shared.pop("JAX_COORDINATOR_ADDRESS", None)
            for index in range(processes):
                command = [sys.executable, "-P", str(_BOOTSTRAP), str(report), str(index)]
                self._spawn(index, [*command, *arguments], shared, [report, *descriptors])
            self._cleanup = stack.pop_all()

    def _spawn(self, index: int, command: list[str], env: dict[str, str], fds: list[int]) -> None:
        child = subprocess.Popen(
            command,
            env={**env, "MUSTER_PROCESS_ID": str(index)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="backslashreplace",
            pass_fds=fds,
            process_group=self._guard.pid,
        )
        self._children.append(child)
        self._readers.append(_start(self._read_output, index, child.stdout))
        _start(lambda: self._ends.put((index, child.wait())))

    def _read_output(self, index: int, lines: IO[str]) -> None:
        with lines:
            for line in lines:
                with self._printing, contextlib.suppress(BrokenPipeError):
                    self._output(index, line.removesuffix("\n"))

    def _read_reports(self, descriptor: int) -> None:
        with open(descriptor) as lines:
            for index, status in map(str.split, lines):
                self._ends.put((int(index), int(status)))

    def wait(self, timeout: float | None = None) -> Failure | None:
        """Returns the first failure, or None once all have succeeded. Raises TimeoutError."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while self._running:
            try:
                left = None if deadline is None else max(0, deadline - time.monotonic())
                index, status = self._ends.get(timeout=left)
            except queue.Empty:
                raise TimeoutError(f"The job was still running after {timeout} s.") from None
            self._running.discard(index)
            if status:
                return self._first_cause(Failure(index, status))
        return None

    def _first_cause(self, seen: Failure) -> Failure:
        time.sleep(_AFTERSHOCKS)
        failures = [seen]
        while not self._ends.empty():
            failures.append(Failure(*self._ends.get()))
        # JAX aborts the peers of a dead process, or fails their collectives.
        killed = [f for f in failures if f.status < 0 and f.status != -signal.SIGABRT]
        first = (killed or failures)[0]
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._children[first.process].wait(_LAST_WORDS)
        return first

    def send_signal(self, number: int, process: int | None = None) -> None:
        """Signals one process, or all."""
        for child in self._children if process is None else [self._children[process]]:
            child.send_signal(number)

    def _end(self) -> None:
        self.send_signal(signal.SIGKILL)  # Reaches those that have left the group, too.
        self._guard.communicate(b"\n")
        for child in self._children:
            child.wait()
        for reader in self._readers:
            reader.join(_LAST_WORDS)

    def close(self) -> None:
        """Kills whatever still runs, and delivers the last output."""
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _start(target: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name="muster-launcher", daemon=True)
    thread.start()
    return thread


def compilation_cache(directory: str | os.PathLike[str]) -> dict[str, str]:
    """The variables that let a restart reuse compiled programs. The user's own values win.

    Not for several CPU processes: only process 0 can use the cache there, which gains nothing, and
    on jax 0.12.1 the job then hangs in its first step.
    """
    defaults = {
        "JAX_COMPILATION_CACHE_DIR": os.fspath(directory),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    return {name: os.environ.get(name, value) for name, value in defaults.items()}
