"""Which run a job is, going by what its directories hold."""

import collections
import os
import pathlib

import msgspec
from absl import logging

from muster.checkpointing import _local
from muster.checkpointing._base import CheckpointError
from muster.checkpointing._history import Timeline
from muster.checkpointing._peers import Group
from muster.checkpointing._store import PersistentTier
from muster.runtime._internal import BucketLayout, describe_size, printable


class RunsFound(msgspec.Struct):
    """What one process has found."""

    stored: str | None  # The run in the persistent directory. Only process 0 looks.
    commits: dict[str, bool]  # Whether each run in the local directory has a committed step.
    same_path: dict[str, Timeline]  # The timeline of each that had this persistent path.
    layout: BucketLayout | None  # From process 0, which saves the others a slow look-up.


def report(
    directory: pathlib.Path, persistent: PersistentTier | None, process: int, speaks_for_host: bool
) -> RunsFound:
    runs = _local.runs_in(directory) if speaks_for_host else []
    commits = {run: _local.has_commits(directory, run) for run in runs}
    same_path, here = {}, persistent and _place(persistent.store.root)
    for run in filter(commits.get, runs):
        record = _local.recorded_timeline(directory, run)
        if record and record.store and _place(record.store) == here:
            same_path[run] = record.timeline
    stored = persistent.find_run() if persistent and process == 0 else None
    layout = persistent.store.layout if persistent and process == 0 else None
    return RunsFound(stored=stored, commits=commits, same_path=same_path, layout=layout)


def _place(path: str) -> str:
    return path if "://" in path else os.path.realpath(path)


def choose(
    group: Group, persistent: PersistentTier | None, reports: list[RunsFound], unused: str
) -> tuple[str, str]:
    """Collective. The run's id, and whether it is "new", "found" or "recreated"."""
    if not persistent:
        run = _local_run(reports)
        return (run, "found") if run else (unused, "new")
    persistent.store.layout = reports[0].layout or BucketLayout()
    stored, orphans = reports[0].stored, _orphans(reports)
    if stored and (not orphans or any(report.commits.get(stored) for report in reports)):
        return stored, "found"
    run, how = group.lead(
        "run", "Cannot start", lambda: persistent.start_run(orphans), tuple[str, str]
    )
    if how == "lost":
        raise CheckpointError(
            f"The local directories hold steps of the run {run}, whose persistent directory was "
            f"{printable(persistent.store.root)}, but that run is no longer there. Nothing was "
            "changed.\n  If the directory is not mounted, mount it."
            "\n  To go on from the local steps, pass PersistentCheckpointOptions(recreate=True)."
            "\n  To start afresh, use a new persistent directory, or run "
            f"`muster clean LOCAL_DIRECTORY {run}` on every host."
        )
    return run, how


def _orphans(reports: list[RunsFound]) -> dict[str, Timeline]:
    """The runs that the persistent directory had, by how many hosts have their steps."""
    found = collections.defaultdict(list)
    for own in reports:
        for run, timeline in own.same_path.items():
            if run != reports[0].stored:
                found[run].append(timeline)
    ranked = sorted(found, key=lambda run: (-len(found[run]), run))
    return {run: max(found[run], key=lambda timeline: timeline.number) for run in ranked}


def _local_run(reports: list[RunsFound]) -> str | None:
    """Without a persistent directory, the run is the one that most hosts have commits of."""
    votes: dict[str, list[int]] = {}
    for own in reports:
        for run, has_commits in own.commits.items():
            votes.setdefault(run, []).append(has_commits)
    ranked = sorted(votes, key=lambda run: (-sum(votes[run]), -len(votes[run]), run))
    if len(ranked) > 1 and sum(votes[ranked[0]]) == sum(votes[ranked[1]]) > 0:
        raise CheckpointError(
            f"The local directories hold the runs {ranked[0]} and {ranked[1]} on equally many "
            "hosts, and there is no persistent directory to say which this is. "
            "Remove the other with `muster clean`."
        )
    return ranked[0] if ranked else None


def deal_with_others(directory: pathlib.Path, own: str, remove: bool) -> None:
    _local.mark_finished(_local.run_path(directory, own), False)
    for run in set(_local.runs_in(directory)) - {own}:
        path = printable(_local.run_path(directory, run))
        size = describe_size(_local.run_size(directory, run))
        if _local.is_finished(directory, run):
            logging.info("Removing a finished run's files at %s (%s).", path, size)
            _local.remove_run(directory, run)
        elif remove:
            logging.warning("Removing another run's files at %s (%s).", path, size)
            _local.remove_run(directory, run)
        else:
            logging.warning(
                "%s holds %s of another run, which this one ignores. To delete it, use "
                "`muster clean` or remove_other_runs=True.",
                *(path, size),
            )
