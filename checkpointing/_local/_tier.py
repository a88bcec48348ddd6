"""The local tier, as one process sees it: its share of the slots in its directory."""

import contextlib
import itertools
import os
import pathlib
import threading
from collections.abc import Collection, Iterator

from absl import logging

from muster.checkpointing import _base
from muster.checkpointing._base import Damage
from muster.checkpointing._history import Holding, Inventory, SaveInfo, Timeline, UploadMark
from muster.checkpointing._layout import NOTHING
from muster.checkpointing._local import _directory, _files
from muster.checkpointing._local._files import DataFile
from muster.checkpointing._local._manifest import Extent, Kind, Manifest, Usage
from muster.checkpointing._local._slot import Slot

Place = tuple[DataFile, int, int]  # With an offset and a size.


class Copy:
    """One bundle of one save, as a slot's manifest has it."""

    def __init__(self, tier: "LocalTier", slot: Slot, extent: Extent) -> None:
        self.extent, self._number = extent, slot.number
        self._reach: dict[int, int] = {}
        for run in extent.runs(slot.number, 0, extent.size):
            self._reach[run.slot] = max(self._reach.get(run.slot, 0), run.offset + run.size)
        self.files = {n: tier.file(slot.family, n, extent.file) for n in self._reach}
        self.name = " or ".join(
            str(f.path) for f in self.files.values() or [slot.files[extent.file]]
        )

    def places(self, start: int, size: int) -> list[Place]:
        runs = self.extent.runs(self._number, start, start + size)
        return [(self.files[run.slot], run.offset, run.size) for run in runs]

    @property
    def shortfall(self) -> str | None:
        """What is wrong with its files, as far as their sizes tell."""
        for number, file in self.files.items():
            try:
                size = file.path.lstat().st_size
            except FileNotFoundError:
                if not (size := len(file.memory)):
                    return f"{file.path} is missing"
            if size < self._reach[number]:
                return f"{file.path} is truncated"
        return None


