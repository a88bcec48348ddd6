"""An export keeps every value or refuses, and the script that saved a step can restore it."""

import json
import random
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors
import safetensors.numpy

from muster import barrier, testing
from muster.checkpointing import CheckpointError, load, orbax_compat, orbax_v0, orbax_v1
from tests.checkpointing import scenario as s
from tests.checkpointing import seams
from tests.checkpointing.seams import FORMAT
from tests.checkpointing.test_format import FIXTURES, rewrite
from tests.checkpointing.test_values import any_extras, any_state, observed
from tests.helpers import muster_here as muster

pytestmark = pytest.mark.compat


def export(*directories, to):
    return muster("export", *directories, "--to", to)


def saved(root, state, **how):
    with s.crashing(root) as manager:
        manager.save(1, state, **how)
    return s.host(root)


def test_any_value_comes_back_from_both_kinds_of_export(tmp_path):
    state, (own, metadata) = any_state(0), any_extras(0)
    local = saved(tmp_path, state, process_state=own, custom_metadata=metadata)
    assert export(local, to=tmp_path / "out") == 0
    assert observed(load(tmp_path / "out", state).state) == observed(state)

    def fits(x):
        return not isinstance(x, np.ndarray | np.generic) or x.dtype.char not in "SUMg"

    file = tmp_path / "out.safetensors"
    assert export(local, to=file) == 2 and not file.exists()
    state = {key: leaf for key, leaf in state.items() if fits(leaf)}
    state |= {"muster.step": "x", "muster": {"tree": 1}, "__metadata__": 2}
    local = saved(tmp_path / "plain", state, process_state=own, custom_metadata=metadata)
    assert export(local, to=file) == 0
    with safetensors.safe_open(file, "numpy") as opened:
        assert opened.metadata()["muster.step"] == "1"
    found = load(file, state)
    assert observed([found.process_state, found.custom_metadata]) == observed([own, metadata])
    for key, leaf in state.items():
        if isinstance(leaf, np.ndarray | jax.Array):  # Widening clears a narrow dtype's spare bits.
            assert (
                found.state[key].dtype == leaf.dtype and found.state[key].tolist() == leaf.tolist()
            )
        else:
            assert observed(found.state[key]) == observed(leaf)


def test_no_safetensors_file_is_written_that_its_library_could_not_read(tmp_path, capsys):
    file = tmp_path / "out.safetensors"
    assert export(saved(tmp_path / "a", {"__metadata__": np.ones(2)}), to=file) == 2
    with seams.small_safetensors_header(1000):
        assert export(saved(tmp_path / "b", {"text": "x" * 1000}), to=file) == 2
    said = capsys.readouterr().err
    assert "the name is taken" in said and "need a header" in said and not file.exists()


def test_an_export_beside_other_safetensors_files_hides_none_of_their_tensors(tmp_path):
    assert export(saved(tmp_path, {"a": 1}), to=tmp_path / "all" / "z.safetensors") == 0
    safetensors.numpy.save_file({"b": np.ones(2), "": np.ones(1)}, tmp_path / "all/b.safetensors")
    s.assert_same(load(tmp_path / "all").state, {"a": 1, "b": np.ones(2), "": np.ones(1)})
    safetensors.numpy.save_file({"a": np.ones(2)}, tmp_path / "all" / "c.safetensors")
    with pytest.raises(CheckpointError, match="'a' is in two files"):
        load(tmp_path / "all")


@pytest.mark.parametrize("items", [["default"], ["ema", "params"]])
def test_an_export_has_the_items_of_its_run(tmp_path, items):
    tree = {"w": np.arange(3)}
    with ocp.CheckpointManager(tmp_path / "store") as orbax:
        args = ocp.args.StandardSave(tree)
        orbax.save(0, args=ocp.args.Composite(**dict.fromkeys(items, args)) if items[1:] else args)
    state = dict.fromkeys(items, tree) if items[1:] else tree
    with s.crashing(tmp_path) as manager:
        manager.save(1, state, force=True)
        manager.save(2, state)
    for step, local in ((1, []), (2, [s.host(tmp_path)])):
        out = tmp_path / f"out-{step}"
        assert export(*local, tmp_path / "store", to=out) == 0
        with ocp.StandardCheckpointer() as orbax:
            s.assert_same(
                [orbax.restore(out / str(step) / n, tree) for n in items], [tree] * len(items)
            )
        s.assert_same(load(out).state, state)


