"""Decides where JAX's persistent compilation cache is of use.

It is not for several CPU processes. There, the key includes the process's index and only process 0
writes, so the others compile anyway. A loaded program also gets another run id than a compiled one,
and on jax 0.12.1 a collective between the two never ends.
"""

import importlib.metadata
import importlib.util
import os

import jax
from absl import logging

from muster.runtime import _jax, _launchers


def cache_variables(directory: str | os.PathLike[str], processes: int) -> dict[str, str]:
    """The variables that let a restart reuse compiled programs. The user's own values win."""
    if processes > 1 and _will_use_cpu() is not False:
        return {}
    defaults = {
        "JAX_COMPILATION_CACHE_DIR": os.fspath(directory),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    return {name: os.environ.get(name, value) for name, value in defaults.items()}


def keep_cache_off_cpus() -> None:
    """For a process of several. It also covers a directory that the script sets later."""
    if not _will_use_cpu():
        return
    if _jax.option("jax_compilation_cache_dir") and _jax.option("jax_enable_compilation_cache"):
        logging.warning(
            "Turning JAX's persistent compilation cache off: of several CPU processes only the "
            "first can use it, and their collectives may then hang."
        )
    jax.config.update("jax_enable_compilation_cache", False)


def _will_use_cpu() -> bool | None:
    """None if only starting the back end would tell."""
    if platforms := _jax.option("jax_platforms"):
        return bool(platforms.split(",")[0] == "cpu")
    if _jax.on_cloud_tpu():
        return False
    if not _has_plugins():
        return True
    return False if _launchers.visible_gpus() else None


def _has_plugins() -> bool:
    """The ways in which JAX finds back ends other than the CPU's."""
    return bool(
        _jax.may_use_tpu()
        or importlib.util.find_spec("jax_plugins")
        or importlib.metadata.entry_points(group="jax_plugins")
        or os.environ.get("PJRT_NAMES_AND_LIBRARY_PATHS")
    )
