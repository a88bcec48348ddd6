"""`muster export` and `muster clean`."""

from typing import Annotated

import typer

from muster.checkpointing import _directory, _export, _timeline
from muster.checkpointing._errors import Damage
from muster.cli import _inspect, _terminal
from muster.cli._inspect import AsJson, Directories, RunId
from muster.runtime import _text


def export(
    directories: Directories,
    to: Annotated[
        str, typer.Option(metavar="PATH", help="A new directory, or a file ending in .safetensors.")
    ],
    step: Annotated[int | None, typer.Option(help="By default, the newest that is whole.")] = None,
    run: RunId = None,
) -> None:
    """Join the directories of a dead job into an Orbax checkpoint or a safetensors file.

    An Orbax checkpoint goes to PATH/STEP. It holds only a few shards in memory at a time.
    """
    found, entries = _inspect.recoverable(_inspect.open_runs(directories, run), step)
    assert found.catalog.timeline
    for entry in entries:
        if entry.save.timeline == _timeline.FOREIGN:
            raise _terminal.UsageError(f"Orbax wrote step {entry.save.step}, so Orbax can open it.")
        reader = found.reader(entry)
        try:
            with _terminal.progress() as progress:
                task = progress.add_task(f"Exporting step {entry.save.step}", total=None)

                def advance(count: int) -> None:
                    progress.advance(task, count)  # noqa: B023

                if to.lower().endswith(".safetensors"):
                    path = _export.to_safetensors(reader, to, advance)
                else:
                    path = _export.to_orbax(reader, found.catalog.timeline, to, advance)
        except Damage as error:
            _terminal.say(f"muster: cannot export step {entry.save.step}: {error}", stderr=True)
        else:
            return _terminal.say(f"Exported step {entry.save.step} to {path}")
    raise typer.Exit(1)


def clean(
    directory: Annotated[str, typer.Argument(metavar="DIR", help="A host's local directory.")],
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN]...", help="The runs to remove.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the runs in a local directory, and remove the ones named. Never a live one."""
    path = _directory.normalise(directory)
    if not path.is_dir():
        raise _terminal.UsageError(f"{path} is not a directory.")
    runs, live = _directory.runs(path), _directory.live_runs(path)
    for name in names or []:
        if name not in runs:
            raise _terminal.UsageError(
                f"{path} has no run {name}. It has: {', '.join(runs) or 'none'}."
            )
        if name in live:
            raise _terminal.UsageError(f"A live job is using run {name}. Stop it first.")
    rows = []
    for run in runs:
        size = _directory.run_size(path, run)
        if removed := run in (names or []):
            _directory.remove_run(path, run)
        rows.append((run, size, "removed" if removed else "live" if run in live else "idle"))
    if as_json:
        _terminal.print_json(
            [{"run": r, "bytes": size, "status": status} for r, size, status in rows]
        )
    else:
        _terminal.print_table(
            ["run", "size", "status"], [(r, _text.size(n), s) for r, n, s in rows]
        )
