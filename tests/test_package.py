import configparser
import importlib
import re
import sys

import pytest

from tests.helpers import ROOT, command

EXPORTS = {
    "runtime": "Initialization device_put_sharded initialize initialize_runtime_to_distributed_ids "
    "strip_sharding wait_for_devices_ready wait_for_slices",
    "barrier": "BarrierError BarrierTimeout WaitTimes Whereabouts all_gather barrier_sync_fn "
    "broadcast detect_divergence progress scope stragglers unique_name wait wait_async wait_times "
    "watchdog",
    "checkpointing": "BadNumbers CheckpointError CheckpointManager CheckpointManagerOptions "
    "LocalCheckpointOptions PersistentCheckpointOptions Restored SaveStats follow load",
    "testing": "Delay Kill Killed ProcessFailure damage_file isolated_barriers multiprocess "
    "reuse_processes run wipe_host",
    "training": "Diverged Loop",
    "launcher": "",
    "cli": "",
}


def sources():
    return [path for package in EXPORTS for path in (ROOT / package).rglob("*.py")]


@pytest.mark.parametrize("package", EXPORTS)
def test_exports_are_pinned(package):
    module = importlib.import_module(f"muster.{package}")
    assert module.__all__ == EXPORTS[package].split()
    public = {name for name in vars(module) if not name.startswith("_")}
    assert public - {"orbax_compat", "orbax_v0", "orbax_v1"} == set(module.__all__)
    assert (ROOT / package / "py.typed").exists()


def test_every_folder_of_source_is_packaged():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    folders = {".".join(("muster", *path.parent.relative_to(ROOT).parts)) for path in sources()}
    assert set(setup["options"]["packages"].split()) == folders


def test_one_file_touches_private_jax():
    users = [path.name for path in sources() if re.search(r"jax\._src|jaxlib", path.read_text())]
    assert users == ["_jax.py"]


def test_nothing_imports_pickle():
    assert not [p for p in sources() if re.search(r"(import|from) \w*pickle", p.read_text())]


@pytest.mark.compat
def test_importing_starts_no_back_end_and_no_orbax():
    code = (
        "import sys, muster.runtime, muster.barrier, muster.checkpointing, muster.testing;"
        "from jax._src import xla_bridge;"
        "print(xla_bridge.backends_are_initialized(), 'orbax' in sys.modules)"
    )
    assert command(sys.executable, "-c", code).stdout.split() == ["False", "False"]


def test_a_trainer_does_not_import_the_launcher():
    code = (
        "import sys, muster.runtime, muster.barrier, muster.checkpointing;"
        "print([name for name in sys.modules if name.startswith('muster.launcher')])"
    )
    assert command(sys.executable, "-c", code).stdout == "[]\n"
