"""The checkpoints in some directories, read without a job."""

import contextlib
import os
import pathlib
import posixpath
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from muster.checkpointing import _history, _layout, _local, _reading, _store
from muster.checkpointing._base import CheckpointError, Damage, PersistentCheckpointOptions
from muster.checkpointing._formats import ForeignStep, StoredStep
from muster.checkpointing._history import FOREIGN, Entry, Inventory, Listing
from muster.checkpointing._layout import SavedLeaf, TargetShard
from muster.checkpointing._local import LocalTier, PinnedSlots, Slot
from muster.checkpointing._reading import Finding, Reader
from muster.checkpointing._store import Step, StepDirectory

_SCANS = 4


class Gone(CheckpointError):
    """A live job has dropped a save since it was listed."""


class Convention(NamedTuple):
    """How a run's script expects to find a step."""

    name: str
    items: tuple[str, ...] = ()  # Those that hold the state, if they are known.


def name_like(steps: Sequence[Step], number: int) -> str | None:
    """A name with the prefix and the padding of the steps, if there are any."""
    if not (whole := [step for step in steps if step.save and not step.stray]):
        return None
    newest = posixpath.basename(max(whole, key=lambda step: step.number).name)
    return newest.rstrip("0123456789") + str(number).zfill(_store.digits_in(whole))


class Run:
    """What some directories held of one run when it was made."""

    def __init__(self, name: str, hosts: list[LocalTier], directory: StepDirectory | None) -> None:
        self.id, self.hosts, self._directory = name, hosts, directory
        self.store = directory.store if directory else None
        listing, displaced, self._strangers = _list(directory) if directory else (None, [], set())
        scans = [_scan(host) for host in hosts]
        self.problems = [*(listing.damage if listing else []), *(p for _, ps in scans for p in ps)]
        self.catalog = _history.join_catalog([inventory for inventory, _ in scans], listing)
        known = {entry.save.id: entry for entry in self.catalog.known}
        for step in displaced:
            assert step.save
            entry = known.setdefault(step.save.id, Entry(step.save, committed=True))
            entry.stored = entry.stored or step.name
        self.catalog.known = list(known.values())

    def reloaded(self) -> "Run":
        return Run(self.id, self.hosts, self._directory)

    @property
    def abandoned(self) -> list[Entry]:
        """The committed saves that no longer count, oldest first."""
        entries = [entry for entry in self.catalog.known if self.status(entry) == "abandoned"]
        timeline = self.catalog.timeline
        return sorted(entries, key=lambda entry: timeline.order(entry.save)) if timeline else []

    def status(self, entry: Entry) -> str:
        if not entry.committed:
            return "uncommitted"
        if entry not in self.catalog.live:
            return "not of this run" if entry.save.id in self._strangers else "abandoned"
        if (entry.stored or "").startswith(f"{_store.ASIDE}/"):
            return "abandoned"
        return "recoverable" if entry.recoverable else "incomplete"

    def spare_hosts(self, entry: Entry) -> int | None:
        """How many more hosts can be lost, whichever they are, without losing the local step."""
        if not entry.holders or not entry.whole_locally:
            return None
        ways = [len(entry.holders_of(b)) + entry.can_rebuild(b) for b in entry.save.bundles]
        return min(ways, default=1) - 1

    def local_bytes(self, entry: Entry) -> int:
        own = [slot.manifest for host in self.hosts for slot in host.holding(entry.save.id)]
        return sum(extent.size for m in own if m for extent in m.bundles.values())

    def local_memory(self) -> list[tuple[int, int]]:
        """For each host, its slots and the bytes that they take, each shared piece once."""
        return [(len(host.slots), _local.folder_size(host.path)) for host in self.hosts]

    def stored_bytes(self, entry: Entry) -> int:
        return self.store.size(entry.stored) if self.store and entry.stored else 0

    def check_still_there(self, entry: Entry) -> None:
        """Raises `Gone` if a copy has made way for a later save, and so is not damaged."""
        save, gone = entry.save, False
        for slot in (slot for host in self.hosts for slot in host.holding(save.id)):
            now = Slot(slot.stem)
            now.load()
            gone |= not now.manifest or now.manifest.save.id != save.id
        if self.store and entry.stored:
            gone |= _store.inspect_step(self.store, entry.stored, save.step).save != save
        if gone:
            raise Gone(f"A live job dropped step {save.step} while it was being read.")

    def _stored(self, entry: Entry) -> list[StoredStep]:
        return [StoredStep(self.store, entry.stored)] if self.store and entry.stored else []

    @contextlib.contextmanager
    def reading(self, entry: Entry) -> Iterator[Reader]:
        stored = self._stored(entry)
        with contextlib.ExitStack() as stack:
            slots = [PinnedSlots(host, entry.save.id, stack) for host in self.hosts]
            self.check_still_there(entry)  # The job may have reused a slot before it was locked.

            local = _reading.with_parity(
                entry, lambda bundle: [slots[host] for host in sorted(entry.holders_of(bundle))]
            )
            try:
                yield Reader(entry.save, lambda bundle: [*local(bundle), *stored])
            except Damage:
                self.check_still_there(entry)
                raise

    def convention(self, entry: Entry) -> Convention:
        """The name and the items that a save has in the persistent directory, or would have."""
        number = entry.save.step
        if not self._directory:
            return Convention(str(number))
        own = [Step(entry.stored, number, entry.save)] if entry.stored else []
        steps = own or self._directory.steps(any_prefix=True)
        items = _store.items_in(self._directory.store, steps)
        return Convention(name_like(steps, number) or str(number), tuple(items))

    def _foreign(self, entry: Entry) -> ForeignStep:
        assert self.store and entry.stored
        return ForeignStep(self.store, entry.stored, entry.save)

    def leaves(self, entry: Entry) -> dict[int, SavedLeaf]:
        """The leaves of a save. Private leaves are those of process 0."""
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
        for stored in self._stored(entry):
            findings = _reading.audit(stored, save.id, save.bundles, progress)
            yield from findings or stored.audit_for_orbax(save)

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
                    number, _layout.whole_box(spec.shape), spec.dtype, _layout.allocate(size)
                )
                try:
                    progress(step.fill([target])["persistent"])
                except Damage as error:
                    yield Finding(0, str(error), _layout.dotted(path))


