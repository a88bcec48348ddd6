"""RAM disks and memory limits that are too small for the usual slots."""

import contextlib
import gc
import os
import pathlib
import shutil
import subprocess
import sys
import threading
import uuid
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from muster import barrier, checkpointing, testing, training
from muster.checkpointing import CheckpointError
from muster.checkpointing._local import _memory
from tests.checkpointing import scenario as s
from tests.checkpointing import seams
from tests.helpers import ONE_DEVICE, command, logs, need, write_script

SHARE = 2 << 20


@contextlib.contextmanager
def disks(root, shares):
    with contextlib.ExitStack() as stack:
        for number, share in enumerate(shares):
            (path := s.host(root, number)).mkdir()
            mount = ["mount", "-t", "tmpfs", "-o", f"size={int(share * SHARE)}", "tmpfs", path]
            need(subprocess.run(mount).returncode == 0, "root, to mount a small disk")
            stack.callback(subprocess.run, ["umount", "--lazy", path], check=True)
        yield


def state(step, replicas=1):
    mesh = Mesh(np.array(jax.devices()).reshape(replicas, -1), ("replica", "fsdp"))
    sharding, size = NamedSharding(mesh, PartitionSpec("fsdp")), SHARE * jax.process_count() // 16
    values = [s.values(step + n, (size,)) for n in range(4)]
    return [jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for x in values]


def opened(root, **local):
    options = checkpointing.CheckpointManagerOptions(
        local=checkpointing.LocalCheckpointOptions(**local),
        persistent=checkpointing.PersistentCheckpointOptions(save_interval_steps=10),
    )
    return checkpointing.CheckpointManager(s.host(root), root / "store", options=options)


def train_lose_a_host_and_go_on(root, replicas):
    with logs() as messages, contextlib.suppress(s.Crash), opened(root) as manager:
        for step in range(25):
            manager.save(step, state(step, replicas))
        manager.wait_until_finished()
        assert manager.save(25, state(25, replicas))
        manager.wait_until_finished()
        barrier.wait()
        raise s.Crash
    del manager
    gc.collect()  # A new host has no file of the old one open.
    if jax.process_index() == 1:
        for path in s.host(root).iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    barrier.wait()
    with opened(root) as manager:
        restored = manager.restore(state(0, replicas))
        assert restored.step == 25 and not restored.sources["persistent"]
        s.assert_same(restored.state, state(25, replicas))
        for step in range(26, 33):
            manager.save(step, state(step, replicas), force=step > 30)
    s.assert_same(checkpointing.load(root / "store", state(0)).state, state(32))
    return messages


@pytest.mark.parametrize(
    ("shares", "replicas", "choice"),
    [
        ([3] * 4, 1, "max_to_keep=1, parity=4, and no local saves during an upload"),
        ([9, 9, 4.5, 9], 2, "max_to_keep=1, parity=4"),
        ([9, 6, 9, 9], 1, "max_to_keep=2, parity=4"),
    ],
)
def test_default_options_fit_the_smallest_disk_and_survive_a_host(
    tmp_path, shares, replicas, choice
):
    with disks(tmp_path, shares):
        said = testing.run(train_lose_a_host_and_go_on, tmp_path, replicas, processes=4)
    usual = "Some host has no room for max_to_keep=2, copies=2"
    assert said == [[f"{usual}, so the local tier has {choice}."], [], [], []]


def train_beside_a_slow_upload(root):
    release = threading.Event()
    with seams.before_publishing(lambda *_: release.wait(60)), opened(root) as manager:
        saved = [step for step in range(8) if manager.save(step, state(step))]
        assert saved == [0, 1] and not manager.should_save(8)
        release.set()
        manager.wait_until_finished()
        assert manager.save(8, state(8))
    with (
        seams.no_pauses_between_uploads(),
        seams.before_publishing(seams.raises(OSError("down"))),
        contextlib.suppress(s.Crash),
        opened(root) as manager,
    ):  # It leaves both slots taken, one by a step that must reach the store.
        manager.save(9, state(9), force=True)
        manager.save(11, state(11))
        seams.wait_for_the_local_save(manager)
        barrier.wait()
        raise s.Crash
    with opened(root) as manager:
        loop = training.Loop(manager, state(0), int, steps=40)
        seen = []
        for step, _ in loop:
            loop.state = state(step)
            loop.report(loss=np.nan if step == 23 and 23 not in seen else 1.0)
            seen.append(step)
        assert seen[0] >= 11 and seen.count(23) == 2 and not loop.skipped
    assert 9 in s.stored_steps(root)


