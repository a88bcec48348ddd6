"""The part of a save that holds up the caller: it gets the state into a slot."""

import dataclasses
from typing import Any

import jax

from muster.checkpointing import _base, _model, _pytree
from muster.checkpointing._base import SaveStats
from muster.checkpointing._local import Slot
from muster.checkpointing._model import Encoded, History, UploadMark
from muster.checkpointing._protocol._job import Job
from muster.checkpointing._protocol._pacing import Pacer
from muster.checkpointing._pytree import Plan, Snapshot


@dataclasses.dataclass
class StagedSave:
    """What the caller hands to the `saving` thread. It has the last three fields, or an error."""

    stats: SaveStats
    force: bool
    upload: UploadMark
    committed: bool = False
    metadata: Encoded | None = None
    error: BaseException | None = None
    refused: bool = False  # It is no lack of disk or memory, so `save` raises it at once.
    plan: Plan | None = None
    snapshot: Snapshot | None = None
    slot: Slot | None = None


class Stager:
    def __init__(self, job: Job, pacer: Pacer) -> None:
        self._job, self._pacer = job, pacer
        self._plan: Plan | None = None  # It serves until the state's structure changes.

    def stage(
        self, staged: StagedSave, history: History, state: Any, process_state: Any, metadata: Any
    ) -> None:
        job, stats, pacer = self._job, staged.stats, self._pacer
        staged.metadata = _model.encode_extra("custom_metadata", metadata, _model.LARGEST_METADATA)
        own = _model.encode_extra("process_state", process_state, _model.LARGEST_PROCESS_STATE)
        with _base.phase(stats, "snapshot"):
            leaves, treedef = jax.tree.flatten(state)
            plan = self._plan
            warm = plan and plan.treedef == treedef and plan.signature == _pytree.signature(leaves)
            if not plan or not warm:
                copies = job.options.local.copies
                plan = self._plan = Plan(state, job.index, job.peers.locations, copies)
            staged.plan, stats.bytes["snapshot"] = plan, plan.size
            try:
                staged.snapshot = Snapshot(plan, leaves.copy(), own)
                computing = staged.snapshot.await_step() if pacer.budget else 0.0
                if history.spared is not None:
                    # With nothing to restore, a damaged manifest is the only trace of a commit.
                    job.local.prune(history.spared, 1, damaged=bool(history.newest))
                staged.slot = job.local.acquire()
                warm = warm and staged.slot.files["own"].is_ready(plan.size)
                staged.snapshot.copy(staged.slot.files["own"].views(plan.size, plan.views))
            except (RuntimeError, ValueError, TypeError):
                for leaf, value in zip(plan.layout.leaves, leaves, strict=True):
                    _model.check_alive(leaf.path, value)
                raise
        if pacer.budget:
            blocked = stats.seconds["wait"] + stats.seconds["snapshot"] - computing
            pacer.observe(stats.step, blocked, blocked + pacer.background_cpu if warm else None)
