"""Starts JAX's distributed system, or says why not."""

import dataclasses
import os
import re
from typing import Any

import jax
from absl import logging

from muster.runtime import (
    _identity,
    _jax,
    _link,
    _monitored,
    _rendezvous,
    _text,
)
from muster.runtime._checks import check_integer
from muster.runtime._link import Point
from muster.runtime._start import _collectives, _compilation, _launchers

_LOOPBACKS = (_rendezvous.LOOPBACK, "localhost")
_LEFT_BEHIND, _A_MONTH = 300, 30 * 86400  # Seconds.
_HEAD_START = 10.0  # Seconds for the coordinator to listen. Any further wait is left to JAX.


@dataclasses.dataclass(frozen=True)
class Initialization:
    """What `initialize` did.

    Attributes:
        started: Whether this call started JAX's distributed system.
        reason: Why it did, or did not.
        launcher: "muster", "torchrun", "openmpi", "mpich", "slurm", "tpu", "kubernetes" or None.
    """

    started: bool
    reason: str
    launcher: str | None = None


def initialize(
    coordinator_address: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *,
    skip: bool | str = False,
    **jax_kwargs: Any,
) -> Initialization:
    """Starts JAX's distributed system under any launcher, or does nothing when alone.

    Every process calls this, before any JAX computation. Explicit arguments win over what the
    launcher says. For several CPU processes on JAX before 0.12.2, it turns JAX's persistent
    compilation cache off, which gains them nothing and can hang them. From then on, one process
    that raises or dies ends them all within seconds.

    Args:
        coordinator_address: HOST:PORT where process 0 will listen.
        num_processes: The size of the job.
        process_id: This process's place in it.
        skip: True, or a reason as text, leaves the distributed system alone.
        **jax_kwargs: Passed on to `jax.distributed.initialize`.
    """
    _link.hold_spare_at(Point.INITIALIZE)
    if reason := _reason_to_skip(skip):
        return _not_started(reason)
    address = coordinator_address or os.environ.get("JAX_COORDINATOR_ADDRESS")
    size = None if num_processes is None else check_integer("num_processes", num_processes, 1)
    rank = None if process_id is None else check_integer("process_id", process_id, 0)
    launch = _detect(complete=None not in (address, size, rank))
    if launch:
        size, rank = size or launch.size, launch.rank if rank is None else rank
    launcher = launch.launcher if launch else None
    if size is not None and rank is not None and rank >= size:
        raise ValueError(f"process_id must be below num_processes ({size}), but is {rank}.")
    if size == 1:
        _compilation.take_offer()
        return _not_started("the job has a single process", launcher)

    if not launch and None in (address, size, rank):
        if launcher := _left_to_jax(jax_kwargs):
            _check_in_time()
            _start(address, size, rank, jax_kwargs)
            return Initialization(True, "JAX detected the cluster", launcher)
        if (address, size, rank) == (None, None, None):
            return _not_started("no launcher was found, so this is a single process")
        given = {"coordinator_address": address, "num_processes": size, "process_id": rank}
        missing = " and ".join(name for name, value in given.items() if value is None)
        raise ValueError(f"No launcher was found to supply {missing}. Pass it to initialize().")

    _check_in_time()
    takes_all = False
    if launch and not _jax.on_cloud_tpu() and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
        gpus = _launchers.local_gpus(launch, _launchers.visible_gpus(launch))
        takes_all = jax_kwargs.setdefault("local_device_ids", gpus) is None
    with launch.meet() if launch and not address else _rendezvous.given(address or "") as address:
        _connect(address.strip(), size, rank, launch, jax_kwargs)
    if launch and takes_all and (service := _jax.coordinator()):
        _collectives.refuse_a_shared_gpu(service, launch)
    return Initialization(True, f"this is process {rank} of {size}, at {address}", launcher)


def _reason_to_skip(skip: bool | str) -> str | None:
    if skip:
        return skip if isinstance(skip, str) else "skip=True was passed"
    if jax.distributed.is_initialized():
        return "it is already initialised"
    if {"proxy", "pathways"} & set((_jax.option("jax_platforms") or "").split(",")):
        return "the back end has a single controller (Pathways)"
    return None


