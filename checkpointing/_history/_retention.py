"""Which steps the persistent tier keeps, and which it still lacks. Pure functions.

Orbax is imported only for a user who has passed one of its policies, and so has imported it.
"""

import contextlib
import dataclasses
import datetime
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from muster.checkpointing._base import PersistentCheckpointOptions
from muster.checkpointing._history._catalog import Entry
from muster.checkpointing._history._timeline import FOREIGN, SaveInfo


class _Candidate(NamedTuple):
    """A step, as Orbax's policies expect it."""

    step: int
    time: datetime.datetime
    metrics: Any

    @classmethod
    def of(cls, save: SaveInfo) -> "_Candidate":
        time = datetime.datetime.fromtimestamp(save.time, datetime.UTC)
        return cls(save.step, time, json.loads(save.metrics or "null"))


def _orbax() -> Any:
    from orbax.checkpoint import checkpoint_managers

    return checkpoint_managers


def _rules(policy: Any) -> list[Any]:
    """The policies of which any one may keep a step."""
    if policy is None:
        return []
    if isinstance(policy, _orbax().AnyPreservationPolicy):
        return [rule for member in policy.policies for rule in _rules(member)]
    if type(policy) is not _orbax().BestN:
        return [policy]

    def score(metrics: Any) -> Any:  # Among NaNs, `sorted` leaves the other scores out of order.
        found = policy.get_metric_fn(metrics)
        return (math.inf if policy.reverse else -math.inf) if found != found else found

    return [dataclasses.replace(policy, get_metric_fn=score)]


def _kept_by(rules: list[Any], saves: Sequence[SaveInfo]) -> set[int]:
    kept, context = set[int](), _orbax().PreservationContext()
    for rule in rules:
        # `BestN` keeps all steps without metrics, but the user never asked for a stand-in.
        ranks = isinstance(rule, _orbax().BestN)
        steps = [_Candidate.of(s) for s in saves if s.metrics or not (ranks and s.stand_in)]
        verdict = rule.should_preserve(steps, context=context)
        kept |= {step.step for step, stays in zip(steps, verdict, strict=True) if stays}
    return kept


def retained(saves: Sequence[SaveInfo], options: PersistentCheckpointOptions) -> list[int]:
    """The steps that retention keeps, of saves in order. It raises what the user's policy raises.

    The newest step stays under any policy, since the run would otherwise lose its progress. So do
    the steps that Orbax wrote, which it may have kept by rules that these options do not know, and
    the last two fallbacks.
    """
    steps, period = [save.step for save in saves], options.keep_period
    asked = [save for save in saves if save.fallback != "interim"]
    if options.preservation_policy is not None:
        kept = _kept_by(_rules(options.preservation_policy), asked)
    else:
        kept = {save.step for save in asked[-(options.max_to_keep or len(asked)) :]}
    fallbacks = [save.step for save in saves if save.fallback in ("stored", "interim")]
    kept |= {*steps[-1:], *fallbacks[-2:]}
    if not options.delete_orbax_steps:
        kept |= {save.step for save in saves if save.timeline == FOREIGN}
    return [step for step in steps if step in kept or (period and step % period == 0)]


def foreseen(saves: Sequence[SaveInfo], options: PersistentCheckpointOptions) -> list[int]:
    """Like `retained`, but alike on every process: all steps, if the policy may read a clock."""
    if all(map(_is_steady, _rules(options.preservation_policy))):
        with contextlib.suppress(Exception):  # The upload reports it, and deletes nothing.
            return retained(saves, options)
    return [save.step for save in saves]


def _is_steady(rule: Any) -> bool:
    return _is_orbaxs(rule) and not isinstance(rule, _orbax().LatestDuration)


def _is_orbaxs(rule: Any) -> bool:
    return type(rule).__module__ == str(_orbax().BestN.__module__)


def is_milestone(
    save: SaveInfo, earlier: Sequence[SaveInfo], options: PersistentCheckpointOptions
) -> bool:
    """Whether retention would keep a save for its number or its metrics, not just for being new."""

    def singles_out(rule: Any) -> bool:
        if isinstance(rule, _orbax().BestN) or not _is_orbaxs(rule):
            return save.metrics is not None
        return isinstance(rule, _orbax().CustomSteps) or getattr(rule, "exact_interval", False)

    if rules := list(filter(singles_out, _rules(options.preservation_policy))):
        with contextlib.suppress(Exception):
            return save.step in _kept_by(rules, [*earlier, save])
        return True
    return bool(options.keep_period and save.step % options.keep_period == 0)


def ranking(options: PersistentCheckpointOptions) -> Any:
    """The policy's first `BestN`, or None."""
    rules = _rules(options.preservation_policy)
    return next((rule for rule in rules if isinstance(rule, _orbax().BestN)), None)


def best(saves: Sequence[SaveInfo], rule: Any) -> int | None:
    """The step that a `BestN` would be the last to drop."""
    steps = [_Candidate.of(save) for save in saves if save.metrics is not None]
    steps.sort(key=lambda step: rule.get_metric_fn(step.metrics), reverse=rule.reverse)
    return steps[-1].step if steps else None


def cut_short(entries: Sequence[Entry], options: PersistentCheckpointOptions) -> list[Entry]:
    """Among recoverable saves, oldest first, those whose upload a crash has prevented."""
    stored = {entry.save.step: entry.save for entry in entries if entry.stored}
    latest = {entry.save.step: entry for entry in entries}  # Of two saves of a step, the later.

    def is_missed(entry: Entry) -> bool:
        step = entry.save.step
        if entry.upload == "keep":  # The mark stays after retention has deleted the step.
            saves = stored | {step: entry.save}
            return step in foreseen([saves[number] for number in sorted(saves)], options)
        return bool(entry.upload) and step > max(stored, default=-1)

    return [entry for entry in latest.values() if not entry.stored and is_missed(entry)]
