"""The checkpoints in some directories, read without a job."""

import contextlib
import dataclasses
import os
import pathlib
from collections.abc import Callable, Iterator, Sequence

from muster.checkpointing import _local, _model, _persistent, _reading
from muster.checkpointing._base import CheckpointError, Damage, PersistentCheckpointOptions
from muster.checkpointing._local import LocalTier, PinnedSlots, Slot
from muster.checkpointing._model import FOREIGN, Entry, Listing, SavedLeaf, TargetShard
from muster.checkpointing._persistent import ForeignStep, PersistentTier, Step
from muster.checkpointing._reading import Finding, Reader, Source

_SCANS = 4  # Of a directory that seems damaged, since a live job may have been changing it.


class Gone(CheckpointError):
    """A live job has dropped a save since it was listed."""


@dataclasses.dataclass
class Run:
    id: str
    hosts: list[LocalTier] = dataclasses.field(default_factory=list)
    persistent: PersistentTier | None = None

    def load(self) -> None:
        """Reads the directories afresh."""
        listing, displaced, self.strangers = (
            _list(self.persistent) if self.persistent else (None, [], set())
        )
        self.problems = list(listing.damage) if listing else []
        inventories = []
        for host in self.hosts:
            inventory, lasting = host.scan(), list(host.problems)
            for _ in range(_SCANS - 1):
                if lasting:
                    inventory = host.scan()
                    lasting = [problem for problem in lasting if problem in host.problems]
            inventories.append(inventory)
            self.problems += lasting
        self.catalog = _model.join_catalog(inventories, listing)
        known = {entry.save.id: entry for entry in self.catalog.known}
        for step in displaced:
            assert step.save
            entry = known.setdefault(step.save.id, Entry(step.save, committed=True))
            entry.stored = entry.stored or step.name
        self.catalog.known = list(known.values())

    @property
    def abandoned(self) -> list[Entry]:
        """The committed saves that no longer count, oldest first."""
        entries = [entry for entry in self.catalog.known if self.status(entry) == "abandoned"]
        timeline = self.catalog.timeline
        return sorted(entries, key=lambda entry: timeline.order(entry.save)) if timeline else []

    def status(self, entry: Entry) -> str:
        if not entry.committed:
            return "uncommitted"
        if entry.save.id in self.strangers and entry not in self.catalog.live:
            return "not of this run"
        if entry not in self.catalog.live or (entry.stored or "").startswith(
            f"{_persistent.ASIDE}/"
        ):
            return "abandoned"
        return "recoverable" if entry.recoverable else "incomplete"

    def spare_hosts(self, entry: Entry) -> int | None:
        """How many more hosts can be lost, whichever they are, without losing the local step."""
        if not entry.holders or not entry.whole_locally:
            return None
        return min(len(set(entry.holders[bundle])) for bundle in entry.save.bundles) - 1

    def local_bytes(self, entry: Entry) -> int:
        own = [slot.manifest for host in self.hosts for slot in host.holding(entry.save.id)]
        return sum(extent.size for m in own if m for extent in m.bundles.values())

    def stored_bytes(self, entry: Entry) -> int:
        return self.persistent.store.size(entry.stored) if self.persistent and entry.stored else 0

    def check_still_there(self, entry: Entry) -> None:
        """Raises `Gone` if a copy has made way for a later save, and so is not damaged."""
        save, gone = entry.save, False
        for slot in (slot for host in self.hosts for slot in host.holding(save.id)):
            now = Slot(slot.stem)
            now.load()
            gone |= not now.manifest or now.manifest.save.id != save.id
        if self.persistent and entry.stored:
            gone |= (
                _persistent.inspect_step(self.persistent.store, entry.stored, save.step).save
                != save
            )
        if gone:
            raise Gone(f"A live job dropped step {save.step} while it was being read.")

    @contextlib.contextmanager
    def reading(self, entry: Entry) -> Iterator[Reader]:
        stored: list[Source] = (
            [self.persistent.source(entry.stored)] if self.persistent and entry.stored else []
        )
        with contextlib.ExitStack() as stack:
            slots = [PinnedSlots(host, entry.save.id, stack) for host in self.hosts]
            self.check_still_there(entry)  # Or the locks came too late.

            def sources(bundle: int | None) -> list[Source]:
                return [*(slots[host] for host in sorted(entry.holders_of(bundle))), *stored]

            try:
                yield Reader(entry.save, sources)
            except Damage:
                self.check_still_there(entry)
                raise

    def _foreign(self, entry: Entry) -> ForeignStep:
        assert self.persistent and entry.stored
        return ForeignStep(self.persistent.store, entry.stored, "state")

    def leaves(self, entry: Entry) -> dict[int, SavedLeaf]:
        """With process 0's host-local leaves."""
        if entry.save.timeline == FOREIGN:
            return self._foreign(entry).leaves
        with self.reading(entry) as reader:
            return _reading.saved_leaves(reader, entry.save.shared)

    def verify(self, entry: Entry, progress: Callable[[int], object]) -> list[Finding]:
        """Checks every copy. Raises `Gone` in place of findings that a live job has caused."""
        foreign = entry.save.timeline == FOREIGN
        if findings := list((self._verify_foreign if foreign else self._verify)(entry, progress)):
            self.check_still_there(entry)
        return findings

    def _verify(self, entry: Entry, progress: Callable[[int], object]) -> Iterator[Finding]:
        save = entry.save
        for host in self.hosts:
            for slot in host.holding(save.id):
                assert slot.manifest
                with contextlib.ExitStack() as stack:
                    source = PinnedSlots(host, save.id, stack)
                    yield from _reading.audit(source, save.id, slot.manifest.bundles, progress)
        if self.persistent and entry.stored:
            yield from _reading.audit(
                self.persistent.source(entry.stored), save.id, save.bundles, progress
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
                target = TargetShard(
                    number, _model.whole_box(spec.shape), spec.dtype, _model.allocate(size)
                )
                try:
                    progress(step.fill([target]))
                except Damage as error:
                    yield Finding(0, str(error), _model.dotted(path))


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
            for name in _local.runs_in(path):
                runs.setdefault(name, Run(name)).hosts.append(
                    LocalTier(_local.run_path(path, name))
                )
        persistent = PersistentTier(text, PersistentCheckpointOptions())
        if (record := persistent.read_run()) or persistent.steps(any_prefix=True):
            name = record.run if record else text
            run = runs.setdefault(name, Run(name))
            if run.persistent:
                raise CheckpointError(
                    f"{run.persistent.root} and {text} hold the same run. Give one."
                )
            run.persistent = persistent
    for run in runs.values():
        run.load()
    return list(runs.values())


def _list(persistent: PersistentTier) -> tuple[Listing, list[Step], set[str]]:
    """The steps in place, the whole ones set aside, and the ids of those not of this run."""
    persistent.forget()
    record, steps = persistent.read_run(), persistent.steps(any_prefix=True)
    timeline = record.timeline if record else _persistent.timeline_after_copied_steps(steps)
    displaced = [step for step in _persistent.displaced_steps(persistent.store) if step.save]
    run = record.run if record else None
    others = [
        s
        for s in steps
        if s.stray or (run and s.run != run and s.save and not timeline.knows(s.save))
    ]
    return _persistent.listing_of(steps, timeline), displaced, {s.save.id for s in others if s.save}
