"""The JSON files that make a directory of arrays an Orbax checkpoint. Pure functions."""

import base64
import json
import math
import re
import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from muster.checkpointing import _layout
from muster.checkpointing._formats._zarr import Array, Storage
from muster.checkpointing._layout import Path

STEP_METADATA = "_CHECKPOINT_METADATA"
TREE_METADATA = "_METADATA"
COMMIT = "commit_success.txt"
COMMITTED = b"Committed by Muster.\n"
STRINGS = "_strings.json"
SHARDINGS = "_sharding"
ARRAYS = "array_metadatas/process_0"
OWN_ITEM = "muster"
METRICS_ITEM = "metrics"
METRICS = f"{METRICS_ITEM}/metrics"

# The type of a leaf that Orbax's format cannot hold. Orbax raises, and names it, if asked for one.
OPAQUE = "only muster.checkpointing.load can read this leaf"

_HANDLERS = "orbax.checkpoint._src.handlers"
PYTREE_HANDLER = f"{_HANDLERS}.pytree_checkpoint_handler.PyTreeCheckpointHandler"
JSON_HANDLER = f"{_HANDLERS}.json_checkpoint_handler.JsonCheckpointHandler"


class Node(NamedTuple):
    """A leaf, or an empty node, as Orbax is to see it."""

    path: Path
    type: str  # "jax.Array", "np.ndarray", "scalar", "string", OPAQUE or an empty node's kind.
    array: Array | None = None
    text: str | None = None
    key_impl: str | None = None
    sharding: _layout.ShardingRecord = None


def string_node(path: Path, text: str) -> Node:
    """Orbax keeps all strings in one file of UTF-8, and uses each one's name as a JSON pointer."""
    name = _layout.dotted(path)
    fits = _layout.is_unicode(name + text) and not re.search("~(?![01])", name)
    return Node(path, "string", text=text) if fits else Node(path, OPAQUE)


def item_files(
    nodes: Iterable[Node], storage: Storage, device: str, custom_metadata: Any = None
) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    strings: dict[str, Any] = {}
    shardings, arrays = {}, []
    for node in nodes:
        name = _layout.dotted(node.path)
        empty = node.array is None and node.text is None and node.type != OPAQUE
        value: dict[str, Any] = {"value_type": node.type, "skip_deserialize": empty}
        keys = [{"key": str(k), "key_type": 1 if isinstance(k, int) else 2} for k in node.path]
        tree[str(_layout.path_identity(node.path))] = {
            "key_metadata": keys,
            "value_metadata": value,
        }
        if node.text is not None:
            *parents, last = _pointer(name)
            place = strings
            for parent in parents:
                place = place.setdefault(parent, {}) if isinstance(place, dict) else place
            if isinstance(place, dict):
                place[last] = node.text
        if node.array and node.type == "jax.Array":
            value["write_shape"] = node.array.shard
            shardings[sharding_key(name)] = json.dumps(_to_orbax(node.sharding, device))
            fields = {
                "param_name": name,
                "write_shape": node.array.shard,
                "chunk_shape": node.array.chunk(storage),
                "ext_metadata": node.key_impl and {"random_key_impl": node.key_impl},
            }
            arrays.append({"array_metadata": fields})
    files = {
        TREE_METADATA: {
            "tree_metadata": tree,
            "use_ocdbt": True,
            "use_zarr3": True,
            "store_array_data_equal_to_fill_value": True,
            "custom_metadata": custom_metadata,
        },
        STRINGS: strings,
        SHARDINGS: shardings,
        ARRAYS: arrays and {"array_metadatas": arrays},
    }
    return {name: content for name, content in files.items() if content}


def step_metadata(
    handlers: Mapping[str, str], custom_metadata: Any, metrics: str | None
) -> dict[str, Any]:
    return {
        "item_handlers": ({METRICS_ITEM: JSON_HANDLER} if metrics else {}) | dict(handlers),
        "metrics": json.loads(metrics or "{}"),
        "performance_metrics": {},
        "init_timestamp_nsecs": time.time_ns(),
        "commit_timestamp_nsecs": time.time_ns(),
        "custom_metadata": custom_metadata if isinstance(custom_metadata, dict) else {},
    }


def _pointer(name: str) -> list[str]:
    return [part.replace("~1", "/").replace("~0", "~") for part in name.split("/")]


def string_at(strings: Any, name: str) -> str:
    for part in _pointer(name):
        strings = strings[part]
    return str(strings)


def sharding_key(name: str) -> str:
    return base64.urlsafe_b64encode(name.encode()).decode()


def _to_orbax(sharding: _layout.ShardingRecord, device: str) -> dict[str, Any]:
    if not sharding or "axes" not in sharding or sharding["local"]:
        return {"sharding_type": "SingleDeviceSharding", "device_str": device}
    return {
        "sharding_type": "NamedSharding",
        "shape": [size for _, size in sharding["axes"]],
        "axis_names": [name for name, _ in sharding["axes"]],
        "axis_types": [f"AxisType.{kind}" for kind in sharding["axis_types"]],
        "partition_spec": sharding["spec"],
    }


def from_orbax(text: str | None) -> _layout.ShardingRecord:
    if text is None:
        return None
    sharding = json.loads(text)
    if sharding["sharding_type"] == "SingleDeviceSharding":
        return {"device": 0, "committed": False, "memory": None}
    kinds = sharding.get("axis_types") or ["Auto"] * len(sharding["shape"])
    ids = _device_ids((sharding.get("device_mesh") or {}).get("mesh", []))
    rank = {device: position for position, device in enumerate(sorted(ids))}
    return {
        "axes": list(zip(sharding["axis_names"], sharding["shape"], strict=True)),
        "axis_types": [kind.rpartition(".")[2] for kind in kinds],
        "spec": sharding["partition_spec"],
        "order": [rank[device] for device in ids] or None,
        "pool": math.prod(sharding["shape"]),
        "local": False,
        "memory": None,
    }


def _device_ids(mesh: Any) -> list[int]:
    return [mesh["id"]] if isinstance(mesh, dict) else [i for row in mesh for i in _device_ids(row)]