def open_runs(directories: Sequence[str | os.PathLike[str]]) -> list[Run]:
    """Each directory is one host's local one, or a persistent one."""
    hosts: dict[str, list[LocalTier]] = {}
    stored: dict[str, StepDirectory] = {}
    texts = [os.fspath(directory) for directory in directories]
    for text in dict.fromkeys(
        t if "://" in t else os.path.realpath(os.path.expanduser(t)) for t in texts
    ):
        if "://" not in text:
            if not (path := pathlib.Path(text)).is_dir():
                raise CheckpointError(f"{text} is not a directory.")
            for name in _local.runs_in(path):
                hosts.setdefault(name, []).append(LocalTier(_local.run_path(path, name)))
        directory = StepDirectory(text, PersistentCheckpointOptions())
        if (record := directory.read_run()) or directory.steps(any_prefix=True):
            hosts.setdefault(name := record.run if record else text, [])
            if (first := stored.setdefault(name, directory)) is not directory:
                raise CheckpointError(f"{first.store.root} and {text} hold the same run. Give one.")
    return [Run(name, own, stored.get(name)) for name, own in hosts.items()]


def _scan(host: LocalTier) -> tuple[Inventory, list[str]]:
    """A live job may be changing the directory, so only a problem that lasts counts."""
    inventory, lasting = host.scan(), list(host.problems)
    for _ in range(_SCANS - 1):
        if lasting:
            inventory = host.scan()
            lasting = [problem for problem in lasting if problem in host.problems]
    return inventory, lasting


def _list(directory: StepDirectory) -> tuple[Listing, list[Step], set[str]]:
    """The steps in place, the whole ones set aside, and the ids of those not of this run."""
    directory.forget()
    found = directory.steps_of(directory.read_run(), any_prefix=True)
    displaced = [step for step in _store.displaced_steps(directory.store) if step.save]
    others = found.others + [step for step in found.own if step.stray]
    return found.listing(with_others=True), displaced, {s.save.id for s in others if s.save}
