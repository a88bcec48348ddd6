"""The checkpoints in some directories, read without a job."""

import dataclasses
import os
import pathlib
from collections.abc import Callable, Iterator, Sequence

from muster.checkpointing import (
    _audit,
    _catalog,
    _directory,
    _gathering,
    _layout,
    _leaves,
    _persistent,
)
from muster.checkpointing._audit import Finding
from muster.checkpointing._catalog import Entry, Listing
from muster.checkpointing._errors import CheckpointError, Damage
from muster.checkpointing._foreign import ForeignStep
from muster.checkpointing._local import LocalTier
from muster.checkpointing._options import PersistentCheckpointOptions
from muster.checkpointing._persistent import PersistentTier
from muster.checkpointing._reader import Reader
from muster.checkpointing._sources import OwnSlots, Source
from muster.checkpointing._targets import Saved, Want
from muster.checkpointing._timeline import FOREIGN


@dataclasses.dataclass
class Run:
    id: str
    hosts: list[LocalTier] = dataclasses.field(default_factory=list)
    store: PersistentTier | None = None
    listing: Listing | None = None

    def load(self) -> None:
        self.catalog = _catalog.join([host.scan() for host in self.hosts], self.listing)
        self.problems = [problem for host in self.hosts for problem in host.problems]
        self.problems += self.listing["damage"] if self.listing else []

    def status(self, entry: Entry) -> str:
        if not entry.committed:
            return "uncommitted"
        if not any(entry is live for live in self.catalog.live):
            return "abandoned"
        return "recoverable" if entry.recoverable else "incomplete"

    def spare_hosts(self, entry: Entry) -> int | None:
        """How many more hosts can be lost, whichever they are, without losing the local step."""
        if not entry.holders or not entry.local:
            return None
        return min(len(set(entry.holders[bundle])) for bundle in entry.save.bundles) - 1

    def local_bytes(self, entry: Entry) -> int:
        manifests = (slot.manifest for host in self.hosts for slot in host.slots)
        own = [manifest for manifest in manifests if manifest and manifest.save.id == entry.save.id]
        return sum(extent.size for manifest in own for extent in manifest.bundles.values())

    def stored_bytes(self, entry: Entry) -> int:
        return self.store.files.size(entry.stored) if self.store and entry.stored else 0

    def reader(self, entry: Entry) -> Reader:
        slots = [OwnSlots(host) for host in self.hosts]
        stored: list[Source] = (
            [self.store.source(entry.stored)] if self.store and entry.stored else []
        )

        def copies(bundle: int | None) -> list[Source]:
            return [*(slots[host] for host in sorted(entry.holders_of(bundle))), *stored]

        return Reader(entry.save, copies)

    def _foreign(self, entry: Entry) -> ForeignStep:
        assert self.store and entry.stored
        return ForeignStep(self.store.files, entry.stored, "state")

    def leaves(self, entry: Entry) -> dict[int, Saved]:
        """With process 0's host-local leaves."""
        if entry.save.timeline == FOREIGN:
            return self._foreign(entry).leaves
        return _gathering.saved_leaves(self.reader(entry), entry.save.shared)

    def verify(self, entry: Entry, progress: Callable[[int], object]) -> Iterator[Finding]:
        """Checks every copy."""
        save = entry.save
        if save.timeline == FOREIGN:
            yield from self._verify_foreign(entry, progress)
            return
        for host in self.hosts:
            for slot in host.slots:
                if slot.manifest and slot.manifest.save.id == save.id:
                    bundles = slot.manifest.bundles
                    yield from _audit.audit(OwnSlots(host), save.id, bundles, progress)
        if self.store and entry.stored:
            yield from _audit.audit(
                self.store.source(entry.stored), save.id, save.bundles, progress
            )

    def _verify_foreign(self, entry: Entry, progress: Callable[[int], object]) -> Iterator[Finding]:
        """There are no checksums, so this finds only what cannot be read."""
        try:
            step = self._foreign(entry)
        except Damage as error:
            yield Finding(0, str(error))
            return
        for number, (path, spec, *_) in step.leaves.items():
            if size := spec.nbytes(spec.shape):
                want = Want(number, _layout.whole(spec.shape), spec.dtype, _layout.allocate(size))
                try:
                    progress(step.fill([want]))
                except Damage as error:
                    yield Finding(0, str(error), _leaves.dotted(path))


def open_runs(directories: Sequence[str | os.PathLike[str]]) -> list[Run]:
    """Each directory is one host's local one, or a persistent one."""
    runs: dict[str, Run] = {}
    texts = (os.fspath(directory) for directory in directories)
    for text in dict.fromkeys(
        t if "://" in t else os.path.realpath(os.path.expanduser(t)) for t in texts
    ):
        path = pathlib.Path(text)
        if "://" not in text:
            if not path.is_dir():
                raise CheckpointError(f"{text} is not a directory.")
            for name in _directory.runs(path):
                runs.setdefault(name, Run(name)).hosts.append(
                    LocalTier(_directory.run_path(path, name))
                )
        store = PersistentTier(text, PersistentCheckpointOptions())
        record, steps = store.read_run(), store.steps(any_prefix=True)
        if record or steps:
            name, timeline = record or (text, _persistent.inherited_timeline(steps))
            run = runs.setdefault(name, Run(name))
            if run.store:
                raise CheckpointError(f"{run.store.root} and {text} hold the same run. Give one.")
            run.store, run.listing = store, _persistent.listing_of(steps, timeline)
    for run in runs.values():
        run.load()
    return list(runs.values())
