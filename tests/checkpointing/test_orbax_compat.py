"""One script, written for Orbax's emergency manager, runs on both libraries."""

import contextlib
import importlib
import itertools
import json
import threading
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from muster import barrier, testing
from muster.checkpointing import BadNumbers, orbax_compat
from tests.checkpointing import scenario as s
from tests.checkpointing import seams

pytestmark = pytest.mark.compat

ORBAX = "orbax.checkpoint.experimental.emergency.checkpoint_manager"
MUSTER = "muster.checkpointing.orbax_compat"
Local, policies = orbax_compat.LocalCheckpointOptions, ocp.checkpoint_managers


def arrays(step, replicas=2):
    return {name: leaf for name, leaf in s.state(step, replicas).items() if name != "step"}


def script(library, root, local, last, replicas=2):
    """Resumes, and trains up to step `last`. The arguments are those of MaxText and axlearn."""
    emergency = importlib.import_module(library)
    if not ocp.multihost.is_runtime_to_distributed_ids_initialized():
        ocp.multihost.initialize_runtime_to_distributed_ids()
        ocp.multihost.initialize_distributed_to_device_ids()
    state = arrays(0, replicas)
    abstract = jax.tree.map(ocp.utils.to_shape_dtype_struct, state)
    s.host(root / local).mkdir(parents=True, exist_ok=True)
    manager = emergency.CheckpointManager(
        s.host(root / local),
        root / "store",
        global_mesh=state["rows"].sharding.mesh,
        abstract_state=abstract,
        options=emergency.CheckpointManagerOptions(
            local=emergency.LocalCheckpointOptions(save_interval_steps=2, max_to_keep=2),
            persistent=emergency.PersistentCheckpointOptions(save_interval_steps=4, max_to_keep=5),
            replica_axis_index=0,
            async_options=emergency.checkpoint_manager.AsyncOptions(timeout_secs=100),
            step_name_format=ocp.step.standard_name_format(
                step_prefix="step", step_format_fixed_length=8
            ),
            cleanup_tmp_directories=True,
        ),
        logger=None,
    )
    resumed = manager.latest_step()
    if resumed is not None:
        args = ocp.args.Composite(state=ocp.args.PyTreeRestore(item=abstract, partial_restore=True))
        s.assert_same(manager.restore(resumed, args=args).state, arrays(resumed, replicas))
    saved = []
    for step in range(0 if resumed is None else resumed + 1, last + 1):
        state = arrays(step, replicas)
        save_args = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=2**20), state)
        item = ocp.args.PyTreeSave(state, save_args=save_args, ocdbt_target_data_file_size=2**21)
        assert not manager.reached_preemption(step)
        saved += [step] * manager.save(step, args=ocp.args.Composite(state=item))
        manager.wait_until_finished()
        manager.check_for_errors()
        barrier.wait()
    primary = manager.in_primary_slice
    manager.close()
    barrier.wait()
    items = {path.name for path in (root / "store").glob("step_*/*") if path.is_dir()} - {"muster"}
    steps = sorted(path.name for path in manager.directory.glob("step_*"))
    return {"resumed": resumed, "saved": saved, "primary": primary, "items": items, "steps": steps}


def test_one_script_gives_the_same_on_both_and_each_goes_on_from_the_other(tmp_path):
    with testing.reuse_processes():  # Orbax's barrier names cannot be used twice in a job.

        def run(library, name, local, last):
            return testing.run(
                script, library, tmp_path / name, local, last, processes=2, devices_per_process=2
            )

        theirs, ours = run(ORBAX, "one", "a", 4), run(MUSTER, "two", "a", 4)
        assert ours == theirs
        assert (ours[0]["saved"], ours[0]["items"]) == ([0, 2, 4], {"default"})
        assert run(MUSTER, "one", "a", 8)[0]["resumed"] == 4
    with testing.reuse_processes():
        assert run(ORBAX, "one", "b", 12)[0]["resumed"] == 8
        assert run(MUSTER, "one", "a", 12)[0]["resumed"] == 12


def test_with_one_replica_the_item_is_state_on_both(tmp_path):
    with mock.patch.object(ocp.multihost, "is_runtime_to_distributed_ids_initialized"):
        assert script(MUSTER, tmp_path, "a", 4, replicas=1)["items"] == {"state"}
        assert script(ORBAX, tmp_path, "b", 8, replicas=1) | {"steps": None} == {
            "resumed": 4,
            "saved": [8],
            "primary": True,
            "items": {"state"},
            "steps": None,
        }
        assert script(MUSTER, tmp_path, "a", 8, replicas=1)["resumed"] == 8


