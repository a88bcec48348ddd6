"""The part of a save that holds up the caller: it gets the state into a slot."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from muster.checkpointing import _base, _layout, _pytree
from muster.checkpointing._base import CheckpointManagerOptions, Damage, SaveStats
from muster.checkpointing._history import History, UploadMark
from muster.checkpointing._layout import Encoded, Fit, Outline, PieceMap, PieceOffsets
from muster.checkpointing._local import Kind, LocalTier, Slot, SlotWriter
from muster.checkpointing._peers import Topology
from muster.checkpointing._pytree import Plan, Rotation, Sample, Sampling, Snapshot, Structure
from muster.checkpointing._save._disk import Disk
from muster.checkpointing._save._pacing import Pacer
from muster.runtime._internal import progress_page


class Template:
    """What serves for every save of one structure."""

    def __init__(self, plan: Plan, stage: Outline, fit: Fit, topology: Topology) -> None:
        self.plan, self.fit, groups = plan, fit, topology.parity_groups(fit.parity)
        self.parity_groups = groups
        self.parity_hosts = next((g for g in groups if any(topology.index in h for h in g)), [])
        self.stage = stage  # Of the arrays that only this process has.
        self.drifted: set[_layout.Path] = set()  # The leaves whose replicas it has warned of.
        self.received: PieceOffsets | None = None  # Of the last save's copies or parity.
        self.parity: Any = None  # What `make_parity` keeps from save to save.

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


class Supervision(NamedTuple):
    """What `training.Loop` adds to a save."""

    review: Callable[[], None]  # Called in the background. It raises `BadNumbers` to veto the save.
    is_fallback: bool
    is_thorough: bool  # Whether all the replicas are to be compared.


class Passed(NamedTuple):
    """What the caller passes to `save`."""

    state: Any
    process_state: Any
    metadata: Any
    metrics: Any
    supervision: Supervision | None = None


class SaveOrder(NamedTuple):
    """What the caller asks of the `saving` thread."""

    stats: SaveStats
    force: bool  # By the caller, or because the step is that of a preemption.
    upload: UploadMark
    beside_upload: bool  # This process's part of an upload was running at the snapshot.
    unless_same: bool = False  # Its step is kept already, and it is needless if nothing is new.
    refused: bool = False  # The snapshot has failed, and the caller raises that at once.
    supervision: Supervision | None = None

    @property
    def is_fallback(self) -> bool:
        return bool(self.supervision and self.supervision.is_fallback)


class StagedSave(NamedTuple):
    """A state that is in a slot, or on its way there from the devices."""

    template: Template
    snapshot: Snapshot
    slot: Slot
    own: SlotWriter
    earlier: dict[Kind, PieceMap]  # To share pieces with.
    process_state: Encoded | None
    metadata: Encoded | None
    metrics: Callable[[], str | None]

    def writer(self, local: LocalTier, kind: Kind, homes: PieceOffsets) -> SlotWriter:
        return SlotWriter(local, self.slot, kind, homes, self.earlier.get(kind))


class Stager:
    def __init__(
        self, local: LocalTier, disk: Disk, options: CheckpointManagerOptions, pacer: Pacer
    ) -> None:
        self._local, self._disk, self._options, self._pacer = local, disk, options, pacer
        self._topology = disk.topology
        self.template: Template | None = None  # It serves until the state's structure changes.
        # The id and the piece maps of the save that the next one can share with.
        self._last: tuple[str, dict[Kind, PieceMap]] = "", {}
        self._doubts = 0  # The local tier's count, when `_last` was read from a manifest.
        self._rotation = Rotation()
        self._snapshot: Snapshot | None = None  # Of a save that has not been committed.
        self.compares_all = False  # Whether saves compare all the replicas, until one passes.

    def note_commit(
        self, save: str, staged: StagedSave, writers: Mapping[Kind, SlotWriter]
    ) -> None:
        self._last = save, {kind: writer.piece_map for kind, writer in writers.items()}
        self._snapshot, self.compares_all = None, False
        self._rotation.remember(staged.snapshot.sampling)

    def distrust(self) -> None:
        """Has the next save check all that it shares with the last."""
        self._last = "", {}

    def cancel(self) -> None:
        """On return, no thread of an uncommitted snapshot will write to its slot."""
        if snapshot := self._snapshot:
            snapshot.cancel()
        self._snapshot = None

    def earlier(self, history: History) -> tuple[Slot | None, dict[Kind, PieceMap]]:
        """The slot of the save that the next is to share with, and what it has."""
        local = self._local
        slots = local.holding(name := history.kept[-1].save.id) if history.kept else []
        slot = next((slot for slot in slots if slot.family == local.position), None)
        if not slot or not slot.manifest:
            return None, {}
        if self._last[0] != name or self._doubts != local.doubts:
            self._last, self._doubts = ("", {}), local.doubts
            try:
                with _base.parsing("a manifest"):
                    self._last = name, slot.manifest.piece_maps(slot.number)
            except Damage:
                return None, {}
        return slot, self._last[1]

    def template_for(self, structure: Structure) -> Template:
        old, topology = self.template, self._topology

        @functools.cache
        def plan_for(copies: int) -> Plan:
            blueprint = _layout.draw(structure.outline, topology.locations, copies)
            return Plan(structure, blueprint, topology.index)

        if old and old.is_agreed_for(structure):
            plan = Plan(structure, old.plan.blueprint, topology.index)
            new = Template(plan, old.stage, old.fit, topology)
        else:
            fit = self._disk.choose(plan_for)
            new = Template(plan_for(fit.copies), structure.stage([]), fit, topology)
        new.drifted = old.drifted & structure.positions.keys() if old else new.drifted
        return new

    def _sampling(self, template: Template, leaves: list[Any], may_upload: bool) -> Sampling:
        if self._options.check_replicas == "off" or not template.samples:
            return Sampling([], {})
        whole = may_upload or self.compares_all
        return self._rotation.take(template.plan, template.samples, leaves, whole)

    def await_step(self, stats: SaveStats, state: Any) -> None:
        """A loop that never blocks runs ahead of the devices, and their time is not the save's.

        On an accelerator, only `max_overhead` is worth a wait: it must know the time of a step.
        """
        if self._pacer.budget or not _pytree.is_staged():
            # `stage` reports any error.
            with _base.phase(stats, "device"), contextlib.suppress(Exception):
                _pytree.await_step(state, thoroughly=bool(self._pacer.budget))

    @jax.transfer_guard("allow")
    def stage(
        self, stats: SaveStats, history: History, passed: Passed, may_upload: bool
    ) -> StagedSave:
        state, process_state, metadata, metrics, supervision = passed
        may_upload |= bool(supervision and supervision.is_thorough)
        metadata = _layout.encode_extra("custom_metadata", metadata, _layout.LARGEST_METADATA)
        metrics = _pytree.take_metrics(metrics, needed=self._topology.index == 0)
        private = _layout.encode_extra(
            "process_state", process_state, _layout.LARGEST_PROCESS_STATE
        )
        with _base.phase(stats, "snapshot"):
            leaves, treedef = jax.tree.flatten(state)
            template = self.template
            known = template and template.plan.structure
            warm = known and (known.treedef, known.signature) == (
                treedef,
                _pytree.signature(leaves),
            )
            if not template or not warm:
                template = self.template = self.template_for(Structure(state, self._topology.size))
            plan, bound = template.plan, self._options.local.staging_bytes
            try:
                sampling = self._sampling(template, leaves, may_upload)
                earlier, slot = self._take_slot(history, template)
                own = SlotWriter(self._local, slot, "own", plan.homes, earlier.get("own"))
                snapshot = self._snapshot = Snapshot(plan, leaves, own, sampling, bound)
                stats.bytes["snapshot"] = snapshot.size
                snapshot.copy()
            except (RuntimeError, ValueError, TypeError):
                for path, value in zip(plan.structure.paths, leaves, strict=True):
                    _layout.check_alive(path, value)
                raise
        blocked = stats.seconds["wait"] + stats.seconds["snapshot"]
        progress_page.saving += blocked
        if (pacer := self._pacer).budget:
            pacer.observe(stats.step, blocked, bool(warm) and not own.allocated)
        return StagedSave(template, snapshot, slot, own, earlier, private, metadata, metrics)

    def _take_slot(self, history: History, template: Template) -> tuple[dict[Kind, PieceMap], Slot]:
        """Also returns what the save can share."""
        if history.spared is not None:
            # With nothing to restore, a damaged manifest is the only trace of a commit.
            spare = max(1, template.fit.slots(False) - len(history.spared))
            self._local.prune(history.spared, spare, damaged=bool(history.newest))
        return self.earlier(history)[1], self._local.acquire()
