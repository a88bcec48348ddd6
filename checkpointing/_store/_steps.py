"""What a directory in the persistent tier holds: a finished step, or something else."""

import contextlib
import json
import os
import posixpath
import re
import time
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from muster.checkpointing import _base, _formats, _history
from muster.checkpointing._base import Damage, Store
from muster.checkpointing._formats import (
    COMMIT,
    METRICS,
    METRICS_ITEM,
    OWN_ITEM,
    STEP_METADATA,
    SUMMARY,
    TREE_METADATA,
    Summary,
    step_metadata,
)
from muster.checkpointing._history import SaveInfo, Timeline

ASIDE = "muster-abandoned"  # Holds the steps that no longer count, where Orbax does not look.
# While one save of a step takes the place of another, holds the one that must count meanwhile.
REPLACED = "muster-replaced"
STARTED = f"{OWN_ITEM}/started"  # In an object store, names the upload that may commit the step.
# Orbax takes a directory with this in its name for an unfinished one.
SCRATCH = ".muster.orbax-checkpoint-tmp"


class Step(NamedTuple):
    name: str  # Its path in the store.
    number: int
    save: SaveInfo | None = None  # None if it is unfinished or damaged.
    run: str | None = None
    timeline: Timeline | None = None
    damage: str | None = None
    stray: bool = False  # A folder that only has a step's name. It is never deleted.

    @property
    def unfinished(self) -> bool:
        return not self.save and not self.damage

    def belongs_to(self, run: str, timeline: Timeline) -> bool:
        return self.run == run or bool(self.save and timeline.knows(self.save))


def split_name(name: str) -> tuple[str, int] | None:
    """The prefix and the number, if a directory has the name of a step."""
    match = re.fullmatch(r"(|.*\D)([0-9]+)", name)
    return (match[1], int(match[2])) if match and "orbax-checkpoint-tmp" not in name else None


def marker(event: str, upload: str) -> bytes:
    """The text of a `started` or commit file."""
    return f"{event} by Muster{f', upload {upload}' if upload else ''}.\n".encode()


def upload_in(text: bytes | None) -> str | None:
    match = re.match(rb"\w+ by Muster, upload ([0-9a-f]{16})\.", text or b"")
    return match[1].decode() if match else None


def is_checkpoint(store: Store, path: str = "") -> bool:
    """Whether a directory is a step or an item, as opposed to a directory of steps."""
    return store.entries(path).get(STEP_METADATA) is False or _formats.is_item(store, path)


def inspect_step(store: Store, name: str, expected: int | None) -> Step:
    """Without an `expected` number, it is the one that the step records or is named for, or -1."""
    number = (split_name(name) or ("", -1))[1] if expected is None else expected
    try:
        if not _is_committed(store, name):
            return Step(name, number)
        # Most steps are whole and Muster's: that takes one request.
        with contextlib.suppress(Damage):
            return _inspect_own(store, name, expected)
        if OWN_ITEM in store.directories(name):
            return _inspect_own(store, name, expected)
        return _inspect_foreign(store, name, number)
    except Damage as error:
        return Step(name, number, damage=str(error))


def _is_committed(store: Store, name: str) -> bool:
    commit = store.read(f"{name}/{COMMIT}")
    if commit is None:
        # On a file system, the rename commits a step, unless it is a mounted object store.
        return not store.is_remote and store.read(f"{name}/{STARTED}") is None
    if (upload := upload_in(commit)) is None:
        return True
    # A replaced job's commit file can arrive after its successor has cancelled the upload.
    if (started := store.read(f"{name}/{STARTED}")) is None:
        return store.read(f"{name}/{SUMMARY}") is not None
    return upload_in(started) == upload


def _inspect_own(store: Store, name: str, number: int | None) -> Step:
    summary = _formats.read_record(store, f"{name}/{SUMMARY}", Summary)
    if number not in (None, summary.save.step):
        raise Damage(f"{store.url(name)} holds step {summary.save.step}")
    return Step(name, summary.save.step, summary.save, summary.run, summary.timeline)


def _inspect_foreign(store: Store, name: str, number: int) -> Step:
    with _base.parsing(store.url(f"{name}/{STEP_METADATA}")):
        metadata = json.loads(store.read(f"{name}/{STEP_METADATA}") or "{}")
        if OWN_ITEM in (metadata.get("item_handlers") or ()):
            raise Damage(f"{store.url(f'{name}/{OWN_ITEM}')} is missing")
        committed_at = metadata.get("commit_timestamp_nsecs")
    # On a mounted object store, Orbax writes a step in place. It starts with the directory and the
    # metadata, and ends by adding the time of the commit, and then the commit file.
    if metadata and not committed_at and store.read(f"{name}/{COMMIT}") is None:
        return Step(name, number)
    if not metadata and not store.directories(name) and not store.files(name):
        return Step(name, number)
    stray = not metadata and not any(file.endswith(TREE_METADATA) for file in store.files(name))
    save = SaveInfo(
        *(f"orbax-{posixpath.basename(name)}-{committed_at}", _history.FOREIGN, number),
        time=committed_at / 1e9 if isinstance(committed_at, int) else 0,
        metrics=_foreign_metrics(store, name),
    )
    return Step(name, number, save, stray=stray)


