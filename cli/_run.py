"""`muster run`, `muster drain` and `muster restart`."""

import contextlib
import enum
import functools
import math
import os
import re
from typing import Annotated

import typer

from muster.checkpointing import _internal as _checkpointing
from muster.cli import _status, _terminal
from muster.launcher import _internal as _launcher
from muster.runtime import _internal as _runtime
from muster.runtime._internal import Point


class Spare(enum.StrEnum):
    NONE = "none"
    IMPORTS = "imports"
    SETUP = "setup"


_NO_FAILURES = 0, 129, 130, 143
_STALL = _launcher.Settings.stall
_FURTHEST = {Spare.NONE: None, Spare.IMPORTS: Point.IMPORTS, Spare.SETUP: Point.MANAGER}


def run(
    script: Annotated[str, typer.Argument(help="The Python file that every process runs.")],
    args: Annotated[list[str] | None, typer.Argument(help="Its arguments.")] = None,
    processes: Annotated[
        int, typer.Option("--processes", "-n", min=1, help="How many processes to start here.")
    ] = 1,
    restarts: Annotated[
        int, typer.Option(min=0, help="How many times to restart after a failure.")
    ] = 0,
    patience: Annotated[
        float,
        typer.Option(
            help="Give up after this many seconds of attempts that make no new step. A job that "
            "has never made one gives up after three attempts."
        ),
    ] = _launcher.Settings.patience,
    module: Annotated[bool, typer.Option("--module", "-m", help="SCRIPT names a module.")] = False,
    spare: Annotated[
        Spare,
        typer.Option(
            help="How much of the script the next restart runs ahead of time: nothing, its opening "
            "imports, or everything before the CheckpointManager (on accelerators, before "
            "initialize)."
        ),
    ] = Spare.IMPORTS,
    hang_timeout: Annotated[
        float | None,
        typer.Option(
            help="Fail the job after this many seconds without a step. The clock starts at the "
            "first step. By default there is no limit."
        ),
    ] = None,
    start_timeout: Annotated[
        float | None,
        typer.Option(
            help="Fail the job if its first step takes more than this many seconds from the start. "
            "By default there is no limit."
        ),
    ] = None,
    hosts: Annotated[
        str | None,
        typer.Option(
            metavar="N|MIN:MAX",
            help="How many hosts the job runs on, as N or MIN:MAX. Others stand by.  [default: 1]",
        ),
    ] = None,
    rendezvous: Annotated[
        str | None,
        typer.Option(
            metavar="DIR",
            help="A directory, gs:// or s3:// that all hosts see. Without it, the job runs on this "
            "machine alone.",
        ),
    ] = None,
    grow: Annotated[
        bool, typer.Option("--grow", help="Take returning hosts back at once, by a restart.")
    ] = False,
    address: Annotated[
        str | None,
        typer.Option(
            help="The name or IP address at which others reach this host. By default, what its "
            "own name resolves to."
        ),
    ] = None,
    host_timeout: Annotated[
        float | None,
        typer.Option(help="Seconds of silence after which a host is given up.  [default: 3]"),
    ] = None,
    host_arg: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ARG",
            help="An argument for the script that may differ between hosts. It comes after ARGS, "
            "which must be the same on all. May be repeated.",
        ),
    ] = None,
    check: Annotated[
        str | None,
        typer.Option(
            metavar="COMMAND",
            help="A shell command that tests this host, before it takes a seat and after a failure "
            "here. The host stands aside for as long as the command fails.",
        ),
    ] = None,
    check_timeout: Annotated[
        float, typer.Option(help="Seconds after which --check counts as failed.")
    ] = 300,
    failure_status: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=125,
            help="Exit with this status if the job gives up, whatever its first failure's was.",
        ),
    ] = None,
    on_event: Annotated[
        str | None,
        typer.Option(
            metavar="COMMAND",
            help="A shell command that runs once for each event of the whole job, with the event "
            "as JSON on its standard input. It gets 30 seconds.",
        ),
    ] = None,
    metrics: Annotated[
        str | None,
        typer.Option(
            metavar="[HOST:]PORT",
            help="Serve Prometheus metrics there. Without a host, on the loopback address.",
        ),
    ] = None,
) -> None:
    """Start a multi-process job on this machine, or this host's part of one on a cluster.

    The script calls muster.runtime.initialize(). When one process fails, the rest are ended at
    once. The exit status is 0 if the job finished, 143 if it was preempted or this host has left,
    and else that of its first failure.
    """
    if not module and not os.path.isfile(script):
        raise _terminal.UsageError(f"{script} is not a file. Give the path of a Python script.")
    arguments = ["-m", script] if module else [os.path.abspath(script)]
    arguments += args or []
    timeouts = _launcher.Timeouts(
        _seconds("--hang-timeout", hang_timeout), _seconds("--start-timeout", start_timeout)
    )
    own = [*arguments, *(host_arg or [])]
    limit = _seconds("--check-timeout", check_timeout)
    probe = functools.partial(_launcher.run_command, check, limit) if check else None
    hook = on_event and functools.partial(_launcher.run_command, on_event, _launcher.HOOK_TIMEOUT)
    served = None if metrics is None else _metrics_address(metrics)
    hooks = _launcher.Hooks(_checkpointing.release, probe, hook or None, served)
    if rendezvous is None:
        flags = {"--hosts": hosts, "--address": address, "--host-timeout": host_timeout}
        for flag, value in (flags | {"--grow": grow or None}).items():
            if value is not None:
                raise _terminal.UsageError(
                    f"{flag} needs --rendezvous, with a directory or bucket that all hosts see."
                )
    least, most = _host_range("1" if hosts is None else hosts)
    place = least, most, processes, os.uname().nodename
    settings = _launcher.Settings(
        least=least,
        most=most,
        processes=processes,
        script=_runtime.printable(os.path.basename(script)),
        arguments=tuple(args or ()),
        restarts=restarts,
        patience=_seconds("--patience", patience, least=0),
        alone=rendezvous is None,
        grow=grow,
        timeout=_seconds("--host-timeout", host_timeout, least=1) or _launcher.Settings.timeout,
        tpu_slice=_launcher.slice_name(*place, os.environ) if _runtime.has_tpu() else "",
        stall=max(_STALL, timeouts.hang, timeouts.start),
        launch=_launcher.launch_name(os.environ, arguments),
    )
    with contextlib.closing(_launcher.Console()) as console:
        program = _launcher.Program(
            own, console, timeouts, _FURTHEST[spare], None, _checkpointing.SALVAGE
        )
        if rendezvous is None:
            status, job = _launcher.run_alone(settings, program, hooks)
            if job.restarts:
                console.write(_status.describe(job))
        else:
            status = _launcher.run_on_cluster(settings, program, rendezvous, address, hooks)
    raise typer.Exit(status if status in _NO_FAILURES else failure_status or status)


