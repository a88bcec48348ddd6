"""The processes that read a checkpoint together: those that the target spans, or this one alone."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from muster.barrier import _internal as _barrier
from muster.checkpointing import _pytree
from muster.checkpointing._base import CheckpointError, PersistentCheckpointOptions, Restored
from muster.checkpointing._layout import MatchOptions, Mismatch
from muster.checkpointing._offline._archive import Gone
from muster.checkpointing._offline._finder import Found
from muster.checkpointing._peers import Group, attempt
from muster.runtime import _internal as _runtime
from muster.runtime._internal import printable

_NAME = "muster.checkpointing.load"
_TIMEOUT = PersistentCheckpointOptions().timeout
_KINDS = Gone, ValueError, CheckpointError

T = TypeVar("T")


class Readers:
    def __init__(self, target: Any, matching: MatchOptions, donate: bool = False) -> None:
        matching = dataclasses.replace(matching, partial=matching.partial and target is not None)
        self._target = _pytree.Target(target, matching, donate)
        coordinator, self._index = _runtime.coordinator(), _runtime.process_index()
        self._process = self._index, coordinator.size if coordinator else 1
        self._members = _linked(self._index, _pytree.spans_of(target))
        self._group = Group(_TIMEOUT, _TIMEOUT, _barrier.current_scope.get(), None, self._members)

    def _share(self, value: Any, error: Exception | None) -> Any:
        """Raises the error of any member, or returns the first member's value."""
        value, blame = self._group.share(_NAME, value, error, _KINDS)
        if blame and (not error or (blame.kind is Gone and not isinstance(error, Gone))):
            process, text = blame.causes[0]
            raise blame.kind(f"On process {process}: {text}") from error
        if error:
            raise error
        return value

    def lead(self, produce: Callable[[], T], kind: Any) -> T:
        """The first member calls `produce`, and all get its result or its error."""
        value, error = attempt(produce) if self._group.leads else (None, None)
        result: T = msgspec.convert(self._share(value, error), kind)
        return result

    def read(self, found: Found) -> Restored:
        """Raises `Gone` if a live job has deleted the checkpoint meanwhile."""
        restored, error = attempt(lambda: self._read(found))
        self._share(None, error)
        assert restored
        return restored

    def _read(self, found: Found) -> Restored:
        where = printable(found.store.url(found.name or found.files[0]))
        restored, error = attempt(
            lambda: _pytree.Assembly(found.open(self._process), self._target).read(self._process)
        )
        # Also after a success: in Orbax's older layouts, a deleted chunk reads as zeros.
        if found.is_gone():
            raise Gone(f"A live job deleted {where} while it was being read.")
        if isinstance(error, Mismatch | CheckpointError):
            kind = ValueError if isinstance(error, Mismatch) else CheckpointError
            raise kind(f"Cannot load {where}: {error}") from error.__cause__
        if error:
            raise error
        assert restored
        if _linked(self._index, _pytree.spans_of(restored.state)) != self._members:
            raise ValueError(  # The others might have read another step.
                f"Cannot load {where}: its saved shardings span processes that the target's do "
                "not. Give each array of the target a sharding, or pass NumPy arrays."
            )
        return restored


def _linked(process: int, spans: set[tuple[int, ...]]) -> list[int]:
    """A process and those that share an array with it, or with one of those, and so on.

    A pipeline's other stages are left out, since their processes may not pass this one's.
    """
    members = {process}
    while new := {p for span in spans if not members.isdisjoint(span) for p in span} - members:
        members |= new
    return sorted(members)
