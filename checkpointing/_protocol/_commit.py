"""The votes of a local save: the processes agree on it, place their copies, and commit it."""

import time

import msgspec
from msgspec.structs import replace

from muster.checkpointing import _base, _model
from muster.checkpointing._base import BadNumbers, CheckpointError
from muster.checkpointing._local import Filling, Manifest
from muster.checkpointing._model import (
    Description,
    Encoded,
    Entry,
    History,
    Packed,
    SaveInfo,
    Timeline,
    UploadMark,
)
from muster.checkpointing._protocol import (
    _copies,
    _disk,
    _flaws,
    _group,
    _parity,
    _revisions,
    _stages,
)
from muster.checkpointing._protocol._job import Job
from muster.checkpointing._protocol._replicas import ReplicaCheck, explaining
from muster.checkpointing._protocol._staging import StagedSave
from muster.checkpointing._pytree import Snapshot


class Ballot(msgspec.Struct, omit_defaults=True, kw_only=True):
    """What a process says before a save, or before another collective `call`."""

    call: str | None = None
    argument: int | None = None  # Of that call.
    step: int = 0
    force: bool = False
    tree: str = ""  # A digest of the table.
    private: bool = False
    metadata: Encoded | None = None
    metrics: str | None = None
    time: float = 0
    error: str | None = None
    bad_numbers: bool = False
    flaws: Packed = []
    news: _revisions.News = None  # If its step has been saved before.
    program: tuple[str, ...] = ()
    refused: bool = False
    upload: UploadMark = None
    knows_of_loss: bool = False  # A call has raised that the last upload lost a milestone.
    uploading: bool = False  # Its part of the last upload has not ended yet.
    distrust: bool = False  # It has met damage since the last save.
    interval: int | None = None  # What it proposes for `max_overhead`.


class Refused(Exception):
    """Every process had bad input, and has raised that."""


def failure(step: int) -> str:
    return f"Cannot save step {step}"


def agree(job: Job, staged: StagedSave, history: History, ballot: Ballot) -> list[Ballot]:
    """Offers this process's bundles to its partners, and checks that all save the same thing.

    It adds the save's particulars to `ballot`, and returns the distinct ballots.
    """
    save = SaveInfo(next(job.ids), history.timeline.id, staged.stats.step, job.size)
    if old := _revisions.replaced(history, save.step):
        save = replace(save, revision=old.save.revision + 1)
    ballot.step, ballot.force = save.step, staged.force
    ballot.refused, ballot.upload = staged.refused, staged.upload

    def offer_and_vote(name: str) -> list[Ballot]:
        try:
            if not staged.error:
                _offer(job, staged, history, save, ballot)
        except Exception as error:
            staged.error = error
        cause = staged.error and _disk.explained(job, staged.template, staged.error)
        ballot.error = _group.cause(cause) if cause else None
        ballot.bad_numbers = isinstance(staged.error, BadNumbers)
        with _base.phase(staged.stats, "agree"):
            votes = job.votes.saves.vote(name, ballot, Ballot)
        _check(job, staged, votes)
        return [ballot for _, ballot in votes]

    ballots = offer_and_vote("agree")
    if len({ballot.tree for ballot in ballots}) > 1:
        _stages.join(job, staged, failure(save.step))
        ballots = offer_and_vote("agree on stages")
    manifest = staged.slot and staged.slot.manifest
    assert manifest
    first, private = ballots[0], any(ballot.private for ballot in ballots)  # Process 0's is first.
    is_same_state = old and all(ballot.news != "state" for ballot in ballots)
    metrics = first.metrics or (old.save.metrics if old and is_same_state else None)
    manifest.save = replace(
        manifest.save, private=private, time=first.time, metrics=metrics, program=first.program
    )
    manifest.metadata, staged.distrust = first.metadata, any(b.distrust for b in ballots)
    return ballots