def test_an_export_of_an_older_step_says_what_it_has_passed_over(tmp_path, capsys):
    shutil.copytree(FIXTURES / "format-3-parity" / "host-0", part := tmp_path / "part")
    assert muster("verify", part) == 0
    assert "only a part of the steps [2, 3]" in capsys.readouterr().err

    root = shutil.copytree(FIXTURES / "format-3", tmp_path / "run")
    for copies in root.glob("host-0/*/slot-*.json"):
        rewrite(copies, lambda record: record["bundles"].pop("0"))
    assert export(root / "host-0", root / "store", to=tmp_path / "a") == 0
    said = capsys.readouterr()
    assert "Exported step 2" in said.out and "only a part of the steps [3, 4]" in said.err

    s.train(tmp_path, [1, 2], every=1, asynchronous=False)
    (tmp_path / "store" / "2" / "muster" / "metadata").write_text("")
    assert export(tmp_path / "store", to=tmp_path / "b") == 0
    said = capsys.readouterr()
    assert "Exported step 1" in said.out and "2/muster/metadata does not match" in said.err


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_step_of_each_format_verifies_and_exports(tmp_path, version):
    old = shutil.copytree(FIXTURES / f"format-{version}-values", tmp_path / "old" / "0")
    assert muster("verify", old.parent) == export(old.parent, to=tmp_path / "new") == 0
    assert observed(load(tmp_path / "new").state) == observed(load(old).state)


def test_verify_finds_damage_that_only_orbax_would_read(tmp_path, capsys):
    noise = np.frombuffer(random.Random(0).randbytes(1 << 16), np.uint8)
    with s.manager(tmp_path) as manager:
        manager.save(1, any_state(0) | {"noise": noise, "name": "abc"})
    store, item = tmp_path / "store", tmp_path / "store" / "1" / "state"
    assert muster("verify", store) == 0
    (chunks,) = (f for f in item.rglob("d/*") if noise[:64].tobytes() in f.read_bytes())
    chunks.write_bytes(chunks.read_bytes().replace(noise[:64].tobytes(), bytes(64)))
    (item / "_strings.json").write_text((item / "_strings.json").read_text().replace("abc", "abd"))
    (item / "_METADATA").unlink()
    capsys.readouterr()
    assert muster("verify", store, "--json") == 1
    tree, strings, array = json.loads(capsys.readouterr().out)["damage"]
    assert "_METADATA" in tree["problem"] and "_strings.json" in strings["problem"]
    assert array["leaf"] == "noise"
    assert export(store, to=tmp_path / "out") == muster("verify", tmp_path / "out") == 0


def die_with_step_1_in_ram(manager, save):
    with pytest.raises(s.Crash), manager:
        save(0), save(1)
        (getattr(manager, "wait_until_finished", None) or manager.wait)()
        barrier.wait()
        raise s.Crash


def v0_manager(root, **options):
    options = ocp.CheckpointManagerOptions(save_interval_steps=100, **options)
    return orbax_v0.CheckpointManager(root / "run", options=options, local_directory=s.host(root))