def manager(root, **arguments):
    local = orbax_compat.LocalCheckpointOptions(save_interval_steps=1, max_to_keep=2)
    arguments.setdefault("options", orbax_compat.CheckpointManagerOptions(local=local))
    state = arrays(0)
    return orbax_compat.CheckpointManager(
        s.host(root), root / "store", state["rows"].sharding.mesh, state, **arguments
    )


def both(step):
    return ocp.args.Composite(
        state=ocp.args.StandardSave(arrays(step)), dataset=ocp.args.JsonSave({"at": step})
    )


def test_a_persistent_step_keeps_its_dataset_until_its_successor_is_published(tmp_path):
    tier = orbax_compat.PersistentCheckpointOptions(save_interval_steps=5, max_to_keep=1)
    local = orbax_compat.LocalCheckpointOptions(save_interval_steps=1)
    settings = {"options": orbax_compat.CheckpointManagerOptions(local=local, persistent=tier)}
    settings["persistent_non_replicated_directory"] = tmp_path / "data"
    over = threading.Event()
    with manager(tmp_path, **settings) as opened:
        opened.save(5, both(5))
        opened.wait_until_finished()
        with seams.store_that(lambda _: over.wait(60)):
            for step in range(6, 14):
                opened.save(step, both(step))
            kept = s.stored_steps(tmp_path), (tmp_path / "data" / "5").exists()
            over.set()
    assert kept == ([5], True)


def test_latest_step_will_restore_with_its_dataset_even_after_damage(tmp_path):
    with (
        pytest.raises(s.Crash),
        manager(tmp_path, persistent_non_replicated_directory=tmp_path / "data") as first,
    ):
        for step in range(8):
            first.save(step, both(step))
        assert not first.save(3, both(3))
        first.wait_until_finished()
        raise s.Crash
    assert len(list((tmp_path / "data").iterdir())) <= 5
    testing.damage_file(s.host(tmp_path))
    with manager(tmp_path, persistent_non_replicated_directory=tmp_path / "data") as second:
        assert second.latest_step() == 6
        restored = second.restore(6, ocp.args.Composite(dataset=ocp.args.JsonRestore()))
        s.assert_same(restored.state, arrays(6))
        assert restored.dataset == {"at": 6}
        assert second.save(7, both(70))
        assert second.restore(None, ocp.args.Composite(dataset=ocp.args.JsonRestore())).dataset == {
            "at": 70
        }


def test_a_dataset_follows_its_step_through_a_replacement_and_a_look_back(tmp_path):
    def check(step, value):
        restored = opened.restore(step, ocp.args.Composite(dataset=ocp.args.JsonRestore()))
        s.assert_same(restored.state, arrays(value))
        assert restored.dataset == {"at": value}

    with manager(tmp_path, persistent_non_replicated_directory=tmp_path / "data") as opened:
        for step in (1, 2):
            opened.save(step, both(step))
        assert opened.save(2, both(20), force=True)
        check(1, 1)
        assert opened.save(3, both(3))
        check(2, 20)


@pytest.mark.parametrize("is_rollback", [False, True])
@pytest.mark.parametrize("fatal_write", [1, 2, None])
def test_a_dataset_fits_its_state_wherever_a_second_save_of_the_step_is_cut_off(
    tmp_path, is_rollback, fatal_write
):
    """With no write that is fatal, the new state is refused instead."""
    data, ask = tmp_path / "data", ocp.args.Composite(dataset=ocp.args.JsonRestore())
    writes, write = itertools.count(1), ocp.JsonCheckpointHandler.async_save

    def cut_off(*arguments, **keywords):
        if next(writes) == fatal_write:
            raise s.Crash
        return write(*arguments, **keywords)

    state = arrays(20) | ({} if fatal_write else {"rows": arrays(20)["rows"] * np.nan})
    second = ocp.args.Composite(state=ocp.args.StandardSave(state), dataset=both(20).dataset)
    with (
        pytest.raises(s.Crash if fatal_write else BadNumbers),
        manager(tmp_path, persistent_non_replicated_directory=data) as first,
    ):
        for step in (1, 2):
            first.save(step, both(step))
        if is_rollback:
            first.restore(1, ask)
        with mock.patch.object(ocp.JsonCheckpointHandler, "async_save", cut_off):
            first.save(2, second, force=not is_rollback)
    with manager(tmp_path, persistent_non_replicated_directory=data) as later:
        restored, value = later.restore(2, ask), 20 if fatal_write == 2 else 2
        s.assert_same(restored.state, arrays(value))
        assert restored.dataset == {"at": value}
        assert later.save(2, both(30), force=True)
        assert later.restore(2, ask).dataset == {"at": 30}
    assert sorted(path.name for path in data.iterdir()) == ["1", "2"]


