import os
from unittest import mock

import pytest

from muster.runtime import _compilation, _jax
from tests.helpers import run_to_the_end, write_script


@pytest.mark.parametrize(
    ("platforms", "plugins", "gpus", "on_cpu"),
    [
        ("cpu", True, "0,1", True),
        ("cuda,cpu", True, "0,1", False),
        (None, False, "0,1", True),
        (None, True, "0,1", False),
        (None, True, "", None),
    ],
)
def test_several_processes_get_a_cache_only_if_they_surely_have_accelerators(
    platforms, plugins, gpus, on_cpu
):
    with (
        mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": gpus}, clear=True),
        mock.patch.object(_jax, "option", return_value=platforms),
        mock.patch.object(_compilation, "_has_plugins", return_value=plugins),
    ):
        assert _compilation._will_use_cpu() is on_cpu
        assert bool(_compilation.cache_variables("here", 2)) == (on_cpu is False)
        assert _compilation.cache_variables("here", 1)["JAX_COMPILATION_CACHE_DIR"] == "here"
        os.environ["JAX_COMPILATION_CACHE_DIR"] = "mine"
        assert _compilation.cache_variables("here", 1)["JAX_COMPILATION_CACHE_DIR"] == "mine"


@pytest.mark.compat
def test_the_users_own_cache_does_not_hang_a_second_run_on_cpus(tmp_path):
    script = write_script(
        tmp_path,
        """
        import jax, numpy as np
        from muster import runtime

        runtime.initialize()
        print(jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(np.ones(1)))
        """,
    )
    cache = _compilation.cache_variables(tmp_path / "cache", 1)
    for _ in range(2):
        statuses, outputs = run_to_the_end(script, 2, timeout=60, **cache)
        assert statuses == [0, 0]
        assert all("[2.]" in output and "compilation cache off" in output for output in outputs)
