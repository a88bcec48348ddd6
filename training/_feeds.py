"""The user's data, as batches by index."""

import copy
from collections.abc import Callable, Collection
from typing import Any

from muster.checkpointing import Restored

Stride = tuple[str, int]  # The key of an iterator's state that counts, and its rise in one batch.


class Feed:
    """Of a function, which needs no position."""

    stride: Stride | None = None
    goes_back = True  # Whether `get` takes an earlier index.

    def __init__(self, function: Callable[[int], Any]) -> None:
        self._function = function

    def get(self, index: int, unreadable: Collection[int]) -> Any:
        """An iterator gets past the batches before `index`, without reading the `unreadable`."""
        return self._function(index)

    def position(self) -> Any:
        """What a checkpoint needs, to go on after the last batch."""
        return None

    def bookmark(self) -> Callable[[], None]:
        """Returns what comes back to here."""
        return lambda: None

    def resume(self, restored: Restored, index: int) -> None:
        """`index` is the batch after those of the restored step."""


class IteratorFeed(Feed):
    goes_back = False

    def __init__(self, iterator: Any) -> None:
        self._iterator, self._next = iterator, 0
        self._seen = 0, copy.deepcopy(iterator.get_state())

    def get(self, index: int, unreadable: Collection[int]) -> Any:
        while self._next < index:
            self._pass(self._next in unreadable)
            self._next += 1
        batch = self._take()
        self._next += 1
        return batch

    def _take(self) -> Any:
        try:
            return next(self._iterator)
        except StopIteration:
            raise ValueError(
                f"The data has run out after {self._next} batches. Repeat it, or lower steps. "
                "Each skipped batch takes one more."
            ) from None

    def _pass(self, is_unreadable: bool) -> None:
        if not is_unreadable:
            self._take()
            return
        before = self.position()
        if self.stride:
            key, rise = self.stride
            after = before + rise if type(before) is int else {**before, key: before[key] + rise}
            self._iterator.set_state(after)
            return
        try:
            self._take()
        except Exception as error:
            if repr(self._iterator.get_state()) == repr(before):
                error.add_note(f"The iterator cannot get past batch {self._next}.")
                raise

    def position(self) -> Any:
        (index, before), state = self._seen, copy.deepcopy(self._iterator.get_state())
        if self._next > index:
            self.stride = _stride(before, state, self._next - index)
        self._seen = self._next, state
        return state

    def bookmark(self) -> Callable[[], None]:
        index, state = self._next, self.position()
        return lambda: self._seek(index, state)

    def _seek(self, index: int, state: Any) -> None:
        self._iterator.set_state(copy.deepcopy(state))
        self._next, self._seen = index, (index, state)

    def resume(self, restored: Restored, index: int) -> None:
        states = list(restored.process_states.values())
        if any(state is None for state in states):
            raise ValueError(
                f"Step {restored.step} was saved without an iterator's position. Give the data as "
                "a function of the batch's index, as the job did that saved it."
            )
        # Only this state of grain's `ElasticIterator` holds for any number of processes.
        if all(isinstance(s, dict) and [*s] == ["global_next_index"] for s in states):
            return self._seek(index, states[0])
        try:
            state = restored.process_state
        except ValueError:
            raise ValueError(
                f"Step {restored.step} has the positions of the iterators of {len(states)} "
                "processes, and no other number can go on from those without repeating or dropping "
                f"examples. Run on {len(states)} again. To resize, give the data as a function of "
                "the batch's index, or as grain's ElasticIterator over a MapDataset."
            ) from None
        self._seek(index, state)


def _stride(before: Any, after: Any, batches: int) -> Stride | None:
    """None unless the state is a counter, alone or among settings that stay as they are."""
    old, new = ({"": state} if type(state) is int else state for state in (before, after))
    if not (type(old) is type(new) is dict and {*map(type, new.values())} <= {int, str}):
        return None
    changed = [key for key in new if new[key] != old.get(key)]
    if len(changed) != 1 or not type(old.get(key := changed[0])) is type(new[key]) is int:
        return None
    rise, rest = divmod(new[key] - old[key], batches)
    return (key, rise) if rise > 0 and not rest and isinstance(key, str) else None


def feed_of(data: Any) -> Feed:
    if hasattr(data, "get_state") and hasattr(data, "set_state") and hasattr(data, "__next__"):
        return IteratorFeed(data)
    if callable(data):
        return Feed(data)
    raise TypeError(
        "data must be a function of the batch's index, or an iterator with get_state and "
        f"set_state, but is a {type(data).__name__}. Pass data.__getitem__ for a sequence, and "
        "iter(data) for one of grain's IterDatasets."
    )