@pytest.mark.parametrize("checks", [{}, {"reject_nan": False}])
def test_bad_numbers_are_refused_unless_the_check_is_off(tmp_path, checks):
    bad = arrays(2) | {"rows": arrays(2)["rows"] * np.nan}
    with (
        contextlib.nullcontext() if checks else pytest.raises(BadNumbers, match="step 2"),
        manager(tmp_path, **checks) as opened,
    ):
        for step, state in enumerate([arrays(0), arrays(1), bad]):
            opened.save(step, ocp.args.Composite(state=ocp.args.StandardSave(state)))
    assert s.stored_steps(tmp_path) == [0, 2 if checks else 1]


def test_chunk_byte_size_shapes_the_stored_chunks(tmp_path):
    save_args = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=64), arrays(0))
    with manager(tmp_path) as opened:
        opened.save(
            0, ocp.args.Composite(state=ocp.args.PyTreeSave(arrays(0), save_args=save_args))
        )
    with ocp.PyTreeCheckpointer() as orbax:
        rows = orbax.metadata(tmp_path / "store/0/default").item_metadata["rows"]
    assert 4 * np.prod(rows.storage.chunk_shape) <= 64
    assert json.loads((tmp_path / "store/0/default/_METADATA").read_text())["use_ocdbt"]


def continuous(seconds=None):
    return policies.ContinuousCheckpointingPolicy(minimum_interval_secs=seconds)


def test_policies_metadata_best_step_and_delete(tmp_path):
    with ocp.CheckpointManager(tmp_path / "store") as orbax:
        orbax.save(0, args=ocp.args.StandardSave(arrays(0)))
    when = [policies.FixedIntervalPolicy(4), policies.SpecificStepsPolicy([3]), continuous(3600)]
    best = policies.BestN(
        get_metric_fn=lambda m: m["score"], n=2, keep_checkpoints_without_metrics=False
    )
    options = orbax_compat.CheckpointManagerOptions(
        local=Local(save_decision_policy=continuous(), preservation_policy=policies.LatestN(2)),
        persistent=orbax_compat.PersistentCheckpointOptions(
            save_decision_policy=policies.AnySavePolicy(when), preservation_policy=best
        ),
    )
    with manager(tmp_path, options=options, metadata={"a": 1}) as opened:
        for step in range(1, 11):
            state = ocp.args.Composite(state=ocp.args.StandardSave(arrays(step)))
            assert opened.save(step, state, metrics={"score": -abs(step - 3)})
        opened.wait_until_finished()
        assert (opened.best_step(), opened.all_steps()[-2:]) == (3, [9, 10])
        opened.delete(4)
    assert s.stored_steps(tmp_path) == [3, 10]  # Orbax's step 0 has gone, by the user's policy.
    assert ocp.CheckpointManager(tmp_path / "store").metadata().custom_metadata == {"a": 1}


def test_what_cannot_be_honoured_raises(tmp_path):
    options = orbax_compat.CheckpointManagerOptions
    for arguments, name in [
        (
            {"options": options(local=orbax_compat.LocalCheckpointOptions(read_only=True))},
            "read_only",
        ),
        (
            {"options": options(async_options=ocp.AsyncOptions(post_finalization_callback=print))},
            "callback",
        ),
        ({"options": options(local=Local(preservation_policy=policies.EveryNSteps(2)))}, "EveryN"),
        ({"options": options(local=Local(save_decision_policy=continuous(5)))}, "minimum_interval"),
        ({"options": options(local=Local(save_decision_policy=mock.Mock()))}, "decision_policy"),
    ]:
        with pytest.raises(NotImplementedError, match=name):
            manager(tmp_path, **arguments)
    with manager(tmp_path) as opened:
        with pytest.raises(FileNotFoundError):
            opened.restore(None)
        casts = jax.tree.map(lambda _: ocp.SaveArgs(dtype=np.float16), arrays(0))
        with pytest.raises(NotImplementedError, match="dtype"):
            opened.save(
                0, ocp.args.Composite(state=ocp.args.PyTreeSave(arrays(0), save_args=casts))
            )
        with pytest.raises(NotImplementedError, match="extra"):
            opened.save(
                0,
                ocp.args.Composite(
                    state=ocp.args.PyTreeSave(arrays(0)), extra=ocp.args.JsonSave({})
                ),
            )