def _offer(job: Job, staged: StagedSave, history: History, save: SaveInfo, ballot: Ballot) -> None:
    snapshot, slot = staged.snapshot, staged.slot
    assert snapshot and slot
    plan, own = snapshot.plan, staged.fillings["own"]
    if "device" in staged.stats.seconds:  # The caller has waited for the step.
        staged.stall += snapshot.await_transfers()
    else:
        with _base.phase(staged.stats, "device"):
            snapshot.await_transfers()
    with _base.phase(staged.stats, "checksum"):
        snapshot.drain()
        own.seal(snapshot.threads, find_flaws=job.options.reject_nan is not False)
        if job.options.reject_nan:
            _flaws.refuse_any_nan(snapshot, own.stock)
        ballot.flaws = _flaws.report(own.stock)
        if old := _revisions.replaced(history, save.step):
            ballot.news = _revisions.carry_over(job, staged, old)
        ballot.distrust |= own.found_damage
        bundles = own.finish(_describe(snapshot, own))
    save = replace(save, shared=plan.layout.shared)
    slot.manifest = Manifest(save, history.timeline, None, plan.table, bundles)
    ballot.tree, ballot.private = plan.digest, snapshot.has_private
    if job.index == 0:
        ballot.metadata, ballot.metrics = staged.metadata, staged.metrics()
        ballot.time, ballot.program = time.time(), job.program
        save = replace(save, time=ballot.time, metrics=ballot.metrics)
        earlier = history.stored_after(history.uploading + history.owed) if ballot.upload else []
        if ballot.upload and _model.is_milestone(save, earlier, job.options.persistent):
            ballot.upload = "keep"


def _describe(snapshot: Snapshot, own: Filling) -> dict[int, Description]:
    plan = snapshot.plan
    descriptions = {b: Description(checksums=own.stock.checksums_of(b)) for b in plan.pieces}
    descriptions[plan.private_bundle] |= {
        "specs": plan.private_specs,
        "shardings": plan.private_shardings,
        "values": [snapshot.values.get(i) for i in plan.private_positions],
        "process_state": snapshot.process_state,
    }
    return descriptions


def meet(
    job: Job, call: str, argument: int | None = None, timeout: float | None = None
) -> list[int | None] | None:
    """Returns the distinct arguments, or None unless every process has come to the same `call`.

    It uses the barrier of `agree`. Ctrl-C can stop one process a save later than another, and they
    must then find that out, and not wait at different barriers.
    """
    next(job.ids)  # A process that is in a save takes an id, so this one must too.
    votes = job.votes.saves.vote("agree", Ballot(call=call, argument=argument), Ballot, timeout)
    alike = all(ballot.call == call for _, ballot in votes)
    return [ballot.argument for _, ballot in votes] if alike else None


def _check(job: Job, staged: StagedSave, votes: list[tuple[int, Ballot]]) -> None:
    if all(ballot.refused or ballot.call for _, ballot in votes):
        raise Refused
    problem = failure(staged.stats.step)
    for process, ballot in votes:
        if ballot.call:
            raise CheckpointError(f"{problem}: process {process} called {ballot.call} instead.")
    if causes := [(process, b.error) for process, b in votes if b.error is not None]:
        kind = BadNumbers if all(b.bad_numbers for _, b in votes if b.error) else CheckpointError
        raise kind(f"{problem}: {job.votes.saves.blame(causes)}") from staged.error
    first, expected = votes[0]
    for process, ballot in votes:
        for name in ("step", "force"):
            if (own := getattr(ballot, name)) != (other := getattr(expected, name)):
                raise CheckpointError(
                    f"{problem}: process {first} passed {name}={other}, but process "
                    f"{process} passed {name}={own}. Call save alike on every process."
                )


def commit(
    job: Job, staged: StagedSave, new_timeline: Timeline | None, replicas: ReplicaCheck
) -> Entry:
    """Places the copies and commits. On return, every host has recorded the commit."""
    stats, slot = staged.stats, staged.slot
    assert staged.snapshot and staged.template and slot and slot.manifest
    plan, manifest, problem = staged.snapshot.plan, slot.manifest, failure(stats.step)
    timeout = job.votes.saves.store_timeout if new_timeline else None
    with (
        explaining(replicas, job.votes.saves, problem),
        job.votes.saves.together("placed", problem, timeout, _base.phase(stats, "vote")),
    ):
        with _base.phase(stats, "copy"):
            replicas.compare()
            try:
                protect = _parity.compute if job.parity_hosts else _copies.fetch
                stats.bytes["copy"] = protect(job, staged, manifest)
            except OSError as error:
                raise _disk.explained(job, staged.template, error) from None
        with _base.phase(stats, "manifest"):
            persistent = job.persistent.store.root if job.persistent else None
            job.local.record(manifest.timeline, persistent, is_new=bool(new_timeline))
            if new_timeline and job.persistent and job.index == 0:
                job.persistent.record(new_timeline)
            manifest.upload = staged.upload
            slot.write(manifest)
    with job.votes.saves.together("recorded", problem), _base.phase(stats, "record"):
        slot.commit()
        _disk.warn_if_short(job, staged.template)
    if job.parity_hosts:
        return _parity.entry(job, plan, manifest)
    return Entry(manifest.save, True, plan.holders)
