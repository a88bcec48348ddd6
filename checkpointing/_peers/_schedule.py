"""Lets process 0 pick a step at which all processes act, at no cost while it picks none.

Each process counts the steps that its trainer reports. Process 0 offers all a count that lies
ahead, and the save is scheduled if none has reached it yet. A process that comes to an offered
count asks whether it holds. All of this goes along a tree of peers.
"""

import collections
import time
from typing import Any

import msgspec
from absl import logging

from muster.checkpointing import _base
from muster.checkpointing._base import Unreachable
from muster.checkpointing._history import UploadMark
from muster.checkpointing._peers import _tree
from muster.checkpointing._peers._peers import Peers
from muster.checkpointing._peers._transport import Reply

_REMEMBERED = 64
_OFFERS = 12  # Each lies twice as far ahead as the last.


class ScheduledSave(msgspec.Struct):
    upload: UploadMark
    stop: bool = False
    step: int | None = None  # On process 0, once the trainer has come to it.


class _Decision(msgspec.Struct):
    decided: bool
    scheduled: ScheduledSave | None


class StepSchedule:
    """It needs no lock. The trainer counts and then looks for an offer. The thread that takes an
    offer notes it and then looks at the count. So one of them always sees the other."""

    def __init__(self, peers: Peers, timeout: float) -> None:
        self._peers, self._timeout = peers, timeout
        self._index, self._size = peers.topology.index, peers.topology.size
        self.count, self._step = 0, -1
        self._offers: set[int] = set()
        self._last = 0  # On process 0, the last count that it offered.
        self._open: int | None = None
        self._held = collections.deque[tuple[int, ScheduledSave]](maxlen=_REMEMBERED)
        self._heard: tuple[int, _Decision | None] = 0, None  # The last decision that was decided.
        peers.services["offer"] = lambda request: _reply(count=self._offer(request["count"]))
        peers.services["decision"] = lambda request: _reply(self._decision(request["count"]))

    def arrive(self, step: int) -> ScheduledSave | None:
        """For the trainer's thread. Every process gets a scheduled save at the same step."""
        if step == self._step:
            return None
        self._step, self.count = step, self.count + 1
        if self.count not in self._offers:
            return None
        self._offers.discard(self.count)
        if scheduled := self._await_decision():
            scheduled.step = step
        return scheduled

    def _await_decision(self) -> ScheduledSave | None:
        deadline = time.monotonic() + self._timeout
        try:
            while time.monotonic() < deadline:
                if (decision := self._decision(self.count)).decided:
                    return decision.scheduled
                time.sleep(0.002)
        except Unreachable as error:  # If the others do save now, the vote on that save will tell.
            logging.warning("Cannot learn whether step %d is to be saved: %s", self._step, error)
        return None

    def _take(self, count: int) -> int:
        self._offers.add(count)
        return self.count

    def _decision(self, count: int) -> _Decision:
        if self._index == 0:
            decided = self._open != count
            return _Decision(decided, dict(self._held.copy()).get(count))
        known, decision = self._heard
        if known != count or not decision:
            parent = self._peers[_tree.parent_of(self._index)]
            decision = parent.client.fetch({"ask": "decision", "count": count}, _Decision)
            self._heard = (count, decision) if decision.decided else self._heard
        return decision

    def book(self, scheduled: ScheduledSave) -> None:
        """For one background thread of process 0. Raises `Unreachable` if it cannot."""
        furthest = 0
        for attempt in range(_OFFERS):
            count = self._last = max(self._last, self.count, furthest) + 2**attempt
            try:
                self._open = count
                if (furthest := self._offer(count)) < count:
                    return self._held.append((count, scheduled))
            finally:
                self._open = None
        raise Unreachable("the processes are too far apart to agree on a step")

    def _offer(self, count: int) -> int:
        """Returns the furthest count of this process and of all below it."""
        counts, request = [self._take(count)], {"ask": "offer", "count": count}

        def ask(process: int) -> None:
            counts.append(self._peers[process].client.fetch(request, dict[str, int])["count"])

        _base.in_parallel(ask, _tree.children_of(self._index, self._size))
        return max(counts)


def _reply(record: Any = None, **fields: Any) -> Reply:
    return Reply("the schedule", _base.encode_record(record or fields))
