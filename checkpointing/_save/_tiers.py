"""The three places that hold saves, and how to read a save from whichever has it."""

import dataclasses

from muster.checkpointing._formats import ForeignStep, StoredStep
from muster.checkpointing._history import FOREIGN, Entry, Timeline
from muster.checkpointing._local import LocalTier
from muster.checkpointing._peers import Peers
from muster.checkpointing._pytree import Contents
from muster.checkpointing._reading import PrivateSummary, Reader, SaveContents, Source, with_parity
from muster.checkpointing._store import PersistentTier


@dataclasses.dataclass(frozen=True)
class Tiers:
    local: LocalTier
    peers: Peers
    persistent: PersistentTier | None

    def reader(self, entry: Entry) -> Reader:
        stored: list[Source] = []
        if self.persistent and entry.stored:
            stored.append(StoredStep(self.persistent.store, entry.stored))
        local = with_parity(entry, lambda b: self.peers.sources(entry.holders_of(b), b or 0))
        return Reader(entry.save, lambda bundle: local(bundle) + stored)

    def contents(self, entry: Entry) -> Contents:
        """A save's leaves, with no word on the other processes' own values."""
        if entry.save.timeline != FOREIGN:
            process = self.peers.topology.index, self.peers.topology.size
            return SaveContents(self.reader(entry), PrivateSummary([], []), process)
        assert self.persistent and entry.stored
        item = self.persistent.options.item_name
        return ForeignStep(self.persistent.store, entry.stored, entry.save, item)

    def record(self, timeline: Timeline, is_new: bool) -> None:
        """Notes a timeline in the local directory, with the store that it belongs to."""
        self.local.record(timeline, self.persistent.store.root if self.persistent else None, is_new)
