"""`muster export` and `muster clean`."""

import functools
from typing import Annotated, Any

import msgspec
import typer

from muster.checkpointing import _internal as _checkpointing
from muster.checkpointing._internal import RUN_RECORD, Damage, Entry, Run, Selection
from muster.cli import _inspect, _terminal
from muster.cli._inspect import Abandoned, AsJson, Directories, RunId
from muster.runtime._internal import describe_size


def export(
    directories: Directories,
    to: Annotated[
        str, typer.Option(metavar="PATH", help="A new directory, or a file ending in .safetensors.")
    ],
    step: Annotated[
        int | None, typer.Option(help="The step to export. By default, the newest that is whole.")
    ] = None,
    run: RunId = None,
    abandoned: Abandoned = False,
    only: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Keep this subtree, and drop its prefix from the names."),
    ] = None,
    rename: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OLD=NEW",
            help="Then give a dotted path, with all below it, a new name. OLD=None drops it, and "
            "=NEW puts NEW before every name. May be repeated.",
        ),
    ] = None,
    cast: Annotated[
        str | None,
        typer.Option(metavar="DTYPE", help="Convert the floats, such as to bfloat16."),
    ] = None,
    shard_gb: Annotated[
        float, typer.Option(min=0, help="Past this many GB, write shards with an index.")
    ] = 5,
) -> None:
    """Join the directories of a dead job into an Orbax checkpoint or a safetensors file.

    An Orbax checkpoint goes to PATH/STEP. It holds only a few shards in memory at a time.
    --only, --rename and --cast are for safetensors.
    """
    selection = _selection(only, rename or [], cast, shard_gb)
    if (only or rename or cast) and not to.lower().endswith(".safetensors"):
        raise _terminal.UsageError(
            "--only, --rename and --cast need a --to that ends in .safetensors."
        )

    def export_from(found: Run, entries: list[Entry]) -> None:
        if step is None and not abandoned:
            _say_what_is_passed_over(found, entries[0].save.step)
        _export_first(to, found, entries, selection)

    _inspect.with_recoverable(_inspect.open_runs(directories, run), step, abandoned, export_from)


def _selection(only: str | None, rename: list[str], cast: str | None, shard_gb: float) -> Selection:
    rules: dict[str, str | None] = {}
    for rule in rename:
        old, equals, new = (word.strip() for word in rule.partition("="))
        if not equals or old in rules:
            raise _terminal.UsageError(
                f"--rename must be OLD=NEW, with each OLD only once, but is {rule!r}."
            )
        rules[old] = None if new == "None" else new
    floats = sorted(filter(_checkpointing.is_float, _checkpointing.TENSOR_TYPES))
    if cast is not None and (cast := cast.strip()) not in floats:
        raise _terminal.UsageError(f"--cast must be one of {', '.join(floats)}, but is {cast!r}.")
    return Selection(only and only.strip().rstrip("."), rules, cast, int(min(shard_gb, 1e9) * 1e9))


def _say_what_is_passed_over(run: Run, newest_whole: int) -> None:
    """The user may be about to give up the hosts that have a newer step."""
    for problem in run.problems:
        _terminal.say(f"Damage: {problem}", stderr=True)
    _inspect.say_incomplete([e for e in run.catalog.live if e.save.step > newest_whole])


def _export_first(to: str, run: Run, entries: list[Entry], selection: Selection) -> None:
    """Exports the first of the entries that is not damaged."""
    assert run.catalog.timeline
    for entry in entries:
        step = entry.save.step
        if entry.save.timeline == _checkpointing.FOREIGN:
            assert run.store and entry.stored
            place = run.store.url(entry.stored)
            raise _terminal.UsageError(f"Orbax wrote step {step}, so Orbax can open {place}.")
        timeline = run.catalog.timeline
        if not timeline.counts(entry.save):
            # Under the run's timeline the copy would be abandoned too, and nothing could load it.
            timeline = msgspec.structs.replace(
                timeline, number=0, id=entry.save.timeline, ancestors={}, deleted=[]
            )
        try:
            with run.reading(entry) as reader, _terminal.progress() as progress:
                task = progress.add_task(f"Exporting step {step}", total=None)
                advance = functools.partial(progress.advance, task)
                if to.lower().endswith(".safetensors"):
                    paths = [_checkpointing.to_safetensors(reader, to, selection, advance)]
                else:
                    usual = run.convention(entry)
                    paths = _checkpointing.to_orbax(reader, timeline, usual, to, advance)
        except Damage as error:
            _terminal.say(f"muster: cannot export step {step}: {error}", stderr=True)
        else:
            _terminal.say(f"Exported step {step} to {paths[0]}")
            for path in paths[1:]:
                _terminal.say(f"Orbax's format cannot hold all its values, so it is also in {path}")
            return
    raise typer.Exit(1)


