"""`muster run`."""

import enum
import os
import sys
import tempfile
from typing import Annotated

import typer

from muster.cli import _terminal
from muster.runtime import _internal as _runtime
from muster.runtime._internal import Point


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
        shared = _runtime.cache_variables(cache, processes) if restarts else {}

        def start(attempt: int, held_at: Point | None) -> _runtime.LocalJob:
            environment = shared | {"MUSTER_RESTART_COUNT": str(attempt)}
            return _runtime.LocalJob(arguments, processes, _echo, environment, held_at=held_at)

        if failure := _runtime.supervise(start, restarts, _FURTHEST[spare], _say):
            raise typer.Exit(failure.exit_code)


def _say(news: str) -> None:
    _terminal.say(f"muster: {news}", stderr=True)


def _echo(process: int, line: str) -> None:
    sys.stdout.buffer.write(f"[{process}] {line}\n".encode())
    sys.stdout.buffer.flush()