Rendezvous = Annotated[str, typer.Argument(metavar="DIR", help="The job's --rendezvous.")]


def drain(
    directory: Rendezvous,
    host: Annotated[str, typer.Argument(help="The host's name, as `muster status` shows it.")],
) -> None:
    """Have a host hand over and leave its job, and wait until the job trains without it."""
    _terminal.say(_launcher.ask_job(directory, host.strip(), _say))


def restart(directory: Rendezvous) -> None:
    """Restart a job at an agreed step, with the code now on disk, and wait until it trains."""
    _terminal.say(_launcher.ask_job(directory, None, _say))


def _seconds(flag: str, value: float | None, least: float = 0.1) -> float:
    if value is not None and not least <= value < math.inf:
        raise _terminal.UsageError(f"{flag} must be at least {least:g} seconds, but is {value:g}.")
    return value or 0


def _host_range(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"\s*([0-9]{1,6})\s*(?::\s*([0-9]{1,6})\s*)?", text):
        least, most = int(match[1]), int(match[2] or match[1])
        if 1 <= least <= most:
            return least, most
    raise _terminal.UsageError(
        f"--hosts must be a number, such as 16, or MIN:MAX, such as 12:16, but is {text!r}."
    )


def _metrics_address(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"\s*(?:\[?(\S*?)\]?:)?([0-9]{1,5})\s*", text)
    if not match or not 0 < int(match[2]) < 1 << 16:
        raise _terminal.UsageError(
            f"--metrics must be a port, such as 9400, or HOST:PORT, but is {text!r}."
        )
    return match[1] or _runtime.LOOPBACK, int(match[2])


def _say(news: str) -> None:
    _terminal.say(f"muster: {news}", stderr=True)
