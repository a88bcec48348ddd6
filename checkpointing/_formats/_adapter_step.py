"""Writes a step from an Orbax adapter's RAM as the user's own script would have written it.

The state of such a save is a dict of its pytree items. The files of the other items are in each
process's `process_state`.
"""

import functools
import json
from typing import Any

import msgspec

from muster.checkpointing import _base, _layout, _reading
from muster.checkpointing._base import Damage, Store
from muster.checkpointing._formats import _orbax_metadata
from muster.checkpointing._formats._orbax_item import Item
from muster.checkpointing._formats._orbax_metadata import COMMIT, OWN_ITEM, Node
from muster.checkpointing._formats._step_writer import StepWriter, UploadPlace
from muster.checkpointing._formats._stored_step import Summary
from muster.checkpointing._formats._zarr import Storage
from muster.checkpointing._layout import Path, SavedLeaf
from muster.checkpointing._reading import Reader

_JAX_KEY, _NUMPY_KEY = "JaxRandomKeyCheckpointHandler", "NumpyRandomKeyCheckpointHandler"
# These handlers keep their tree in a folder within the item, or below a key, or both.
_FOLDERS = {_JAX_KEY: "jax_random_key", _NUMPY_KEY: "np_random_key"}
_KEYS = dict.fromkeys([_JAX_KEY, "ArrayCheckpointHandler"], ("checkpoint",))


class _ExportedItem(msgspec.Struct):
    handler: str
    is_tree: bool
    custom_metadata: Any = None

    @property
    def kind(self) -> str:
        return self.handler.rpartition(".")[2]


class _ExportedHeader(msgspec.Struct):
    items: dict[str, _ExportedItem]
    owed: list[int] = []
    is_passing: bool = False


class AdapterShare(msgspec.Struct):
    """What an export needs of the record `Share`, whose floor is above this and imports Orbax."""

    files: dict[str, bytes]
    header: _ExportedHeader | None


def adapter_shares(process_states: list[_layout.Encoded | None]) -> list[AdapterShare]:
    """Each process's, or none if no adapter has made the save."""
    states = list(map(_layout.decode_value, process_states))
    if not all(isinstance(state, bytes) for state in states):
        return []
    try:
        return [_base.decode_record(state, "", AdapterShare) for state in states]
    except Damage:  # They have passed the manifest's checksum, so they are a user's own bytes.
        return []


class AdapterStepWriter(StepWriter):
    """The step has the script's items and no other, so it has no checksums of Muster's."""

    def __init__(
        self, store: Store, place: UploadPlace, reader: Reader, shares: list[AdapterShare]
    ) -> None:
        super().__init__(store, place, "", reader, Storage())
        assert shares[0].header
        self._saved = shares[0].header.items
        self._files = {path: data for s in reversed(shares) for path, data in s.files.items()}
        self._folders = {
            name: f"{name}/{_FOLDERS[item.kind]}" if item.kind in _FOLDERS else name
            for name, item in self._saved.items()
            if item.is_tree
        }

    @functools.cached_property
    def _items(self) -> dict[str, Item]:
        return {name: Item(self._store, f"{self._step}/{name}") for name in self._folders.values()}

    def _locate(self, path: Path) -> tuple[str, Path]:
        if (name := str(path[0])) not in self._folders:  # The step has no tree, so its state is {}.
            return "", path
        return self._folders[name], _KEYS.get(self._saved[name].kind, ()) + path[1:] or ("value",)

    @functools.cached_property
    def _leaves(self) -> dict[int, SavedLeaf]:
        """The handler of a JAX key wraps the raw data itself."""
        return {
            number: leaf._replace(spec=leaf.spec._replace(key_impl=None))
            if self._saved[str(leaf.path[0])].kind == _JAX_KEY
            else leaf
            for number, leaf in self._saved_leaves().items()
        }

    def _saved_leaves(self) -> dict[int, SavedLeaf]:
        return _reading.saved_leaves(self._reader, self._reader.layout.shared)

    def _handlers(self) -> dict[str, str]:
        return {name: item.handler for name, item in self._saved.items()}

    def _metrics(self) -> str | None:
        text = self._reader.save.metrics
        return text and json.dumps(json.loads(text)["metrics"])

    def _item_files(self, item: str, nodes: list[Node], device: str) -> dict[str, Any]:
        custom_metadata = self._saved[item.partition("/")[0]].custom_metadata
        return _orbax_metadata.item_files(nodes, self._storage, device, custom_metadata)

    def _records(self, summary: Summary, files: dict[str, str]) -> list[tuple[str, msgspec.Struct]]:
        return []

    def finish(self, summary: Summary, device: str, portable: bool = False) -> None:
        super().finish(summary, device, portable)
        self._store.delete(f"{self._step}/{OWN_ITEM}")
        for path, data in (self._files | self._notes_on_keys()).items():
            self._store.write(f"{self._step}/{path}", data)

    def _notes_on_keys(self) -> dict[str, bytes]:
        """The JSON items in which the handlers of random keys record the key's form."""
        files = {}
        for path, spec, *_ in self._saved_leaves().values():
            name = str(path[0])
            if (kind := self._saved[name].kind) in _FOLDERS:
                is_jax, folder = kind == _JAX_KEY, f"{self._folders[name]}_metadata"
                form = (
                    {"typed": bool(spec.key_impl)} if is_jax else {"legacy": type(path[1]) is int}
                )
                files[f"{folder}/metadata"] = json.dumps(form).encode()
                files[f"{folder}/{COMMIT}"] = _orbax_metadata.COMMITTED
        return files
