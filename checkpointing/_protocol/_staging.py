"""The part of a save that holds up the caller: it gets the state into a slot."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from muster.checkpointing import _base, _model, _pytree
from muster.checkpointing._base import Damage, SaveStats
from muster.checkpointing._local import Filling, Kind, Slot
from muster.checkpointing._model import Encoded, History, Homes, Outline, Stock, UploadMark
from muster.checkpointing._protocol._job import Job
from muster.checkpointing._protocol._pacing import Pacer
from muster.checkpointing._pytree import Plan, Rotation, Sample, Sampling, Snapshot, Structure


class Template:
    """What serves for every save of one structure."""

    def __init__(self, plan: Plan, stage: Outline) -> None:
        self.plan = plan
        self.stage = stage  # Of the arrays that only this process has.
        self.drifted: set[_model.Path] = set()  # The leaves whose replicas it has warned of.
        self.is_measured = False  # Whether its need has been compared with the disk.
        self.received: Homes | None = None  # Of the last save's copies or parity.
        self.parity: Any = None  # What `_parity` keeps from save to save.

    @functools.cached_property
    def samples(self) -> list[Sample]:
        return _pytree.samples_of(self.plan)

    @functools.cached_property
    def sample_of(self) -> dict[Any, Sample]:
        return {sample.replica: sample for sample in self.samples}

    def is_agreed_for(self, structure: Structure) -> bool:
        """Whether the other processes would notice no difference from this structure."""
        same = structure.outline == self.plan.structure.outline
        return same and structure.stage(part.path for part in self.stage.parts) == self.stage


class Passed(NamedTuple):
    """What the caller passes to `save`."""

    state: Any
    process_state: Any
    metadata: Any
    metrics: Any


@dataclasses.dataclass
class StagedSave:
    """What the caller hands to the `saving` thread. It has a snapshot, or an error."""

    stats: SaveStats
    force: bool
    upload: UploadMark
    beside_upload: bool  # This process's part of an upload was running when it was taken.
    unless_same: bool = False  # Its step is kept already, and it is needless if nothing is new.
    committed: bool = False
    stall: float = 0  # Seconds from the end of the step until the devices had been read.
    metadata: Encoded | None = None
    metrics: Callable[[], str | None] = lambda: None
    error: BaseException | None = None
    refused: bool = False  # It is no lack of disk or memory, so `save` raises it at once.
    template: Template | None = None
    snapshot: Snapshot | None = None
    slot: Slot | None = None
    earlier: dict[Kind, Stock] = dataclasses.field(default_factory=dict)  # To share pieces with.
    fillings: dict[Kind, Filling] = dataclasses.field(default_factory=dict)
    distrust: bool = False  # Some process has met damage, which parity may have been made from.

    def fill(self, job: Job, kind: Kind, homes: Homes) -> Filling:
        assert self.slot
        self.fillings[kind] = Filling(job.local, self.slot, kind, homes, self.earlier.get(kind))
        return self.fillings[kind]


class Stager:
    def __init__(self, job: Job, pacer: Pacer) -> None:
        self._job, self._pacer = job, pacer
        self.template: Template | None = None  # It serves until the state's structure changes.
        self.last: tuple[str, dict[Kind, Stock]] = "", {}  # The id and the stocks of a save.
        self._doubts = 0  # Of the local tier, when `last` was read from a manifest.
        self.rotation = Rotation()
        self.has_met_drift = False  # Until a save passes, each compares all the replicas.

    def earlier(self, history: History) -> tuple[Slot | None, dict[Kind, Stock]]:
        """The slot of the save that the next is to share with, and what it has."""
        local = self._job.local
        slots = local.holding(name := history.kept[-1].save.id) if history.kept else []
        slot = next((slot for slot in slots if slot.family == local.position), None)
        if not slot or not slot.manifest:
            return None, {}
        if self.last[0] != name or self._doubts != local.doubts:
            self.last, self._doubts = ("", {}), local.doubts
            try:
                with _base.parsing("a manifest"):
                    self.last = name, slot.manifest.stocks(slot.number)
            except Damage:
                return None, {}
        return slot, self.last[1]

    def template_for(self, structure: Structure) -> Template:
        job, old = self._job, self.template
        if old and old.is_agreed_for(structure):
            new = Template(Plan(structure, old.plan.blueprint, job.index), old.stage)
            new.is_measured = old.is_measured
        else:
            blueprint = _model.draw(structure.outline, job.peers.locations, job.copies)
            new = Template(Plan(structure, blueprint, job.index), structure.stage([]))
        new.drifted = old.drifted & structure.positions.keys() if old else new.drifted
        return new

    def _sampling(self, template: Template, leaves: list[Any], may_upload: bool) -> Sampling:
        if self._job.options.check_replicas == "off" or not template.samples:
            return Sampling([], {})
        whole = may_upload or self.has_met_drift
        return self.rotation.take(template.plan, template.samples, leaves, whole)

    def await_step(self, stats: SaveStats, state: Any) -> None:
        """A loop that never blocks runs ahead of the devices, and their time is not the save's.

        On an accelerator, only `max_overhead` is worth a wait: it must know the time of a step.
        """
        if self._pacer.budget or not _pytree.is_staged():
            # `stage` reports any error.
            with _base.phase(stats, "device"), contextlib.suppress(Exception):
                _pytree.await_step(state, thoroughly=bool(self._pacer.budget))

    @jax.transfer_guard("allow")
    def stage(self, staged: StagedSave, history: History, passed: Passed, may_upload: bool) -> None:
        job, stats, pacer = self._job, staged.stats, self._pacer
        state, process_state, metadata, metrics = passed
        staged.metadata = _model.encode_extra("custom_metadata", metadata, _model.LARGEST_METADATA)
        staged.metrics = _pytree.take_metrics(metrics, needed=job.index == 0)
        own = _model.encode_extra("process_state", process_state, _model.LARGEST_PROCESS_STATE)
        with _base.phase(stats, "snapshot"):
            leaves, treedef = jax.tree.flatten(state)
            template = self.template
            known = template and template.plan.structure
            warm = known and (known.treedef, known.signature) == (
                treedef,
                _pytree.signature(leaves),
            )
            if not template or not warm:
                template = self.template = self.template_for(Structure(state, job.size))
            staged.template, plan = template, template.plan
            try:
                sampling = self._sampling(template, leaves, may_upload)
                if history.spared is not None:
                    # With nothing to restore, a damaged manifest is the only trace of a commit.
                    spare = max(1, job.options.local.max_to_keep + 1 - len(history.spared))
                    job.local.prune(history.spared, spare, damaged=bool(history.newest))
                staged.earlier, staged.slot = self.earlier(history)[1], job.local.acquire()
                room, bound = staged.fill(job, "own", plan.homes), job.options.local.staging_bytes
                staged.snapshot = Snapshot(plan, leaves, room, own, sampling, bound)
                stats.bytes["snapshot"] = staged.snapshot.size
                staged.snapshot.copy()
                warm = warm and not room.allocated
            except (RuntimeError, ValueError, TypeError):
                for path, value in zip(plan.structure.paths, leaves, strict=True):
                    _model.check_alive(path, value)
                raise
        if pacer.budget:
            blocked = stats.seconds["wait"] + stats.seconds["snapshot"]
            pacer.observe(stats.step, blocked, blocked + pacer.background if warm else None)
