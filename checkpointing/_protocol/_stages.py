"""Joins the processes' states into one, when each has passed other stages of a pipeline."""

import collections

import numpy as np

from muster.checkpointing import _base, _model
from muster.checkpointing._base import CheckpointError
from muster.checkpointing._model import ABSENT, Outline
from muster.checkpointing._protocol._job import Job
from muster.checkpointing._protocol._staging import StagedSave, Template
from muster.checkpointing._pytree import Plan


def join(job: Job, staged: StagedSave, problem: str) -> None:
    """Collective. Lays the save out anew, or raises on every process if the states do not fit."""
    assert staged.snapshot and staged.slot
    group, structure = job.votes.saves, staged.snapshot.plan.structure
    own = _base.checksum(_base.dump_json(structure.outline))
    digests = _model.unpack(
        group.reduce("digests", problem, lambda: own, str, _model.numbered, _model.Packed)
    )
    outlines = [
        (outline, tuple(p for p, digest in enumerate(digests) if digest == digests[process]))
        for process, outline in group.vote("outlines", structure.outline, Outline)
    ]
    try:
        whole = _model.merge(outlines)
    except CheckpointError as error:
        raise CheckpointError(
            f"{problem}: {error}. Every process must save a state of the same structure, apart "
            "from the stages of a pipeline."
        ) from None
    stage = structure.stage(_model.lone_arrays(whole, job.index))
    stages = [outline for _, outline in group.vote("stages", stage, Outline)]
    whole = _model.with_stages(whole, stages)
    blueprint = _model.draw(whole, job.peers.locations, job.copies)
    try:
        _move(job, staged, plan := Plan(structure, blueprint, job.index))
        staged.template = Template(plan, stage)
    except Exception as error:
        staged.error = error


def _move(job: Job, staged: StagedSave, plan: Plan) -> None:
    """Lays the data out for another plan of the same state, which needs the same shards."""
    snapshot = staged.snapshot
    assert snapshot
    held, old = collections.defaultdict(list), staged.fillings["own"]
    for number, piece in enumerate(old.homes.pieces):
        data = piece.view(old.memory(number)).copy()
        held[snapshot.plan.positions[piece.leaf]].append((piece.box, data))
    snapshot.plan = plan
    new = staged.fill(job, "own", plan.homes)
    new.stock.origins = [None] * len(plan.homes)
    for number, piece in enumerate(plan.homes.pieces):
        value = np.empty(_model.box_shape(piece.box), _model.dtype_from(piece.dtype))
        parts = held[plan.positions[piece.leaf]]
        if sum(_model.paste(value, piece.box, *part) for part in parts) != value.size:
            raise CheckpointError("the processes of a stage order its leaves differently")
        if new.old.slots[number] == ABSENT or not new.is_unchanged(number, (...,), value):
            new.claim([number])
            new.arrays([number])[0][...] = value
