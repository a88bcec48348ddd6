"""One attempt's processes on this machine, behind `muster run`, the demo and `muster.testing`."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, NamedTuple, Self

from muster.launcher._processes import _bootstrap, _family, _pipes
from muster.launcher._processes._output import Console
from muster.runtime import _internal as _runtime
from muster.runtime._internal import HANG_STATUS, LOOPBACK, Notice, Point, ProgressPage, printable

_AFTERSHOCKS = 0.03  # Seconds in which one death brings down the others, in any order.
_LAST_WORDS = 1.0  # Seconds that a process which raised gets for its exit handlers.
_FOR_MONITORS = 8.0  # Seconds past the start timeout in which they can say where the job is.

# What a process reports once. Its monitor reports a "cause".
_NEWS = ("ends", "held", "invites", "raises", "cause", "parked")

_GUARD = """
trap '' HUP INT QUIT TERM USR1 USR2 ALRM PIPE TSTP TTIN TTOU
read _ || "$@"
kill -s KILL 0
"""

# Gets a process's index, and one of its lines. A console also gives process 0 its input.
Output = Callable[[int, str], None] | Console
# Gets every other report, as the process's index on this host, the kind and the value.
Listener = Callable[[int, str, Any], None]


class Timeouts(NamedTuple):
    """`--hang-timeout` and `--start-timeout`. 0 means that there is none."""

    hang: float = 0
    start: float = 0


class Assignment(NamedTuple):
    """Where this host's processes belong in an attempt."""

    first: int  # The index of its first process.
    each: int  # The processes on each host, and in all.
    size: int
    coordinator: str
    attempt: int

    def variables(self, index: int) -> dict[str, str]:
        """What tells this host's process of that index where it belongs."""
        own = _variables(self.first + index, self.size, self.coordinator)
        return own | {"MUSTER_RESTART_COUNT": str(self.attempt)}


@dataclasses.dataclass(frozen=True)
class FailedProcess:
    """Why a local job has failed."""

    process: int
    status: int  # Negative for a signal.
    error: str = dataclasses.field(default="", compare=False)  # What the process raised.
    # The monitors see every host, so what they say may be about another process.
    finding: str = dataclasses.field(default="", compare=False)
    culprit: int | None = dataclasses.field(default=None, compare=False)
    hang: bool = dataclasses.field(default=False, compare=False)
    began: float = dataclasses.field(default=0.0, compare=False)  # Both on `time.time`.
    noticed: float = dataclasses.field(default=0.0, compare=False)

    @property
    def exit_code(self) -> int:
        """The status as a shell reports it."""
        return self.status if self.status > 0 else 128 - self.status

    @property
    def killed(self) -> bool:
        """From outside. JAX aborts the peers of a dead process, or fails their collectives."""
        return self.status < 0 and self.status != -signal.SIGABRT

    @property
    def exited(self) -> bool:
        """By the script's own choice."""
        return self.status > 0 and not self.error and not self.hang

    def __str__(self) -> str:
        if self.finding:
            return self.finding
        if self.status > 0:
            error = self.error and f", after {printable(self.error)}"
            return f"process {self.process} exited with status {self.status}{error}"
        known = {int(number): number.name for number in signal.Signals}
        return f"process {self.process} was killed by {known.get(-self.status, -self.status)}"


