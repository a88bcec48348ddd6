"""Rounds over the peer transport, in which no process talks to more than a few others.

The processes form a tree with process 0 at its root. In a round, each joins its own value with
those of its children, sends that to its parent, and hands the parent's answer on. A parent also
asks the children that are late, so one that has left or died shows at once.
"""

import collections
import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

from muster.checkpointing import _base
from muster.checkpointing._base import Silent, Unreachable
from muster.checkpointing._peers._transport import LARGEST_MESSAGE, Client, Reply

FAN_OUT = 16
_POLL = 0.25  # Seconds for which a request is held, and between two questions to a late child.
_DELIVERY = 5.0  # Seconds that a process waits for its children to take the answer.

Cast = list[Any]  # Pairs of a process and its value.


def parent_of(process: int) -> int:
    return (process - 1) // FAN_OUT


def children_of(process: int, size: int) -> range:
    return range(FAN_OUT * process + 1, min(FAN_OUT * (process + 1) + 1, size))


class Tree:
    """One thread of each process does the rounds. `answer` serves the requests that name it."""

    def __init__(
        self,
        name: str,
        place: tuple[int, int],
        client: Callable[[int], Client],
        check: Callable[[], None],
    ) -> None:
        """`place` is this one's index, and their number. `check` raises once it has given up."""
        self.name, (self._index, size), self._client, self._check = name, place, client, check
        self._children, self._round = children_of(self._index, size), 0
        self._changed = threading.Condition()
        self._received: dict[int, dict[int, Cast]] = collections.defaultdict(dict)  # By round.
        self._joined: tuple[int, Cast] = 0, []
        self._answer: tuple[int, bytes] = 0, b""
        self._served: set[tuple[int, int]] = set()  # Rounds and children.
        self.on_request: Callable[[], None] = lambda: None  # A peer is a round ahead.
        self._asked = 0  # The latest round that a peer has asked about.

    @property
    def is_behind(self) -> bool:
        return self._asked > self._round

    def round(self, own: Cast, join: Callable[[Cast], Cast], share: bool, timeout: float) -> Cast:
        """Returns all the values, joined. Unless they are to `share` it, only process 0 gets any.

        Raises:
            Unreachable: A process has left, has died or is late. Others may have got the answer.
        """
        self._round += 1
        number, deadline = self._round, time.monotonic() + timeout
        cast = join(own + self._gather(deadline, timeout))
        self._joined = number, cast
        result = self._report(cast, deadline, timeout) if self._index else cast
        if self._children:
            with self._changed:
                self._received.pop(number, None)
                self._answer = number, _base.encode_record({"value": result if share else []})
                self._served = set()
                self._changed.notify_all()
                # This process may be about to close, and to cut the answer off.
                everyone = {(number, child) for child in self._children}
                self._changed.wait_for(lambda: self._served >= everyone, _DELIVERY)
        return result

    def _gather(self, deadline: float, timeout: float) -> Cast:
        received = self._received[self._round] if self._children else {}
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: len(received) == len(self._children), _POLL):
                    return [pair for child in self._children for pair in received[child]]
            for child in self._children:
                if child not in received:
                    record = self._ask(child, {}, deadline, timeout)
                    received.update({child: record["value"]} if "value" in record else {})

    def _report(self, cast: Cast, deadline: float, timeout: float) -> Cast:
        # What is too large for a request waits for the parent's question.
        fits = len(_base.dump_json(cast)) < LARGEST_MESSAGE // 2
        fields = {"child": self._index} | ({"value": cast} if fits else {})
        while "value" not in (
            record := self._ask(parent_of(self._index), fields, deadline, timeout)
        ):
            pass
        return list(record["value"])

    def _ask(
        self, process: int, fields: dict[str, Any], deadline: float, timeout: float
    ) -> dict[str, Any]:
        self._check()
        # A process that waits for a late one gives up first, and so can say who that is.
        if time.monotonic() > deadline + ("child" in fields) * timeout / 4:
            raise Unreachable(f"process {process} did not vote within {timeout:g} s")
        request = {"ask": self.name, "round": self._round} | fields
        with contextlib.suppress(Silent):  # It may only be paused.
            return self._client(process).fetch(request, dict[str, Any])
        return {}

    def answer(self, request: dict[str, Any]) -> Reply:
        number, child = request["round"], request.get("child")
        if number > self._round:
            self._check()
            self._asked = number
            self.on_request()
        if child is None and self._joined[0] == number:
            return Reply("a vote", _base.encode_record({"value": self._joined[1]}))
        if child is not None and child in self._children:
            with self._changed:
                if "value" in request and number > self._answer[0]:
                    self._received[number][child] = request["value"]
                    self._changed.notify_all()
                if self._changed.wait_for(lambda: self._answer[0] == number, _POLL):
                    return Reply("a vote", self._answer[1], done=lambda: self._note(number, child))
        self._check()
        return Reply("a vote", _base.encode_record({}))

    def _note(self, number: int, child: int) -> None:
        with self._changed:
            self._served.add((number, child))
            self._changed.notify_all()


def distinct(cast: Cast) -> Cast:
    """Each value once, with the first process that has it."""
    found: dict[bytes, Any] = {}
    for pair in sorted(cast, key=lambda pair: pair[0]):
        found.setdefault(_base.dump_json(pair[1]), pair)
    return list(found.values())
