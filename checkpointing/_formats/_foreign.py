"""Reads a step that Orbax itself wrote. It has no checksums but tensorstore's own.

Today's layout of a pytree item lists the leaves in `_METADATA`. Releases up to 0.5 also wrote, and
the oldest wrote only, a msgpack file that holds the tree, with small leaves in it and placeholders
for the others.
"""

import json
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from muster.checkpointing import _base, _layout
from muster.checkpointing._base import CheckpointError, Damage, Store
from muster.checkpointing._formats import _orbax_metadata
from muster.checkpointing._formats._orbax_item import MANIFEST, Item
from muster.checkpointing._formats._orbax_metadata import OPAQUE, STEP_METADATA, TREE_METADATA
from muster.checkpointing._history import SaveInfo
from muster.checkpointing._layout import Path, SavedLeaf, Spec, TargetShard

_AGGREGATE = "checkpoint"
_PLACEHOLDERS = ("PLACEHOLDER://", "AGGREGATED://")
_EMPTY = {type(None): "None", dict: "Dict", list: "List", tuple: "Tuple"}
_BATCH = 16
_USUAL_ITEMS = ("state", "default", "items")


def is_item(store: Store, path: str) -> bool:
    entries = store.entries(path)
    return any(entries.get(name) is False for name in (TREE_METADATA, _AGGREGATE))


def bare_arrays(store: Store, path: str) -> list[str]:
    """The Zarr arrays in a directory. Orbax infers a tree from their names if it finds no other."""
    names = store.directories(path)
    return names if names and all(".zarray" in store.entries(f"{path}/{n}") for n in names) else []


def _flatten(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(node, dict | list | tuple) and node:
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _flatten(child, (*path, key if isinstance(node, list | tuple) else str(key)))
    else:
        yield path or ("value",), node


class ForeignItem:
    def __init__(self, store: Store, path: str) -> None:
        self._store, self._path = store, path
        self.empties: list[tuple[Path, str]] = []
        self._inline: dict[int, np.ndarray[Any, Any]] = {}
        with _base.parsing(store.url(path)):
            tree = self._json(TREE_METADATA)
            ocdbt = tree.get("use_ocdbt")
            if ocdbt is None:
                ocdbt = store.read(f"{path}/{MANIFEST}") is not None
            self._item = Item(store, path, ocdbt=ocdbt, zarr3=bool(tree.get("use_zarr3")))
            self.leaves = self._read_leaves(tree, ocdbt)

    def _json(self, name: str) -> Any:
        return json.loads(self._store.read(f"{self._path}/{name}") or "{}")

    def _aggregate(self) -> dict[Path, Any]:
        if (data := self._store.read(f"{self._path}/{_AGGREGATE}")) is None:
            return {}
        from orbax.checkpoint import msgpack_utils  # Slow to import, and rarely needed.

        return dict(_flatten(msgpack_utils.msgpack_restore(data)))

    def _nodes(self, tree: dict[str, Any]) -> Iterator[tuple[Path, str | None, Any]]:
        """Each node's path, and either the kind of its separately stored value, or its value."""
        aggregate = self._aggregate()
        if not (tree or aggregate):
            for name in bare_arrays(self._store, self._path):
                yield tuple(name.split(".")), "", None
        for path, value in aggregate.items() if not tree else ():
            yield (path, "", None) if _is_placeholder(value) else (path, None, value)
        inline = {
            _layout.path_identity(p): v for p, v in aggregate.items() if not _is_placeholder(v)
        }
        for entry in tree["tree_metadata"].values() if tree else ():
            keys, kind = entry["key_metadata"], entry["value_metadata"]["value_type"]
            path = tuple(int(key["key"]) if key["key_type"] == 1 else key["key"] for key in keys)
            if _layout.path_identity(path) in inline:
                yield path, None, inline[_layout.path_identity(path)]
            elif not entry["value_metadata"]["skip_deserialize"]:
                yield path, kind, None
            elif kind in (*_EMPTY.values(), "NamedTuple"):
                self.empties.append((path, kind))
            else:
                raise Damage(
                    f"{self._store.url(self._path)} has no value for {_layout.label(path)}"
                )

    def _read_leaves(self, tree: dict[str, Any], ocdbt: bool) -> dict[int, SavedLeaf]:
        nodes = list(self._nodes(tree))
        strings, shardings, details = map(
            self._json, (_orbax_metadata.STRINGS, _orbax_metadata.SHARDINGS, _orbax_metadata.ARRAYS)
        )
        kinds = {_layout.dotted(path): kind for path, kind, _ in nodes if kind is not None}
        kinds |= {name: "string" for name, kind in kinds.items() if not kind and name in strings}
        names = [name for name, kind in kinds.items() if kind not in ("string", OPAQUE)]
        if not ocdbt and any(".." in name.split("/") for name in names):
            raise Damage(f"{self._store.url(self._path)} names a leaf outside itself")
        complete = bool(tree.get("store_array_data_equal_to_fill_value"))
        arrays = dict(zip(names, self._item.open(names, complete), strict=True))
        impls = {
            fields["param_name"]: (fields.get("ext_metadata") or {}).get("random_key_impl")
            for fields in (entry["array_metadata"] for entry in details.get("array_metadatas", []))
        }
        leaves: dict[int, SavedLeaf] = {}
        for number, (path, _, value) in enumerate(nodes):
            kind = kinds.get(name := _layout.dotted(path))
            if kind == OPAQUE:
                leaves[number] = SavedLeaf(path, Spec("python"), absent=True)
                continue
            if kind == "string":
                value = _orbax_metadata.string_at(strings, name)
            elif kind == "scalar":
                with self._store.errors(self._path):
                    value = self._store.wait(arrays[name].read()).item()
            elif kind is not None:
                key = _orbax_metadata.sharding_key(name)
                sharding = _orbax_metadata.from_orbax(shardings.get(key) or shardings.get(name))
                place: Any = "jax" if sharding or kind == "jax.Array" else "numpy"
                dtype = _layout.dtype_name(arrays[name].dtype.numpy_dtype)
                spec = Spec(place, dtype, arrays[name].shape, impls.get(name))
                leaves[number] = SavedLeaf(path, spec, sharding=sharding)
                continue
            if type(value) in _EMPTY:
                self.empties.append((path, _EMPTY[type(value)]))
            elif isinstance(value, np.ndarray | np.generic):
                leaves[number] = SavedLeaf(path, _layout.spec_of(path, value))
                self._inline[number] = np.asarray(value)
            else:
                leaves[number] = SavedLeaf(path, Spec("python"), value)
        return leaves

    def fill(self, targets: Sequence[TargetShard]) -> None:
        stored = [target for target in targets if target.leaf not in self._inline]
        for start in range(0, len(stored), _BATCH):
            batch = stored[start : start + _BATCH]
            self._item.read(
                [(_layout.dotted(self.leaves[t.leaf].path), t.box, t.array) for t in batch]
            )
        for target in targets:
            if target.leaf in self._inline:
                target.array[...] = self._inline[target.leaf][_layout.box_slices(target.box)]


def _is_placeholder(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_PLACEHOLDERS)


def items_of(store: Store, step: str) -> list[str]:
    """The names of a step's pytree items. A step that is itself the item has the name ''."""
    if is_item(store, step) or bare_arrays(store, step):
        return [""]
    return [n for n in store.directories(step) if is_item(store, f"{step}/{n}")]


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
