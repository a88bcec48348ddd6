"""A step that is saved a second time: what it takes over from the first save, and what is new."""

import json
from typing import Any, Literal

from muster.checkpointing import _layout
from muster.checkpointing._base import CheckpointError, Damage
from muster.checkpointing._history import FOREIGN, Entry, History
from muster.checkpointing._reading import Reader
from muster.checkpointing._save._staging import StagedSave
from muster.checkpointing._save._tiers import Tiers

# What a process has that the first save has not. The extras are process_state and the metadata.
News = Literal["state", "extras", None]


def replaced(history: History, step: int) -> Entry | None:
    return history.base if history.base and history.base.save.step == step else None


def carry_over(tiers: Tiers, staged: StagedSave, first: Entry) -> tuple[StagedSave, News]:
    """Fills in the extras that the second call has left out, once the checksums are taken."""
    save, index, size = first.save, tiers.peers.topology.index, tiers.peers.topology.size
    if save.timeline == FOREIGN:
        return staged, "state"
    try:
        reader = tiers.reader(first)
        metadata = reader.header.metadata
        own = reader.describe(save.shared + index % save.processes) if save.private else None
        process_state = own["process_state"] if own else None
        is_same = save.processes == size and _has_same_state(staged, reader)
    except Damage:
        return staged, "state"
    if staged.process_state is None and process_state and save.processes != size:
        raise CheckpointError(
            f"it has a process_state for each of {save.processes} processes, but this job has "
            f"{size}. To save it again, pass process_state"
        )
    staged = staged._replace(
        process_state=staged.process_state or process_state,
        metadata=(staged.metadata if index == 0 else None) or metadata,
    )
    has_same_extras = (staged.process_state, staged.metadata) == (process_state, metadata)
    return staged, "state" if not is_same else None if has_same_extras else "extras"


def _has_same_state(staged: StagedSave, first: Reader) -> bool:
    """As far as this process writes it."""
    plan, piece_map, old = staged.snapshot.plan, staged.own.piece_map, first.layout

    def outline(layout: _layout.Layout) -> Any:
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
        first.describe(bundle)["checksums"] == piece_map.checksums_of(bundle)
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