def test_the_orbax_script_restores_every_kind_of_item_from_an_export_of_its_ram(tmp_path):
    a, best = ocp.args, {"best_fn": lambda metrics: metrics["loss"]}
    tree, legacy = s.state(1) | {"none": None}, np.random.RandomState(1).get_state()
    modern, key = np.random.RandomState(2).get_state(legacy=False), jax.random.key(3)
    items = {
        "model": (a.StandardSave(tree), a.StandardRestore(tree), tree),
        "ema": (a.PyTreeSave([1.5], custom_metadata={"b": 2}), a.PyTreeRestore(), [1.5]),
        "config": (a.JsonSave({"a": [1]}), a.JsonRestore(), {"a": [1]}),
        "array": (a.ArraySave(np.arange(3)), a.ArrayRestore(), np.arange(3)),
        "key": (a.JaxRandomKeySave(key), a.JaxRandomKeyRestore(), key),
        "legacy": (a.NumpyRandomKeySave(legacy), a.NumpyRandomKeyRestore(), legacy),
        "modern": (a.NumpyRandomKeySave(modern), a.NumpyRandomKeyRestore(), modern),
    }
    to_save, to_restore, expected = ({n: own[i] for n, own in items.items()} for i in range(3))
    manager, how = (
        v0_manager(tmp_path, **best),
        {"metrics": {"loss": 2}, "custom_metadata": {"c": 3}},
    )
    die_with_step_1_in_ram(manager, lambda n: manager.save(n, args=a.Composite(**to_save), **how))
    out = tmp_path / "out"
    assert export(s.host(tmp_path), to=out) == 0
    with ocp.CheckpointManager(out, options=ocp.CheckpointManagerOptions(**best)) as orbax:
        s.assert_same(dict(orbax.restore(1, args=a.Composite(**to_restore)).items()), expected)
        about = orbax.metadata(1)
        assert {"metrics": orbax.metrics(1), "custom_metadata": about.custom_metadata} == how
        assert about.item_metadata.ema.custom_metadata == {"b": 2}
    theirs = json.loads((tmp_path / "run" / "0" / "_CHECKPOINT_METADATA").read_text())
    assert about.item_handlers == theirs["item_handlers"]
    assert {p.name for p in (out / "1").iterdir()} == {
        p.name for p in (tmp_path / "run/0").iterdir()
    }
    assert [path.name for path in out.iterdir()] == ["1"]


@pytest.mark.parametrize("args", [ocp.args.StandardSave({"w": 1}), ocp.args.JsonSave({"w": 1})])
def test_an_export_of_an_adapters_lone_item(tmp_path, args):
    manager = v0_manager(tmp_path)
    die_with_step_1_in_ram(manager, lambda step: manager.save(step, args=args))
    assert export(s.host(tmp_path), to=tmp_path / "out") == 0
    with ocp.CheckpointManager(tmp_path / "out") as orbax:
        assert orbax.restore(orbax.latest_step()) == {"w": 1}


def test_an_export_into_the_scripts_own_directory_is_named_like_its_steps(tmp_path):
    naming = {"step_prefix": "checkpoint", "step_format_fixed_length": 4}
    manager = v0_manager(tmp_path, **naming)
    die_with_step_1_in_ram(manager, lambda n: manager.save(n, args=ocp.args.StandardSave({"w": n})))
    assert [export(s.host(tmp_path), to=tmp_path / "run") for _ in range(2)] == [0, 2]
    options = ocp.CheckpointManagerOptions(**naming)
    with ocp.CheckpointManager(tmp_path / "run", options=options) as orbax:
        assert orbax.restore(orbax.latest_step()) == {"w": 1}
    with v0_manager(tmp_path, **naming) as manager:
        assert manager.restore(manager.latest_step()) == {"w": 1}


def test_an_export_of_the_emergency_adapters_ram_has_the_name_and_item_of_its_run(tmp_path):
    state = {"rows": s.state(1, replicas=2)["rows"]}
    names = ocp.step.standard_name_format(step_prefix="step", step_format_fixed_length=4)
    manager = orbax_compat.CheckpointManager(
        *(s.host(tmp_path), tmp_path / "store", state["rows"].sharding.mesh, state),
        options=orbax_compat.CheckpointManagerOptions(
            local=orbax_compat.LocalCheckpointOptions(save_interval_steps=1),
            step_name_format=names,
        ),
    )
    args = ocp.args.Composite(state=ocp.args.PyTreeSave(state))
    die_with_step_1_in_ram(manager, lambda step: manager.save(step, args, force=step == 0))
    assert export(s.host(tmp_path), tmp_path / "store", to=tmp_path / "out") == 0
    options = ocp.CheckpointManagerOptions(step_name_format=names)
    with ocp.CheckpointManager(tmp_path / "out", options=options) as orbax:
        s.assert_same(orbax.restore(1, args=ocp.args.StandardRestore(state)), state)


