"""Joins the processes' states into one, when each has passed other stages of a pipeline."""

import collections

import numpy as np

from muster.checkpointing import _base, _layout
from muster.checkpointing._base import CheckpointError
from muster.checkpointing._layout import ABSENT, Outline
from muster.checkpointing._local import LocalTier
from muster.checkpointing._peers import Group
from muster.checkpointing._pytree import Structure
from muster.checkpointing._save._staging import StagedSave, Template


def join(group: Group, structure: Structure, problem: str) -> tuple[Outline, Outline]:
    """Collective. Returns the outline of the whole state, and of this process's own stage.

    It raises on every process if the states do not fit.
    """
    own = _base.checksum(_base.dump_json(structure.outline))
    digests = _base.unpack(
        group.reduce("digests", problem, lambda: own, str, _base.numbered, _base.Packed)
    )
    outlines = [
        (outline, tuple(p for p, digest in enumerate(digests) if digest == digests[process]))
        for process, outline in group.vote("outlines", structure.outline, Outline)
    ]
    try:
        whole = _layout.merge(outlines)
    except CheckpointError as error:
        raise CheckpointError(
            f"{problem}: {error}. Every process must save a state of the same structure, apart "
            "from the stages of a pipeline."
        ) from None
    stage = structure.stage(_layout.lone_arrays(whole, group.index))
    stages = [outline for _, outline in group.vote("stages", stage, Outline)]
    return _layout.with_stages(whole, stages), stage


def rearranged(local: LocalTier, staged: StagedSave, template: Template) -> StagedSave:
    """Lays the data out for another plan of the same state, which needs no other shards."""
    snapshot, old, held = staged.snapshot, staged.own, collections.defaultdict(list)
    if ((plan := template.plan).table, plan.pieces) == (snapshot.plan.table, snapshot.plan.pieces):
        plan.homes, snapshot.plan = old.homes, plan
        return staged._replace(template=template)
    for number, piece in enumerate(old.homes.pieces):
        data = piece.view(old.memory(number)).copy()
        held[snapshot.plan.positions[piece.leaf]].append((piece.box, data))
    snapshot.plan = plan
    new = staged.writer(local, "own", plan.homes)
    new.piece_map.origins = [None] * len(plan.homes)
    for number, piece in enumerate(plan.homes.pieces):
        value = np.empty(_layout.box_shape(piece.box), _layout.dtype_from(piece.dtype))
        parts = held[plan.positions[piece.leaf]]
        if sum(_layout.paste(value, piece.box, *part) for part in parts) != value.size:
            raise CheckpointError("the processes of a stage order its leaves differently")
        if new.old.slots[number] == ABSENT or not new.is_unchanged(number, (...,), value):
            new.claim([number])
            new.arrays([number])[0][...] = value
    return staged._replace(template=template, own=new)
