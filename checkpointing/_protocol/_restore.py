"""Finds the newest step that every process can read whole, and reads it."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import TypeVar

from absl import logging

from muster.checkpointing import _base, _model, _reading
from muster.checkpointing._base import CheckpointError, Damage, Restored
from muster.checkpointing._local import Reply
from muster.checkpointing._model import Catalog, Entry, Leeway, Mismatch, Path
from muster.checkpointing._protocol import _group, _survey
from muster.checkpointing._protocol._job import Job
from muster.checkpointing._protocol._saver import NOTHING_LEFT, Saver
from muster.checkpointing._pytree import Assembly, Target
from muster.checkpointing._reading import PrivateSummary, SaveContents
from muster.runtime._internal import printable

_READ_ABANDONED = "`muster export --abandoned` reads such a step."
_MOST_REASONS = 8

T = TypeVar("T")


class _Refusal(ValueError):
    """Every process has refused the arguments of a restore."""


def restore(job: Job, saver: Saver, target: Target, step: int | None) -> Restored | None:
    """Collective. The saver then goes on from the restored step."""
    try:
        asked = saver.call("restore", lambda steps: steps, step, job.votes.saves.store_timeout)
        if len(asked) > 1:
            steps = " and ".join(f"step={step}" for step in asked[:2])
            raise _Refusal(f"Processes ask for different steps: {steps}. Pass the same on all.")
        saver.settle(uploads=True)
        with _collector_paused():
            catalog = _survey.survey(job, job.votes.saves)
            restored = _newest_whole(job, catalog, target, step)
        saver.forget_bad_numbers()
        if restored:
            saver.resume(catalog, restored.step)
        if target.tree is not None and (restored or not target.leeway.partial):
            saver.foresee(restored.state if restored else target.tree)
        return restored
    except _Refusal:
        raise
    except BaseException as error:
        job.votes.stop_unless_shared(error)
        raise


def _newest_whole(job: Job, catalog: Catalog, target: Target, step: int | None) -> Restored | None:
    """Tries the saves from newest to oldest, and marks those that turn out to be damaged."""
    reasons = []
    for entry in [entry for entry in reversed(catalog.live) if step in (None, entry.save.step)]:
        try:
            return _attempt(job, entry, target)
        except Damage as error:
            reasons.append(f"step {entry.save.step}: {error}")
            entry.damaged = True
            if job.index == 0:
                logging.warning("Cannot restore %s.", reasons[-1])
        finally:
            job.peers.services.pop("summary", None)
            job.peers.hang_up()
    if step is None and not catalog.has_traces:
        return None
    reasons += map(printable, catalog.damage)
    details = "".join(f"\n  {reason}" for reason in reasons[:_MOST_REASONS])
    if step is not None:
        steps = sorted({entry.save.step for entry in catalog.live if entry.recoverable})
        stored = catalog.aside + [entry.save.step for entry in catalog.known if entry.stored]
        if step in stored and step not in [entry.save.step for entry in catalog.live]:
            details += f"\n  a rollback has abandoned it. {_READ_ABANDONED}"
        raise CheckpointError(
            f"Cannot restore step {step}. The steps on hand are {steps}.{details}"
        )
    details = details or f"\n  a rollback has abandoned every step that is left. {_READ_ABANDONED}"
    raise CheckpointError(NOTHING_LEFT + details)


def _together(job: Job, entry: Entry, name: str, work: Callable[[], T]) -> T:
    """Does `work`, and votes, so that all processes go on, fall back or raise together."""
    step, group = entry.save.step, job.votes.saves
    timeout = group.store_timeout if entry.stored else group.timeout
    error: Exception | None = None
    try:
        result = work()
    except Exception as caught:
        error = caught
    kind = next((k for k in (Damage, Mismatch) if isinstance(error, k)), CheckpointError)
    text = error and (str(error) if kind is Mismatch else _group.cause(error))
    ballot = (kind.__name__, str(text)) if error else None
    if not (ballots := group.vote(name, ballot, tuple[str, str], timeout)):
        return result
    # Damage that one process has proved stands, whatever another could not reach.
    for kind in (Damage, Mismatch, CheckpointError):
        if causes := [(p, text) for p, (name, text) in ballots if name == kind.__name__]:
            break
    if kind is Damage:
        raise Damage(group.blame(causes))
    if kind is Mismatch:
        own = str(error) if isinstance(error, Mismatch) else group.blame(causes)
        raise _Refusal(f"Cannot restore step {step}: {own}")
    raise CheckpointError(f"Cannot restore step {step}: {group.blame(causes)}") from error


def _attempt(job: Job, entry: Entry, target: Target) -> Restored:
    save, process = entry.save, (job.index, job.size)
    if save.timeline == _model.FOREIGN:
        return _together(
            job, entry, "read", lambda: Assembly(job.contents(entry), target).read(process)
        )
    reader, summary = job.reader(entry), PrivateSummary([None] * save.processes, [])

    def summarise() -> None:
        """Process 0 reads every private bundle's description, so that the others need not."""
        nonlocal summary
        if job.index != 0:
            return
        if not entry.recoverable:
            raise Damage(f"no host has {', nor '.join(map(reader.contents, entry.lost[:3]))}")
        summary = _reading.summarise_private(reader)
        reply = Reply("the summary of the save", _base.encode_record(summary))
        job.peers.services["summary"] = lambda _: reply

    def read() -> tuple[Restored, list[Path]]:
        nonlocal summary
        if save.private and job.index != 0:
            summary = job.peers[0].client.fetch({"ask": "summary"}, PrivateSummary)
        assembly = Assembly(SaveContents(reader, summary, process), target, in_stages=True)
        return assembly.read(process), [] if target.leeway.partial else assembly.left_out

    if entry.save.private or not entry.recoverable:
        _together(job, entry, "summary", summarise)
    restored, left_out = _together(job, entry, "read", read)
    if any(leaf.holders for leaf in reader.layout.leaves):
        ballots = [set(paths) for _, paths in job.votes.saves.vote("stages", left_out, list[Path])]
        if unused := sorted(set.intersection(*ballots), key=_model.dotted):
            problem, *_ = _model.unmatched([], unused, Leeway())
            raise _Refusal(f"Cannot restore step {save.step}: {problem}")
    return restored


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A restore makes enough short-lived objects to set off a full collection, which can take
    longer than the restore itself."""
    enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if enabled:
            gc.enable()
