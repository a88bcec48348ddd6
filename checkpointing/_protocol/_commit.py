"""The background half of a local save: checksum, agree, copy, vote, record."""

import dataclasses
from typing import Any

from muster.checkpointing import _base, _model, _reading
from muster.checkpointing._base import CheckpointError, SaveStats
from muster.checkpointing._local import Extent, Manifest, Slot
from muster.checkpointing._model import Entry, SaveInfo, Timeline, UploadMark
from muster.checkpointing._protocol import _group
from muster.checkpointing._protocol._job import Job
from muster.checkpointing._pytree import Plan, Snapshot
from muster.checkpointing._reading import Reader


@dataclasses.dataclass
class StagedSave:
    """What the calling thread hands over. Either the three last fields are set, or `error` is."""

    stats: SaveStats
    force: bool
    upload: UploadMark
    committed: bool = False
    metadata: list[Any] | None = None
    error: BaseException | None = None
    refused: bool = False  # The error is bad input, and the caller has it already.
    plan: Plan | None = None
    snapshot: Snapshot | None = None
    slot: Slot | None = None


class Refused(Exception):
    """Every process had bad input, and has raised that."""


def failure(step: int) -> str:
    return f"Cannot save step {step}"


def agree(job: Job, staged: StagedSave, timeline: Timeline, news: dict[str, Any]) -> list[Any]:
    """Offers this process's bundles to its partners, and checks that all save the same thing.

    Args:
        job: The job.
        draft: The save.
        timeline: Its timeline, once all have agreed on it.
        news: Anything else that the processes need from each other. It returns the distinct ones.
    """
    step, plan, snapshot, slot = staged.stats.step, staged.plan, staged.snapshot, staged.slot
    name = job.new_id()
    ballot = {"step": step, "force": staged.force, "news": news, "refused": staged.refused}
    if plan and snapshot and slot and not staged.error:
        try:
            with _base.phase(staged.stats, "checksum"):
                snapshot.drain()
                descriptions = snapshot.describe(slot.files["own"].memory)
            bundles = {
                b: Extent("own", plan.offsets[b], _model.bundle_size(plan.pieces[b]), description)
                for b, description in descriptions.items()
            }
            save = SaveInfo(name, timeline.id, step, job.size, plan.layout.shared)
            slot.manifest = Manifest(save, timeline, None, plan.table, bundles)
            ballot |= {"tree": plan.digest, "private": snapshot.has_private}
            ballot |= {"metadata": staged.metadata if job.index == 0 else None}
        except Exception as error:
            staged.error = error
    ballot["error"] = staged.error and _group.cause(staged.error)
    with _base.phase(staged.stats, "agree"):
        ballots = job.saves.vote("agree", ballot)
    _check(job, staged, ballots)
    assert slot and slot.manifest
    private = any(ballot["private"] for _, ballot in ballots)
    slot.manifest.save = slot.manifest.save._replace(private=private)
    slot.manifest.metadata = next(filter(None, (ballot["metadata"] for _, ballot in ballots)), None)
    return [ballot["news"] for _, ballot in ballots]


def meet(job: Job, call: str, news: Any = None, timeout: float | None = None) -> list[Any] | None:
    """Returns everyone's distinct news, or None unless all have come to the same `call`.

    It is the same barrier as in `agree`, so that no process waits here while another, which Ctrl-C
    has stopped one save later, waits there.
    """
    job.new_id()  # That save takes one too.
    ballots = [
        ballot for _, ballot in job.saves.vote("agree", {"call": call, "news": news}, timeout)
    ]
    alike = all(ballot.get("call") == call for ballot in ballots)
    return [ballot["news"] for ballot in ballots] if alike else None


def _check(job: Job, staged: StagedSave, ballots: list[tuple[int, Any]]) -> None:
    if all(ballot.get("refused", True) for _, ballot in ballots):
        raise Refused
    problem = failure(staged.stats.step)
    for process, ballot in ballots:
        if "call" in ballot:
            raise CheckpointError(f"{problem}: process {process} called {ballot['call']} instead.")
    if causes := [(process, ballot["error"]) for process, ballot in ballots if ballot["error"]]:
        raise CheckpointError(f"{problem}: {job.saves.blame(causes)}") from staged.error
    first, expected = ballots[0]
    for process, ballot in ballots:
        for name in ("step", "force"):
            if ballot[name] != expected[name]:
                raise CheckpointError(
                    f"{problem}: process {first} passed {name}={expected[name]}, but process "
                    f"{process} passed {name}={ballot[name]}. Call save alike on every process."
                )
        if ballot["tree"] != expected["tree"]:
            assert staged.plan
            own = staged.plan.outline() if job.index in (first, process) else None
            outlines = dict(job.saves.vote("difference", own and [job.index, own]))
            one, other = (outlines.get(p, [p, {}])[1] for p in (first, process))
            raise CheckpointError(
                f"{problem}: {_difference(one, first, other, process)}. "
                "Every process must save a state of the same structure."
            )


def _difference(one: dict[str, str], first: int, other: dict[str, str], second: int) -> str:
    phrases = [
        f"{path} is {one.get(path, 'absent')} on process {first}, "
        f"but {other.get(path, 'absent')} on process {second}"
        for path in one | other
        if one.get(path) != other.get(path)
    ]
    fallback = (
        f"processes {first} and {second} differ in order of leaves or devices, or in empty nodes"
    )
    return "; ".join(phrases[:3]) or fallback


def commit(job: Job, staged: StagedSave, new_timeline: Timeline | None) -> Entry:
    """Places the copies and commits. On return, every host has recorded the commit."""
    stats, plan, slot = staged.stats, staged.plan, staged.slot
    assert plan and slot and slot.manifest
    manifest, problem = slot.manifest, failure(stats.step)
    timeout = job.saves.store_timeout if new_timeline else None
    with job.saves.together("placed", problem, timeout, _base.phase(stats, "vote")):
        with _base.phase(stats, "copy"):
            stats.bytes["copy"] = _fetch_copies(job, plan, slot, manifest)
        with _base.phase(stats, "manifest"):
            persistent = job.persistent.root if job.persistent else None
            job.local.record(manifest.timeline, persistent, is_new=bool(new_timeline))
            if new_timeline and job.persistent and job.index == 0:
                job.persistent.record(new_timeline)
            manifest.upload = staged.upload
            slot.write(manifest)
    with job.saves.together("recorded", problem), _base.phase(stats, "record"):
        slot.commit()
    return Entry(manifest.save, True, plan.holders)


def _fetch_copies(job: Job, plan: Plan, slot: Slot, manifest: Manifest) -> int:
    save = manifest.save
    reader = Reader(save, lambda b: job.sources(plan.routes[b or 0].writers, b or 0), plan.layout)
    incoming = {bundle: reader.pieces(bundle) for bundle in plan.incoming if bundle in save.bundles}
    extents, size = {}, 0
    for bundle, pieces in incoming.items():
        extents[bundle] = Extent(
            "copies", size, _model.bundle_size(pieces), reader.describe(bundle)
        )
        size += extents[bundle].size
    memory = slot.files["copies"].reserve(size)

    def fetch(bundle: int) -> None:
        data = memory[extents[bundle].offset :]
        for batch in _reading.batches(incoming[bundle]):
            reader.read(bundle, batch, [data[p.offset : p.offset + p.padded] for p in batch])

    _base.in_parallel(fetch, [bundle for bundle, pieces in incoming.items() if pieces])
    manifest.bundles = manifest.bundles | extents
    return size
