"""Reads a step that Orbax itself wrote. It has no checksums but tensorstore's own."""

import json
import posixpath
from collections.abc import Sequence
from typing import Any

from muster.checkpointing import _base, _model
from muster.checkpointing._base import CheckpointError, Damage
from muster.checkpointing._model import SavedLeaf, Spec, TargetShard
from muster.checkpointing._persistent import _orbax_metadata
from muster.checkpointing._persistent._orbax_item import Item
from muster.checkpointing._persistent._orbax_metadata import TREE_METADATA
from muster.checkpointing._persistent._store import Store

_USUAL_ITEMS = ("state", "default", "items")
_BATCH = 16


class ForeignStep:
    def __init__(self, store: Store, step: str, item_name: str) -> None:
        self._store = store
        self._path = posixpath.join(step, self._find_item(step, item_name)).rstrip("/")
        with _base.parsing(store.url(self._path)):
            tree = self._json(f"{self._path}/{TREE_METADATA}")
            ocdbt = tree.get("use_ocdbt")
            if ocdbt is None:
                ocdbt = store.read(f"{self._path}/manifest.ocdbt") is not None
            self._item = Item(store, self._path, ocdbt=ocdbt, zarr3=bool(tree.get("use_zarr3")))
            self.leaves = self._read_leaves(tree, ocdbt)
            metadata = self._json(f"{step}/{_orbax_metadata.STEP_METADATA}")
            self.metadata = metadata.get("custom_metadata") or None

    def _find_item(self, step: str, preferred: str) -> str:
        names = ["", *self._store.directories(step)]
        trees = [n for n in names if self._store.read(posixpath.join(step, n, TREE_METADATA))]
        usual = [name for name in (preferred, *_USUAL_ITEMS) if name in trees]
        if not usual and len(trees) != 1:
            found = f"the pytree items {trees}" if trees else "no pytree item"
            raise CheckpointError(
                f"{self._store.url(step)} is not a checkpoint that Muster recognises: it has "
                f"{found}. Name the state's with item_name, or move the directory away."
            )
        return (usual or trees)[0]

    def _json(self, path: str) -> Any:
        return json.loads(self._store.read(path) or "{}")

    def _read_leaves(self, tree: dict[str, Any], ocdbt: bool) -> dict[int, SavedLeaf]:
        kinds = {
            tuple(key["key"] for key in entry["key_metadata"]): entry["value_metadata"][
                "value_type"
            ]
            for entry in tree["tree_metadata"].values()
            if not entry["value_metadata"]["skip_deserialize"]
        }
        names = [_model.dotted(path) for path, kind in kinds.items() if kind != "string"]
        if not ocdbt and any(".." in name.split("/") for name in names):
            raise Damage(f"{self._store.url(self._path)} names a leaf outside itself")
        complete = bool(tree.get("store_array_data_equal_to_fill_value"))
        arrays = dict(zip(names, self._item.open(names, complete), strict=True))
        strings, shardings, details = (
            self._json(f"{self._path}/{name}")
            for name in (_orbax_metadata.STRINGS, _orbax_metadata.SHARDINGS, _orbax_metadata.ARRAYS)
        )
        impls = {
            fields["param_name"]: (fields.get("ext_metadata") or {}).get("random_key_impl")
            for fields in (entry["array_metadata"] for entry in details.get("array_metadatas", []))
        }
        leaves = []
        for path, kind in kinds.items():
            name = _model.dotted(path)
            if kind == "string":
                leaves.append(
                    SavedLeaf(path, Spec("python"), _orbax_metadata.string_at(strings, name))
                )
                continue
            array = arrays[name]
            if kind == "scalar":
                with self._store.errors(self._path):
                    leaves.append(
                        SavedLeaf(path, Spec("python"), self._store.wait(array.read()).item())
                    )
                continue
            dtype = _model.dtype_name(array.dtype.numpy_dtype)
            spec = Spec(
                "numpy" if kind == "np.ndarray" else "jax", dtype, array.shape, impls.get(name)
            )
            sharding = _orbax_metadata.from_orbax(shardings.get(_orbax_metadata.sharding_key(name)))
            leaves.append(SavedLeaf(path, spec, sharding=sharding))
        return dict(enumerate(leaves))

    def fill(self, targets: Sequence[TargetShard]) -> int:
        """Returns the bytes read."""
        for start in range(0, len(targets), _BATCH):
            batch = targets[start : start + _BATCH]
            self._item.read(
                [(_model.dotted(self.leaves[w.leaf].path), w.box, w.array) for w in batch]
            )
        return sum(self.leaves[w.leaf].spec.nbytes(_model.box_shape(w.box)) for w in targets)
