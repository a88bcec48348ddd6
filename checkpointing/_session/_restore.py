"""Finds the newest step that every process can read whole, and reads it."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import TypeVar, cast

from absl import logging

from muster.checkpointing import _base, _history, _layout, _reading
from muster.checkpointing._base import CheckpointError, Damage, Restored
from muster.checkpointing._history import Catalog, Entry
from muster.checkpointing._layout import MatchOptions, Mismatch, Path
from muster.checkpointing._peers import Group, Reply, Votes, attempt
from muster.checkpointing._pytree import Assembly, Target
from muster.checkpointing._reading import PrivateSummary, SaveContents
from muster.checkpointing._save import NOTHING_LEFT, Saver, Tiers
from muster.checkpointing._session import _survey
from muster.runtime._internal import printable

_READ_ABANDONED = "`muster export --abandoned` reads such a step."
_MOST_REASONS = 8

T = TypeVar("T")


class _Refusal(ValueError):
    """Every process has refused the arguments of a restore."""


def restore(
    tiers: Tiers,
    votes: Votes,
    saver: Saver,
    target: Target,
    step: int | None,
    at_most: int = _history.LARGEST_STEP,
) -> Restored | None:
    """Collective. The saver then goes on from the restored step."""
    try:
        asked = saver.call("restore", lambda steps: steps, step, votes.saves.store_timeout)
        if len(asked) > 1:
            steps = " and ".join(f"step={step}" for step in asked[:2])
            raise _Refusal(f"Processes ask for different steps: {steps}. Pass the same on all.")
        saver.settle(uploads=True)
        with _collector_paused():
            catalog = _survey.survey(tiers, votes.saves)
            restored = _newest_whole(tiers, votes.saves, catalog, target, step, at_most)
        saver.forget_bad_numbers()
        if restored:
            saver.resume(catalog, restored.step)
        if target.tree is not None and (restored or not target.matching.partial):
            saver.prepare_first_save(restored.state if restored else target.tree)
        return restored
    except _Refusal:
        raise
    except BaseException as error:
        votes.stop_unless_shared(error)
        raise


def _newest_whole(
    tiers: Tiers, group: Group, catalog: Catalog, target: Target, step: int | None, at_most: int
) -> Restored | None:
    """Tries the saves from newest to oldest, and marks those that turn out to be damaged."""
    reasons = []
    for entry in reversed(catalog.live):
        if step not in (None, entry.save.step) or entry.save.step > at_most:
            continue
        try:
            return _read(tiers, group, entry, target)
        except Damage as error:
            reasons.append(f"step {entry.save.step}: {error}")
            entry.damaged = True
            if group.index == 0:
                logging.warning("Cannot restore %s.", reasons[-1])
        finally:
            tiers.peers.services.pop("summary", None)
            tiers.peers.hang_up()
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


def _together(group: Group, entry: Entry, name: str, work: Callable[[], T]) -> T:
    """Does `work`, and votes, so that all processes go on, fall back or raise together."""
    result, error = attempt(work)
    timeout = group.store_timeout if entry.stored else group.timeout
    # Damage that one process has proved stands, whatever another could not reach.
    _, blame = group.share(name, None, error, (Damage, Mismatch, CheckpointError), timeout)
    if not blame:
        return cast(T, result)
    problem, causes = f"Cannot restore step {entry.save.step}", blame.text(group.size > 1)
    if blame.kind is Damage:
        raise Damage(causes)
    if blame.kind is Mismatch:
        raise _Refusal(f"{problem}: {error if isinstance(error, Mismatch) else causes}")
    raise CheckpointError(f"{problem}: {causes}") from error


def _read(tiers: Tiers, group: Group, entry: Entry, target: Target) -> Restored:
    save, process = entry.save, (group.index, group.size)
    if save.timeline == _history.FOREIGN:
        return _together(
            group, entry, "read", lambda: Assembly(tiers.contents(entry), target).read(process)
        )
    reader, summary = tiers.reader(entry), PrivateSummary([None] * save.processes, [])

    def summarise() -> None:
        """Process 0 reads every private bundle's description, so that the others need not."""
        nonlocal summary
        if group.index != 0:
            return
        if not entry.recoverable:
            raise Damage(f"no host has {', nor '.join(map(reader.contents, entry.lost[:3]))}")
        summary = _reading.summarise_private(reader)
        reply = Reply("the summary of the save", _base.encode_record(summary))
        tiers.peers.services["summary"] = lambda _: reply

    def read() -> tuple[Restored, list[Path]]:
        nonlocal summary
        if save.private and group.index != 0:
            summary = tiers.peers[0].client.fetch({"ask": "summary"}, PrivateSummary)
        assembly = Assembly(SaveContents(reader, summary, process), target, in_stages=True)
        return assembly.read(process), [] if target.matching.partial else assembly.left_out

    if entry.save.private or not entry.recoverable:
        _together(group, entry, "summary", summarise)
    restored, left_out = _together(group, entry, "read", read)
    if any(leaf.holders for leaf in reader.layout.leaves):
        ballots = [set(paths) for _, paths in group.vote("stages", left_out, list[Path])]
        if unused := sorted(set.intersection(*ballots), key=_layout.dotted):
            problem, *_ = _layout.unmatched([], unused, MatchOptions())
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