def _not_started(reason: str, launcher: str | None = None) -> Initialization:
    logging.info("Not starting JAX's distributed system: %s.", _text.printable(reason))
    return Initialization(False, reason, launcher)


def _detect(complete: bool) -> _launchers.Launch | None:
    try:
        return _launchers.detect(os.environ)
    except ValueError:
        # All arguments were given, so a bad variable of the launcher's does not matter.
        if complete:
            return None
        raise


def _left_to_jax(jax_kwargs: dict[str, Any]) -> str | None:
    if (method := jax_kwargs.get("cluster_detection_method")) not in (None, "deactivate"):
        return str(method)
    if _jax.on_cloud_tpu():
        return "tpu"
    # JAX supports indexed Jobs. Any other pod, such as a notebook's, is alone.
    if "KUBERNETES_SERVICE_HOST" in os.environ and "JOB_COMPLETION_INDEX" in os.environ:
        return "kubernetes"
    return None


def _check_in_time() -> None:
    if _jax.backend_started():
        raise RuntimeError(
            "runtime.initialize() came too late: JAX's back end has already started. Move the "
            "call above the first use of jax.devices(), jax.numpy or jax.random, including any "
            "in modules that are imported earlier."
        )


def _connect(
    address: str,
    size: int | None,
    rank: int | None,
    launch: _launchers.Launch | None,
    jax_kwargs: dict[str, Any],
) -> None:
    if not (match := re.fullmatch(r"(\S+):([0-9]{1,5})", address)) or not 0 < int(match[2]) < 2**16:
        raise ValueError(f"The coordinator's address must be HOST:PORT, but is {address!r}.")
    jax_kwargs.setdefault("cluster_detection_method", "deactivate")
    host, by_muster = match[1].strip("[]"), launch is not None and launch.launcher == "muster"
    local = host in _LOOPBACKS
    # Other launchers may tell process 0 a loopback address, and the other hosts a real one.
    private = local and (by_muster or not (launch and launch.spread))
    # Behind NAT, the address that `muster run` announces is not one that the host can listen on.
    is_only_address = private or (by_muster and rank == 0 and _rendezvous.is_own(host))
    if is_only_address and "JAX_COORDINATOR_BIND_ADDRESS" not in os.environ:
        # The service may have no password, and JAX would offer it on every interface.
        jax_kwargs.setdefault("coordinator_bind_address", address)
    if rank and (local or by_muster):
        # A gRPC client that comes a millisecond too soon waits a second to try again.
        _rendezvous.first_listener([host], int(match[2]), _HEAD_START)
    _start(address, size, rank, jax_kwargs)


def _start(
    address: str | None, size: int | None, rank: int | None, jax_kwargs: dict[str, Any]
) -> None:
    bound = str(jax_kwargs.get("coordinator_bind_address")).rpartition(":")[0].strip("[]")
    is_only_address = address and jax_kwargs.get("coordinator_bind_address") == address
    if not any(name.startswith("mtls_") for name in jax_kwargs):
        jax_kwargs = jax_kwargs | _identity.coordinator_credentials()
    hub = _rendezvous.LOOPBACK if bound in _LOOPBACKS else bound if is_only_address else ""
    with _monitored.failing_fast(bind=hub) as is_monitored:
        if is_monitored and "shutdown_timeout_seconds" not in jax_kwargs:
            # JAX would abort a process that works on after the others. The monitor ends only one
            # that waits for them.
            jax_kwargs = jax_kwargs | {"shutdown_timeout_seconds": _A_MONTH}
            _monitored.progress_page.left_behind_after = _LEFT_BEHIND
        with _jax.client_shutdown_timeout(jax_kwargs.get("shutdown_timeout_seconds")):
            jax.distributed.initialize(address, size, rank, **jax_kwargs)
    if service := _jax.coordinator():
        _collectives.give_gloo_an_address(service)
    _compilation.decide_before_compiling()
