"""One item of Orbax's `CheckpointManager`, with its handler and its args, into RAM and back."""

import dataclasses
import functools
import json
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from muster.checkpointing._adapters import _orbax, _ram_step
from muster.checkpointing._adapters._outline import TreeLeaf, named_leaves
from muster.checkpointing._adapters._ram_step import ItemInfo, ItemWriter, Offer, RamStep
from muster.checkpointing._adapters._requests import (
    LeafRequest,
    NeedsOrbax,
    TreeRequest,
    request_like,
)

_PYTREES = (ocp.StandardCheckpointHandler, ocp.PyTreeCheckpointHandler)
# These handlers store `args.item` as arrays, which Muster can do itself.
_OF_TREES = {
    kind.typestr(): (kind, args)
    for kind, args in [
        (ocp.StandardCheckpointHandler, ocp.args.StandardSave),
        (ocp.PyTreeCheckpointHandler, ocp.args.PyTreeSave),
        (ocp.ArrayCheckpointHandler, ocp.args.ArraySave),
        (ocp.JaxRandomKeyCheckpointHandler, ocp.args.JaxRandomKeySave),
        (ocp.NumpyRandomKeyCheckpointHandler, ocp.args.NumpyRandomKeySave),
    ]
}


def add(offer: Offer, name: str, handler: Any, args: Any) -> None:
    is_tree = _OF_TREES.get(handler.typestr()) == (type(handler), type(args))
    custom_metadata = getattr(args, "custom_metadata", None) if is_tree else None
    offer.items[name] = ItemInfo(handler.typestr(), is_tree, custom_metadata)
    if is_tree:
        offer.trees[name], offer.settings[name] = args.item, dataclasses.replace(args, item=None)
    else:
        value = getattr(args, "item", args)
        offer.writers[name] = ItemWriter(value, functools.partial(_write, handler, args))


def _write(handler: Any, args: Any, folder: pathlib.Path) -> None:
    async def write() -> None:
        for future in await handler.async_save(epath.Path(folder), args=args) or []:
            future.result()

    if isinstance(handler, ocp.AsyncCheckpointHandler):
        _orbax.run_sync(write())
    else:
        handler.save(epath.Path(folder), args=args)


@dataclasses.dataclass
class _Files(ocp.args.CheckpointArgs):  # type: ignore[misc]
    files: dict[str, bytes]


class _Replayer(ocp.CheckpointHandler):  # type: ignore[misc]
    """Writes the files that another handler wrote, under that handler's name."""

    def __init__(self, name: str, handler: Any) -> None:
        self._name, self._handler = name, handler

    def typestr(self) -> str:
        return self._name

    def save(self, directory: Any, args: _Files) -> None:
        if jax.process_index() == 0:
            _ram_step.write_files(directory, args.files)

    def restore(self, directory: Any, args: Any = None) -> _Files:
        return _Files({path.name: path.read_bytes() for path in directory.iterdir()})

    def finalize(self, directory: Any) -> None:
        if self._handler:
            self._handler.finalize(directory)


def replay(ram_step: RamStep, name: str, trees: Mapping[str, Any], handler: Any) -> tuple[Any, Any]:
    """A handler and args that write an item to the store. `handler` is the manager's, or None."""
    item = ram_step.items[name]
    if not item.is_tree:
        return _Replayer(item.handler, handler), _Files(ram_step.files_of(name))
    (kind, save_args), tree = _OF_TREES[item.handler], trees[name]
    if kind is ocp.NumpyRandomKeyCheckpointHandler and isinstance(tree, list):
        tree = tuple(tree)
    if name in ram_step.settings:
        args = dataclasses.replace(ram_step.settings[name], item=tree)
    elif kind in _PYTREES:
        args = save_args(tree, custom_metadata=item.custom_metadata)
    else:
        args = save_args(tree)
    return handler if type(handler) is kind else kind(), args


class _TreeWriter(ocp.PyTreeCheckpointHandler):  # type: ignore[misc]
    """Writes a tree under another handler's name, and runs nothing on a device."""

    def __init__(self, name: str) -> None:
        # By default the replicas share the work, and each cuts out its part on the device.
        arrays = ocp.type_handlers.ArrayHandler(
            use_replica_parallel=False, array_metadata_store=_orbax.ArrayMetadataStore()
        )
        others = (int, float, np.number, np.ndarray, str)
        registry = ocp.type_handlers.create_type_handler_registry(
            *((kind, ocp.type_handlers.get_type_handler(kind)) for kind in others),
            (jax.Array, arrays),
        )
        super().__init__(type_handler_registry=registry, enable_pinned_host_transfer=False)
        self._name = name

    def typestr(self) -> str:
        return self._name


