"""`muster run`."""

import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from typing import Annotated

import typer

from muster.cli import _terminal
from muster.runtime import _spawn

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run(
    script: Annotated[str, typer.Argument(help="The Python file that every process runs.")],
    args: Annotated[list[str] | None, typer.Argument(help="Its arguments.")] = None,
    processes: Annotated[
        int, typer.Option("--processes", "-n", min=1, help="How many processes to start.")
    ] = 1,
    restarts: Annotated[int, typer.Option(min=0, help="How often to restart after a failure.")] = 0,
    module: Annotated[bool, typer.Option("--module", "-m", help="SCRIPT names a module.")] = False,
) -> None:
    """Start a multi-process job on this machine.

    The script calls muster.runtime.initialize(). When one process fails, the rest are ended at
    once. The exit status is 0 if the job finished, and else that of its first failure.
    """
    if not module and not os.path.isfile(script):
        raise _terminal.UsageError(f"{script} is not a file. Give the path of a Python script.")
    arguments = ["-m", script] if module else [os.path.abspath(script)]
    relay = _Relay()
    failures = []
    with tempfile.TemporaryDirectory(prefix="muster-cache-") as cache, relay.installed():
        for attempt in range(restarts + 1):
            environment = _spawn.compilation_cache(cache) if restarts and processes == 1 else {}
            environment["MUSTER_RESTART_COUNT"] = str(attempt)
            with _spawn.LocalJob([*arguments, *(args or [])], processes, _echo, environment) as job:
                relay.attach(job)
                failure = job.wait()
            if failure is None:
                return
            failures.append(failure)
            again = attempt < restarts and not relay.endings
            sequel = f" Restart {attempt + 1} of {restarts}." if again else ""
            _terminal.say(f"muster: {failure}.{sequel}", stderr=True)
            if not again:
                raise typer.Exit(failures[0].exit_code)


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