def clean(
    directory: Annotated[
        str, typer.Argument(metavar="DIR", help="A host's local directory, or a persistent one.")
    ],
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RUN|STEP]...", help="The runs, or abandoned steps, to remove."),
    ] = None,
    abandoned: Annotated[
        bool, typer.Option("--abandoned", help="Remove every abandoned persistent step.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List the runs in a local directory or the abandoned steps in a persistent one.

    It removes those that you name, but never a live run or a step that is not abandoned.
    """
    is_persistent = (
        "://" in directory or (_checkpointing.local_path(directory) / RUN_RECORD).exists()
    )
    if abandoned or (is_persistent and not _has_local_runs(directory)):
        _clean_steps(directory, names or [], abandoned, as_json)
    else:
        _clean_runs(directory, names or [], as_json)


def _has_local_runs(directory: str) -> bool:
    return "://" not in directory and bool(
        _checkpointing.runs_in(_checkpointing.local_path(directory))
    )


def _clean_steps(directory: str, names: list[str], everything: bool, as_json: bool) -> None:
    run = next((run for run in _inspect.open_runs([directory], None) if run.store), None)
    if not run or not run.store:
        raise _terminal.UsageError(f"{directory} is not a persistent directory.")
    store, entries = run.store, [entry for entry in run.abandoned if entry.stored]
    steps = sorted({entry.save.step for entry in entries})
    for name in names:
        if not name.isdecimal() or int(name) not in steps:
            raise _terminal.UsageError(
                f"{run.store.root} has no abandoned step {name}. It has: {steps or 'none'}."
            )
    rows: list[tuple[Any, ...]] = []
    for entry in entries:
        assert entry.stored
        size = run.stored_bytes(entry)
        if removed := entry.save.step in map(int, names) if names else everything:
            _checkpointing.remove_abandoned(store, entry.stored, entry.save)
        status = "removed" if removed else "abandoned"
        rows.append((entry.save.step, store.url(entry.stored), size, status))
    if everything and not names and (size := _checkpointing.remove_remains(store)):
        rows.append((None, store.url(_checkpointing.ASIDE), size, "removed"))
    if as_json:
        keys = ("step", "path", "bytes", "status")
        return _terminal.print_json([dict(zip(keys, row, strict=True)) for row in rows])
    sized = [(*row[:2], describe_size(row[2]), row[3]) for row in rows]
    _terminal.print_table(["step", "path", "size", "status"], sized)


def _clean_runs(directory: str, names: list[str], as_json: bool) -> None:
    path = _checkpointing.local_path(directory)
    if not path.is_dir():
        raise _terminal.UsageError(f"{path} is not a directory.")
    runs, live = _checkpointing.runs_in(path), _checkpointing.live_runs(path)
    for name in names:
        if name not in runs:
            raise _terminal.UsageError(
                f"{path} has no run {name}. It has: {', '.join(runs) or 'none'}."
            )
        if name in live:
            raise _terminal.UsageError(f"A live job is using run {name}. Stop it first.")
    rows = []
    for run in runs:
        size = _checkpointing.run_size(path, run)
        if removed := run in names:
            _checkpointing.remove_run(path, run)
        rows.append((run, size, "removed" if removed else "live" if run in live else "idle"))
    if as_json:
        _terminal.print_json(
            [{"run": r, "bytes": size, "status": status} for r, size, status in rows]
        )
    else:
        _terminal.print_table(
            ["run", "size", "status"], [(r, describe_size(n), s) for r, n, s in rows]
        )