def replay_in_background(
    ram_step: RamStep,
    trees: Mapping[str, Any],
    handler_of: Callable[[str], Any],
    metrics: str | None,
) -> dict[str, tuple[Any, Any]]:
    """Like `replay`, for all items of either adapter. `metrics` names their handler, if any."""
    items: dict[str, tuple[Any, Any]] = {}
    for name, item in ram_step.items.items():
        kind = _OF_TREES.get(item.handler, _PYTREES)[0]
        if item.is_tree and kind in _PYTREES:
            casts = getattr(ram_step.settings.get(name), "save_args", None)
            args = ocp.args.PyTreeSave(trees[name], casts, custom_metadata=item.custom_metadata)
            items[name] = _TreeWriter(item.handler), args
        else:
            items[name] = replay(ram_step, name, trees, handler_of(name))
    if metrics:
        files = _Files({"metrics": json.dumps(ram_step.metrics).encode()})
        items["metrics"] = _Replayer(metrics, None), files
    return items


def reader(handler: Any, args: Any) -> Callable[[pathlib.Path], Any]:
    """For an item that is no tree. Raises `NeedsOrbax` if the manager has no handler for it yet."""
    if handler is None:
        raise NeedsOrbax
    if args is None:
        args = ocp.args.get_registered_args_cls(handler)[1]()

    def read(folder: pathlib.Path) -> Any:
        handler.finalize(epath.Path(folder))  # Only now are all the processes' files together.
        return handler.restore(epath.Path(folder), args=args)

    return read


def requested(ram_step: RamStep, name: str, handler: Any, args: Any) -> TreeRequest:
    """For a tree. Raises `NeedsOrbax` if only Orbax can do what the args ask."""
    if _OF_TREES[ram_step.items[name].handler][0] not in _PYTREES:
        raise NeedsOrbax
    if handler is not None and type(handler) not in _PYTREES:
        raise NeedsOrbax
    if args is None:
        return TreeRequest(ram_step.outline, name, None, None, partial=False)
    if type(args) is ocp.args.StandardRestore and not args.support_layout:
        if args.item is None and args.fallback_sharding is not None:
            raise NeedsOrbax
        requests = {
            path: request_like(leaf) for path, leaf in named_leaves(name, args.item).items()
        }
        unplaced = any(w.form == "jax" and w.sharding is None for w in requests.values())
        if unplaced and args.fallback_sharding is not None:
            raise NeedsOrbax
        return TreeRequest(ram_step.outline, name, args.item, requests or None, partial=False)
    if type(args) is not ocp.args.PyTreeRestore:
        raise NeedsOrbax
    leaves = named_leaves(name, args.item).values()
    has_gaps = any(leaf is ocp.PLACEHOLDER for leaf in leaves)
    if args.transforms is not None or args.legacy_transform_fn is not None or has_gaps:
        raise NeedsOrbax
    requests = {path: _request(own) for path, own in named_leaves(name, args.restore_args).items()}
    return TreeRequest(ram_step.outline, name, args.item, requests or None, args.partial_restore)


def _request(args: Any) -> LeafRequest:
    if isinstance(args, ocp.ArrayRestoreArgs) and args.restore_type in (None, jax.Array):
        sharding = args.sharding
        if isinstance(sharding, ocp.metadata.ShardingMetadata):
            sharding = sharding.to_jax_sharding()
        elif sharding is None and args.mesh is not None and args.mesh_axes is not None:
            sharding = jax.NamedSharding(args.mesh, args.mesh_axes)
        return LeafRequest(args.restore_type and "jax", args.dtype, args.global_shape, sharding)
    if type(args) is ocp.RestoreArgs and args.restore_type in (None, bool, int, float, str):
        return LeafRequest(args.restore_type, args.dtype)
    if type(args) is ocp.RestoreArgs and args.restore_type is np.ndarray:
        return LeafRequest("numpy", args.dtype)
    raise NeedsOrbax


def metadata(ram_step: RamStep, name: str, handler: Any) -> Any:
    item, folder = ram_step.items[name], epath.Path(ram_step.folder / name)
    if not item.is_tree:
        return handler and handler.metadata(epath.Path(ram_step.lay_out() / name))
    if _OF_TREES[item.handler][0] not in _PYTREES:
        return None

    def describe(leaf: TreeLeaf) -> Any:
        label = leaf.name.removeprefix(f"{name}.")
        if leaf.kind == "str":
            return ocp.metadata.StringMetadata(label, folder)
        if leaf.kind in ("jax", "numpy"):
            sharding = ram_step.outline.sharding_of(leaf)
            return ocp.metadata.ArrayMetadata(label, folder, leaf.shape, sharding, leaf.numpy_dtype)
        return ocp.metadata.ScalarMetadata(label, folder, dtype=leaf.numpy_dtype)

    tree = ram_step.outline.plain(name, describe)
    return _orbax.build_default_tree_metadata(tree, custom_metadata=item.custom_metadata)
