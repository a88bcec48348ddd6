"""Sees to it that the collectives of a new job can work, or says why they cannot."""

import contextlib
import functools
import ipaddress
import os
import socket

from muster.runtime import _jax, _rendezvous
from muster.runtime._jax import Coordinator
from muster.runtime._start import _launchers

_KEY = "muster/coordinator-address"
_PATIENCE = 60.0


def _is_loopback(host: str) -> bool:
    """Also if it leads nowhere."""
    with contextlib.suppress(OSError, ValueError):
        return ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0]).is_loopback
    return True


def give_gloo_an_address(service: Coordinator) -> None:
    """Gloo announces what the host's name resolves to, which on Debian and Ubuntu is 127.0.1.1."""
    host = service.address.rpartition(":")[0].strip("[]")
    if service.service_id == service.size - 1:  # If any process is on another host, this one is.
        with contextlib.suppress(OSError):
            host = str(socket.getaddrinfo(host, None)[0][4][0])
        service.set(_KEY, host.encode())
    if _is_loopback(socket.gethostname()):
        _jax.bind_gloo(functools.partial(_own_address, service, host))


def _own_address(service: Coordinator, host: str) -> str | None:
    if _is_loopback(host):
        host = (service.get(_KEY, _PATIENCE) or b"localhost").decode()
    return None if _is_loopback(host) else _rendezvous.route_to(host)


def refuse_a_shared_gpu(service: Coordinator, launch: _launchers.Launch) -> None:
    """For a process that takes all the GPUs that it sees. A script may have picked those."""
    visible = _launchers.visible_gpus(launch)
    is_confined = launch.launcher == "slurm" and visible != launch.gpus_on_node
    if not (visible and _jax.may_use_gpu()) or launch.owns_visible_gpus or is_confined:
        return
    if (launch.local_size or 1) <= visible:
        return
    seen = "/".join(os.environ.get(name, "") for name in _launchers.GPU_VARIABLES)
    if not service.claim(f"muster/gpus/{socket.gethostname()}/{seen}", b""):
        raise RuntimeError(
            f"This host runs {launch.local_size} processes, but has {visible} GPU(s), and NCCL "
            f"refuses two processes on one. Start at most {visible} here, or set "
            "JAX_PLATFORMS=cpu."
        )
