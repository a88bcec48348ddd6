"""The first vote of a save: each process offers its bundles, and all check that they agree."""

import os
import sys
import time
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from muster.checkpointing import _base, _history, _layout
from muster.checkpointing._base import BadNumbers, CheckpointError, CheckpointManagerOptions, Packed
from muster.checkpointing._history import History, SaveInfo, UploadMark
from muster.checkpointing._layout import Description, Encoded, Fit
from muster.checkpointing._local import Manifest
from muster.checkpointing._peers import SharedError, Votes, gravest
from muster.checkpointing._pytree import Plan
from muster.checkpointing._save import _checks, _redundancy, _revisions, _stages
from muster.checkpointing._save._disk import Disk
from muster.checkpointing._save._staging import SaveOrder, StagedSave, Stager, Template
from muster.checkpointing._save._tiers import Tiers

_KINDS = BadNumbers, CheckpointError


class Ballot(msgspec.Struct, omit_defaults=True, kw_only=True):
    """What a process says before a save, or before another collective `call`."""

    call: str | None = None
    argument: int | None = None  # Of that call.
    step: int = 0
    force: bool = False
    tree: str = ""  # A digest of the table.
    fit: int = 0  # Its place among the fits. The tightest counts.
    private: bool = False
    metadata: Encoded | None = None
    metrics: str | None = None
    time: float = 0
    error: SharedError | None = None
    flaws: Packed = []
    news: _revisions.News = None  # If its step has been saved before.
    program: tuple[str, ...] = ()
    refused: bool = False
    upload: UploadMark = None
    knows_of_loss: bool = False  # A call has raised that the last upload lost a milestone.
    uploading: bool = False  # Its part of the last upload has not ended yet.
    distrust: bool = False  # It has met damage since the last save.
    interval: float | None = None  # What it proposes for `max_overhead`.
    is_cramped: bool = False  # Its disk has no room to keep the save as a fallback.


class AgreedSave(NamedTuple):
    staged: StagedSave
    manifest: Manifest  # With this process's own bundles, which its peers can now read.
    ballots: list[Ballot]  # The distinct ones. Process 0's is first.


class Refused(Exception):
    """Every process had bad input, and has raised that."""


def problem(step: int) -> str:
    return f"Cannot save step {step}"


