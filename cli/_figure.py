"""The figures of `muster demo` and `muster status`."""

import math
import pathlib
from typing import Any

from matplotlib.figure import Figure

from muster.launcher._internal import JobStatus
from muster.runtime._internal import printable

Events = list[dict[str, Any]]

_GREY, _BLUE, _GREEN, _RED = "#c8c8c8", "#1f6fb4", "#1a8a5a", "#c0392b"
_LOSSES = {
    "noticing": _RED,
    "starting": "#e69f00",
    "compiling": "#8c564b",
    "restoring": "#8e6bb8",
    "repeating": _BLUE,
}
_MOST_LABELS = 12


def _steps(events: Events, process: int) -> tuple[list[int], list[float]]:
    own = [event for event in events if event["event"] == "step" and event["process"] == process]
    losses = {event["step"]: event["loss"] for event in own}  # Of a step's last run.
    return list(losses), list(losses.values())


def draw_demo(
    path: pathlib.Path, reference: Events, before: Events, after: Events, last: Events, victim: int
) -> None:
    """Loss by step, each process's saves, the two faults and the recoveries."""
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[5, 2])
    top.plot(*_steps(reference, victim), color=_GREY, linewidth=5, label="uninterrupted run")
    processes = sorted({event["process"] for event in reference})
    attempts = {"before the kill": before, "after the kill": after, "after the hang": last}
    colors = (_BLUE, _GREEN, _LOSSES["restoring"])
    for (label, events), color, shift in zip(
        attempts.items(), colors, (-0.1, 0.1, -0.1), strict=True
    ):
        top.plot(*_steps(events, victim), color=color, label=label)
        for process in processes:
            steps, _ = _steps(events, process)
            bottom.plot(steps, [process + shift] * len(steps), "|", color=color, markersize=6)
    top.set(ylabel="loss", title="A lost host, a hang and a NaN change no weight")
    top.legend(frameon=False)
    bottom.set(xlabel="step", ylabel="saves", yticks=processes, ylim=(len(processes) - 0.5, -0.5))
    bottom.set_yticklabels([f"process {process}" for process in processes])
    faults = (before, after, "killed, host wiped"), (after, last, "frozen")
    for failed, following, what in faults:
        step = max(_steps(failed, victim)[0])
        restored = next(event["step"] for event in following if event["event"] == "restored")
        bottom.plot([step], [victim], "X", color=_RED, markersize=11)
        top.axvline(step, color=_RED, linestyle="--", linewidth=1)
        text = f" process {victim} {what}\n step {restored} restored"
        top.annotate(text, (step, 0.5), xycoords=("data", "axes fraction"), color=_RED)
    for step in {e["step"] - 1 for e in last if e["event"] == "step" and math.isnan(e["loss"])}:
        top.axvline(step, color=_RED, linestyle="--", linewidth=1)
        place = {"xycoords": ("data", "axes fraction"), "ha": "right", "color": _RED}
        top.annotate("NaN, replayed ", (step, 0.3), **place)
    for axes in (top, bottom):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def draw_status(path: pathlib.Path, status: JobStatus) -> None:
    """The step over time, above a bar that shows where the time went."""
    unit, scale = ("hours", 3600) if status.seconds > 7200 else ("seconds", 1)
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[7, 1])
    top.plot([at / scale for at, _ in status.steps], [n for _, n in status.steps], color=_GREEN)
    spans = {"training": [(0.0, status.seconds)], **{part: [] for part in _LOSSES}}
    spans["starting"].append((0, status.first_start_seconds))
    for restart in status.restarts:
        start = restart.time
        for part, seconds in restart.seconds_lost.items():
            spans[part].append((start, seconds))
            start += seconds
        top.axvline(restart.time / scale, color=_GREY, linestyle="--", linewidth=1, zorder=0)
        if len(status.restarts) <= _MOST_LABELS:
            label = printable(f"{restart.kind}: {restart.host}" if restart.host else restart.kind)
            place = {"xycoords": ("data", "axes fraction"), "ha": "right", "va": "top"}
            top.annotate(label, (restart.time / scale, 1), rotation=90, parse_math=False, **place)
    for part, own in spans.items():
        scaled = [(start / scale, seconds / scale) for start, seconds in own]
        bottom.broken_barh(scaled, (0, 1), facecolor=_LOSSES.get(part, _GREEN), label=part)
    share = "" if status.useful_share is None else f", {status.useful_share:.1%} of the time useful"
    top.set(ylabel="step", title=f"Restarts: {len(status.restarts)}{share}")
    top.spines[["top", "right"]].set_visible(False)
    bottom.set(xlabel=unit, yticks=[], ylim=(0, 1))
    figure.legend(loc="outside lower center", ncols=len(spans), frameon=False)
    figure.savefig(path, dpi=110)
