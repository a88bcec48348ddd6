"""Tables, progress bars and errors. Users' text is never read as markup or escape codes."""

import importlib.util
import json
import pathlib
from collections.abc import Iterable, Sequence
from typing import Any

import rich.console
import rich.progress
import rich.table

from muster.runtime._internal import printable


class UsageError(Exception):
    """Ends the command with one line and no traceback."""


def check_figure(path: pathlib.Path | None) -> None:
    if path and not (path.parent.is_dir() and path.suffix.lower() in (".png", ".svg", ".pdf")):
        raise UsageError(f"{path} must be a .png, .svg or .pdf in an existing directory.")
    if path and not importlib.util.find_spec("matplotlib"):
        raise UsageError("--figure needs matplotlib. Install the extra [demo].")


def console(stderr: bool = False) -> rich.console.Console:
    options: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}
    plain = rich.console.Console(stderr=stderr, **options)
    return (
        plain if plain.is_terminal else rich.console.Console(stderr=stderr, width=10_000, **options)
    )


def say(text: object, stderr: bool = False) -> None:
    console(stderr).print(printable(text), soft_wrap=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    console().print(table_of(headers, rows))


def table_of(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> rich.table.Table:
    table = rich.table.Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*("-" if cell is None else printable(cell) for cell in row))
    return table


def progress(*columns: rich.progress.ProgressColumn) -> rich.progress.Progress:
    """Shown on standard error, and only on a terminal."""
    errors = console(stderr=True)
    return rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        *(columns or [rich.progress.DownloadColumn(binary_units=True)]),
        console=errors,
        transient=True,
        disable=not errors.is_terminal,
    )
