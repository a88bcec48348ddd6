"""`muster status`."""

import dataclasses
import datetime
import pathlib
from typing import Annotated

import typer

from muster.cli import _terminal
from muster.launcher import _internal as _launcher

_MOST_NAMES = 16


def status(
    directory: Annotated[str, typer.Argument(metavar="DIR", help="The job's --rendezvous.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    figure: Annotated[
        pathlib.Path | None, typer.Option(help="Draw the run into this PNG, SVG or PDF file.")
    ] = None,
) -> None:
    """Show a job's hosts, its step, and what each restart has cost, live or afterwards."""
    _terminal.check_figure(figure)
    job = _launcher.read_status(directory)
    if as_json:
        _terminal.print_json(dataclasses.asdict(job))
    else:
        _print(job)
    if figure:
        from muster.cli import _figure

        _figure.draw_status(figure, job)


def _print(job: _launcher.JobStatus) -> None:
    state = f"failed with status {job.exit_status}" if job.state == "failed" else job.state
    step = "" if job.step is None else f", at step {job.step}"
    _terminal.say(f"State: {state}{step}{job.message and ': '}{job.message}")
    groups = {"Hosts": job.hosts, "Standbys": job.standbys, "Set aside": job.set_aside}
    for title, names in groups.items():
        if names:
            rest = ", ..." * (len(names) > _MOST_NAMES)
            _terminal.say(f"{title} ({len(names)}): {', '.join(names[:_MOST_NAMES])}{rest}")
    if job.useful_share is not None:
        _terminal.say(
            f"Useful: {job.useful_share:.1%} of {_duration(job.seconds)}. "
            f"The first start took {job.first_start_seconds:.1f} s."
        )
    if job.restarts:
        parts = list(job.restarts[0].seconds_lost)
        _terminal.print_table(
            ["at", "step", "restored", "hosts", *parts, "lost s", "host", "cause"],
            map(_row, job.restarts),
        )


def _row(restart: _launcher.Restart) -> list[object]:
    seconds = [*restart.seconds_lost.values(), sum(restart.seconds_lost.values())]
    facts = _duration(restart.time), restart.step, restart.restored_step, restart.hosts
    return [*facts, *(f"{part:.1f}" for part in seconds), restart.host, restart.cause]


def _duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
