"""XOR parity in place of copies."""

import subprocess
import sys

import jax
import numpy as np
import pytest

from muster import checkpointing, testing
from muster.checkpointing import CheckpointError, LocalCheckpointOptions
from tests.checkpointing import scenario as s
from tests.checkpointing import seams
from tests.helpers import logs

on_four = testing.multiprocess(processes=4)


def uneven(step):
    """Each process has a share of another size."""
    own = s.values(step, (1 + 70_001 * jax.process_index(),), np.int8)
    return s.state(step) | {"own": own}


def train(root, steps, **settings):
    with s.crashing(root, **settings) as manager:
        for step in steps:
            manager.save(step, uneven(step), process_state=s.position(step))


def recover(root, step, **settings):
    with s.crashing(root, **settings) as manager:
        restored = manager.restore(uneven(0))
    s.assert_same(restored.state, uneven(step))
    assert restored.process_states == {p: s.position(step, p) for p in range(4)}
    return restored.sources


@on_four
@pytest.mark.parametrize(
    ("parity", "hosts"),
    [(2, [0, 1, 2, 3]), (3, [0, 1, 2, 3]), (2, [0, 0, 1, 2]), (8, [0, 1, 1, 1])],
)
def test_any_one_host_is_rebuilt(tmp_path, parity, hosts):
    train(tmp_path, [1, 2, 3], parity=parity, hosts=hosts, store=False)
    for victim in set(hosts):
        new = [9 + victim if host == victim else host for host in hosts]
        sources = recover(tmp_path, 3, parity=parity, hosts=new[::-1], store=False)
        assert sources["peer"]


@on_four
@pytest.mark.parametrize("harm", ["flip", "truncate", "delete", "manifest"])
def test_a_damaged_host_is_rebuilt_and_the_store_takes_over_from_two(tmp_path, harm):
    def damage(host):
        how = {"how": harm} if harm != "manifest" else {"manifest": True}
        s.once(testing.damage_file, s.host(tmp_path, host), **how)

    train(tmp_path, [2, 3], parity=4, every=2, keep=1)
    damage(3)
    assert not recover(tmp_path, 3, parity=4)["persistent"]
    s.once(testing.wipe_host, s.host(tmp_path, 1))
    with s.crashing(tmp_path, parity=4) as manager:
        restored = manager.restore(uneven(0))
    # One flipped bit spoils only the shards that share its unit, so the step may yet be whole.
    assert restored.step == 2 or harm == "flip"
    s.assert_same(restored.state, uneven(restored.step))


@on_four
def test_each_group_can_lose_a_host_and_a_rebuilt_step_can_be_uploaded(tmp_path):
    train(tmp_path, [1], parity=2)
    for host in (0, 1):
        s.once(testing.wipe_host, s.host(tmp_path, host))
    with s.manager(tmp_path) as manager:  # The reader need not have the option.
        assert manager.latest_step() == 1
    assert recover(tmp_path, 1, hosts=[5, 6, 7, 8])["persistent"]


@on_four
def test_bytes_that_change_on_their_way_fail_the_save(tmp_path):
    def noisy(buffers):
        if len(buffers) > 1 and jax.process_index() == 2:
            buffers[1][0] ^= 1

    with s.manager(tmp_path, parity=4, asynchronous=False) as manager:
        with (
            seams.after_receiving(noisy),
            pytest.raises(CheckpointError, match=r"process 2: .*changed on their way"),
        ):
            s.save(manager, [1])
        s.save(manager, [1])


def test_fewer_processes_and_an_export_rebuild_a_lost_host(tmp_path):
    testing.run(_train_with_parity, tmp_path, processes=4)
    testing.wipe_host(s.host(tmp_path, 0))
    left = [s.host(tmp_path, host) for host in (1, 2, 3)]
    run = seams.open_run(*left)
    assert [run.spare_hosts(entry) for entry in run.catalog.live] == [0, 0]
    command = [sys.executable, "-m", "muster.cli", "export", *left, "--to", tmp_path / "out"]
    subprocess.run(command, check=True, timeout=120)
    s.assert_same(checkpointing.load(tmp_path / "out", s.state(0)).state, s.state(2))
    testing.run(_recover_on_three, tmp_path, processes=3)


def _train_with_parity(root):
    s.train(root, [1, 2], parity=4, store=False)
    run = seams.open_run(*(s.host(root, host) for host in range(4)))
    assert [run.spare_hosts(entry) for entry in run.catalog.live] == [1, 1]


def _recover_on_three(root):
    s.recover(root, 2, parity=3, store=False, hosts=[1, 2, 3])


def test_bad_options_and_too_few_hosts_are_named(tmp_path):
    with pytest.raises(ValueError, match="parity must be at least 2"):
        LocalCheckpointOptions(parity=1)
    with pytest.raises(ValueError, match=r"parity replaces copies.*copies is 3"):
        LocalCheckpointOptions(parity=np.int64(4), copies=3)
    with logs() as messages:
        s.train(tmp_path, [1], parity=4)
    assert messages[0].startswith("parity=4, but the job has 1 host(s), so no parity is kept")
    s.recover(tmp_path, 1)