def _foreign_metrics(store: Store, name: str) -> str | None:
    with contextlib.suppress(ValueError):  # The state is whole without them.
        if (data := store.read(f"{name}/{METRICS}")) is not None:
            return json.dumps(json.loads(data))
    return None


def dated(store: Store, step: Step) -> SaveInfo:
    """Its save, with a time even if format 1 has recorded none. An unknown time is the present."""
    assert step.save
    if step.save.time:
        return step.save
    seconds = time.time()
    with contextlib.suppress(ValueError, LookupError, TypeError):
        metadata = json.loads(store.read(f"{step.name}/{STEP_METADATA}") or "{}")
        seconds = metadata["commit_timestamp_nsecs"] / 1e9
    return msgspec.structs.replace(step.save, time=seconds)


def files_with_metrics(store: Store, step: Step, save: SaveInfo) -> dict[str, bytes]:
    """The files of a step that change when it gets the metrics of `save`. Muster's own is last."""
    with _base.parsing(store.url(f"{step.name}/{STEP_METADATA}")):
        about = json.loads(store.read(f"{step.name}/{STEP_METADATA}") or "{}")
        news = step_metadata({}, None, save.metrics)
        about["metrics"] = news["metrics"]
        if save.metrics and isinstance(handlers := about.get("item_handlers"), dict):
            handlers[METRICS_ITEM] = news["item_handlers"][METRICS_ITEM]
    files = {METRICS: save.metrics.encode()} if save.metrics else {}
    files[STEP_METADATA] = json.dumps(about).encode()
    if step.run and step.timeline:
        summary = _formats.read_record(store, f"{step.name}/{SUMMARY}", Summary)
        files[SUMMARY] = _base.encode_record(msgspec.structs.replace(summary, save=save))
    return files


def move_to(store: Store, place: str, path: str, name: str) -> str:
    """On a file system, makes the directory at `path` the step `name` in `ASIDE` or `REPLACED`."""
    folder = f"{place}/{_history.new_id()}"
    with store.errors(folder):
        os.makedirs(store.url(folder))
    store.rename(path, f"{folder}/{name}")
    return f"{folder}/{name}"


def moved_to(store: Store, place: str) -> list[tuple[str, int]]:
    """The paths and numbers of the steps in `ASIDE` or `REPLACED`, whole or not."""
    found: list[tuple[str, int]] = []

    def look(folder: str) -> None:
        names = [(name, split_name(name)) for name in store.directories(f"{place}/{folder}")]
        found.extend((f"{place}/{folder}/{name}", parts[1]) for name, parts in names if parts)

    _base.in_parallel(look, store.directories(place))
    return sorted(found)


def displaced_steps(store: Store, number: int | None = None) -> list[Step]:
    pairs = moved_to(store, ASIDE)
    return [inspect_step(store, *pair) for pair in pairs if number in (None, pair[1])]


def counting(steps: list[Step], timeline: Timeline) -> list[Step]:
    """The steps that are part of `timeline`, oldest first."""
    pairs = [(s.save, s) for s in steps if s.save and not s.stray and timeline.counts(s.save)]
    return [step for _, step in sorted(pairs, key=lambda pair: timeline.order(pair[0]))]


def run_without_record(
    steps: list[Step], orphans: Mapping[str, Timeline]
) -> tuple[str, Timeline, str]:
    """The run, its timeline and how it starts, going by the steps in both tiers."""
    for run, local in orphans.items():
        if stored := [step.timeline for step in steps if step.run == run and step.timeline]:
            return run, max([local, *stored], key=lambda timeline: timeline.number), "found"
    if steps or not orphans:
        return _history.new_id(), timeline_after_copied_steps(steps), "found" if steps else "new"
    return *next(iter(orphans.items())), "recreated"


def timeline_after_copied_steps(steps: list[Step]) -> Timeline:
    """A first timeline that goes on from steps which were copied into a directory."""
    saves = [step.save for step in steps if step.save]
    timelines = [step.timeline for step in steps if step.timeline]
    if not timelines:
        return Timeline.first()
    newest = max(timelines, key=lambda timeline: timeline.number)
    return newest.branch(_history.new_id(), max(save.step for save in saves), saves)
