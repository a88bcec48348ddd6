"""What one process of an open manager has: its votes, its peers, its tiers and its threads."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

from muster.checkpointing._base import CheckpointManagerOptions, Worker
from muster.checkpointing._local import Lease, LocalTier, Reserves
from muster.checkpointing._model import FOREIGN, Entry, Hosts
from muster.checkpointing._persistent import ForeignStep, PersistentTier, StoredStep
from muster.checkpointing._protocol._peers import Peers
from muster.checkpointing._protocol._relay import RelayGroup
from muster.checkpointing._protocol._votes import Votes
from muster.checkpointing._pytree import Contents
from muster.checkpointing._reading import PrivateSummary, Reader, SaveContents, Source, with_parity


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    id: str
    index: int
    size: int
    run: str
    program: tuple[str, ...]  # As in `SaveInfo`.
    disk_sharers: list[int]  # The processes whose local directories are on this one's disk.
    options: CheckpointManagerOptions
    votes: Votes
    peers: Peers
    relay: RelayGroup
    early_votes: RelayGroup
    lease: Lease
    local: LocalTier
    reserves: Reserves
    parity_groups: list[Hosts]  # Empty without parity.
    parity_hosts: Hosts  # This process's group.
    persistent: PersistentTier | None
    saving: Worker
    uploading: Worker
    ids: Iterator[str]  # For saves and timelines. Every process draws the same, in the same order.
    cleanups: list[Callable[[], None]]

    @property
    def copies(self) -> int:
        return 1 if self.options.local.parity else self.options.local.copies

    def reader(self, entry: Entry) -> Reader:
        stored: list[Source] = []
        if self.persistent and entry.stored:
            stored.append(StoredStep(self.persistent.store, entry.stored))
        local = with_parity(entry, lambda b: self.peers.sources(entry.holders_of(b), b or 0))
        return Reader(entry.save, lambda bundle: local(bundle) + stored)

    def contents(self, entry: Entry) -> Contents:
        """A save's leaves, with no word on the other processes' own values."""
        if entry.save.timeline != FOREIGN:
            return SaveContents(self.reader(entry), PrivateSummary([], []), (self.index, self.size))
        assert self.persistent and entry.stored
        item = self.options.persistent.item_name
        return ForeignStep(self.persistent.store, entry.stored, entry.save, item)

    def abandon(self, error: BaseException | None) -> None:
        """Fails this manager's waits on every process."""
        self.relay.abandon(error)
        self.early_votes.abandon(error)
        self.votes.abandon(error)
        self.peers.hang_up()

    def close(self) -> None:
        """Safe to repeat, from any thread."""
        clean_up(self.cleanups)


def clean_up(cleanups: list[Callable[[], None]]) -> None:
    """Calls them all, last first, even if one raises."""
    with contextlib.ExitStack() as stack:
        for cleanup in cleanups:
            stack.callback(cleanup)
