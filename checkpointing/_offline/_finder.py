"""Finds the checkpoints at a path that a user has typed, and opens them."""

import contextlib
import os
import posixpath
from typing import NamedTuple

from muster.checkpointing import _formats, _layout, _reading, _store
from muster.checkpointing._base import (
    CheckpointError,
    PersistentCheckpointOptions,
    Store,
    Unreachable,
)
from muster.checkpointing._formats import ForeignStep, StoredStep
from muster.checkpointing._history import FOREIGN, SaveInfo
from muster.checkpointing._pytree import Contents
from muster.checkpointing._reading import Reader, SaveContents
from muster.checkpointing._store import Step, StepDirectory


class Found(NamedTuple):
    """A checkpoint, in terms that one process can pass to the others."""

    root: str
    name: str  # Its directory under `root`, unless it is safetensors `files`.
    save: SaveInfo
    item: str = "state"
    files: tuple[str, ...] = ()

    @property
    def store(self) -> Store:
        return _directory(self.root).store

    def open(self, process: tuple[int, int]) -> Contents:
        if self.files:
            return _formats.SafetensorsFiles(self.store, self.files)
        if self.save.timeline == FOREIGN:
            return ForeignStep(self.store, self.name, self.save, self.item)
        stored = StoredStep(self.store, self.name)
        reader = Reader(self.save, lambda _: [stored])
        return SaveContents(reader, _reading.summarise_private(reader), process)

    def is_gone(self) -> bool:
        """Whether a live job has deleted or replaced it since it was found."""
        if self.files:
            return False
        return _store.inspect_step(self.store, self.name, self.save.step).save != self.save


def _directory(root: str) -> StepDirectory:
    return StepDirectory(root, PersistentCheckpointOptions())


class StepFinder:
    """A directory of steps, Muster's or Orbax's. Looking at it again reads only what is new."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.directory = _directory(os.fspath(path))
        self.store = self.directory.store
        self.timeline: str | None = None  # The id of the run's, if it is one of Muster's.

    def check_run(self) -> _store.RunRecord | None:
        record = self.directory.read_run()
        if (timeline := record.timeline.id if record else None) != self.timeline or not record:
            self.directory.forget()
        self.timeline = timeline
        return record

    def steps(self, record: _store.RunRecord | None) -> list[Step]:
        """Those that count and the damaged ones, oldest first."""
        timeline, steps, _ = self.directory.steps_of(record, any_prefix=True)

        def counts(step: Step) -> bool:
            if not step.save or (step.stray and not _formats.items_of(self.store, step.name)):
                return bool(step.damage)
            return timeline.counts(step.save)

        return sorted(
            filter(counts, steps),
            key=lambda s: (s.number, timeline.order(s.save) if s.save else ()),
        )

    def found(self, step: Step) -> Found:
        if not step.save:
            raise CheckpointError(f"{step.damage}. To read an earlier step, pass step=.")
        return Found(self.store.root, step.name, step.save)


def find(path: str | os.PathLike[str], number: int | None) -> Found:
    """The newest checkpoint at a path, or the one with that number."""
    finder = StepFinder(path)
    root = finder.store.root
    if root.lower().endswith((_formats.SUFFIX, _formats.INDEX)):
        folder, name = _split(root)
        there: dict[str, bool] = {}
        with contextlib.suppress(Unreachable):  # The user may have no right to list it.
            there = _directory(folder).store.entries()
        index = name.removesuffix(_formats.SUFFIX) + _formats.INDEX  # A large export has shards.
        files = _formats.model_files(
            folder, [index if index in there and name not in there else name]
        )
        return _check_number(_tensor_files(folder, *files), number)
    record, entries = finder.check_run(), finder.store.entries()
    is_single = not record and _store.is_checkpoint(finder.store)
    steps = [] if is_single else finder.steps(record)
    if chosen := [step for step in steps if number in (None, step.number)]:
        return finder.found(chosen[-1])
    if steps:
        raise CheckpointError(f"{root} has no step {number}. It has {[s.number for s in steps]}.")
    if not record and entries and (single := _single(root)):
        return _check_number(single, number)
    if files := _formats.model_files(root, entries):
        return _check_number(_tensor_files(root, *files), number)
    if record:
        raise CheckpointError(f"The run in {root} has no persistent step yet.")
    if any(name.startswith("muster-run-") for name in entries):
        raise CheckpointError(
            f"{root} is a local directory. Join those with `muster export` first."
        )
    found = (
        f"it has {_layout.some_names((n,) for n in entries)}"
        if entries
        else "it is empty or absent"
    )
    raise CheckpointError(f"There is no checkpoint in {root}: {found}. Check the path.")


def _split(root: str) -> tuple[str, str]:
    """A bucket itself has no parent, and so no name in one."""
    parent, name = posixpath.split(root)
    return (parent, name) if name and not parent.endswith(":") else (root, "")


def _tensor_files(root: str, *files: str) -> Found:
    step = _formats.SafetensorsFiles(_directory(root).store, files).step
    return Found(root, "", SaveInfo("", FOREIGN, step), files=files)


def _single(root: str) -> Found | None:
    """The step at `root`, or the one of which `root` is an item."""
    parent, name = _split(root if "://" in root else os.path.realpath(root))
    store, (above, folder) = _directory(parent).store, _split(parent)
    if not name or not (items := _formats.items_of(store, name)):
        return None
    with contextlib.suppress(Unreachable):  # The user may have no right to look further up.
        is_item = items == [""] and _formats.STEP_METADATA not in store.entries(name)
        if is_item and folder and _store.is_checkpoint(store):
            return _step_at(_directory(above).store, folder)._replace(item=name)
    return _step_at(store, name)


def _step_at(store: Store, name: str) -> Found:
    step = _store.inspect_step(store, name, None)
    if step.damage:
        raise CheckpointError(f"{step.damage}.")
    if not step.save or "orbax-checkpoint-tmp" in name:
        raise CheckpointError(f"{store.url(name)} is unfinished: its writer has not committed it.")
    return Found(store.root, name, step.save)


def _check_number(found: Found, number: int | None) -> Found:
    if number not in (None, found.save.step):
        where = found.store.url(found.name or found.files[0])
        holds = f"step {found.save.step}" if found.save.step >= 0 else "no numbered step"
        raise CheckpointError(f"{where} holds {holds}, not step {number}. Leave step= out.")
    return found