def _explain(
    failures: Sequence[FailedProcess], finding: list[Any] | None, noticed: float
) -> FailedProcess:
    """The failure that explains the others, in the light of what the monitors have found."""
    first = next((failure for failure in failures if failure.killed), failures[0])
    first = dataclasses.replace(first, culprit=first.process, began=noticed, noticed=noticed)
    match finding:
        case ["hang", culprit, text, seconds]:
            hang = dataclasses.replace(
                first, status=HANG_STATUS, hang=True, began=noticed - seconds
            )
            return dataclasses.replace(hang, finding=text, culprit=culprit)
        case ["raised", culprit, text, _] if not (first.killed or first.exited):
            status = first.status if first.status > 0 else 1
            return dataclasses.replace(first, status=status, finding=text, culprit=culprit)
    return first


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
        timeouts: Timeouts = Timeouts(),  # noqa: B008
        whole: bool = True,
        place: Assignment | None = None,
        listener: Listener | None = None,
    ) -> None:
        """Starts `python *arguments`. Its lines go to `output`, one at a time, from threads.

        With `held_at` the job is a spare: it stops there, and keeps its lines, until `release`.
        A `whole` job picks its own coordinator's port. Any other gets its `place` here, or if that
        is not known yet, from `release`.
        """
        self.progress_pages: list[ProgressPage] = []
        self._pages: list[int] = []
        self._place, self._timeouts = place, timeouts
        self._children: list[subprocess.Popen[bytes]] = []
        self._readers: list[threading.Thread] = []
        # What the processes have reported, by kind and then by process, in order of arrival.
        self._news: dict[str, dict[int, Any]] = {kind: {} for kind in _NEWS}
        self._listener = listener
        self._own_ends = processes  # Those that come after `close` are not failures.
        self._changed = threading.Condition()
        self._kept: list[tuple[int, str]] | None = [] if held_at else None
        self._output, self._printing = output, threading.Lock()
        with contextlib.ExitStack() as stack:
            shared = {**os.environ, "PYTHONUNBUFFERED": "1", **(environment or {})}
            for name in ("JAX_COORDINATOR_ADDRESS", *_variables(0, 0, "")):
                shared.pop(name, None)
            shared["MUSTER_LOCAL_NUM_PROCESSES"] = str(processes)
            address = whole and stack.enter_context(_runtime.reserve_port(LOOPBACK))
            # The guard leads the job's process group, and kills it when its input closes, which
            # happens however this process ends.
            self._mark = _family.new_mark()
            sweep = [sys.executable, "-I", "-S", _family.__file__, str(self._mark)]
            self._guard = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD, "sh", *sweep], stdin=subprocess.PIPE, process_group=0
            )
            stack.callback(self._end)
            reports, report = os.pipe()
            stack.callback(os.close, report)
            _start(self._read_reports, reports)
            gate, self._key = os.pipe()
            stack.callback(os.close, gate)
            stack.callback(os.close, self._key)
            for index in range(processes):
                page = self._new_page()
                stack.callback(os.close, page)
                numbers = (index, report, gate, page, held_at or 0, any(timeouts) or bool(listener))
                link = [f"{number:d}" for number in numbers]
                command = [sys.executable, "-P", _bootstrap.__file__, *link, *arguments]
                own = _variables(index, processes, address) if address else {}
                own |= place.variables(index) if place else {}
                own["MUSTER_LOCAL_PROCESS_ID"] = str(index)
                self._spawn(index, command, shared | own, [report, gate, page, *descriptors])
            self._cleanup = stack.pop_all()
        if not held_at:
            self._start_clock()

    @property
    def _first(self) -> int:
        return self._place.first if self._place else 0

    def _new_page(self) -> int:
        self._pages.append(page := _runtime.new_page())
        self.progress_pages.append(ProgressPage.of(page))
        self.progress_pages[-1].is_heard = bool(self._listener)
        return page

    def _start_clock(self) -> None:
        for progress_page in self.progress_pages:
            progress_page.hang_timeout, progress_page.start_timeout = self._timeouts
            progress_page.compiling = 0  # What a spare has compiled has cost no time.
        if self._timeouts.start:
            _start(self._end_unless_started)

    def _end_unless_started(self) -> None:
        """A process that hangs before it has imported Muster has no monitor to end it."""
        limit = self._timeouts.start
        if not self.loses_a_process(min(limit + _FOR_MONITORS, threading.TIMEOUT_MAX)):
            for index, progress_page in enumerate(self.progress_pages):
                if not progress_page.progressed:
                    process = self._first + index
                    text = f"no progress within the first {limit:g} s, in process {process}"
                    self._note(0, "cause", ["hang", process, text, limit + _FOR_MONITORS])
                    return self._note(index, "ends", HANG_STATUS)

    def _spawn(self, index: int, command: list[str], env: dict[str, str], fds: list[int]) -> None:
        child = _family.start(
            command,
            env=env,
            stdin=None if index == 0 and isinstance(self._output, Console) else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=fds,
            process_group=self._guard.pid,
        )
        self._children.append(child)
        _family.put_mark(child.pid, self._mark)
        self._readers.append(_start(self._read_output, index, child.stdout))
        _start(lambda: self._note(index, "ends", _family.wait(child)))

    def _read_output(self, index: int, pipe: IO[bytes]) -> None:
        shows_prompts = isinstance(self._output, Console) and self._output.is_interactive
        with pipe:
            for piece in _pipes.pieces(pipe, shows_prompts):
                with self._printing:
                    self._deliver(index, piece)

    def _deliver(self, index: int, piece: str) -> None:
        if self._kept is not None:
            self._kept.append((index, piece))
        elif isinstance(self._output, Console):
            self._output.echo(self._first + index, piece)
        else:
            with contextlib.suppress(BrokenPipeError):
                self._output(self._first + index, piece.strip("\r\n"))

    def _read_reports(self, descriptor: int) -> None:
        with open(descriptor) as lines:
            for line in lines:
                with contextlib.suppress(ValueError):  # A process was killed as it wrote.
                    index, kind, value = line.split(" ", 2)
                    listener = self._note if kind in _NEWS else self._listener
                    if listener:
                        listener(int(index), kind, json.loads(value))

    def _note(self, index: int, kind: str, value: Any) -> None:
        with self._changed:
            self._news[kind].setdefault(index, value)
            self._changed.notify_all()
        if kind == "parked" and self._listener:
            self._listener(index, kind, value)

    def _failures(self) -> list[FailedProcess]:
        with self._changed:
            return [
                FailedProcess(self._first + index, status, self._news["raises"].get(index, ""))
                for index, status in list(self._news["ends"].items())[: self._own_ends]
                if status
            ]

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

    def wait(self, timeout: float | None = None) -> FailedProcess | None:
        """Returns the first failure, or None once all have succeeded. Raises TimeoutError."""
        return None if self._wait_for_all("ends", timeout) else self._first_cause()

    def wait_until_under_way(self, timeout: float | None = None) -> Point | None:
        """Waits for the first save, and returns how far a spare may run. None means not at all."""
        invited = self._wait_for_all("invites", timeout)
        return Point(min(self._news["invites"].values())) if invited else None

    def wait_until_held(self, timeout: float | None = None) -> bool:
        """Whether a spare got as far as it may."""
        return self._wait_for_all("held", timeout)

    @property
    def parked(self) -> list[bool]:
        """Once all have handed over, whether each has left its shards with other hosts."""
        with self._changed:
            parked = self._news["parked"]
            return list(parked.values()) if len(parked) == len(self._children) else []

    def loses_a_process(self, timeout: float = 0) -> bool:
        """Whether any process has ended, or does so within the timeout."""
        with self._changed:
            return bool(self._changed.wait_for(lambda: self._news["ends"], timeout))

    def release(self, place: Assignment | None = None) -> bool:
        """Delivers a spare's lines so far, and lets it run on unless it has lost a process."""
        if place and not self._place:
            self._place = place
            for index, page in enumerate(self._pages):
                os.pwrite(page, json.dumps(place.variables(index)).encode(), _runtime.PAGE)
        with self._printing:
            kept, self._kept = self._kept or [], None
            for index, line in kept:
                self._deliver(index, line)
        if self.loses_a_process():
            return False
        self._start_clock()
        os.write(self._key, b"!")
        return True

    def _first_cause(self) -> FailedProcess:
        noticed = time.time()
        time.sleep(_AFTERSHOCKS)
        failures = self._failures()
        first = _explain(failures, self._news["cause"].get(0), noticed)
        index = first.process - self._first
        child = self._children[index]
        while not first.hang:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_LAST_WORDS)
            # A last upload gets its time, unless the loss of a process has doomed it.
            doomed = any((other.returncode or 0) < 0 for other in self._children)
            if (
                child.returncode is not None
                or not any(p.last_uploads for p in self.progress_pages)
                or doomed
            ):
                break
        return _explain(failures, self._news["cause"].get(0), noticed)

    def give_notice(self, notice: Notice) -> None:
        """Comes before the signal that it explains."""
        for progress_page in self.progress_pages:
            progress_page.notice = max(progress_page.notice, notice)

    def send_signal(self, number: int, process: int | None = None) -> None:
        """Signals one process, or all."""
        for child in self._children if process is None else [self._children[process]]:
            child.send_signal(number)

    def _end(self) -> None:
        self._own_ends = len(self._news["ends"])
        self.send_signal(signal.SIGKILL)  # Reaches those that have left the group, too.
        _family.kill_marked(self._mark)
        self._guard.communicate(b"\n")
        for child in self._children:
            child.wait()
        _family.end_all(self._mark)
        for reader in self._readers:
            reader.join(_LAST_WORDS)

    def close(self) -> None:
        """Kills whatever still runs, and delivers the last output."""
        self._cleanup.close()
        self.progress_pages = []  # Each holds a descriptor.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _variables(index: int, size: int, coordinator: str) -> dict[str, str]:
    return {
        "MUSTER_PROCESS_ID": str(index),
        "MUSTER_NUM_PROCESSES": str(size),
        "MUSTER_COORDINATOR_ADDRESS": coordinator,
    }


def _start(target: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name="muster-launcher", daemon=True)
    thread.start()
    return thread
