"""Reads a step that Orbax itself wrote. It has no checksums but tensorstore's own."""

import json
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

from muster.checkpointing import _base
from muster.checkpointing._base import CheckpointError, Store
from muster.checkpointing._formats import _foreign_item
from muster.checkpointing._formats._foreign_item import ForeignItem
from muster.checkpointing._formats._orbax_metadata import STEP_METADATA
from muster.checkpointing._history import SaveInfo
from muster.checkpointing._layout import Path, SavedLeaf, TargetShard

_USUAL_ITEMS = ("state", "default", "items")


def items_of(store: Store, step: str) -> list[str]:
    """The names of a step's pytree items. A step that is itself the item has the name ''."""
    if _foreign_item.is_item(store, step) or _foreign_item.bare_arrays(store, step):
        return [""]
    return [n for n in store.directories(step) if _foreign_item.is_item(store, f"{step}/{n}")]


def state_items(names: list[str], preferred: str = "state") -> list[str]:
    """Of a step's pytree items, the one that is the state, or else all of them."""
    return [name for name in (preferred, *_USUAL_ITEMS) if name in names][:1] or names


class ForeignStep:
    """If it has several pytree items and none is the state, its tree is a dict of them all."""

    process_states: list[Any] | None = None

    def __init__(
        self, store: Store, step: str, save: SaveInfo, item_name: str | None = "state"
    ) -> None:
        """With no `item_name`, the tree is always a dict of all the pytree items."""
        if not (names := items_of(store, step)):
            raise CheckpointError(
                f"{store.url(step)} is not a checkpoint that Muster recognises: it has "
                "no pytree item. Move the directory away."
            )
        names = state_items(names, item_name) if item_name else names
        self.step, self.metrics = save.step, save.metrics
        self.leaves: dict[int, SavedLeaf] = {}
        self.empties: list[tuple[Path, str]] = []
        self._items: dict[ForeignItem, dict[int, int]] = {}  # Each one's numbers for the leaves.
        for name in names:
            item = ForeignItem(store, posixpath.join(step, name).rstrip("/"))
            top = (name,) if len(names) > 1 or not item_name else ()
            self._items[item] = dict(enumerate(item.leaves, len(self.leaves)))
            for number, own in self._items[item].items():
                self.leaves[number] = item.leaves[own]._replace(path=top + item.leaves[own].path)
            self.empties += [(top + path, kind) for path, kind in item.empties]
        with _base.parsing(store.url(step)):
            metadata = json.loads(store.read(f"{step}/{STEP_METADATA}") or "{}")
            self.metadata = metadata.get("custom_metadata") or None

    def fill(self, targets: Sequence[TargetShard]) -> Mapping[str, int]:
        for item, numbers in self._items.items():
            item.fill([t._replace(leaf=numbers[t.leaf]) for t in targets if t.leaf in numbers])
        return {"persistent": sum(target.array.nbytes for target in targets)}
