"""A step that is saved a second time: what it takes over from the first save, and what is new."""

import json
from typing import Any, Literal

from muster.checkpointing import _model
from muster.checkpointing._base import CheckpointError, Damage
from muster.checkpointing._model import FOREIGN, Entry, History, SaveInfo
from muster.checkpointing._protocol._job import Job
from muster.checkpointing._protocol._scheduler import Agreed, UploadScheduler
from muster.checkpointing._protocol._staging import StagedSave
from muster.checkpointing._reading import Reader

# What a process has that the first save has not. The extras are process_state and the metadata.
News = Literal["state", "extras", None]


def replaced(history: History, step: int) -> Entry | None:
    return history.base if history.base and history.base.save.step == step else None


def carry_over(job: Job, staged: StagedSave, first: Entry) -> News:
    """Fills in the extras that the second call has left out, once the checksums are taken."""
    snapshot, save = staged.snapshot, first.save
    assert snapshot
    if save.timeline == FOREIGN:
        return "state"
    try:
        reader = job.reader(first)
        metadata = reader.header.metadata
        own = reader.describe(save.shared + job.index % save.processes) if save.private else None
        process_state = own["process_state"] if own else None
        is_same = save.processes == job.size and _has_same_state(job, staged, reader)
    except Damage:
        return "state"
    if snapshot.process_state is None and process_state and save.processes != job.size:
        raise CheckpointError(
            f"it has a process_state for each of {save.processes} processes, but this job has "
            f"{job.size}. To save it again, pass process_state"
        )
    snapshot.process_state = snapshot.process_state or process_state
    staged.metadata = (staged.metadata if job.index == 0 else None) or metadata
    if not is_same:
        return "state"
    return (
        None if (snapshot.process_state, staged.metadata) == (process_state, metadata) else "extras"
    )


def _has_same_state(job: Job, staged: StagedSave, first: Reader) -> bool:
    """As far as this process writes it."""
    assert staged.snapshot
    plan, stock, old = staged.snapshot.plan, staged.fillings["own"].stock, first.layout

    def outline(layout: _model.Layout) -> Any:
        leaves = [(f.path, f.shard, f.spec and f.spec._replace(sharding=0)) for f in layout.leaves]
        return leaves, layout.maps, layout.table.empties

    if outline(old) != outline(plan.layout):
        return False
    if plan.private_positions:
        own = first.describe(plan.private_bundle)
        values = [staged.snapshot.values.get(i) for i in plan.private_positions]
        specs = [
            [s._replace(sharding=0) for s in both] for both in (own["specs"], plan.private_specs)
        ]
        if specs[0] != specs[1] or json.dumps(own["values"]) != json.dumps(values):
            return False
    return all(
        first.describe(bundle)["checksums"] == stock.checksums_of(bundle)
        for bundle, pieces in plan.pieces.items()
        if pieces
    )


def merged(old: str | None, new: str | None) -> str | None:
    """The metrics of a step, with those of a later call that it has no value for."""

    def merge(first: Any, second: Any) -> Any:
        if not (isinstance(first, dict) and isinstance(second, dict)):
            return first
        return first | {k: merge(first[k], v) if k in first else v for k, v in second.items()}

    if old and new and (whole := merge(json.loads(old), json.loads(new))) != json.loads(old):
        return json.dumps(whole)
    return old or new


def amend(job: Job, agreed: Agreed, uploads: UploadScheduler, entry: Entry, save: SaveInfo) -> None:
    """Collective. Gives an entry the particulars of `save`, in every tier that has it."""
    if entry in agreed.history.uploading or agreed.history.is_persistent(entry):
        uploads.finish()
    if (tier := job.persistent) and agreed.history.is_persistent(entry):
        problem = f"Cannot add metrics to step {save.step}"
        steps = job.votes.saves.lead("amend", problem, lambda: tier.amend(save), list[int])
        agreed.history = agreed.history.amended(save, steps)
    entry.save = save
    job.local.mark(save, None)