def test_an_export_of_the_ram_of_orbaxs_v1(tmp_path):
    class Rows:
        def __init__(self, seen):
            self.seen = seen

        async def save(self, directory):
            async def write():
                ((await directory.await_creation()) / "seen").write_text(str(self.seen))

            return write()

        async def load(self, directory):
            async def read():
                self.seen = int((directory / "seen").read_text())

            return read()

    state, rarely = s.state(1) | {"key": jax.random.key(1)}, ocp.v1.training.save_decision_policies
    manager = orbax_v1.Checkpointer(
        tmp_path / "run",
        local_directory=s.host(tmp_path),
        save_decision_policy=rarely.FixedIntervalPolicy(100),
    )

    def save(step):
        manager.save_checkpointables(step, {"state": state, "rows": Rows(7)}, metrics={"loss": 2})

    die_with_step_1_in_ram(manager, save)
    assert export(s.host(tmp_path), to=tmp_path / "out") == 0
    with ocp.v1.training.Checkpointer(tmp_path / "out") as orbax:
        found = orbax.load_checkpointables(None, {"state": state, "rows": (rows := Rows(0))})
        s.assert_same(found["state"], state)
        assert rows.seen == 7 and orbax.metadata(1).metrics == {"loss": 2}


def save_values_that_differ(root):
    me = jax.process_index()
    state = {"w": s.state(1)["rows"], "seed": np.full(1 + me, me), "same": np.ones(2), "rank": me}
    with s.manager(root) as manager:
        manager.save(1, state | {"rng": random.Random(me)}, process_state=me)
    manager = v0_manager(root / "adapter")
    args = ocp.args.Composite(state=ocp.args.StandardSave(state), config=ocp.args.JsonSave([1]))
    die_with_step_1_in_ram(manager, lambda step: manager.save(step, args=args))


def test_values_that_differ_between_processes_are_all_kept_or_refused(tmp_path):
    testing.run(save_values_that_differ, tmp_path)
    with pytest.raises(
        ValueError, match=r"rank differed.*Likewise rng, seed.*rename={'rank': None}"
    ):
        load(tmp_path / "store")
    with s.crashing(tmp_path, hosts=[5]) as manager, pytest.raises(ValueError, match="differed"):
        manager.restore()
    kept = load(tmp_path / "store", rename=dict.fromkeys(["rank", "rng", "seed"])).state
    assert kept.keys() == {"w", "same"}

    file = tmp_path / "out.safetensors"
    assert export(tmp_path / "store", to=file) == 0
    tensors = safetensors.numpy.load_file(file)
    seeds = {"process_0": np.full(1, 0), "process_1": np.full(2, 1)}
    s.assert_same(tensors, kept | {f"seed.{name}": seed for name, seed in seeds.items()})
    found = load(file)
    assert found.state["rank"] == {"process_0": 0, "process_1": 1}
    assert found.process_states == {0: 0, 1: 1}

    assert export(*(s.host(tmp_path / "adapter", n) for n in (0, 1)), to=tmp_path / "out") == 0
    with ocp.CheckpointManager(tmp_path / "out") as orbax:
        restored = orbax.restore(orbax.latest_step())
    assert restored.config == [1] and jnp.array_equal(restored.state["w"], kept["w"])
    assert export(tmp_path / "out" / "muster-whole", to=tmp_path / "whole.safetensors") == 0
    s.assert_same(load(tmp_path / "whole.safetensors").state["state"]["seed"], seeds)
