"""The only file that touches private JAX, or names that differ between its releases."""

import atexit
import contextlib
import ctypes
import functools
import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src import (
    api,
    array,
    cloud_tpu_init,
    compilation_cache,
    core,
    distributed,
    hardware_utils,
    xla_bridge,
)
from jax._src.interpreters import pxla
from jax._src.lib import _jax as jaxlib

ServiceError = jax.errors.JaxRuntimeError
PlainArray: Any = array.ArrayImpl  # Testing for it is far faster than `isinstance(x, jax.Array)`.

# JAX 0.12.1 deprecates the class in favour of these two functions, which older releases lack.
single_device_sharding: Callable[..., jax.sharding.Sharding] = (
    getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
)
is_single_device_sharding: Callable[[jax.sharding.Sharding], bool] = getattr(
    jax.sharding,
    "is_single_device_sharding",
    lambda sharding: isinstance(sharding, jax.sharding.SingleDeviceSharding),
)

_LONGEST_WAIT_MS = 2**40  # 35 years; the service takes no infinity.


class Coordinator:
    """One process's connection to JAX's coordination service."""

    def __init__(self, client: Any, service_id: int, size: int, address: str) -> None:
        self._client = client
        self.service_id = service_id
        self.size = size
        self.address = address

    def set(self, key: str, value: bytes) -> None:
        self._client.key_value_set_bytes(key, value, allow_overwrite=True)

    def claim(self, key: str, value: bytes) -> bool:
        """Sets a key unless it is set already. Exactly one caller gets True."""
        try:
            self._client.key_value_set_bytes(key, value)
        except ServiceError as error:
            if str(error).startswith("ALREADY_EXISTS"):
                return False
            raise
        return True

    def get(self, key: str, timeout: float) -> bytes | None:
        """Waits for a key, and returns None if it does not appear in time."""
        try:
            if timeout <= 0:
                return bytes(self._client.key_value_try_get_bytes(key))
            return bytes(self._client.blocking_key_value_get_bytes(key, _milliseconds(timeout)))
        except ServiceError as error:
            if str(error).startswith(("DEADLINE_EXCEEDED", "NOT_FOUND")):
                return None
            raise

    def read_all(self, directory: str) -> dict[str, bytes]:
        """An atomic view of everything under `directory`, by relative key."""
        entries = self._client.key_value_dir_get_bytes(directory)
        return {key[len(directory) + 1 :]: value for key, value in entries}

    def increment(self, key: str) -> int:
        return int(self._client.key_value_increment(key, 1))

    def delete(self, key: str) -> None:
        """Deletes a key and everything under it."""
        self._client.key_value_delete(key)

    def barrier(self, name: str, timeout: float, service_ids: Sequence[int] | None) -> bool:
        """The service's own barrier. All callers get the same answer, however late."""
        try:
            self._client.wait_at_barrier(name, _milliseconds(timeout), service_ids)
        except ServiceError:
            return False
        return True


def _milliseconds(seconds: float) -> int:
    return math.ceil(min(seconds * 1000, _LONGEST_WAIT_MS))


def coordinator() -> Coordinator | None:
    """The connection of this process, or None without a distributed runtime."""
    client = distributed.global_state.client
    return None if client is None else _wrap(client)


@functools.lru_cache(maxsize=1)
def _wrap(client: Any) -> Coordinator:
    state = distributed.global_state
    return Coordinator(
        client, state.process_id, state.num_processes, state.coordinator_address or ""
    )


@contextlib.contextmanager
def client_shutdown_timeout(seconds: int | None) -> Iterator[None]:
    """JAX gives `shutdown_timeout_seconds` only to the service, and a client aborts after 300 s.

    There is no other way to set the client's, so this wraps its factory while it is being made.
    """
    make = jaxlib.get_distributed_runtime_client
    if seconds:
        jaxlib.get_distributed_runtime_client = functools.partial(make, shutdown_timeout=seconds)
    try:
        yield
    finally:
        jaxlib.get_distributed_runtime_client = make


