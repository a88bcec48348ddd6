"""Writes a save out as an Orbax checkpoint, a few shards at a time."""

from collections.abc import Callable

from muster.checkpointing import _formats, _history, _reading, _store
from muster.checkpointing._base import CheckpointError, PersistentCheckpointOptions
from muster.checkpointing._formats import COMMIT, StepWriter, Storage, UploadPlace
from muster.checkpointing._history import Timeline
from muster.checkpointing._offline._archive import Convention, name_like
from muster.checkpointing._reading import Reader
from muster.checkpointing._store import StepDirectory

Progress = Callable[[int], None]

_WHOLE = "muster-whole"


def to_orbax(
    reader: Reader, timeline: Timeline, usual: Convention, destination: str, progress: Progress
) -> list[str]:
    """Writes `destination/STEP` as `usual`, but named like any steps there, and returns its path.

    An adapter's step gets Orbax's own layout. If that loses a value, a second path has Muster's.
    """
    directory, save = StepDirectory(destination, PersistentCheckpointOptions()), reader.save
    store = directory.store
    if directory.read_run():
        raise CheckpointError(f"{store.root} is a run's persistent directory. Export to a new one.")
    name = name_like(directory.steps(any_prefix=True), save.step) or usual.name
    private = _reading.summarise_private(reader)
    # A bucket cannot rename, so there the commit file alone tells a finished step.
    scratch = "" if store.is_remote else f".{_history.new_id()}{_store.SCRATCH}"

    def plain_writer(path: str) -> StepWriter:
        place = UploadPlace(path + scratch, items=usual.items)
        return StepWriter(store, place, "state", reader, Storage())

    writers = {name: plain_writer(name)}
    if shares := _formats.adapter_shares(private.process_states):
        place = UploadPlace(name + scratch)
        writers[name] = _formats.AdapterStepWriter(store, place, reader, shares)
        if private.differing or not writers[name].suits_orbax:
            writers[f"{_WHOLE}/{name}"] = plain_writer(f"{_WHOLE}/{name}")
    for path in filter(store.entries, writers):
        raise CheckpointError(f"{store.url(path)} exists already. Export to a new place.")
    try:
        for path, writer in writers.items():
            writer.write(0, save.bundles, progress)
            writer.finish(_formats.Summary("", save, timeline), "cpu:0", portable=True)
            store.write(f"{path}{scratch}/{COMMIT}", _store.marker("Committed", ""))
    except BaseException:
        for path in writers:
            store.delete(path + scratch)
        raise
    for path in writers if scratch else ():
        store.rename(path + scratch, path)
    return list(map(store.url, writers))
