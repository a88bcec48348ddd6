"""The launcher of local jobs, behind `muster run`, the demo and `muster.testing`."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Self

from muster.runtime import _rendezvous
from muster.runtime._spare import Point
from muster.runtime._supervisor import _bootstrap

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
        held_at: Point | None = None,
    ) -> None:
        """Starts `python *arguments`. Its lines go to `output`, one at a time, from threads.

        With `held_at` the job is a spare: it stops there, and keeps its lines, until `release`.
        """
        self._children: list[subprocess.Popen[str]] = []
        self._readers: list[threading.Thread] = []
        # What the processes have reported, by kind and then by process, in order of arrival.
        self._news: dict[str, dict[int, int]] = {"ends": {}, "held": {}, "invites": {}}
        self._changed = threading.Condition()
        self._kept: list[tuple[int, str]] | None = [] if held_at else None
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
            gate, self._key = os.pipe()
            stack.callback(os.close, gate)
            stack.callback(os.close, self._key)
            shared = {
                **os.environ,
                "PYTHONUNBUFFERED": "1",
                **(environment or {}),
                "MUSTER_COORDINATOR_ADDRESS": address,
                "MUSTER_NUM_PROCESSES": str(processes),
            }
            shared.pop("JAX_COORDINATOR_ADDRESS", None)
            for index in range(processes):
                link = [f"{number:d}" for number in (index, report, gate, held_at or 0)]
                command = [sys.executable, "-P", _bootstrap.__file__, *link, *arguments]
                self._spawn(index, command, shared, [report, gate, *descriptors])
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
        _start(lambda: self._note(index, "ends", child.wait()))

    def _read_output(self, index: int, lines: IO[str]) -> None:
        with lines:
            for line in lines:
                with self._printing:
                    self._deliver(index, line.removesuffix("\n"))

    def _deliver(self, index: int, line: str) -> None:
        if self._kept is not None:
            return self._kept.append((index, line))
        with contextlib.suppress(BrokenPipeError):
            self._output(index, line)

    def _read_reports(self, descriptor: int) -> None:
        with open(descriptor) as lines:
            for index, kind, value in map(str.split, lines):
                self._note(int(index), kind, int(value))

    def _note(self, index: int, kind: str, value: int) -> None:
        with self._changed:
            self._news[kind].setdefault(index, value)
            self._changed.notify_all()

    def _failures(self) -> list[Failure]:
        with self._changed:
            return [Failure(*end) for end in self._news["ends"].items() if end[1]]

    def _wait_for_all(self, kind: str, timeout: float | None = None) -> bool:
        """Whether every process has reported this. It stops waiting when the job is over."""

        def all_have(kind: str) -> bool:
            return len(self._news[kind]) == len(self._children)

        with self._changed:
            if not self._changed.wait_for(
                lambda: all_have(kind) or all_have("ends") or self._failures(), timeout
            ):
                raise TimeoutError(f"The job was still running after {timeout} s.")
            return all_have(kind) and not self._failures()

    def wait(self, timeout: float | None = None) -> Failure | None:
        """Returns the first failure, or None once all have succeeded. Raises TimeoutError."""
        return None if self._wait_for_all("ends", timeout) else self._first_cause()

    def wait_until_under_way(self, timeout: float | None = None) -> Point | None:
        """Waits for the first save, and returns how far a spare may run. None means not at all."""
        invited = self._wait_for_all("invites", timeout)
        return Point(min(self._news["invites"].values())) if invited else None

    def wait_until_held(self, timeout: float | None = None) -> bool:
        """Whether a spare got as far as it may."""
        return self._wait_for_all("held", timeout)

    def loses_a_process(self, timeout: float = 0) -> bool:
        """Whether any process has ended, or does so within the timeout."""
        with self._changed:
            return bool(self._changed.wait_for(lambda: self._news["ends"], timeout))

    def release(self) -> bool:
        """Delivers a spare's lines so far, and lets it run on unless it has lost a process."""
        with self._printing:
            kept, self._kept = self._kept or [], None
            for index, line in kept:
                self._deliver(index, line)
        if self.loses_a_process():
            return False
        os.write(self._key, b"!")
        return True

    def _first_cause(self) -> Failure:
        time.sleep(_AFTERSHOCKS)
        failures = self._failures()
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