class Agreement:
    def __init__(
        self,
        tiers: Tiers,
        votes: Votes,
        options: CheckpointManagerOptions,
        stager: Stager,
        disk: Disk,
    ) -> None:
        self._tiers, self._votes, self._options = tiers, votes, options
        self._stager, self._disk = stager, disk
        # By these digests, a later job tells whether it is a restart of this one.
        script, *arguments = sys.argv or [""]
        texts = [os.path.basename(script)], [script, *arguments, str(disk.lease.directory)]
        self.program = tuple(_base.checksum(_base.dump_json(text)) for text in texts)
        # Whether the last save was meant for the store. Even if it has failed, all know the same.
        self.was_due = False

    def meet(
        self, call: str, argument: int | None = None, timeout: float | None = None
    ) -> list[int | None] | None:
        """Returns the distinct arguments, or None unless every process has come to the same `call`.

        It uses the barrier of `reach`. Ctrl-C can stop one process a save later than another, and
        they must then find that out, and not wait at different barriers.
        """
        self._votes.next_id()  # A process that is in a save takes an id, so this one must too.
        own = Ballot(call=call, argument=argument)
        votes = self._votes.saves.vote("agree", own, Ballot, timeout)
        alike = all(ballot.call == call for _, ballot in votes)
        return [ballot.argument for _, ballot in votes] if alike else None

    def reach(
        self, order: SaveOrder, staged: StagedSave | BaseException, history: History, own: Ballot
    ) -> AgreedSave:
        """A process whose snapshot has failed votes too. `own` has what is not about this save."""
        group, step = self._votes.saves, order.stats.step
        save = SaveInfo(self._votes.next_id(), history.timeline.id, step, group.size)
        if old := _revisions.replaced(history, step):
            save = replace(save, revision=old.save.revision + 1)
        own = replace(own, step=step, force=order.force, refused=order.refused, upload=order.upload)
        self.was_due = bool(order.upload)  # For a vote that times out, and so shows no ballots.

        def offer_and_vote(name: str, staged: StagedSave | BaseException) -> AgreedSave:
            try:
                if isinstance(staged, StagedSave):
                    ballot = self._offer(order, staged, history, save, own)
            except Exception as error:
                staged = error
            if isinstance(staged, BaseException):
                template = self._stager.template
                cause = self._disk.explained(template.plan if template else None, staged)
                ballot = replace(own, error=SharedError.of(cause, _KINDS))
            with _base.phase(order.stats, "agree"):
                votes = group.vote(name, ballot, Ballot)
            is_save = not any(cast.call for _, cast in votes)
            self.was_due = is_save and any(cast.upload and not cast.refused for _, cast in votes)
            self._check(step, votes, staged if isinstance(staged, BaseException) else None)
            assert isinstance(staged, StagedSave) and staged.slot.manifest
            return AgreedSave(staged, staged.slot.manifest, [ballot for _, ballot in votes])

        agreed = offer_and_vote("agree", staged)
        if len({(ballot.tree, ballot.fit) for ballot in agreed.ballots}) > 1:
            fit = self._disk.fits[max(ballot.fit for ballot in agreed.ballots)]
            agreed = offer_and_vote("agree on stages", self._join(agreed.staged, fit, step))
        (template, *_), manifest, ballots = agreed
        self._disk.adopt(template.plan, template.fit)
        first, private = ballots[0], any(ballot.private for ballot in ballots)
        is_same_state = all(ballot.news != "state" for ballot in ballots)
        metrics = first.metrics or (old.save.metrics if old and is_same_state else None)
        manifest.save = replace(
            manifest.save, private=private, time=first.time, metrics=metrics, program=first.program
        )
        manifest.metadata = first.metadata
        return agreed

    def _join(self, staged: StagedSave, fit: Fit, step: int) -> StagedSave | Exception:
        """The processes have passed different stages of a pipeline, or differ in their room."""
        group, structure = self._votes.saves, staged.snapshot.plan.structure
        whole, stage = _stages.join(group, structure, problem(step))
        topology = self._disk.topology
        blueprint = _layout.draw(whole, topology.locations, fit.copies)
        try:
            template = Template(Plan(structure, blueprint, group.index), stage, fit, topology)
            return _stages.rearranged(self._tiers.local, staged, template)
        except Exception as error:
            return error

    def _offer(
        self, order: SaveOrder, staged: StagedSave, history: History, save: SaveInfo, own: Ballot
    ) -> Ballot:
        """Takes the checksums, and lets the peers read the bundles."""
        tiers, options, snapshot, news = self._tiers, self._options, staged.snapshot, None
        with _base.phase(order.stats, "checksum"):
            snapshot.drain()
            staged.own.seal(snapshot.threads, find_flaws=options.reject_nan is not False)
            if options.reject_nan:
                _checks.refuse_any_nan(snapshot, staged.own.piece_map)
            if old := _revisions.replaced(history, save.step):
                staged, news = _revisions.carry_over(tiers, staged, old)
            bundles = staged.own.finish(_describe(staged))
        plan, fit = snapshot.plan, staged.template.fit
        keep = fit.keep if fit.keep != self._disk.fits[0].keep else 0
        save = replace(save, shared=plan.layout.shared, keep=keep, is_tight=fit.is_tight)
        staged.slot.manifest = Manifest(save, history.timeline, None, plan.table, bundles)
        if staged.template.parity_hosts:
            last = history.kept[-1] if history.kept else None
            tiers.peers.services["spans"] = _redundancy.SpanServer(tiers, staged, last).answer
        ballot = replace(
            own,
            tree=plan.digest,
            fit=self._disk.fits.index(fit),
            private=bool(plan.private_positions) or staged.process_state is not None,
            flaws=_checks.report_flaws(staged.own.piece_map),
            news=news,
            is_cramped=order.is_fallback and not self._disk.has_room_for_fallbacks(plan, fit),
            distrust=own.distrust or staged.own.found_damage,
        )
        if not self._votes.saves.leads:
            return ballot
        save = replace(save, time=time.time(), metrics=staged.metrics())
        earlier = history.stored_after(history.uploading + history.owed) if own.upload else []
        is_milestone = own.upload and _history.is_milestone(save, earlier, options.persistent)
        return replace(
            ballot,
            metadata=staged.metadata,
            metrics=save.metrics,
            time=save.time,
            program=self.program,
            upload="keep" if is_milestone else own.upload,
        )

    def _check(self, step: int, votes: list[tuple[int, Ballot]], own: BaseException | None) -> None:
        if all(ballot.refused or ballot.call for _, ballot in votes):
            raise Refused
        for process, ballot in votes:
            if ballot.call:
                raise CheckpointError(
                    f"{problem(step)}: process {process} called {ballot.call} instead."
                )
        blame = gravest(((process, ballot.error) for process, ballot in votes), _KINDS)
        self._votes.saves.raise_for(blame, problem(step), own)
        first, expected = votes[0]
        for process, ballot in votes:
            for name in ("step", "force"):
                if (found := getattr(ballot, name)) != (other := getattr(expected, name)):
                    raise CheckpointError(
                        f"{problem(step)}: process {first} passed {name}={other}, but process "
                        f"{process} passed {name}={found}. Call save alike on every process."
                    )


def _describe(staged: StagedSave) -> dict[int, Description]:
    plan, piece_map = staged.snapshot.plan, staged.own.piece_map
    descriptions = {b: Description(checksums=piece_map.checksums_of(b)) for b in plan.pieces}
    descriptions[plan.private_bundle] |= {
        "specs": plan.private_specs,
        "shardings": plan.private_shardings,
        "values": [staged.snapshot.values.get(i) for i in plan.private_positions],
        "process_state": staged.process_state,
    }
    return descriptions