def is_connected() -> bool:
    """Whether another thread's `jax.distributed.initialize` has got past connecting."""
    state = distributed.global_state
    return state.client is not None and (has_preemption_service() or backend_started())


def has_preemption_service() -> bool:
    return distributed.global_state.preemption_sync_manager is not None


def preemption_noticed() -> bool:
    """Whether JAX has seen a SIGTERM on any process. It looks for one once a second."""
    service = coordinator()
    return service is not None and service.get("RECEIVED_PREEMPTION_NOTICE", 0) is not None


def skip_teardown() -> None:
    """For a forked child, where stopping threads that only the parent has would hang or crash."""
    atexit.unregister(api.clean_up)
    held = [*xla_bridge._backends.values(), *vars(distributed.global_state).values()]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))  # So not even finalisation frees them.


def lacks_mutual_tls() -> bool:
    """Whether this release can give its coordinator mutual TLS, and the user has not."""
    return hasattr(jax.config, "jax_mtls_cert_file") and not option("jax_mtls_cert_file")


def backend_started() -> bool:
    # Not `backends_are_initialized`: it takes a lock that is held while peers are awaited.
    return xla_bridge._default_backend is not None


def may_use_tpu() -> bool:
    return importlib.util.find_spec("libtpu") is not None


def has_tpu() -> bool:
    """Whether a process of this host would compute on one."""
    is_wanted = "tpu" in (option("jax_platforms") or "tpu") and may_use_tpu()
    return is_wanted and hardware_utils.num_available_tpu_chips_and_device_id()[0] > 0


def may_use_gpu() -> bool:
    is_wanted = {"", "cuda", "gpu", "rocm"} & {*(option("jax_platforms") or "").split(",")}
    return bool(is_wanted) and importlib.util.find_spec("jax_plugins") is not None


def bind_gloo(address: Callable[[], str | None]) -> None:
    """Has the CPU back end's collectives use that address, if there is one when it starts."""

    def make_client() -> Any:
        client = distributed.global_state.client
        if client and option("jax_cpu_collectives_implementation") == "gloo" and (own := address()):
            return xla_bridge.make_cpu_client(jaxlib.make_gloo_tcp_collectives(client, own))
        return xla_bridge.make_cpu_client()

    xla_bridge.register_backend_factory("cpu", make_client, fail_quietly=False)


def on_cloud_tpu() -> bool:
    return bool(cloud_tpu_init.running_in_cloud_tpu_vm)


def option(name: str) -> Any:
    """The value of one of JAX's options, or None if this release lacks it."""
    return getattr(jax.config, name, None)


def is_whole_program(entry: bytes) -> bool:
    """JAX writes a file of its compilation cache in place, and never replaces a damaged one."""
    try:
        return bool(compilation_cache.decompress_executable(entry))
    except Exception:  # Each of its compressors has an error of its own.
        return False


def array_in(ref: Any) -> jax.Array:
    """The array that a `jax.Ref` holds now. `ref[...]` would copy it on the device."""
    held: jax.Array = ref._refs._buf
    return held


def assembler(
    shape: tuple[int, ...], dtype: Any, weak_type: bool, sharding: Any, committed: bool
) -> Callable[[list[Any], list[Any]], jax.Array]:
    """A function that builds such an array from NumPy shards and their local devices.

    It costs a third of `jax.make_array_from_callback`, and is the one way to keep a weak type.
    """
    aval = core.ShapedArray(shape, dtype, weak_type=weak_type)
    aval = core.update_aval_with_sharding(aval, sharding)
    if not sharding.addressable_devices:  # Such as another process's stage of a pipeline.
        return lambda _, __: PlainArray(aval, sharding, [], committed=True, _skip_checks=True)
    return functools.partial(pxla.batched_device_put, aval, sharding, committed=committed)
