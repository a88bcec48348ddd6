"""Votes that go through process 0 on the peer transport, for the last upload of a job.

By then barriers may be of no use: a process has left their scope, was interrupted between two of
them, or has shut down JAX's distributed runtime. Process 0 fetches each ballot and the others fetch
the result, so a process that is gone shows at once, as a refused connection.
"""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from muster.checkpointing import _base
from muster.checkpointing._base import Unreachable
from muster.checkpointing._local import Reply
from muster.checkpointing._protocol._group import Group
from muster.checkpointing._protocol._peers import Peers

_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.25


class RelayGroup(Group):
    def __init__(self, peers: Peers, timeout: float, store_timeout: float) -> None:
        super().__init__(timeout, store_timeout)
        self._peers, self._round = peers, 0
        self._posted = (0, b"")  # The last round's ballot, or on process 0 its result.
        self.on_request: Callable[[], None] = lambda: None  # Called when a peer starts a rescue.
        peers.services["vote"] = self._answer

    def _answer(self, request: dict[str, Any]) -> Reply:
        number, record = self._posted
        if number != request["round"]:
            self.check()
            self.on_request()
            record = _base.encode_record({})
        return Reply("a vote", record)

    def _fetch(self, process: int, timeout: float) -> Any:
        deadline, pause = time.monotonic() + timeout, _FIRST_PAUSE
        request = {"ask": "vote", "round": self._round}
        while "value" not in (record := self._peers[process].client.fetch(request, dict[str, Any])):
            self.check()
            if time.monotonic() > deadline:
                raise Unreachable(f"process {process} did not vote within {timeout:g} s")
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)
        return record["value"]

    def _post(self, value: Any) -> None:
        self._posted = self._round, _base.encode_record({"value": value})

    def _exchange(self, name: str, value: Any, timeout: float) -> list[Any]:
        self._round += 1
        try:
            if self.index != 0:
                self._post(value)
                return list(self._fetch(0, timeout))
            values = {0: value}
            _base.in_parallel(
                lambda process: values.update({process: self._fetch(process, timeout)}),
                range(1, self.size),
            )
            self._post([values[process] for process in range(self.size)])
            return list(_base.decode_record(self._posted[1], "a vote", dict[str, Any])["value"])
        except BaseException as error:
            self.abandon(error)
            raise

    def _vote(self, name: str, ballot: Any, timeout: float) -> list[tuple[int, Any]]:
        distinct: dict[bytes, tuple[int, Any]] = {}
        for process, cast in enumerate(self._exchange(name, ballot, timeout)):
            if cast is not None:
                distinct.setdefault(_base.dump_json(cast), (process, cast))
        return list(distinct.values())

    def part(self, timeout: float) -> None:
        """Holds process 0 until the others have the last result, or are gone."""
        self._round += 1
        if self.index != 0:
            return self._post(None)
        for process in range(1, self.size):
            with contextlib.suppress(Unreachable):
                self._fetch(process, timeout)
