"""`muster run`."""

import contextlib
import enum
import itertools
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Annotated

import typer

from muster.cli import _terminal
from muster.runtime import _compilation, _spawn
from muster.runtime._bootstrap import Point

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_Start = Callable[[int, Point | None], _spawn.LocalJob]  # Takes the attempt, and where to hold it.


class Spare(enum.StrEnum):
    NONE = "none"
    IMPORTS = "imports"
    SETUP = "setup"


_FURTHEST = {Spare.NONE: None, Spare.IMPORTS: Point.IMPORTS, Spare.SETUP: Point.MANAGER}


def run(
    script: Annotated[str, typer.Argument(help="The Python file that every process runs.")],
    args: Annotated[list[str] | None, typer.Argument(help="Its arguments.")] = None,
    processes: Annotated[
        int, typer.Option("--processes", "-n", min=1, help="How many processes to start.")
    ] = 1,
    restarts: Annotated[int, typer.Option(min=0, help="How often to restart after a failure.")] = 0,
    module: Annotated[bool, typer.Option("--module", "-m", help="SCRIPT names a module.")] = False,
    spare: Annotated[
        Spare,
        typer.Option(
            help="What the next restart does ahead of time: nothing, the script's opening "
            "imports, or all of it up to the CheckpointManager (on accelerators, up to "
            "initialize)."
        ),
    ] = Spare.IMPORTS,
) -> None:
    """Start a multi-process job on this machine.

    The script calls muster.runtime.initialize(). When one process fails, the rest are ended at
    once. The exit status is 0 if the job finished, and else that of its first failure.
    """
    if not module and not os.path.isfile(script):
        raise _terminal.UsageError(f"{script} is not a file. Give the path of a Python script.")
    arguments = ["-m", script] if module else [os.path.abspath(script)]
    arguments += args or []
    with tempfile.TemporaryDirectory(prefix="muster-cache-") as cache:
        shared = _compilation.cache_variables(cache, processes) if restarts else {}

        def start(attempt: int, held_at: Point | None) -> _spawn.LocalJob:
            environment = shared | {"MUSTER_RESTART_COUNT": str(attempt)}
            return _spawn.LocalJob(arguments, processes, _echo, environment, held_at=held_at)

        if failure := _supervise(start, restarts, _FURTHEST[spare]):
            raise typer.Exit(failure.exit_code)


def _supervise(start: _Start, restarts: int, furthest: Point | None) -> _spawn.Failure | None:
    """Runs attempts until one succeeds. If none does, returns the first failure."""
    relay, failures = _Relay(), []
    with relay.installed(), contextlib.ExitStack() as jobs:
        job = jobs.enter_context(start(0, None))
        for following in itertools.count(1):
            relay.attach(job)
            spare = None
            # Not sooner, so that a spare never competes with the recovery before it.
            safe = following <= restarts and job.wait_until_under_way()
            if furthest and safe and not relay.endings:
                try:
                    spare = jobs.enter_context(start(following, min(furthest, safe)))
                except OSError as error:
                    _terminal.say(f"muster: cannot start a spare job: {error}.", stderr=True)
            while spare and not job.loses_a_process(1):
                if spare.loses_a_process():
                    spare = _released(spare)
            if not (failure := job.wait()):
                return None
            job.close()
            failures.append(failure)
            again = following <= restarts and not relay.endings
            sequel = f" Restart {following} of {restarts}." if again else ""
            _terminal.say(f"muster: {failure}.{sequel}", stderr=True)
            if not again:
                break
            job = (spare and _released(spare)) or jobs.enter_context(start(following, None))
    return failures[0]


def _released(spare: _spawn.LocalJob) -> _spawn.LocalJob | None:
    """Lets a spare take over, or clears it away if it cannot."""
    if spare.release():
        return spare
    spare.close()
    _terminal.say("muster: the spare job has ended. A restart will start afresh.", stderr=True)
    return None


def _echo(process: int, line: str) -> None:
    sys.stdout.buffer.write(f"[{process}] {line}\n".encode())
    sys.stdout.buffer.flush()


class _Relay:
    """Forwards signals to the job. A second Ctrl-C kills it."""

    def __init__(self) -> None:
        self.endings: list[int] = []
        self._job: _spawn.LocalJob | None = None

    def attach(self, job: _spawn.LocalJob) -> None:
        self._job = job
        if self.endings:  # It came while the job was starting.
            job.send_signal(self.endings[-1])

    def _forward(self, number: int, frame: object) -> None:
        insistent = number == signal.SIGINT and number in self.endings
        if number in _ENDING:
            self.endings.append(number)
        if self._job:
            self._job.send_signal(signal.SIGKILL if insistent else number)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        # Under nohup, SIGHUP stays ignored.
        numbers = [
            n for n in _FORWARDED if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN
        ]
        previous = {number: signal.signal(number, self._forward) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
