"""How a directory's steps are laid out, so that the script which began it can read new ones."""

import contextlib
import posixpath
from collections.abc import Sequence

from muster.checkpointing import _formats, _history
from muster.checkpointing._base import Damage, Store
from muster.checkpointing._formats import METRICS_ITEM
from muster.checkpointing._store import _steps
from muster.checkpointing._store._steps import Step
from muster.runtime._internal import printable

_MOST_LISTED = 10


def _newest_first(steps: Sequence[Step]) -> list[Step]:
    return sorted((s for s in steps if s.save and not s.stray), key=lambda step: -step.number)


def _is_orbaxs(step: Step) -> bool:
    return bool(step.save and step.save.timeline == _history.FOREIGN)


def items_in(store: Store, steps: Sequence[Step]) -> list[str]:
    """The items that hold the newest step's state. Several are its top-level keys."""
    for step in _newest_first(steps):
        with contextlib.suppress(Damage):
            if not _is_orbaxs(step):
                return _formats.own_items_of(store, step.name)
            if names := _formats.state_items(_formats.items_of(store, step.name)):
                # An old step may be an item itself, and a step's header takes no hidden name.
                return names if all(name[:1] not in ("", ".") for name in names) else []
    return []


def digits_in(steps: Sequence[Step]) -> int:
    """To how many digits the steps' names are padded with zeros, or 0."""
    for step in _newest_first(steps):
        prefix, _ = _steps.split_name(name := posixpath.basename(step.name)) or ("", 0)
        if len(digits := name.removeprefix(prefix)) > len(str(step.number)):
            return len(digits)
    return 0


def describe_orbaxs(store: Store, steps: Sequence[Step], may_delete: bool) -> str | None:
    """What a user should know if Orbax has written some of the steps."""
    if not (theirs := list(filter(_is_orbaxs, _newest_first(steps)))):
        return None
    numbers = [str(step.number) for step in theirs[:_MOST_LISTED]][::-1]
    listed = ", ".join(["..."] * (len(theirs) > _MOST_LISTED) + numbers)
    state = items_in(store, theirs)
    others = (
        sorted(set(store.directories(theirs[0].name)) - {*state, METRICS_ITEM}) if state else []
    )
    text = f"{store.root} holds {len(theirs)} step(s) that Orbax wrote: {listed}."
    if state:
        text += f" Their state is in {', '.join(map(repr, state))}."
    if others:
        text += f" Muster neither restores nor saves {', '.join(map(repr, others))}."
    if may_delete:
        return printable(f"{text} Retention deletes them like any other.")
    return printable(f"{text} Retention keeps them all, unless you pass delete_orbax_steps=True.")
