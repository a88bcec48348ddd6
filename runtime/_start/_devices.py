"""Waits until devices can compute."""

import concurrent.futures
import itertools
import json
import math
import threading
import time
from typing import Any

import jax
import numpy as np
from absl import logging

from muster.runtime import _jax
from muster.runtime._checks import check_integer, check_seconds

_MOST_NAMED = 16
_calls = itertools.count()


def slice_of(device: Any) -> int:
    """GPUs have deprecated `slice_index` for `partition_index`. TPUs have only the former."""
    index = getattr(device, "partition_index", None)
    return int(getattr(device, "slice_index", 0) if index is None else index)


def wait_for_devices_ready(timeout: float | None = None) -> None:
    """Returns once every device of the job has run a small computation. Every process calls it.

    Raises:
        TimeoutError: After `timeout` seconds, naming the devices that are not ready.
    """
    devices, left = _start_back_end(timeout)
    wait_for_slices(len(set(map(slice_of, devices))), timeout=left)


def _start_back_end(timeout: float | None) -> tuple[list[Any], float | None]:
    """The job's devices, and what is left of the timeout. Starting waits for drivers and peers."""
    if timeout is None:
        return jax.devices(), None
    limit, start = check_seconds("timeout", timeout), time.monotonic()
    found: concurrent.futures.Future[list[Any]] = concurrent.futures.Future()

    def find() -> None:
        try:
            found.set_result(jax.devices())
        except Exception as error:
            found.set_exception(error)

    threading.Thread(target=find, daemon=True).start()
    if not concurrent.futures.wait([found], min(limit, threading.TIMEOUT_MAX)).done:
        raise TimeoutError(f"No device is ready: JAX's back end did not start within {limit:g} s.")
    return found.result(), max(limit - (time.monotonic() - start), 1e-3)


def wait_for_slices(
    slice_count: int, *, poll_interval: float = 1.0, timeout: float | None = None
) -> set[int]:
    """Waits until `slice_count` slices are ready, and returns the indices of the ready ones.

    A slice is ready when each of its devices has run a small computation. Every process calls
    this and probes its own devices, and all get the same answer.

    Args:
        slice_count: How many slices are enough.
        poll_interval: Seconds between two tries on a device that failed.
        timeout: Seconds to wait, or None for no limit.

    Raises:
        TimeoutError: Names the devices that are not ready, even if a probe hangs.
    """
    slice_count = check_integer("slice_count", slice_count, 1)
    poll_interval = check_seconds("poll_interval", poll_interval)
    devices, left = _start_back_end(timeout)
    slices = {slice_of(device) for device in devices}
    if slice_count > len(slices):
        raise ValueError(f"slice_count is {slice_count}, but the job has only {len(slices)}.")

    deadline = time.monotonic() + (math.inf if left is None else left)
    board = _Board()

    def ready_slices(ready: set[int]) -> set[int]:
        return slices - {slice_of(device) for device in devices if device.id not in ready}

    for device in jax.local_devices():
        threading.Thread(target=board.probe, args=(device, poll_interval), daemon=True).start()
    try:
        while (ready := board.settled()) is None:
            seen = board.share()
            if len(ready_slices(seen)) >= slice_count or time.monotonic() >= deadline:
                board.settle(seen)
            else:
                board.pause(min(poll_interval, deadline - time.monotonic()))
    finally:
        board.finished.set()

    if len(ready_slices(ready)) < slice_count:
        late = [f"{d} (process {d.process_index})" for d in devices if d.id not in ready]
        more = f" and {len(late) - _MOST_NAMED} more" if len(late) > _MOST_NAMED else ""
        raise TimeoutError(
            f"{len(ready_slices(ready))} of {slice_count} slices were ready in time. "
            f"Not ready: {', '.join(late[:_MOST_NAMED])}{more}."
        )
    return ready_slices(ready)


@jax.transfer_guard("allow")
def _compute(device: Any) -> None:
    if int(jax.device_put(np.int32(1), device) + 1) != 2:
        raise RuntimeError("it computed a wrong result")


class _Board:
    """The ids of the ready devices. The first process to decide settles them for the job."""

    def __init__(self) -> None:
        self.finished = threading.Event()
        self._changed = threading.Event()
        self._own: set[int] = set()
        self._settled: bytes | None = None
        self._coordinator = _jax.coordinator()
        self._key = f"muster/devices/{next(_calls)}"

    def probe(self, device: Any, poll_interval: float) -> None:
        while not self.finished.is_set():
            try:
                _compute(device)
            except RuntimeError as error:
                logging.info("%s is not ready: %s", device, error)
                self.finished.wait(poll_interval)
            else:
                self._own.add(device.id)
                self._changed.set()
                return

    def share(self) -> set[int]:
        self._changed.clear()
        own = self._own.copy()
        if self._coordinator is None:
            return own
        key = f"{self._key}/ready"
        self._coordinator.set(f"{key}/{self._coordinator.service_id}", json.dumps([*own]).encode())
        return {i for ids in self._coordinator.read_all(key).values() for i in json.loads(ids)}

    def pause(self, seconds: float) -> None:
        if self._coordinator is None or len(self._own) < jax.local_device_count():
            self._changed.wait(seconds)
        elif not self._changed.is_set():
            self._coordinator.get(f"{self._key}/settled", seconds)

    def settle(self, ready: set[int]) -> None:
        self._settled = json.dumps([*ready]).encode()
        if self._coordinator is not None:
            self._coordinator.claim(f"{self._key}/settled", self._settled)

    def settled(self) -> set[int] | None:
        if self._coordinator is not None:
            self._settled = self._coordinator.get(f"{self._key}/settled", 0)
        return None if self._settled is None else set(json.loads(self._settled))
