"""`muster ls` and `muster verify`."""

import contextlib
import json
import time
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer

from muster.checkpointing import _internal as _checkpointing
from muster.checkpointing._internal import Entry, Gone, Run, SavedLeaf
from muster.cli import _terminal
from muster.runtime._internal import describe_size

Directories = Annotated[
    list[str],
    typer.Argument(
        metavar="DIR...", help="The hosts' local directories, a persistent one, or both."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
RunId = Annotated[str | None, typer.Option("--run", help="The run, if there are several.")]
Abandoned = Annotated[
    bool, typer.Option("--abandoned", help="Choose among the steps that a rollback has abandoned.")
]

_PATIENCE = 10.0  # Seconds for catching a step of a live job before the job drops it.

T = TypeVar("T")


def open_runs(directories: list[str], run: str | None) -> list[Run]:
    runs = _checkpointing.open_runs(directories)
    if not runs:
        raise _terminal.UsageError(f"There are no checkpoints in {', '.join(directories)}.")
    if run is not None and run not in (names := [found.id for found in runs]):
        raise _terminal.UsageError(f"There is no run {run}. The runs are {', '.join(names)}.")
    return [found for found in runs if run in (None, found.id)]


def with_recoverable(
    runs: list[Run], step: int | None, abandoned: bool, use: Callable[[Run, list[Entry]], T]
) -> T:
    """Gives `use` the one run, and its saves of `step`, or of any, newest first."""
    if len(runs) > 1:
        names = ", ".join(run.id for run in runs)
        raise _terminal.UsageError(f"There are several runs. Choose one of {names} with --run.")
    run, deadline = runs[0], time.monotonic() + _PATIENCE
    while True:
        try:
            return use(run, _choose(run, step, abandoned))
        except Gone as error:
            if time.monotonic() > deadline:
                raise Gone(f"{error} Stop the job, or use its persistent directory.") from None
        run = run.reloaded()


def _choose(run: Run, step: int | None, abandoned: bool) -> list[Entry]:
    pool = run.abandoned if abandoned else run.catalog.live
    entries = [entry for entry in reversed(pool) if entry.recoverable]
    if chosen := [entry for entry in entries if step in (None, entry.save.step)]:
        return chosen
    if not abandoned and any(e.save.step == step and e.recoverable for e in run.abandoned):
        _terminal.say(f"Step {step} was abandoned by a rollback.", stderr=True)
        return _choose(run, step, abandoned=True)
    for entry in pool:  # The hosts are read one by one, and a live job may have moved on meanwhile.
        run.check_still_there(entry)
    steps = sorted({entry.save.step for entry in entries})
    raise _terminal.UsageError(
        f"{'No step' if step is None else f'Step {step} is not among those that'} can be "
        f"recovered{f': {steps}' if steps else ''}. Are all the hosts' directories given?"
    )


def say_incomplete(entries: list[Entry]) -> None:
    if steps := sorted({entry.save.step for entry in entries if not entry.recoverable}):
        message = f"These directories hold only a part of the steps {steps}."
        _terminal.say(f"{message} Are all the hosts' directories given?", stderr=True)


def ls(
    directories: Directories,
    step: Annotated[int | None, typer.Option(help="Show this step's leaves instead.")] = None,
    run: RunId = None,
    abandoned: Abandoned = False,
    as_json: AsJson = False,
) -> None:
    """List steps, tiers, sizes and metrics, what is recoverable, and how many hosts can be lost.

    It reads manifests only. To check the data too, use `muster verify`.
    """
    runs = open_runs(directories, run)
    if step is not None:
        leaves = with_recoverable(runs, step, abandoned, lambda r, entries: r.leaves(entries[0]))
        return _print_tree(leaves, as_json)
    reports = [_describe(found, abandoned) for found in runs]
    if as_json:
        return _terminal.print_json(reports)
    for report in reports:
        _terminal.say(f"Run {report['run']}, on {report['hosts']} of the given hosts")
        has_metrics = any(row["metrics"] is not None for row in report["steps"])
        _terminal.print_table(
            ["step", "status", "tiers", "local size", "persistent size", "hosts to spare"]
            + ["metrics"] * has_metrics,
            [
                (
                    *(row["step"], row["status"], ", ".join(row["tiers"])),
                    *(
                        describe_size(row[k]) if row[k] else None
                        for k in ("local_bytes", "persistent_bytes")
                    ),
                    row["hosts_to_spare"],
                    *[_phrase(row["metrics"])] * has_metrics,
                )
                for row in report["steps"]
            ],
        )
        if memory := report["local_memory"]:
            most = max(memory, key=lambda host: host["bytes"])
            _terminal.say(
                f"In use: {describe_size(sum(host['bytes'] for host in memory))} locally. The "
                f"fullest host has {describe_size(most['bytes'])} in {most['slots']} slots."
            )
        for row in report["steps"]:
            if row["status"] == "abandoned" and row["path"]:
                _terminal.say(f"Abandoned: {row['path']}")
        for problem in report["problems"]:
            _terminal.say(f"Damage: {problem}")


def _phrase(metrics: Any) -> str | None:
    if not isinstance(metrics, dict):
        return None if metrics is None else json.dumps(metrics)
    return " ".join(f"{k}={f'{v:.6g}' if isinstance(v, float) else v}" for k, v in metrics.items())


def _describe(run: Run, only_abandoned: bool) -> dict[str, Any]:
    steps = [
        {
            "step": entry.save.step,
            "status": run.status(entry),
            "tiers": ["local"] * bool(entry.holders) + ["persistent"] * bool(entry.stored),
            "local_bytes": run.local_bytes(entry),
            "persistent_bytes": run.stored_bytes(entry),
            "hosts_to_spare": run.spare_hosts(entry),
            "metrics": json.loads(entry.save.metrics or "null"),
            "path": run.store.url(entry.stored) if run.store and entry.stored else None,
        }
        for entry in sorted(run.catalog.known, key=lambda entry: entry.save.step)
        if not only_abandoned or run.status(entry) == "abandoned"
    ]
    memory = [{"slots": slots, "bytes": size} for slots, size in run.local_memory()]
    about = {"run": run.id, "hosts": len(run.hosts), "local_memory": memory}
    return about | {"steps": steps, "problems": run.problems}


def _print_tree(leaves: dict[int, SavedLeaf], as_json: bool) -> None:
    rows = []
    for path, spec, value, *_ in leaves.values():
        dtype = f"key<{spec.key_impl}>" if spec.key_impl else spec.dtype or type(value).__name__
        shape = spec.shape[:-1] if spec.key_impl else spec.shape
        rows.append((_checkpointing.dotted(path), dtype, list(shape), spec.nbytes(spec.shape)))
    if as_json:
        keys = ("leaf", "dtype", "shape", "bytes")
        return _terminal.print_json([dict(zip(keys, row, strict=True)) for row in rows])
    sized = [(*row[:3], describe_size(row[3]) if row[3] else None) for row in rows]
    _terminal.print_table(["leaf", "dtype", "shape", "size"], sized)


def verify(directories: Directories, run: RunId = None, as_json: AsJson = False) -> None:
    """Check every checksum of every copy. The exit status is 1 if there is damage."""
    runs = open_runs(directories, run)
    entries = [(found, entry) for found in runs for entry in found.catalog.known if entry.committed]
    damage = [{"step": None, "leaf": None, "problem": p} for found in runs for p in found.problems]
    findings: list[dict[str, Any]] = [*damage]
    checked = 0  # A live job may drop some saves meanwhile.
    with _terminal.progress() as progress:
        total = sum(
            found.local_bytes(entry) + found.stored_bytes(entry) for found, entry in entries
        )
        task = progress.add_task("Verifying", total=total)
        for found, entry in entries:
            with contextlib.suppress(Gone):
                findings += [
                    {"step": entry.save.step, "leaf": finding.leaf, "problem": finding.problem}
                    for finding in found.verify(entry, lambda count: progress.advance(task, count))
                ]
                checked += 1
    say_incomplete([entry for found in runs for entry in found.catalog.live])
    if as_json:
        _terminal.print_json({"saves": checked, "damage": findings})
    elif findings:
        _terminal.print_table(["step", "leaf", "problem"], [list(row.values()) for row in findings])
    else:
        _terminal.say(f"No damage in {checked} saves.")
    raise typer.Exit(1 if findings else 0)
