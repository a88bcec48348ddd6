import jax
import pytest

from tests.checkpointing import seams
from tests.helpers import run_to_the_end, write_script

pytestmark = pytest.mark.compat

WORKS_ON_CPUS = jax.__version_info__ >= (0, 12, 2)


def test_the_users_own_cache_does_not_hang_a_second_run_on_cpus(tmp_path):
    script = write_script(
        tmp_path,
        """
        import jax, numpy as np
        from muster import runtime

        runtime.initialize()
        jax.config.update("jax_compilation_cache_dir", f"{__file__}.cache")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        print(jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(np.ones(1)))
        """,
    )
    for _ in range(2):
        statuses, outputs = run_to_the_end(script, 2, timeout=60)
        assert statuses == [0, 0]
        assert all("[2.]" in output for output in outputs)
        assert all(("compilation cache off" in output) != WORKS_ON_CPUS for output in outputs)
    assert bool(list(tmp_path.glob("*.cache/*"))) == WORKS_ON_CPUS


@pytest.mark.parametrize(
    ("back_end", "own", "used"),
    [
        ("cpu", "", {"offered"} if WORKS_ON_CPUS else set()),
        ("gpu", "", {"offered"}),
        ("gpu", "own", {"own"}),
    ],
)
def test_several_processes_take_the_launchers_cache_where_it_works(tmp_path, back_end, own, used):
    script = write_script(
        tmp_path,
        """
        import sys, jax
        from muster import runtime

        runtime.initialize()
        jax.default_backend = lambda: sys.argv[1]
        jax.jit(lambda x: x + 1)(1)
        """,
    )
    variables = seams.cache_variables(tmp_path / "offered", 2)
    if own:
        variables["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path / own)
    statuses, outputs = run_to_the_end(script, 2, back_end, **variables)
    assert statuses == [0, 0] and "compilation cache off" not in outputs[0]
    assert {entry.parent.name for entry in tmp_path.glob("*/*-cache")} == used
