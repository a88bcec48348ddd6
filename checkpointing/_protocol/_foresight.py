"""Readies the plan and the slots of the first save, while the trainer compiles its step."""

import contextlib
import shutil
from typing import Any

import psutil

from muster.checkpointing import _model, _pytree
from muster.checkpointing._local import Kind
from muster.checkpointing._model import ABSENT, History, Spans
from muster.checkpointing._protocol._job import Job
from muster.checkpointing._protocol._staging import Stager
from muster.checkpointing._pytree import Plan

_AMPLE = 4  # Room is ample if it is this many times what all the slots could take.


def foresee(job: Job, stager: Stager, history: History, treedef: Any, leaves: list[Any]) -> None:
    """For the `saving` thread. It is a guess, and the first save does whatever it has missed."""
    with contextlib.suppress(Exception):
        structure = _pytree.foreseen_structure(treedef, leaves, job.size)
        template = stager.template = stager.template_for(structure)
        plan, _ = template.plan, template.samples
        slot, earlier = stager.earlier(history)
        size = _received_size(job, plan)
        wanted: dict[Kind, tuple[int, Spans]] = {
            "own": (plan.size, plan.homes.spans()),
            "copies": (size, Spans([0], [size])),
        }
        if earlier:
            own, copies = earlier["own"].carried_to(plan.homes), earlier["copies"]
            wanted["own"] = plan.size, plan.homes.spans((own.heat > 0) | (own.slots == ABSENT))
            wanted["copies"] = copies.homes.size, copies.homes.spans(copies.heat > 0)
        # Nobody knows yet how much of the state is frozen, and so how little the later slots need.
        slots, free = job.options.local.max_to_keep + 1, len(job.local.free_slots())
        if _is_ample(job, slots * (plan.size + size)):
            count = max(min(free, 1), slots - (len(job.local.slots) - free))
        else:
            count = min(free, 1) if earlier else 1
        job.reserves.prepare(count, wanted, slot)


def _received_size(job: Job, plan: Plan) -> int:
    """It takes the other processes' own leaves to be as large as this one's."""
    if job.parity_hosts:
        return plan.size // (len(job.parity_hosts) - 1)
    layout = plan.layout
    return sum(
        _model.bundle_size(
            layout.shared_pieces(b) if b < layout.shared else plan.pieces[plan.private_bundle]
        )
        for b in plan.incoming
    )


def _is_ample(job: Job, size: int) -> bool:
    room = min(shutil.disk_usage(job.lease.directory).free, psutil.virtual_memory().available)
    return bool(_AMPLE * size * len(job.disk_sharers) <= room)
