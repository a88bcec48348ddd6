"""Draws the demo's run: loss by step, each process's saves, the kill and the recovery."""

import pathlib
from typing import Any

from matplotlib.figure import Figure

Events = list[dict[str, Any]]

_GREY, _BLUE, _GREEN, _RED = "#c8c8c8", "#1f6fb4", "#1a8a5a", "#c0392b"


def _steps(events: Events, process: int) -> tuple[list[int], list[float]]:
    own = [event for event in events if event["event"] == "step" and event["process"] == process]
    return [event["step"] for event in own], [event["loss"] for event in own]


def draw(path: pathlib.Path, reference: Events, before: Events, after: Events, victim: int) -> None:
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[5, 2])
    top.plot(*_steps(reference, victim), color=_GREY, linewidth=5, label="uninterrupted run")
    top.plot(*_steps(before, victim), color=_BLUE, label="before the kill")
    top.plot(*_steps(after, victim), color=_GREEN, label="after recovery")
    top.set(ylabel="loss", title="A run that loses a host ends with the same weights")
    top.legend(frameon=False)

    processes = sorted({event["process"] for event in reference})
    for process in processes:
        for events, color, shift in ((before, _BLUE, -0.1), (after, _GREEN, 0.1)):
            steps, _ = _steps(events, process)
            bottom.plot(steps, [process + shift] * len(steps), "|", color=color, markersize=6)
    killed = max(_steps(before, victim)[0])
    restored = next(event["step"] for event in after if event["event"] == "restored")
    bottom.plot([killed], [victim], "X", color=_RED, markersize=11)
    bottom.set(xlabel="step", ylabel="saves", yticks=processes, ylim=(len(processes) - 0.5, -0.5))
    bottom.set_yticklabels([f"process {process}" for process in processes])
    top.axvline(killed, color=_RED, linestyle="--", linewidth=1)
    top.annotate(
        f"process {victim} killed, its host wiped \nstep {restored} restored from peers ",
        (killed, 0.8),
        xycoords=("data", "axes fraction"),
        color=_RED,
        ha="right",
    )
    for axes in (top, bottom):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
