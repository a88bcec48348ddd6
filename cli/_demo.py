"""`muster demo`: a training run that loses a host, hangs and meets a NaN, beside a clean one."""

import collections
import importlib.util
import itertools
import json
import math
import pathlib
import signal
import tempfile
import time
from typing import Annotated, Any

import rich.progress
import typer

from muster import testing
from muster.cli import _terminal
from muster.launcher import _internal as _launcher
from muster.runtime._internal import Point, describe_size

PROCESSES, VICTIM = 4, 2
_HANG_TIMEOUT = 5
_TRAINER = pathlib.Path(__file__).with_name("_trainer.py")
_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "1",
    # The model is tiny, so most of the time would otherwise go into compiling it.
    "XLA_FLAGS": "--xla_backend_optimization_level=0",
}


class Attempt:
    """One launch of the trainer, and what it reported. Times are on `time.monotonic`."""

    def __init__(
        self,
        root: pathlib.Path,
        steps: int,
        title: str,
        fault: tuple[int, int] | None = None,
        nan: int | None = None,
    ) -> None:
        """Starts the trainer, which compiles and then waits for `train`.

        A fault is a step, and the signal that the victim gets after it. Step `nan` goes wrong once.
        """
        self.events: list[dict[str, Any]] = []
        self.began = self.killed = math.nan
        self._title, self._fault = title, fault
        self.log = collections.deque[str](maxlen=200)
        self._progress = _terminal.progress(rich.progress.MofNCompleteColumn())
        self._task = self._progress.add_task(f"{title}: starting", total=steps)
        arguments = [str(_TRAINER), "--text", str(root.parent / "text"), "--steps", str(steps)]
        arguments += ["--local", str(root / "host-{process}"), "--weights", str(root / "weights")]
        arguments += ["--persistent", str(root / "persistent")]
        arguments += [] if nan is None else ["--fault", str(nan)]
        self._hangs = bool(fault and fault[1] == signal.SIGSTOP)
        timeouts = _launcher.Timeouts(hang=_HANG_TIMEOUT * self._hangs)
        self.job = _launcher.LocalJob(
            arguments, PROCESSES, self._on_line, _ENVIRONMENT, (), Point.MANAGER, timeouts
        )

    def _on_line(self, process: int, line: str) -> None:
        if not line.startswith('{"event"'):
            return self.log.append(f"[{process}] {line}")
        event = json.loads(line) | {"process": process, "time": time.monotonic()}
        self.events.append(event)
        if event["event"] == "step" and process == VICTIM:
            if self._fault and event["step"] == self._fault[0]:
                self.killed = time.monotonic()
                self.job.send_signal(self._fault[1], VICTIM)
            status = f"{self._title}: loss {event['loss']:.3f}"
            self._progress.update(self._task, completed=event["step"], description=status)
            if event["step"] % 20 == 0 and self._progress.disable:
                _terminal.say(f"{status} at step {event['step']}")

    def train(self) -> None:
        self.began = time.monotonic()
        with self._progress, self.job:
            self.job.release()
            failure = self.job.wait()
        planned = failure and failure.culprit == VICTIM and failure.hang == self._hangs
        if not planned if self._fault else failure:
            for line in self.log:
                _terminal.say(line, stderr=True)
            cause = failure or "it never failed"
            raise _terminal.UsageError(f"{self._title} went wrong: {cause}.")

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
    """Train a transformer on 4 processes, lose a host, hang, meet a NaN, and compare.

    The exit status is 1 unless the final weights equal those of an uninterrupted run, bit for bit.
    """
    corpus = _read_corpus(text)
    _terminal.check_figure(figure)
    if absent := [
        name for name in ("flax", "optax", "matplotlib") if not importlib.util.find_spec(name)
    ]:
        raise _terminal.UsageError(f"The demo needs {', '.join(absent)}. Install the extra [demo].")

    with tempfile.TemporaryDirectory(prefix="muster-demo-") as name:
        root = pathlib.Path(name)
        (root / "text").write_bytes(corpus)
        _terminal.say(
            f"Training on {describe_size(len(corpus))} of text, on {PROCESSES} processes."
        )
        reference = Attempt(root / "reference", steps, "Uninterrupted run")
        reference.train()
        faulty, kill, freeze = root / "faulty", steps // 3, 2 * steps // 3
        after = Attempt(faulty, steps, "Restarted run", (freeze, signal.SIGSTOP))
        with after.job:
            _terminal.say("Starting a spare job, as `muster run --spare setup` does.")
            after.job.wait_until_held()
            before = Attempt(faulty, steps, "Run that loses a host", (kill, signal.SIGKILL))
            before.train()
            testing.wipe_host(faulty / f"host-{VICTIM}")
            _terminal.say(f"Killed process {VICTIM} with SIGKILL, and wiped its host's directory.")
            after.train()
        _print_recovery(before, after)
        _print_hang(after, freeze)
        last = Attempt(faulty, steps, "Run after the hang", nan=steps - 3)
        last.train()
        _print_healing(last, steps - 3)
        weights = [(root / run / "weights").read_bytes() for run in ("faulty", "reference")]

    if figure:
        from muster.cli import _figure

        _figure.draw_demo(
            figure, reference.events, before.events, after.events, last.events, VICTIM
        )
        _terminal.say(f"Drew the run in {figure}.")
    if weights[0] != weights[1]:
        _terminal.say("The final weights DIFFER from those of the uninterrupted run.")
        raise typer.Exit(1)
    size = describe_size(len(weights[0]))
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


def _print_hang(attempt: Attempt, step: int) -> None:
    _terminal.say(f"Froze process {VICTIM} after step {step}. With --hang-timeout {_HANG_TIMEOUT}:")
    for line in attempt.log:
        if line.startswith(("[0] muster: no progress", "[0]   process")):
            _terminal.say(f"  {line}")


def _print_healing(attempt: Attempt, step: int) -> None:
    _terminal.say(f"Turned the weights into NaNs at step {step}, as a faulty device might:")
    for line in attempt.log:
        if line.startswith("[0]") and " is bad" in line:
            _terminal.say(f"  [0] {line[line.index('Step') :]}")


def _print_recovery(before: Attempt, after: Attempt) -> None:
    restores = sorted(after.of("restored"), key=lambda event: event["process"])
    if not restores:
        raise _terminal.UsageError("The restarted run found no checkpoint.")
    reached, resumed = max(event["step"] for event in before.of("step")), restores[0]["step"]
    _terminal.say(
        f"Steps lost: {max(0, reached - resumed)} (reached {reached}, restored {resumed})."
    )
    tiers = ["local", "peer", "persistent"]
    _terminal.print_table(
        ["process", *(f"from {tier}" for tier in tiers)],
        [(e["process"], *(describe_size(e["sources"][tier]) for tier in tiers)) for e in restores],
    )
    marks = [before.killed, after.began, after.all_reached("restored"), after.all_reached("step")]
    spans = zip(("end the job", "restore", "take a step"), itertools.pairwise(marks), strict=True)
    parts = ", ".join(f"{end - start:.1f} s to {stage}" for stage, (start, end) in spans)
    _terminal.say(f"Time to recover: {marks[-1] - marks[0]:.1f} s ({parts}).")
    cold = before.all_reached("compiled") - before.began
    _terminal.say(f"Without the spare, starting and compiling would add {cold:.0f} s.")
