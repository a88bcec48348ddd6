"""Decides where JAX's persistent compilation cache is of use.

Before JAX 0.12.2 it is not for several CPU processes. There, the key includes the process's index
and only process 0 writes, so the others compile anyway. A loaded program also gets another run id
than a compiled one, and on 0.12.1 a collective between the two never ends.
"""

import os

import jax
from absl import logging

from muster.runtime import _jax

_OFFER = "MUSTER_CACHE_DIR"


def cache_variables(directory: str | os.PathLike[str], processes: int) -> dict[str, str]:
    """The variables that let a restart reuse compiled programs. The user's own values win."""
    # With several processes, only offer the directory. Each decides once it knows its back end.
    where = "JAX_COMPILATION_CACHE_DIR" if processes == 1 else _OFFER
    defaults = {where: os.fspath(directory), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        # XLA's own caches would put the directory, which differs by host, into every program.
        defaults["JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES"] = "none"
    return {name: os.environ.get(name, value) for name, value in defaults.items()}


def decide_before_compiling() -> None:
    """For a process of several. Its script may yet choose a back end, or set up a cache.

    JAX reports the duration of each lowering, when the back end is known and nothing is compiled.
    """
    decided = False

    def listener(event: str, duration_secs: float, **_: str | int) -> None:
        nonlocal decided
        if not decided and _jax.backend_started():
            _decide()
            decided = True

    jax.monitoring.register_event_duration_secs_listener(listener)


def take_offer() -> None:
    if not _jax.option("jax_compilation_cache_dir"):
        jax.config.update("jax_compilation_cache_dir", os.environ.get(_OFFER))


def _decide() -> None:
    if jax.default_backend() != "cpu" or jax.__version_info__ >= (0, 12, 2):
        return take_offer()
    if _jax.option("jax_compilation_cache_dir") and _jax.option("jax_enable_compilation_cache"):
        logging.warning(
            "Turning JAX's persistent compilation cache off: of several CPU processes only the "
            "first can use it, and their collectives may then hang."
        )
    jax.config.update("jax_enable_compilation_cache", False)