class LocalTier:
    def __init__(self, path: pathlib.Path, position: int = 0, sharers: int = 1) -> None:
        """Of the `sharers` processes that use the directory, this one is at `position`."""
        self.path, self.position, self._sharers = path, position, sharers
        self._lock = threading.RLock()
        self._slots: dict[str, Slot] = {}
        self._unused: list[Slot] = []  # Those added since a save last took one.
        self.doubts = 0  # How often a reader has met damage that later saves might share.
        self._pinned: Collection[str] = ()
        self.problems: list[str] = []  # What the last scan found wrong.
        self._verified: set[tuple[str, int, int]] = set()  # Pieces, since that scan.
        self._verifying = threading.Lock()

    @property
    def slots(self) -> list[Slot]:
        with self._lock:
            return list(self._slots.values())

    def family(self, family: int) -> list[Slot]:
        return [slot for slot in self.slots if slot.family == family]

    def file(self, family: int, number: int, kind: Kind) -> DataFile:
        name = f"slot-{family}-{number}"
        return (self._slots.get(name) or Slot(self.path / name)).files[kind]

    def usage(self, family: int, without: Slot | None = None) -> Usage:
        """What the saves of a family need of its files."""
        whole: Usage = {}
        for slot in self.family(family):
            for file, spans in slot.usage.items() if slot is not without else ():
                whole[file] = whole.get(file, NOTHING) | spans
        return whole

    def scan(self) -> Inventory:
        """Reads the manifests afresh."""
        self.mend()
        try:  # Not `glob`, which takes a directory that cannot be read for an empty one.
            files = os.listdir(self.path)
        except FileNotFoundError:
            files = []
        matches = map(_directory.SLOT_FILE.fullmatch, files)
        names = {
            f"slot-{m[1]}-{m[2]}"
            for m in matches
            if m and int(m[1]) % self._sharers == self.position
        }
        names |= {slot.stem.name for slot in self.slots if slot.has_vanished}
        with self._lock:
            self._slots = {n: self._slots.get(n) or Slot(self.path / n) for n in sorted(names)}
        self.problems, self._verified = [], set()
        timelines, holdings, damage = self._recorded_timeline(), [], []
        for slot in self.slots:
            slot.load()
            if slot.damage:
                damage.append(slot.damage)
            if manifest := slot.manifest:
                faults = {b: Copy(self, slot, e).shortfall for b, e in manifest.bundles.items()}
                self.problems += dict.fromkeys(filter(None, faults.values()))
                whole = [bundle for bundle, fault in faults.items() if not fault]
                about = manifest.upload, manifest.group
                holdings.append(Holding(manifest.save, slot.state == "json", whole, *about))
                timelines.append(manifest.timeline)
        self.problems += damage
        return Inventory(list({t.id: t for t in timelines}.values()), holdings, damage)

    def verified(self, save: str, bundle: int, number: int, offset: int, size: int) -> memoryview:
        """A piece's own memory. Each restore begins with a scan, and so checks the piece anew."""
        copy = self.find(save, bundle)
        ((file, start, _),) = copy.places(offset, size)
        with self._verifying:
            if file.attach() < start + size:
                raise Damage(f"{file.path} is missing or truncated")
            memory, sums = file.memory[start : start + size], copy.extent.description["checksums"]
            if (save, bundle, number) not in self._verified:
                if _base.checksum(memory) != sums[16 * number : 16 * number + 16]:
                    raise Damage(f"{file.path} has wrong bytes")
                self._verified.add((save, bundle, number))
        return memory

    def mend(self) -> None:
        """Puts back what has vanished under this process. No save may be using a slot."""
        try:
            if [slot for slot in self.slots if self._mend(slot)]:
                logging.warning(
                    "Files vanished from %s, and were put back from memory. If systemd's RemoveIPC "
                    "did that, it can also empty the directory between two jobs.",
                    self.path,
                )
        except OSError as error:  # This process can still read them, and the next save tries again.
            logging.warning("Files vanished from %s, and cannot be put back: %s", self.path, error)

    def _mend(self, slot: Slot) -> bool:
        if not (manifest := slot.manifest) or slot.state != "json":
            return False
        gone = [key for key in slot.usage if self.file(slot.family, *key).has_vanished]
        if not gone and not slot.has_vanished:
            return False
        for other in self.family(slot.family):
            if other is slot or any(number == other.number for number, _ in gone):
                other.prepare()
        for key in gone:
            self.file(slot.family, *key).put_back(self.usage(slot.family)[key])
        slot.rewrite(manifest)
        return True

    def _recorded_timeline(self) -> list[Timeline]:
        path = self.path / _directory.TIMELINE
        if not path.exists():
            return []
        try:
            return [_files.read_record(path, _directory.TimelineRecord).timeline]
        except Damage as error:  # No loss: each manifest has the timeline too.
            self.problems.append(str(error))
            return []

    def record(self, timeline: Timeline, persistent: str | None, is_new: bool) -> None:
        path = self.path / _directory.TIMELINE
        if self.position == 0 and (is_new or not path.exists()):
            data = _base.encode_record(_directory.TimelineRecord(timeline, persistent))
            _files.write_then_rename(data, path.with_name(f"{path.name}.new"), path)

    def confirm(self, committed: Collection[str]) -> None:
        """Records the commits that another host has proved."""
        for slot in self.slots:
            if slot.state == "pending" and slot.manifest and slot.manifest.save.id in committed:
                slot.commit()

    def holding(self, save: str) -> list[Slot]:
        return [slot for slot in self.slots if (m := slot.manifest) and m.save.id == save]

    def mark(self, save: SaveInfo, upload: UploadMark) -> None:
        """Notes a committed save's metrics, and if it is to be uploaded, for after a crash."""
        for slot in self.holding(save.id):
            assert slot.manifest
            slot.manifest.save, slot.manifest.upload = save, upload or slot.manifest.upload
            with contextlib.suppress(OSError):  # A full disk must not stop the upload.
                slot.rewrite(slot.manifest)

    def manifest(self, save: str) -> Manifest:
        for slot in self.holding(save):
            if manifest := slot.manifest:
                return manifest
        raise Damage(f"{self.path} no longer holds this save")

    def find(self, save: str, bundle: int) -> Copy:
        for slot in self.slots:
            manifest = slot.manifest
            if manifest and manifest.save.id == save and (extent := manifest.bundles.get(bundle)):
                if fault := (copy := Copy(self, slot, extent)).shortfall:
                    raise Damage(fault)
                return copy
        raise Damage(f"{self.path} no longer holds this part of the save")

    def first_byte(self, slot: Slot) -> tuple[pathlib.Path, int] | None:
        """Where a piece of a slot's save starts, if possible one that it shares with no other."""
        extents = slot.manifest.bundles.values() if slot.manifest else ()
        copies = [copy for e in extents if not (copy := Copy(self, slot, e)).shortfall]
        places = [(f.path, at) for c in copies for f, at, _ in c.places(0, c.extent.size)]
        return min(places, key=lambda place: place[0].stem != slot.stem.name, default=None)

    def free_slots(self, least: int = 0) -> list[Slot]:
        """The slots that the next saves take, in order. It adds slots until there are `least`."""
        free = [slot for slot in self.family(self.position) if slot.is_free]
        if len(free) > 1:  # Those that have their memory come first.
            free.sort(key=lambda s: (s.files["own"].is_being_read(), -s.files["own"].backed.size))
        added = [self.add_slot() for _ in range(least - len(free))]
        self._unused += added
        return free + added

    def add_slot(self) -> Slot:
        with self._lock:
            # A number whose files are gone may still be named by a manifest.
            named = {number for number, _ in self.usage(self.position)}
            names = (f"slot-{self.position}-{n}" for n in itertools.count() if n not in named)
            name = next(name for name in names if name not in self._slots)
            slot = self._slots.setdefault(name, Slot(self.path / name))
        slot.prepare()
        return slot

    def acquire(self) -> Slot:
        slot, self._unused = self.free_slots(1)[0], []
        slot.prepare()
        return slot

    def discard(self, slot: Slot) -> None:
        """Frees the slot of a save that failed."""
        try:
            slot.free()
        except OSError as error:
            logging.warning("Could not free %s: %s", slot.stem, error)

    @contextlib.contextmanager
    def pinning(self, saves: Collection[str]) -> Iterator[None]:
        """Keeps `prune` from freeing the slots of some saves. For one thread at a time."""
        try:
            self._pinned = saves
            yield
        finally:
            self._pinned = ()

    def prune(self, keep: Collection[str], spare: int, damaged: bool = True) -> None:
        """Frees the slots of all other saves, and deletes the free slots beyond `spare`."""
        keep = {*keep, *self._pinned}
        try:
            for slot in self.slots:
                if slot.manifest.save.id not in keep if slot.manifest else damaged:
                    slot.free()
            free = self.free_slots()
            adopted = [s for s in self.slots if s.is_free and s.family != self.position]
            if len(free) > spare or adopted:
                self._delete(free, spare, adopted)
        except OSError as error:  # Nothing is lost, and the next save tries again.
            logging.warning("Could not prune %s: %s", self.path, error)

    def _delete(self, free: list[Slot], spare: int, adopted: list[Slot]) -> None:
        """A slot stays while a save has data in its files, and then counts as a spare."""
        shared = {(s.family, number) for s in self.slots for number, _ in s.usage}
        unused = [s for s in free if (s.family, s.number) not in shared]
        surplus = unused[max(0, spare - (len(free) - len(unused))) :]
        for slot in surplus + [s for s in adopted if (s.family, s.number) not in shared]:
            slot.delete()
            with self._lock:
                del self._slots[slot.stem.name]

    def close(self) -> None:
        """Deletes the slots that were readied for a save that never came."""
        with self._lock, contextlib.suppress(OSError):
            unused, self._unused, self._slots = self._unused, [], {}
            for slot in unused:
                slot.delete()
