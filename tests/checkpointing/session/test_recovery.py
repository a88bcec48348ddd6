"""Losses and damage, on four processes with a directory each."""

import itertools
import shutil

import jax
import numpy as np
import pytest

from muster import barrier, testing
from muster.checkpointing import CheckpointError
from tests.checkpointing import scenario as s
from tests.checkpointing import seams
from tests.helpers import logs

on_four = testing.multiprocess(processes=4)


def wipe(root, *hosts):
    for host in hosts:
        s.once(testing.wipe_host, s.host(root, host))


def everyones(messages):
    return "\n".join(message for own in barrier.all_gather(messages).values() for message in own)


@on_four
@pytest.mark.parametrize(
    ("replicas", "lost", "expected"),
    [
        (2, [], 6),
        (2, [1], 6),
        (2, [0, 3], 6),
        (2, [1, 2], 6),
        (2, [0, 1], 6),
        (2, [0, 2], 4),
        (2, [0, 1, 2, 3], 4),
        (1, [], 6),
        (1, [0], 6),
        (1, [3], 6),
        (4, [2], 6),
    ],
)
def test_lost_hosts(tmp_path, replicas, lost, expected):
    # Step 4 stays in the slots until its upload has ended, and would then come from them in part.
    s.train(tmp_path, range(1, 7), replicas, every=4, asynchronous=expected != 4)
    wipe(tmp_path, *lost)
    with s.crashing(tmp_path) as manager:
        assert manager.latest_step() == expected
        restored = s.check(manager, expected, replicas)
    assert restored.process_state == s.position(expected)
    needed = 4 * (24 * 5 + 3 * 48) * replicas // 4 + 4 * 8
    assert sum(restored.sources.values()) == needed
    if expected == 4:
        assert restored.sources["persistent"] == needed
    elif jax.process_index() in lost:
        assert restored.sources["peer"] == needed


@on_four
def test_three_copies_survive_any_two_hosts_again_and_again(tmp_path):
    s.train(tmp_path, [0], copies=3, store=False)
    for step, lost in enumerate(itertools.combinations(range(4), 2)):
        wipe(tmp_path, *lost)
        with s.crashing(tmp_path, copies=3, store=False) as manager:
            s.check(manager, step)
            s.save(manager, [step + 1])  # One save brings back full redundancy.


@on_four
def test_processes_that_share_a_directory_count_as_one_host(tmp_path):
    s.train(tmp_path, range(1, 5), 2, hosts=[0, 1, 0, 1])  # Each shard's replicas share a host.
    files = len(list(s.host(tmp_path, 1).rglob("*.own")))
    wipe(tmp_path, 0)
    with s.crashing(tmp_path, hosts=[1, 1, 1, 0]) as manager:
        restored = s.check(manager, 4, 2)
        s.save(manager, range(5, 9), 2)
    assert (restored.sources["peer"] == 0) == (jax.process_index() < 3)
    assert (files, len(list(s.host(tmp_path, 1).rglob("*.own")))) == (2 * 3, 3 * 3)
    with s.crashing(tmp_path, hosts=[0, 0, 0, 1]) as manager:
        s.check(manager, 8, 2)
        s.save(manager, range(9, 12), 2)
    assert len(list(s.host(tmp_path, 1).rglob("*.own"))) == 3  # max_to_keep + 1


@on_four
@pytest.mark.parametrize("replicas", [1, 2, 4])
def test_permuted_ids_another_mesh_and_numpy_targets(tmp_path, replicas):
    s.train(tmp_path, [5, 6], 2)
    with s.crashing(tmp_path, hosts=[3, 0, 1, 2]) as manager:
        assert s.check(manager, 6, replicas).process_state == s.position(6)
        restored = manager.restore({"columns": np.zeros((3, 48), np.int32)}, partial=True)
    s.assert_same(restored.state, {"columns": s.values(6, (3, 48), np.int32)})


def save_with_local_leaves(root):
    s.train(root, [6], 2)
    with s.crashing(root / "mixed") as manager:
        manager.save(1, {"same": np.ones(2), "own": np.full(2, jax.process_index()), **s.state(1)})


def restore_resized(root, hosts):
    restored = s.recover(root, 6, hosts=hosts)
    with pytest.raises(ValueError, match="saved by 4 processes"):
        _ = restored.process_state
    with s.crashing(root / "mixed", hosts=[0, 2, 1, 3, 4, 5]) as manager:
        assert manager.restore({"same": np.zeros(2)}, partial=True).state["same"].tolist() == [1, 1]
        with pytest.raises(ValueError, match="own differed between processes"):
            manager.restore({"own": np.zeros(2, int)}, partial=True)
        with pytest.raises(ValueError, match=r"rows has no sharding.*for 4 devices"):
            manager.restore({"rows": jax.ShapeDtypeStruct((24, 5), np.float32)}, partial=True)


def test_fewer_and_more_processes(tmp_path):
    testing.run(save_with_local_leaves, tmp_path, processes=4)
    testing.run(restore_resized, tmp_path, [3, 2], processes=2)
    testing.run(restore_resized, tmp_path, [5, 4, 3, 2, 1, 0], processes=6)