def test_a_tight_fit_skips_saves_during_an_upload_and_a_loop_still_heals(tmp_path):
    with disks(tmp_path, [3] * 4):
        testing.run(train_beside_a_slow_upload, tmp_path, processes=4)


def outgrow(root):
    need = r"needs 5.\d MiB with max_to_keep=1, parity=4, .* its disk has room for 4.0 MiB"
    with pytest.raises(CheckpointError, match=f"save step 0.*{need}"), opened(root) as manager:
        manager.save(0, state(0))
    with (
        logs() as messages,
        pytest.raises(CheckpointError, match=r"No space.*needs .*copies=1"),
        opened(root, max_to_keep=4, copies=1) as manager,
    ):
        for step in range(1, 5):
            manager.save(step, state(step))
    assert messages[0].endswith("so that Muster chooses.")


def test_a_state_that_cannot_fit_fails_with_the_figures_unless_the_user_has_chosen(tmp_path):
    with disks(tmp_path, [2] * 4):
        testing.run(outgrow, tmp_path, processes=4)


@pytest.mark.parametrize("chosen", [{}, {"max_to_keep": 9}])
def test_a_real_cgroups_limit_never_gets_the_job_killed(tmp_path, chosen):
    parent = next(iter(_memory._cgroups(_memory.OWN_PROCESS)), tmp_path)
    limit = next((n for n in ("memory.limit_in_bytes", "memory.max") if (parent / n).exists()), "")
    need(bool(limit) and os.access(parent, os.W_OK), "a memory cgroup of one's own")
    source = f"""
        import os, pathlib, sys
        pathlib.Path(sys.argv[1], "cgroup.procs").write_text(str(os.getpid()))
        import numpy as np
        from muster import checkpointing as c

        state = np.ones(200 << 20, np.uint8)
        options = c.CheckpointManagerOptions(local=c.LocalCheckpointOptions(**{chosen}))
        with c.CheckpointManager(sys.argv[2], options=options) as manager:
            for step in range(9):
                state += 1
                manager.save(step, state)
    """
    (group := parent / f"muster-{uuid.uuid4()}").mkdir()
    try:
        need((group / limit).exists(), "the memory controller")
        (group / limit).write_text(str(1000 << 20))
        with disks(tmp_path, [2000]):
            script = write_script(tmp_path, source)
            result = command(sys.executable, script, group, s.host(tmp_path, 0), **ONE_DEVICE)
    finally:
        group.rmdir()
    said = "memory limit would leave the trainer no room" if chosen else "has max_to_keep=1"
    assert result.returncode == bool(chosen) and said in result.stderr, result.stderr


def test_every_limit_above_a_cgroup_of_version_2_counts(tmp_path):
    files = {
        "cgroup": "0::/outside/job/task\n",
        "mountinfo": f"35 24 0:30 /outside {tmp_path} rw shared:9 - cgroup2 cgroup2 rw\n",
    }
    for folder, limit, used in [(".", 900, 700), ("job", 500, 400), ("job/task", "max", 100)]:
        stat = "anon 10\nfile 90\nshmem 60\nactive_file 10\ninactive_file 20\n"
        own = {"max": f"{limit}\n", "current": f"{used}\n", "stat": stat}
        files |= {f"{folder}/memory.{name}": text for name, text in own.items()}
    (tmp_path / "job/task").mkdir(parents=True)
    for name, text in files.items():
        pathlib.Path(tmp_path, name).write_text(text)
    with mock.patch.object(_memory, "OWN_PROCESS", tmp_path):
        assert [pool[1:] for pool in _memory.cgroup_pools()] == [(500, 130, 60), (900, 230, 60)]
