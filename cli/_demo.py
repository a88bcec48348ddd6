"""`muster demo`: a training run that loses a host, beside one that does not."""

import collections
import dataclasses
import importlib.util
import json
import pathlib
import signal
import tempfile
import time
from typing import Annotated, Any

import rich.progress
import typer

from muster import testing
from muster.cli import _terminal
from muster.runtime import _spawn, _text

PROCESSES, VICTIM = 4, 2
_TRAINER = pathlib.Path(__file__).with_name("_trainer.py")


@dataclasses.dataclass
class Attempt:
    """What one launch of the trainer reported. Times are on `time.monotonic`."""

    launched: float = dataclasses.field(default_factory=time.monotonic)
    events: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    killed: float | None = None

    def of(self, kind: str) -> list[dict[str, Any]]:
        return [event for event in self.events if event["event"] == kind]

    def all_reached(self, kind: str) -> float:
        """When the last process first reported this."""
        firsts = {event["process"]: event["time"] for event in reversed(self.of(kind))}
        return float(max(firsts.values()))


def demo(
    text: Annotated[
        pathlib.Path | None,
        typer.Argument(help="A text file to train on. By default, Python's own help topics."),
    ] = None,
    steps: Annotated[int, typer.Option(min=20, help="How many steps to train for.")] = 60,
    figure: Annotated[
        pathlib.Path | None, typer.Option(help="Draw the run into this PNG, SVG or PDF file.")
    ] = None,
) -> None:
    """Train a transformer on 4 processes, kill one and wipe its host, recover, and compare.

    The exit status is 1 unless the final weights equal those of an uninterrupted run, bit for bit.
    """
    corpus = _read_corpus(text)
    if figure and not (
        figure.parent.is_dir() and figure.suffix.lower() in (".png", ".svg", ".pdf")
    ):
        raise _terminal.UsageError(
            f"{figure} must be a .png, .svg or .pdf in an existing directory."
        )
    if absent := [
        name for name in ("flax", "optax", "matplotlib") if not importlib.util.find_spec(name)
    ]:
        raise _terminal.UsageError(f"The demo needs {', '.join(absent)}. Install the extra [demo].")

    with tempfile.TemporaryDirectory(prefix="muster-demo-") as name:
        root = pathlib.Path(name)
        (root / "text").write_bytes(corpus)
        _terminal.say(f"Training on {_text.size(len(corpus))} of text, on {PROCESSES} processes.")
        before = _train(root, "faulty", steps, "Run that loses a host", kill_at=steps // 2)
        testing.wipe_host(root / "faulty" / f"host-{VICTIM}")
        _terminal.say(f"Killed process {VICTIM} with SIGKILL, and wiped its host's directory.")
        after = _train(root, "faulty", steps, "Restarted run")
        reference = _train(root, "reference", steps, "Uninterrupted run")
        weights = [(root / run / "weights").read_bytes() for run in ("faulty", "reference")]

    _print_recovery(before, after)
    if figure:
        from muster.cli import _figure

        _figure.draw(figure, reference.events, before.events, after.events, VICTIM)
        _terminal.say(f"Drew the run in {figure}.")
    if weights[0] != weights[1]:
        _terminal.say("The final weights DIFFER from those of the uninterrupted run.")
        raise typer.Exit(1)
    size = _text.size(len(weights[0]))
    _terminal.say(f"Identical weights: all {size} match the uninterrupted run, bit for bit.")


def _read_corpus(path: pathlib.Path | None) -> bytes:
    if path is None:
        from pydoc_data import topics

        return "\n".join(text for _, text in sorted(topics.topics.items())).encode()
    if not path.expanduser().is_file():
        raise _terminal.UsageError(
            f"{path} is not a file. Give a text file, or none for the default."
        )
    if not (corpus := path.expanduser().read_bytes()).strip():
        raise _terminal.UsageError(
            f"{path} is empty. Give a file with text, or none for the default."
        )
    return corpus


def _train(
    root: pathlib.Path, run: str, steps: int, title: str, kill_at: int | None = None
) -> Attempt:
    arguments = [str(_TRAINER), "--text", str(root / "text"), "--steps", str(steps)]
    arguments += ["--local", str(root / run / "host-{process}")]
    arguments += [
        "--persistent",
        str(root / run / "persistent"),
        "--weights",
        str(root / run / "weights"),
    ]
    environment = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    # The model is tiny, so most of the time would otherwise go into compiling it.
    environment["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    attempt, log = Attempt(), collections.deque[str](maxlen=30)
    progress = _terminal.progress(rich.progress.MofNCompleteColumn())
    task = progress.add_task(f"{title}: starting", total=steps)

    def on_line(process: int, line: str) -> None:
        if not line.startswith('{"event"'):
            return log.append(f"[{process}] {line}")
        event = json.loads(line) | {"process": process, "time": time.monotonic()}
        attempt.events.append(event)
        if event["event"] == "step" and process == VICTIM:
            status = f"{title}: loss {event['loss']:.3f}"
            progress.update(task, completed=event["step"], description=status)
            if event["step"] == kill_at:
                attempt.killed = time.monotonic()
                job.send_signal(signal.SIGKILL, VICTIM)
            if event["step"] % 20 == 0 and progress.disable:
                _terminal.say(f"{status} at step {event['step']}")

    with progress, _spawn.LocalJob(arguments, PROCESSES, on_line, environment) as job:
        failure = job.wait()
    if failure != (_spawn.Failure(VICTIM, -signal.SIGKILL) if kill_at else None):
        for line in log:
            _terminal.say(line, stderr=True)
        raise _terminal.UsageError(f"{title} went wrong: {failure or 'it was never killed'}.")
    return attempt


def _print_recovery(before: Attempt, after: Attempt) -> None:
    restores = sorted(after.of("restored"), key=lambda event: event["process"])
    if not restores or before.killed is None:
        raise _terminal.UsageError("The restarted run found no checkpoint.")
    reached, resumed = max(event["step"] for event in before.of("step")), restores[0]["step"]
    _terminal.say(
        f"Steps lost: {max(0, reached - resumed)} (reached {reached}, restored {resumed})."
    )
    tiers = ["local", "peer", "persistent"]
    _terminal.print_table(
        ["process", *(f"from {tier}" for tier in tiers)],
        [(e["process"], *(_text.size(e["sources"][tier]) for tier in tiers)) for e in restores],
    )
    marks = [
        before.killed,
        after.launched,
        *map(after.all_reached, ("started", "restored", "step")),
    ]
    stages = [
        "end the job",
        "start Python and JAX",
        "trace the model and restore",
        "compile and take a step",
    ]
    parts = [
        f"{end - start:.1f} s to {stage}"
        for stage, start, end in zip(stages, marks, marks[1:], strict=False)
    ]
    _terminal.say(f"Time to recover: {marks[-1] - marks[0]:.1f} s ({', '.join(parts)}).")