@on_four
@pytest.mark.parametrize("how", ["flip", "truncate", "delete"])
@pytest.mark.parametrize("manifest", [False, True])
def test_damage_leads_to_another_copy_and_then_to_an_older_step(tmp_path, how, manifest):
    s.train(tmp_path, [5, 6], 2)
    for host, expected in ((0, 6), (2, 5)):
        path = s.once(testing.damage_file, s.host(tmp_path, host), how, step=6, manifest=manifest)
        with logs() as messages:
            s.recover(tmp_path, expected, 2)
        assert path in everyones(messages)
    with s.crashing(tmp_path) as manager:
        with pytest.raises(CheckpointError, match="Cannot restore step 6"):
            manager.restore(s.state(0, 2), step=6)
        s.check(manager, 5, 2)
        s.save(manager, [6], 2, salt=50)
    s.recover(tmp_path, 6, 2, salt=50)


@on_four
def test_good_pieces_of_two_damaged_copies_make_a_whole(tmp_path):
    s.train(tmp_path, [6], 2)
    for path in s.host(tmp_path).rglob("*.own"):
        data = bytearray(path.read_bytes())
        half = len(data) // 2 // 64 * 64
        start = 0 if jax.process_index() < 2 else half
        if jax.process_index() % 2 == 0:
            data[start] ^= 1
        path.write_bytes(data)
    s.recover(tmp_path, 6, 2)


@on_four
def test_it_never_starts_over_silently(tmp_path):
    s.train(tmp_path, [1])
    wipe(tmp_path, 1, 2)
    with (
        s.crashing(tmp_path) as manager,
        pytest.raises(
            CheckpointError, match=r"none can be recovered(.|\n)*no host has columns\[0:3, 12:24\]"
        ),
    ):
        manager.restore(s.state(0))
    for host in (0, 3):
        s.once(testing.damage_file, s.host(tmp_path, host), manifest=True)
    with s.crashing(tmp_path) as manager, pytest.raises(CheckpointError, match="checksum"):
        manager.restore(s.state(0))
    with s.crashing(tmp_path) as manager, pytest.raises(CheckpointError, match="none can be"):
        s.save(manager, [0])


@testing.multiprocess(processes=2)
def test_an_old_timeline_on_a_returning_host_loses_to_a_newer_one_that_is_half_replaced(tmp_path):
    s.train(tmp_path, [8, 9], store=False)
    s.train(tmp_path, [99, 100], store=False, hosts=[0, 2])
    failing = seams.before_slot("write", seams.raises(OSError()))
    with failing, pytest.raises(CheckpointError):  # The timeline is recorded, but no commit.
        s.train(tmp_path, [101], store=False, hosts=[0, 2])
    barrier.wait()
    s.recover(tmp_path, 100, store=False)


@on_four
@pytest.mark.parametrize("store", [True, False])
def test_a_rollback_abandons_later_steps_even_on_a_host_that_returns(tmp_path, store):
    s.train(tmp_path, range(5, 10), keep=5, store=store)
    s.once(shutil.copytree, s.host(tmp_path, 1), s.host(tmp_path, "old"))
    with s.crashing(tmp_path, keep=5, store=store) as manager:
        s.check(manager, 5, step=5)
        assert manager.all_steps() == [5]
        s.save(manager, [6], salt=100)
    s.recover(tmp_path, 6, salt=100, store=store)
    restored = s.recover(tmp_path, 6, salt=100, store=store, hosts=[0, "old", 2, 3])
    assert jax.process_index() != 1 or restored.sources["local"] == 0


@on_four
@pytest.mark.parametrize("store", [True, False])
def test_a_host_with_another_runs_files_contributes_nothing(tmp_path, store):
    s.train(tmp_path, [3], store=store)
    s.train(tmp_path / "other", [3, 50], store=store)
    wipe(tmp_path, 0)
    s.once(shutil.copytree, s.host(tmp_path / "other", 0), s.host(tmp_path, 0))
    s.recover(tmp_path, 3, store=store)


@on_four
def test_a_rollback_is_recorded_in_the_persistent_tier(tmp_path):
    s.train(tmp_path, [1000, 2000], keep_period=1000)
    with s.crashing(tmp_path) as manager:
        s.check(manager, 1000, step=1000)
        s.save(manager, [1001])
    wipe(tmp_path, 0, 1, 2, 3)
    (aside,) = (tmp_path / "store").glob("muster-abandoned/*/2000")
    s.once(shutil.copytree, aside, tmp_path / "store" / "2000")  # As if a kill had come first.
    with s.crashing(tmp_path) as manager:
        assert manager.all_steps() == [1000]
        s.check(manager, 1000)
        s.save(manager, [2000], salt=7)
    wipe(tmp_path, 0, 1, 2, 3)
    s.recover(tmp_path, 2000, salt=7)


@on_four
def test_close_persists_a_step_that_was_only_restored(tmp_path):
    s.train(tmp_path, [3])
    wipe(tmp_path, 2)
    s.once(testing.damage_file, s.host(tmp_path, 0))
    with s.manager(tmp_path) as manager:
        s.check(manager, 3)
    wipe(tmp_path, 0, 1, 2, 3)
    s.recover(tmp_path, 3, 2)
