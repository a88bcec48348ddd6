"""Starts a job under any launcher, waits for its devices and places arrays on them."""

from muster.runtime._ids import initialize_runtime_to_distributed_ids
from muster.runtime._placement import device_put_sharded, strip_sharding
from muster.runtime._start._devices import wait_for_devices_ready, wait_for_slices
from muster.runtime._start._initialize import Initialization, initialize

__all__ = [
    "Initialization",
    "device_put_sharded",
    "initialize",
    "initialize_runtime_to_distributed_ids",
    "strip_sharding",
    "wait_for_devices_ready",
    "wait_for_slices",
]
