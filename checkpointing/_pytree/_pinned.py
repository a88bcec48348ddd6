"""Pinned host memory, through which a GPU's data passes at a save and at a restore."""

import ctypes
import functools
from typing import Any

import jax
import numpy as np

from muster.checkpointing._layout import Bytes
from muster.runtime import _internal as _runtime


@functools.cache
def staging_memory(device: Any) -> jax.sharding.Sharding | None:
    """Where a device's shards go on their way to the slot. None copies them straight there.

    Like Orbax, it pins memory only on GPUs. On CPU a shard is host memory already, and a view that
    outlived `save` would stop the next step from reusing the donated buffer.
    """
    return pinned_memory(device) if device.platform == "gpu" else None


def is_staged() -> bool:
    return staging_memory(jax.local_devices()[0]) is not None


def needs_transfers() -> bool:
    return jax.default_backend() != "cpu" or is_staged()


def pinned_memory(device: Any) -> jax.sharding.Sharding | None:
    if any(memory.kind == "pinned_host" for memory in device.addressable_memories()):
        return _runtime.single_device_sharding(device, memory_kind="pinned_host")
    return None


def allocate(size: int, place: jax.sharding.Sharding | None) -> Bytes:
    """JAX hands out pinned memory only as an array. Nobody else has this one, so it may change."""
    array = jax.device_put(np.zeros(size, np.uint8), place).block_until_ready()
    memory: Any = (ctypes.c_char * size).from_address(array.unsafe_buffer_pointer())
    memory.owner = array
    return np.frombuffer(memory, np.uint8)
