"""Votes that use only the peer transport, for the last upload of a job.

By then barriers may be of no use: a process has left their scope, was interrupted between two of
them, or has shut down JAX's distributed runtime.
"""

from collections.abc import Callable
from typing import Any

from muster.checkpointing._protocol import _tree
from muster.checkpointing._protocol._group import Group
from muster.checkpointing._protocol._peers import Peers
from muster.checkpointing._protocol._tree import Cast


class RelayGroup(Group):
    def __init__(self, peers: Peers, name: str, timeout: float, store_timeout: float) -> None:
        super().__init__(timeout, store_timeout)
        self._tree = peers.tree(name, self.check)
        self.on_request: Callable[[], None] = lambda: None  # Called when a peer starts a rescue.
        self._tree.on_request = lambda: self.on_request()

    @property
    def is_awaited(self) -> bool:
        """Whether a peer has begun a vote that this process has not."""
        return self._tree.is_behind

    def _round(self, own: Cast, join: Callable[[Cast], Cast], share: bool, timeout: float) -> Cast:
        try:
            return self._tree.round(own, join, share, timeout)
        except BaseException as error:
            self.abandon(error)
            raise

    def _collect(self, name: str, value: Any, timeout: float) -> list[Any]:
        values = dict(self._round([(self.index, value)], list, False, timeout))
        return [values[process] for process in sorted(values)]

    def _vote(self, name: str, ballot: Any, timeout: float) -> list[tuple[int, Any]]:
        own = [] if ballot is None else [(self.index, ballot)]
        return self._round(own, _tree.distinct, True, timeout)
