"""The soak's tables and its picture."""

import collections
import itertools
import statistics

from benchmarks import common

DAYS = 54
# The stops of Llama 3's run, from table 5 of "The Llama 3 Herd of Models" (2024) and its 47 planned
# ones. Every hardware fault and unplanned maintenance counts as a host that vanishes.
LLAMA = {
    "lost host": 308,
    "kill": 56,
    "drain": 47,
    "partition": 42,
    "hang": 7,
    "corrupt replica": 6,
}
REAL_HANG_TIMEOUT = 600


def step_seconds(run):
    """That of an undisturbed step. Most share the cores with spares that are starting."""
    pairs = itertools.pairwise(run["steps"])
    return statistics.quantiles((b[0] - a[0] for a, b in pairs if b[1] == a[1] + 1), n=10)[0]


def losses(runs):
    """By kind, the seconds that each fault took beyond those of the new steps made meanwhile."""
    lost = collections.defaultdict(list)
    for run in runs:
        usual = step_seconds(run)
        for fault in run["faults"]:
            kind = "two at once" if fault["kinds"][1:] else fault["kinds"][0]
            lost[kind].append(max(0, fault["seconds"] - usual * fault["steps"]))
    return lost


def print_tables(runs, kinds, hang_timeout):
    lost, rows = losses(runs), []
    thrown = collections.Counter(k for run in runs for f in run["faults"] for k in f["kinds"])
    for kind in (kind for kind in [*kinds, "two at once"] if lost[kind]):
        figures = statistics.median(lost[kind]), statistics.fmean(lost[kind]), max(lost[kind])
        rows.append([kind, thrown[kind] or len(lost[kind]), *(f"{x:.1f}" for x in figures)])
    title = f"Seconds lost to {thrown.total()} faults"
    common.print_table(title, ["fault", "times", "median", "mean", "worst"], rows)
    for run in runs:
        (start, _, first), (end, step, last) = run["steps"][0], run["steps"][-1]
        usage = ", ".join(f"{name} {a:.3g} to {b:.3g}" for name, (a, b) in run["usage"].items())
        print(
            f"\n{(end - start) / 60:.1f} min, {step + 1} steps of {step_seconds(run):.3f} s, loss "
            f"{first:.2f} to {last:.2f}, {run['alerts']} alerts ({run['repeated alerts']} twice). "
            f"{run['struck']} good batches were skipped after two deaths. {usage}"
        )
    if all(lost[kind] for kind in LLAMA):
        own = sum(count * statistics.fmean(lost[kind]) for kind, count in LLAMA.items())
        own += LLAMA["hang"] * (REAL_HANG_TIMEOUT - hang_timeout)
        restarts = sum(LLAMA.values()) - LLAMA["corrupt replica"]
        totals = {more: own + more * restarts for more in (0, 30, 60, 120, 300)}
        rows = [[n, f"{t / 3600:.1f}", f"{1 - t / (DAYS * 86400):.2%}"] for n, t in totals.items()]
        headers = ["seconds more for each restart", "hours lost", "goodput"]
        common.print_table("Projected to Llama 3's stops", headers, rows)


def draw(runs, kinds, path):
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    line, bars = figure.subplots(1, 2, width_ratios=[2.6, 1])
    palette = matplotlib.colormaps["tab20"].colors
    colours = dict(zip(kinds, [*palette[::2], *palette[1::2]], strict=False))
    minutes = steps = 0
    for run in runs:
        start, (end, last, _) = run["steps"][0][0], run["steps"][-1]
        points = [((t - start) / 60 + minutes, step + steps) for t, step, _ in run["steps"]]
        line.plot(*zip(*points, strict=True), color="#222222", linewidth=1.2)
        for fault in run["faults"]:
            for kind in fault["kinds"]:
                height = 0.97 - 0.4 * kinds.index(kind) / len(kinds)
                at, place = (fault["time"] - start) / 60 + minutes, line.get_xaxis_transform()
                line.plot(at, height, "|", color=colours[kind], markersize=6, transform=place)
        minutes, steps = minutes + (end - start) / 60, steps + last
    count = sum(len(fault["kinds"]) for run in runs for fault in run["faults"])
    title = f"{count} faults, and nobody helping ({len(runs)} jobs, end to end)"
    line.set(xlabel="minutes", ylabel="steps", title=title, ylim=(0, 1.8 * steps))
    line.set_yticks([tick for tick in line.get_yticks() if tick <= 1.05 * steps])
    lost = losses(runs)
    shown = [kind for kind in kinds if lost[kind]]
    medians = [statistics.median(lost[kind]) for kind in shown]
    drawn = bars.barh(shown, medians, color=[colours[kind] for kind in shown])
    bars.bar_label(drawn, [f"{seconds:.1f}" for seconds in medians], padding=3)
    bars.set(title="median seconds lost", xlim=(0, 1.2 * max(medians)), xticks=[])
    bars.invert_yaxis()
    line.spines[["top", "right"]].set_visible(False)
    bars.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
