"""Shardings as JSON, so that a target without one can get the saved one."""

import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from muster.checkpointing._base import pack, unpack
from muster.runtime import _internal as _runtime

ShardingRecord = dict[str, Any] | None


@functools.lru_cache(maxsize=256)
def describe_sharding(sharding: Sharding, committed: bool, local: bool) -> ShardingRecord:
    """A sharding as JSON. It names devices by position, because their ids can change.

    The position is among this process's devices if `local`, or else among the job's.
    """
    pool = jax.local_devices() if local else jax.devices()
    position = {device: i for i, device in enumerate(pool)}
    if not sharding.device_set <= position.keys():
        return None
    memory = sharding.memory_kind if sharding.memory_kind != pool[0].default_memory().kind else None
    if _runtime.is_single_device_sharding(sharding):
        (device,) = sharding.device_set
        record = {"device": position[device], "committed": committed, "memory": memory}
        return record if local or jax.process_count() == 1 else record | {"local": False}
    if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, Mesh):
        return None
    mesh = sharding.mesh
    order = [position[device] for device in mesh.devices.flat]
    return {
        "axes": [[str(name), size] for name, size in mesh.shape.items()],
        "axis_types": [kind.name for kind in mesh.axis_types],
        "spec": [_names(entry) for entry in sharding.spec],
        "order": None if order == list(range(len(pool))) else pack(order),
        "pool": len(pool),
        "local": local,
        "memory": memory,
    }


def _names(entry: Any) -> Any:
    if isinstance(entry, tuple):
        return [str(name) for name in entry]
    return None if entry is None else str(entry)


def rebuild_sharding(description: ShardingRecord) -> Sharding:
    """Raises ValueError, with the reason, if this job cannot."""
    if description is None:
        raise ValueError("the checkpoint does not describe it")
    pool = jax.local_devices() if description.get("local", True) else jax.devices()
    if "device" in description:
        if description["device"] >= len(pool):
            raise ValueError(f"there is no device {description['device']}")
        device = pool[description["device"]]
        return _runtime.single_device_sharding(device, memory_kind=description["memory"])
    if len(pool) != description["pool"]:
        raise ValueError(f"it is for {description['pool']} devices, and there are {len(pool)}")
    names, sizes = zip(*description["axes"], strict=True) if description["axes"] else ((), ())
    order = unpack(description["order"] or []) or range(len(pool))
    devices = np.array([pool[i] for i in order]).reshape(sizes)
    mesh = Mesh(devices, names, axis_types=tuple(AxisType[t] for t in description["axis_types"]))
    spec = [tuple(entry) if isinstance(entry, list) else entry for entry in description["spec"]]
    return NamedSharding(mesh, PartitionSpec(*spec), memory_kind=description["memory"])
