"""The command line."""

import importlib.metadata
import sys
from typing import Annotated

import typer

from muster.checkpointing import CheckpointError
from muster.cli import _demo, _inspect, _rescue, _run, _save, _status, _terminal

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(context_settings={"allow_interspersed_args": False})(_run.run)
app.command()(_status.status)
app.command()(_run.drain)
app.command()(_run.restart)
app.command()(_demo.demo)
app.command()(_inspect.ls)
app.command()(_inspect.verify)
app.command()(_save.save)
app.command()(_rescue.export)
app.command()(_rescue.clean)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"muster {importlib.metadata.version('jax-muster')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Run multi-process JAX jobs, and see and rescue their checkpoints."""


def main() -> None:
    try:
        app(prog_name="muster")
    except (_terminal.UsageError, CheckpointError, OSError, ValueError) as error:
        _terminal.say(f"muster: {error}", stderr=True)
        sys.exit(2)
