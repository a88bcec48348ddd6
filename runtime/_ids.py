"""Process indices, and their ids at the coordination service."""

import time
from collections.abc import Iterable

import jax

from muster.runtime import _jax, _text
from muster.runtime._checks import check_seconds

_DIRECTORY = "muster/ids"


def process_index() -> int:
    """`jax.process_index()`, without starting the back end where that can be avoided.

    Starting it waits for every other process, with no regard for a barrier's timeout or subset.
    Only TPUs number their processes differently from the service.
    """
    coordinator = _jax.coordinator()
    if coordinator is None:
        return 0
    if _jax.backend_started() or _jax.may_use_tpu():
        return jax.process_index()
    return coordinator.service_id


def publish_id(coordinator: _jax.Coordinator, index: int) -> None:
    coordinator.set(f"{_DIRECTORY}/{index}", b"%d" % coordinator.service_id)


def look_up_ids(
    coordinator: _jax.Coordinator, indices: Iterable[int], timeout: float
) -> dict[int, int]:
    """The service ids of `indices`. No other process need have published its own."""
    deadline = time.monotonic() + timeout
    known = coordinator.read_all(_DIRECTORY)
    found = {
        i: known.get(str(i)) or coordinator.get(f"{_DIRECTORY}/{i}", deadline - time.monotonic())
        for i in indices
    }
    if missing := [i for i, value in found.items() if value is None]:
        raise TimeoutError(
            f"No service id came from {_text.describe_processes(missing)} within {timeout:g} s. "
            "Call initialize_runtime_to_distributed_ids() on every process."
        )
    return {i: int(value) for i, value in found.items() if value is not None}


def initialize_runtime_to_distributed_ids(timeout: float = 300) -> dict[int, int]:
    """Returns the map from process index to the coordination service's process id.

    The two can differ on TPU. Every process must call this. Muster's barriers do not need it:
    they look up the ids of their own members.
    """
    timeout = check_seconds("timeout", timeout)
    coordinator = _jax.coordinator()
    if coordinator is None:
        return {0: 0}
    publish_id(coordinator, process_index())
    return look_up_ids(coordinator, range(coordinator.size), timeout)
