"""`muster status`."""

import dataclasses
import datetime
import io
import pathlib
from typing import Annotated, Any

import typer

from muster.cli import _terminal
from muster.launcher import _internal as _launcher
from muster.runtime._internal import printable

_MOST_NAMES, _MOST_EVENTS = 16, 20
_EXIT_CODES = {"finished": 0, "failed": 1, "silent": 4, "preempted": 143}  # Otherwise 3.


def status(
    directory: Annotated[str, typer.Argument(metavar="DIR", help="The job's --rendezvous.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    figure: Annotated[
        pathlib.Path | None, typer.Option(help="Draw the run into this PNG, SVG or PDF file.")
    ] = None,
    exit_code: Annotated[
        bool,
        typer.Option(
            "--exit-code",
            help="Exit with 0 if the job has finished, 1 if it has failed, 3 if it is running, 4 "
            "if it is silent, and 143 if it was preempted.",
        ),
    ] = False,
) -> None:
    """Show a job's hosts, step and events, and what each restart has cost, live or afterwards."""
    _terminal.check_figure(figure)
    job = _launcher.read_status(directory)
    if as_json:
        _terminal.print_json(dataclasses.asdict(job))
    else:
        print(describe(job), end="")
    if figure:
        from muster.cli import _figure

        _figure.draw_status(figure, job)
    if exit_code:
        raise typer.Exit(_EXIT_CODES.get(job.state, 3))


def describe(job: _launcher.JobStatus) -> str:
    console, text = _terminal.console(), io.StringIO()
    console.width, console.file = console.width, text  # The terminal may have closed.

    def say(line: str) -> None:
        console.print(printable(line), soft_wrap=True)

    state = f"failed with status {job.exit_status}" if job.state == "failed" else job.state
    step = "" if job.step is None else f", at step {job.step}"
    say(f"State: {state}{step}{job.message and ': '}{job.message}")
    groups = {"Hosts": job.hosts, "Standbys": job.standbys, "Set aside": job.set_aside}
    for title, names in groups.items():
        if any(names):
            rest = ", ..." * (len(names) > _MOST_NAMES)
            say(f"{title} ({len(names)}): {', '.join(names[:_MOST_NAMES])}{rest}")
    if job.useful_share is not None:
        say(
            f"Useful: {job.useful_share:.1%} of {_duration(job.seconds)}. "
            f"The first start took {job.first_start_seconds:.1f} s."
        )
    if job.restarts:
        parts = list(job.restarts[0].seconds_lost)
        headers = ["at", "step", "restored", "hosts", *parts, "lost s", "host", "cause"]
        console.print(_terminal.table_of(headers, map(_row, job.restarts)))
    if job.skipped_batches:
        say(f"Skipped batches: {job.skipped_batches}")
    for event in job.stragglers:
        say(f"Straggler: {event['message']}")
    if events := job.events[-_MOST_EVENTS:]:
        say(f"Events (the last {len(events)} of {len(job.events)}):")
        headers = ["time", "event", "step", "message"]
        console.print(_terminal.table_of(headers, map(_event_row, events)))
    return text.getvalue()


def _event_row(event: dict[str, Any]) -> list[object]:
    when = datetime.datetime.fromtimestamp(round(event["time"]))
    return [when, event["event"], event.get("step"), event["message"]]


def _row(restart: _launcher.Restart) -> list[object]:
    seconds = [*restart.seconds_lost.values(), sum(restart.seconds_lost.values())]
    facts = _duration(restart.time), restart.step, restart.restored_step, restart.hosts
    return [*facts, *(f"{part:.1f}" for part in seconds), restart.host, restart.cause]


def _duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
