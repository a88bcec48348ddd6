"""The groups in which one manager votes, and when a process must stop taking part in them."""

import functools
import itertools
from collections.abc import Callable
from typing import TypeVar

from muster import barrier
from muster.barrier import _internal as _barrier
from muster.checkpointing._base import CheckpointError, CheckpointManagerOptions
from muster.checkpointing._peers._group import Group, MissedVoteError
from muster.checkpointing._peers._peers import Peers

T = TypeVar("T")


def opening_group(options: CheckpointManagerOptions, has_persistent: bool) -> Group:
    """For the votes of a new manager, until its processes have found each other."""
    number = barrier.unique_name("muster.checkpointing").rpartition("-")[2]
    scope = *_barrier.current_scope.get(), f"muster.checkpointing {number}"
    store_timeout = options.timeout + has_persistent * options.persistent.timeout
    return Group(options.timeout, store_timeout, scope)


class Votes:
    """Each thread that votes has a group of its own, so that none waits behind another."""

    def __init__(self, opening: Group, peers: Peers, job: str) -> None:
        assert opening.scope
        *outer, name = opening.scope
        group = functools.partial(Group, opening.timeout, opening.store_timeout)
        self.saves = group(opening.scope, functools.partial(peers.tree, "vote"))
        # An upload can end after a process has left the saves.
        self.uploads = group((*outer, f"{name} uploads"), functools.partial(peers.tree, "uploads"))
        self.early_upload = group(None, functools.partial(peers.tree, "early"))
        self.last_upload = group(None, functools.partial(peers.tree, "last"))
        self.job, self._numbers, self._peers = job, itertools.count(), peers

    def next_id(self) -> str:
        """For a save or a timeline. Every process draws the same, in the same order."""
        return f"{self.job}-{next(self._numbers)}"

    def stop_unless_shared(self, error: BaseException) -> None:
        """Gives up voting after an error, unless every process is known to have got it too.

        After any other error, this process may be a vote behind the rest or hold another history.
        """
        if self.saves.size == 1 or isinstance(error, CheckpointError | barrier.BarrierTimeout):
            return
        self.saves.abandon(error)
        # The others may start an upload that this process would never join.
        if isinstance(error, MissedVoteError) or not isinstance(error, barrier.BarrierError):
            self.uploads.abandon(error)

    def guarded(self, work: Callable[[], T]) -> T:
        """Does work that votes, and applies `stop_unless_shared` to its error."""
        try:
            return work()
        except BaseException as error:
            self.stop_unless_shared(error)
            raise

    def abandon(self, error: BaseException | None) -> None:
        """Fails this manager's waits on every process."""
        for group in self.last_upload, self.early_upload, self.saves, self.uploads:
            group.abandon(error)
        self._peers.hang_up()
