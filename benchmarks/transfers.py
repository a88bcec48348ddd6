"""The memory of uploads and restores, and their speed on slow links. See docs/benchmarks.md.

python -m benchmarks.transfers [memory] [leaves] [bucket] [network] [reshard]
"""

import argparse
import contextlib
import ctypes
import gc
import json
import os
import pathlib
import re
import statistics
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from benchmarks import common, links
from benchmarks.common import MIB, ms, timed, times
from benchmarks.systems import Muster, Plain
from muster import checkpointing, runtime, testing
from tests import buckets, conftest  # noqa: F401  It keeps cloud clients off metadata servers.


def peak_beyond_now(action):
    """The MiB by which resident memory peaks above what it is now."""

    def kib(name):
        return int(re.search(rf"{name}:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1])

    jax.block_until_ready(jax.device_put(np.ones(1)))  # JAX frees old host buffers at such a call.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before = kib("VmRSS")
    seconds, _ = timed(action)
    return (kib("VmHWM") - before) >> 10, seconds


def measure_memory(root, kind, donate):
    target = common.abstract(common.even(32 if kind == "restore" else 1, 2048), 1)
    state = common.make(target)
    state = jax.tree.map(np.array, state) if kind == "NumPy" else state
    with checkpointing.CheckpointManager(root / "local", root / "store") as manager:
        manager.save(1, state)
        manager.wait_until_finished()
        if kind == "restore":
            return peak_beyond_now(lambda: manager.restore(state, donate=donate).state)
        return peak_beyond_now(manager.close)


def memory(_):
    cases = {
        "an upload of one JAX array": ("JAX", False),
        "an upload of one NumPy array": ("NumPy", False),
        "a restore of 32 leaves": ("restore", False),
        "the same with `donate=True`": ("restore", True),
    }
    rows = []
    for name, case in cases.items():
        with common.ram_directory() as root:
            ((peak, seconds),) = common.launch(measure_memory, root, *case, processes=1)
        rows.append([name, f"{peak:,}", f"{seconds:.1f}"])
    common.print_table("2 GiB of state", ["", "MiB beyond the state and the slots", "s"], rows)


def upload_leaves(root, count):
    with checkpointing.CheckpointManager(root / "local", root / "store") as manager:
        manager.save(1, jax.device_put([np.full(16, leaf, np.float32) for leaf in range(count)]))
        manager.wait_until_finished()
        return timed(manager.close)[0]


def leaves(_):
    rows = []
    for count in (5_000, 15_000, 50_000):
        with common.ram_directory() as root:
            (seconds,) = common.launch(upload_leaves, root, count, processes=1)
        rows.append([f"{count:,}", f"{seconds:.1f}", f"{seconds / count * 1e6:.0f}"])
    common.print_table("An upload of tiny leaves", ["leaves", "s", "µs a leaf"], rows)


def use_bucket(name, root, url, shapes, restores):
    from etils import epath
    from orbax.checkpoint._src.path import gcs_utils

    target, Plain.keep = common.abstract(shapes, 1), None  # Neither deletes anything.
    local, store = root / f"{restores}-{jax.process_index()}", epath.Path(url)
    # Orbax asks a Google service that has no emulator what kind of bucket this is.
    with mock.patch.object(gcs_utils, "_get_bucket_info", lambda _: gcs_utils._BucketInfo()):
        opening, system = timed(
            lambda: (Muster if name == "Muster" else Plain)(local, store, target, 1)
        )
        if restores:
            seconds, (step, state) = timed(system.restore)
            assert common.is_step(state, step)
            seconds += opening
        else:
            samples = []
            for step in range(4):
                state = common.make(target, step)
                samples.append(timed(lambda: (system.save(step, state), system.wait()))[0])  # noqa: B023
            seconds = statistics.median(samples[1:])
        system.manager.close()
    return seconds


@contextlib.contextmanager
def emulated_bucket():
    with (
        common.ram_directory() as root,
        pytest.MonkeyPatch.context() as patch,
        contextlib.contextmanager(buckets.serve)("gs", root, patch, latency=0.05),
    ):
        patch.chdir(pathlib.Path(__file__).parent.parent)
        yield root


def bucket(_):
    states = {
        "32 leaves, 64 MiB": common.even(32, 64),
        "1,000 leaves, 16 MiB": common.even(1000, 16),
    }
    rows = []
    for title, shapes in states.items():
        found = []
        for name in ("Muster", "Orbax plain"):
            with emulated_bucket() as root:
                for restores in (False, True):
                    arguments = name, root, "gs://bucket/run", shapes, restores
                    with testing.reuse_processes():  # A new job each time.
                        found.append(max(common.launch(use_bucket, *arguments)))
        for what, own, theirs in zip(("upload", "restore"), found[:2], found[2:], strict=True):
            rows.append([title, what, ms(own), ms(theirs), times(theirs / own)])
    headers = ["state a process", "", "Muster, ms", "Orbax plain, ms", "faster"]
    common.print_table("A bucket with 50 ms of latency", headers, rows)


def use_link(root, leaf_count, phase):
    """Prints the bytes that crossed the link to this process, and the seconds."""
    runtime.initialize()
    mesh, shape = common.mesh(1), (1 << 14, (1 << 13) // int(leaf_count))

    def target(*spec):
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        return [jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding)] * int(leaf_count)

    with checkpointing.CheckpointManager(f"{root}/host-{jax.process_index()}") as manager:
        if phase == "copies":
            state = list(common.make(dict(enumerate(target("fsdp")))).values())
            for step in range(5):
                manager.save(step, state := common.train_step(state))
            manager.wait_until_finished()
            stats = manager.save_stats()[-1]
            result = stats.bytes["copy"], stats.seconds["copy"]
        else:
            wanted = target("fsdp") if phase == "restore" else target(None, "fsdp")
            seconds, restored = timed(lambda: manager.restore(wanted))
            result = restored.sources["peer"], seconds
    print(json.dumps(result))


def across(spaces, *arguments):
    shared = os.environ | {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": links.ADDRESSES[0],
        "MASTER_PORT": "4000",
    }
    code = "import sys; from benchmarks import transfers; import jax;"
    code += "jax.config.update('jax_num_cpu_devices', 1); transfers.use_link(*sys.argv[1:])"
    children = [
        subprocess.Popen(
            ["ip", "netns", "exec", space, sys.executable, "-c", code, *map(str, arguments)],
            env=shared | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
        )
        for rank, space in enumerate(spaces)
    ]
    return json.loads([child.communicate(timeout=300)[0] for child in children][1].splitlines()[-1])


def network(_):
    phases = {"copies": "partner copies", "restore": "a wiped host's restore"}
    phases["reshard"] = "the same, from rows to columns"
    rows = []
    with links.shaped_link("1gbit", 0.005) as spaces:
        for count in (32, 1):
            with common.ram_directory() as root:
                for phase, name in phases.items():
                    if phase != "copies":
                        subprocess.run(["rm", "-rf", root / "host-1"], check=True)
                    size, seconds = across(spaces, root, count, phase)
                    rows.append(
                        [name, count, size // MIB, ms(seconds), f"{size / seconds / 125e6:.0%}"]
                    )
    headers = ["", "leaves", "MiB received", "ms", "of the link"]
    common.print_table("1 Gbit/s and 5 ms each way, 256 MiB a process", headers, rows)


def rows_to_columns(root):
    """What a process whose host was wiped receives, over what it keeps."""
    values, local = np.arange(1 << 22, dtype=np.float32).reshape(2048, -1), jax.process_index()

    def placed(*spec):
        sharding = NamedSharding(common.mesh(1), PartitionSpec(*spec))
        return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)

    with checkpointing.CheckpointManager(root / f"host-{local}") as manager:
        manager.save(1, placed("fsdp"))
    if local == 1:
        testing.wipe_host(root / "host-1")
    with checkpointing.CheckpointManager(root / f"host-{local}") as manager:
        restored = manager.restore(placed(None, "fsdp"))
    (shard,) = restored.state.addressable_shards
    assert np.array_equal(shard.data, values[shard.index])
    return restored.sources["peer"] / shard.data.nbytes


def reshard(_):
    rows = []
    for count in 2, 4, 8:
        with common.ram_directory() as root:
            rows.append([count, times(max(common.launch(rows_to_columns, root, processes=count)))])
    common.print_table("From rows to columns", ["processes", "received, of what it keeps"], rows)


if __name__ == "__main__":
    parts = (memory, leaves, bucket, network, reshard)
    common.run_parts(argparse.ArgumentParser(), **{part.__name__: part for part in parts})
