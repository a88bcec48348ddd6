"""What to do about a bad step: replay it, skip its batch, go further back, or stop.

Pure functions. Every process holds the same journal, and a decision is stored before it is acted
on. See "The loop" in docs/architecture.md.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from muster.checkpointing._internal import FALLBACK_STEPS
from muster.runtime._internal import spans

# Skipping does not help once the skips outnumber the good steps between them by this many. As many
# replays in a row, with no new step between them, do not help either.
TRIES = 8


class Diverged(RuntimeError):
    """The loop has given up. It is raised on every process, and `muster run` does not restart."""


class Journal(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that a run's loop has decided."""

    serial: int = 0  # How many decisions there have been.
    skips: tuple[tuple[int, int], ...] = ()  # The first and last batch of each stretch, in order.
    unreadable: tuple[int, ...] = ()  # The skipped batches on which the loader itself has failed.
    judged: int = 0  # The last attempt whose death has led to a skip.
    # A checkpoint after step `base` is void if it was saved before the decision `rollback`.
    rollback: int = 0
    base: int = -1
    suspect: int | None = None  # The batch that has been bad once.
    furthest: int = -1  # The latest bad step, and the replays since that has changed.
    replays: int = 0
    debt: int = 0  # The skips since step `began`, less the good steps since then.
    began: int = 0
    went_back_from: int | None = None
    tried: tuple[str, ...] = ()  # The last decisions, in words.

    @property
    def skipped(self) -> tuple[int, ...]:
        return tuple(batch for first, last in self.skips for batch in range(first, last + 1))

    def batch_of(self, step: int) -> int:
        batch = step
        for first, last in self.skips:
            if first > batch:
                break
            batch += last + 1 - first
        return batch

    def voids(self, step: int, saved_under: "Journal") -> bool:
        return step > self.base and saved_under.serial < self.rollback

    def with_skips(self, batches: Iterable[int]) -> "Journal":
        kept = set(batches)
        unreadable = tuple(batch for batch in self.unreadable if batch in kept)
        return replace(self, skips=tuple(spans(kept)), unreadable=unreadable)


class Trouble(NamedTuple):
    """Some step from `first` to `last` is bad."""

    first: int
    last: int
    cause: str


class Decision(NamedTuple):
    kind: Literal["replay", "skip", "go back", "stop"]
    journal: Journal  # Its `base` is the step to go on from. -1 is the first state.
    text: str


def decide(journal: Journal, trouble: Trouble, on_hand: Sequence[int], max_skips: int) -> Decision:
    """`on_hand` are the steps that can be restored, in order."""
    first, step, cause = trouble
    earlier = [number for number in on_hand if number < first]
    batch, where = journal.batch_of(step), f"Step {step}"
    if not earlier:
        return _stop(journal, f"{where} is bad: {cause}. No step from before that is at hand.")
    is_again = first == step and batch == journal.suspect
    debt = max(0, journal.debt - max(0, step - journal.furthest))
    journal = replace(
        journal,
        base=earlier[-1],
        suspect=batch if first == step and not is_again else None,
        furthest=max(step, journal.furthest),
        replays=0 if is_again or step > journal.furthest else journal.replays + 1,
        debt=debt,
        began=journal.began if debt else first,
    )
    where = where if first == step else f"One of the steps {first} to {step}"
    text = f"{where} is bad{' again' * is_again}: {cause}."
    if journal.replays >= TRIES or (is_again and debt >= TRIES):
        return _go_back(journal, step, text, earlier, max_skips)
    if not is_again:
        return _rolling_back("replay", journal, f"{text} Replaying from {_name(journal.base)}.")
    if len(journal.skipped) >= max_skips:
        return _stop(journal, f"{text} Skipping batch {batch} would exceed max_skips={max_skips}.")
    journal = replace(journal.with_skips([*journal.skipped, batch]), debt=debt + 1)
    return _rolling_back("skip", journal, f"{text} Skipping batch {batch}.")


def _go_back(
    journal: Journal, step: int, text: str, earlier: Sequence[int], max_skips: int
) -> Decision:
    began, last = journal.began, journal.batch_of(step)

    def skips_from(base: int) -> set[int]:
        return {*journal.skipped, *range(journal.batch_of(base) + 1, last + 1)}

    bases = [n for n in earlier if max(0, step - max_skips) <= n < began - 1]
    bases = [n for n in bases if len(skips_from(n)) <= max_skips]
    has_failed = journal.went_back_from is not None and (
        began <= journal.went_back_from + FALLBACK_STEPS
    )
    if has_failed or not bases:
        # The batches since the last good step were not at fault, so a mended script gets them.
        good = journal.batch_of(step - 1) if step else -1
        journal = journal.with_skips(batch for batch in journal.skipped if batch <= good)
        why = f"no earlier step is within max_skips={max_skips}" if earlier[0] >= 0 else ""
        why = "going back has not helped either" if has_failed else why or "there is no step before"
        return _stop(journal, f"{text} Skipping does not help, and {why}.")
    base = max((n for n in bases if n <= began - FALLBACK_STEPS), default=bases[0])
    text += (
        f" Skipping one at a time does not help. Going back to step {base}, and skipping the "
        f"batches {journal.batch_of(base) + 1} to {last}."
    )
    journal = journal.with_skips(skips_from(base))
    journal = replace(
        journal, base=base, suspect=None, furthest=base, replays=0, debt=0, went_back_from=step
    )
    return _rolling_back("go back", journal, text)


def skip_poison(
    journal: Journal, step: int, is_unreadable: bool, attempt: int, max_skips: int
) -> Decision:
    """For the batch of a step that has not been saved, so that no checkpoint becomes void."""
    batch, journal = journal.batch_of(step), replace(journal, judged=attempt)
    text = (
        f"The job has failed twice {'in loading' if is_unreadable else 'on'} batch {batch}, at "
        f"step {step}, where another batch works."
    )
    if len(journal.skipped) >= max_skips:
        return _stop(journal, f"{text} Skipping it would exceed max_skips={max_skips}.")
    journal = replace(journal, unreadable=journal.unreadable + (batch,) * is_unreadable)
    return _decided("skip", journal.with_skips([*journal.skipped, batch]), f"{text} Skipping it.")


def _name(step: int) -> str:
    return "the first state" if step < 0 else f"step {step}"


def _rolling_back(
    kind: Literal["replay", "skip", "go back"], journal: Journal, text: str
) -> Decision:
    return _decided(kind, replace(journal, rollback=journal.serial + 1), text)


def _stop(journal: Journal, text: str) -> Decision:
    lines = "".join(f"\n  {line}" for line in journal.tried)
    text += f" The last things tried were:{lines}" if lines else ""
    return Decision("stop", replace(journal, serial=journal.serial + 1, suspect=None), text)


def _decided(kind: Literal["replay", "skip", "go back"], journal: Journal, text: str) -> Decision:
    # Of a run of replays and skips the last few will do, but going back must not be forgotten.
    far = [line for line in journal.tried[:-3] if "Going back" in line][-1:]
    tried = (*far, *journal.tried[-3:], text)
    return Decision(kind, replace(journal, serial=journal.serial + 1, tried=tried), text)
