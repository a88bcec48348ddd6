"""A step in RAM, with all its items.

Its trees are the state of a Muster save, by item. Any other item is written by its own Orbax
handler, to a folder on this host, and the files go into that save's `process_state`. So one commit
covers all the items, and peers hold copies of them all.
"""

import dataclasses
import json
import pathlib
import shutil
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import msgspec

from muster.checkpointing import _base
from muster.checkpointing._adapters import _orbax
from muster.checkpointing._adapters._base_step import BaseStep
from muster.checkpointing._adapters._outline import TreeOutline
from muster.checkpointing._base import Restored
from muster.checkpointing._formats import STEP_METADATA
from muster.runtime._internal import describe_size

LARGEST_FILES = 8 << 20  # For each process. As base64 they still fit into `process_state`.
_ARRAY_FILES = ("_METADATA", "manifest.ocdbt", ".zarray", "zarr.json")


class Unfit(ValueError):
    """An item cannot be held in RAM, at this step or at any later one."""


class ItemInfo(msgspec.Struct):
    handler: str  # The name that Orbax records for it.
    is_tree: bool
    custom_metadata: Any = None


class ItemWriter(NamedTuple):
    value: Any
    write: Callable[[pathlib.Path], None]  # Has the item's handler write it into a folder.


@dataclasses.dataclass
class Offer:
    """What the trainer has passed to a save."""

    custom_metadata: Any
    metrics: Any
    items: dict[str, ItemInfo] = dataclasses.field(default_factory=dict)
    trees: dict[str, Any] = dataclasses.field(default_factory=dict)
    writers: dict[str, ItemWriter] = dataclasses.field(default_factory=dict)
    # By item, what its handler was passed beside the tree. It serves when the job ends.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)


class RamHeader(msgspec.Struct):
    items: dict[str, ItemInfo]
    outline: bytes
    base_step: BaseStep = msgspec.field(name="anchor")
    time: int  # In nanoseconds since the epoch.
    devices: int
    owed: list[int] = []  # The steps up to this one that Orbax has taken and may not have finished.
    is_passing: bool = False  # The local options skip it. It is in RAM only on its way to Orbax.


class Share(msgspec.Struct):
    """One process's `process_state`."""

    files: dict[str, bytes]  # By path within the step.
    header: RamHeader | None  # From process 0.


@dataclasses.dataclass
class RamStep:
    step: int
    header: RamHeader
    outline: TreeOutline
    custom_metadata: Any
    metrics: Any
    processes: int
    files: dict[str, bytes]  # Every process's after a restore. Until then, only this one's.
    folder: pathlib.Path  # Holds those files, laid out as in a step of Orbax's.
    # Only the job that saved the step has these.
    treedef: Any = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def items(self) -> dict[str, ItemInfo]:
        return self.header.items

    @classmethod
    def of(cls, restored: Restored, folder: pathlib.Path, own: "RamStep | None") -> "RamStep":
        """`own` is what this job has noted of the step, if anything."""
        where = f"step {restored.step} in RAM"
        shares = [_base.decode_record(s, where, Share) for s in restored.process_states.values()]
        header = shares[0].header
        assert header
        files = {path: data for share in reversed(shares) for path, data in share.files.items()}
        metrics = restored.metrics and restored.metrics["metrics"]
        outline, custom = TreeOutline.decode(header.outline), restored.custom_metadata
        ram_step = cls(restored.step, header, outline, custom, metrics, len(shares), files, folder)
        if own and own.header.outline == header.outline:
            ram_step.treedef, ram_step.settings = own.treedef, own.settings
        return ram_step

    def files_of(self, item: str) -> dict[str, bytes]:
        inside = (path for path in self.files if path.startswith(f"{item}/"))
        return {path.removeprefix(f"{item}/"): self.files[path] for path in inside}

    def lay_out(self) -> pathlib.Path:
        """Makes the folder a step that Orbax can read, of the items that are no trees."""
        renew(self.folder)
        handlers = {name: item.handler for name, item in self.items.items() if not item.is_tree}
        for name in handlers:
            (self.folder / name).mkdir(parents=True)
        write_files(self.folder, self.files)
        (self.folder / STEP_METADATA).write_text(json.dumps({"item_handlers": handlers}))
        return self.folder


def remove(folder: pathlib.Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def renew(folder: pathlib.Path) -> None:
    """Makes an empty folder for a step, which only this user can reach."""
    remove(folder)
    items = folder.parent.parent
    items.parent.mkdir(0o700, parents=True, exist_ok=True)  # A clean-up may have removed either.
    items.mkdir(0o700, exist_ok=True)
    items.chmod(0o700)
    folder.mkdir(0o700, parents=True)


def write_files(folder: Any, files: Mapping[str, bytes]) -> None:
    """`folder` is a local or an etils path."""
    for path, data in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)


def capture(name: str, writer: ItemWriter, folder: pathlib.Path, room: int) -> dict[str, bytes]:
    """Runs an item's handler, and returns the files that it wrote on this process."""
    sharded = "its handler writes arrays, which takes a directory that all hosts share"
    parts = jax.tree.leaves((writer.value, getattr(writer.value, "__dict__", None)))
    if any(isinstance(part, jax.Array) and not part.is_fully_addressable for part in parts):
        raise Unfit(sharded)
    (folder / name).mkdir(parents=True)
    # Under Orbax's own namespace, a handler would wait for the signals of Orbax's last save.
    with _orbax.signals_namespace("muster"):
        writer.write(folder / name)
    paths = [path for path in (folder / name).rglob("*") if path.is_file()]
    if jax.process_count() > 1 and any(path.name in _ARRAY_FILES for path in paths):
        raise Unfit(sharded)
    if (size := sum(path.stat().st_size for path in paths)) > room:
        raise Unfit(
            f"its handler writes {describe_size(size)}, and the items that are no trees may take "
            f"{describe_size(LARGEST_FILES)} on each process"
        )
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
