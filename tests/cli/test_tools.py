"""ls, verify, export and clean, on the directories of a dead job."""

import itertools
import json
import shutil
import threading
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.flax

from muster import testing
from tests.checkpointing import scenario as s
from tests.helpers import muster_here

ODD = "[red]\x1b[2J:smile:"


def state(step):
    extras = {
        ODD: jnp.full(3, step, jnp.bfloat16),
        "key": jax.random.key(step),
        "int4": jnp.array([-3], jnp.int4),
    }
    return s.state(step) | extras


def dead_job(root):
    with s.crashing(root, every=4) as manager:
        for step in (4, 5, 6):
            manager.save(step, state(step), process_state=s.position(step))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("job")
    testing.run(dead_job, root, processes=4)
    return root


@pytest.fixture
def root(original, tmp_path):
    return shutil.copytree(original, tmp_path / "my run é")


@pytest.fixture
def muster(capsys):
    def muster(*arguments, status=0):
        capsys.readouterr()
        found = muster_here(*arguments)
        out, err = capsys.readouterr()
        assert found == status, out + err
        return json.loads(out) if "--json" in arguments else out + err

    return muster


def hosts(root, numbers=range(4)):
    return [f"{s.host(root, number)}/" for number in numbers]


def test_ls_says_what_is_recoverable_and_how_many_hosts_can_go(root, muster):
    def summary(*directories):
        (run,) = muster("ls", *directories, "--json")
        return [
            (row["step"], row["status"], row["tiers"], row["hosts_to_spare"])
            for row in run["steps"]
        ]

    assert summary(*hosts(root), root / "store")[-1] == (6, "recoverable", ["local"], 1)
    assert summary(*hosts(root, [0, 0, 1, 2]))[-1] == (6, "recoverable", ["local"], 0)
    assert summary(*hosts(root, [0, 1]))[-1] == (6, "incomplete", ["local"], None)
    assert summary(root / "store") == [(4, "recoverable", ["persistent"], None)]
    assert "hosts to spare" in muster("ls", *hosts(root))


def test_ls_shows_a_steps_leaves_as_text(root, muster):
    leaves = {
        row["leaf"]: (row["dtype"], row["shape"])
        for row in muster("ls", *hosts(root), "--step", 6, "--json")
    }
    assert leaves["rows"] == ("float32", [24, 5]) and leaves[ODD] == ("bfloat16", [3])
    assert leaves["key"] == ("key<threefry2x32>", []) and leaves["step"] == ("int", [])
    table = muster("ls", root / "store", "--step", 4)
    assert r"[red]\x1b[2J:smile:" in table and "\x1b" not in table


def test_verify_names_file_and_leaf(root, muster):
    assert "No damage in 3 saves" in muster("verify", *hosts(root), root / "store")
    path = testing.damage_file(s.host(root, 2))
    (finding,) = muster("verify", *hosts(root), "--json", status=1)["damage"]
    assert (finding["step"], finding["leaf"]) == (6, "columns") and str(path) in finding["problem"]
    manifest = testing.damage_file(s.host(root, 1), manifest=True)
    assert str(manifest) in muster("verify", s.host(root, 1), status=1)
    for chunk in (root / "store/4/state/ocdbt.process_3/d").iterdir():
        chunk.unlink()
    (root / "store/4/muster/bundle-0.json").unlink()
    assert "bundle-0.json is missing" in muster("verify", root / "store", status=1)


@pytest.mark.compat
def test_export_to_orbax_from_the_surviving_hosts(root, muster):
    assert "Exported step 6" in muster("export", *hosts(root, [0, 1, 3]), "--to", root / "out")
    with ocp.StandardCheckpointer() as checkpointer:
        plain = checkpointer.restore(root / "out/6/state")
    s.assert_same(plain["rows"], s.values(6, (24, 5)))
    assert plain["step"] == 6 and plain["key"] == jax.random.key(6)
    with s.manager(root / "elsewhere", store=root / "out") as manager:
        s.assert_same(manager.restore(state(0)).state, state(6))
    assert "run's persistent directory" in muster(
        "export", *hosts(root), "--to", root / "store", status=2
    )


def test_export_to_safetensors_falls_back_past_damage(root, muster):
    testing.damage_file(s.host(root, 2))
    target = root / "new" / "model.safetensors"
    assert "Exported step 5" in muster("export", *hosts(root, [0, 1, 2]), "--to", target)
    tensors = safetensors.flax.load_file(target)
    np.testing.assert_array_equal(tensors["columns"], s.values(5, (3, 48), np.int32), strict=True)
    assert tensors[ODD].dtype == jnp.bfloat16 and tensors["int4"].tolist() == [-3]
    assert tensors["replicated.1"].shape == () and list(target.parent.iterdir()) == [target]
    assert "exists" in muster("export", *hosts(root), "--to", target, status=2)
    muster("export", *hosts(root, [0, 1, 2]), "--step", 6, "--to", root / "bad", status=1)
    assert not list((root / "bad").glob("*"))


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
def test_export_holds_only_a_part_of_the_state(tmp_path, muster, name):
    with s.crashing(tmp_path) as manager:
        manager.save(1, [jnp.zeros(1 << 20)] * 64)
    tracemalloc.start()
    muster("export", s.host(tmp_path), "--to", tmp_path / name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (256 << 20) / 3


def test_clean_removes_only_what_is_named_and_never_a_live_run(root, muster):
    local = s.host(root)
    (dead,) = [row["run"] for row in muster("clean", local, "--json")]
    with s.manager(root, store=root / "other") as manager:
        s.save(manager, [1])
        manager.wait_until_finished()
        statuses = {row["status"]: row["run"] for row in muster("clean", local, "--json")}
        assert statuses["idle"] == dead
        assert "live job" in muster("clean", local, dead, statuses["live"], status=2)
        assert "several runs" in muster("ls", local, "--step", 1, status=2)
        assert "removed" in muster("clean", local, dead)
        s.check(manager, 1)
    assert [row["run"] for row in muster("clean", local, "--json")] == [statuses["live"]]


def test_abandoned_steps_are_listed_exported_and_removed_on_request(tmp_path, muster):
    store = tmp_path / "store"
    s.train(tmp_path, [2, 4, 6], every=2, keep_period=2)
    with s.manager(tmp_path) as manager:
        s.check(manager, 2, step=2)
        s.save(manager, [4], salt=100)

    def statuses():
        return sorted((r["step"], r["status"]) for r in muster("ls", store, "--json")[0]["steps"])

    counting = [(2, "recoverable"), (4, "recoverable")]
    assert statuses() == sorted([*counting, (4, "abandoned"), (6, "abandoned")])
    assert f"Abandoned: {store}/muster-abandoned/" in muster("ls", store).replace("\n", "")
    assert "No damage in 4 saves" in muster("verify", store)
    for number, (flags, value) in enumerate(
        [([], 104), (["--step", 6], 6), (["--abandoned"], 6), (["--abandoned", "--step", 4], 4)]
    ):
        muster("export", store, *flags, "--to", tmp_path / str(number))
        assert list(s.stored_values(tmp_path / str(number)).values()) == [value]
    assert [row["status"] for row in muster("clean", store, "--json")] == ["abandoned"] * 2
    assert "no abandoned step 2" in muster("clean", store, 6, 2, status=2)
    muster("clean", store, 6)
    assert statuses() == sorted([*counting, (4, "abandoned")])
    muster("clean", f"{store}/", "--abandoned")
    assert statuses() == counting and s.stored_values(store) == {"2": 2, "4": 104}
    assert not list((store / "muster-abandoned").iterdir())


def test_clean_spares_another_runs_step_and_a_folder_that_only_has_a_steps_name(tmp_path, muster):
    store = tmp_path / "store"
    s.train(tmp_path, [2], every=2)
    s.train(tmp_path / "other", [900], every=2)
    shutil.copytree(tmp_path / "other" / "store" / "900", store / "900")
    (store / "500").mkdir()
    (store / "500" / "notes.txt").write_text("mine")
    with s.manager(tmp_path) as manager:
        s.check(manager, 2, step=2)
        s.save(manager, [3])
    muster("clean", store, "--abandoned")
    assert s.stored_steps(tmp_path) == [2, 3, 500, 900]
    rows = muster("ls", store, "--json")[0]["steps"]
    assert [row["step"] for row in rows if row["status"] == "not of this run"] == [500, 900]


def test_a_live_job_causes_no_report_of_damage(tmp_path, muster):
    over = threading.Event()

    def train(manager):
        for step in itertools.count(2):
            manager.save(step, {"x": np.full(1 << 16, step), "step": step})
            if over.wait(0.003):
                break

    with s.manager(tmp_path, store=False) as manager:
        manager.save(1, {"x": np.full(1 << 16, 1), "step": 1})
        manager.wait_until_finished()
        trainer = threading.Thread(target=train, args=(manager,))
        trainer.start()
        try:
            for number in range(15):
                assert "cannot" not in muster(
                    "export", s.host(tmp_path), "--to", tmp_path / "out" / str(number)
                )
                muster("verify", s.host(tmp_path))
                assert muster("ls", s.host(tmp_path), "--json")[0]["problems"] == []
        finally:
            over.set()
            trainer.join(60)
    for out in (tmp_path / "out").iterdir():
        with s.crashing(out / "local", store=out) as manager:
            restored = manager.restore({"x": np.zeros(1 << 16, int), "step": 0})
        assert (restored.state["x"] == restored.step).all()


def test_errors_are_one_line(root, muster):
    (root / "empty.txt").write_text(" \n")
    for arguments, message in [
        (["ls", root / "absent"], "is not a directory"),
        (["verify", root], "no checkpoints"),
        (["ls", *hosts(root), "--step", 99], "Step 99"),
        (["export", s.host(root, 0), "--to", root / "x"], "No step can be recovered"),
        (["clean", s.host(root, 0), "../store"], "has no run"),
        (["run", root / "absent.py"], "is not a file"),
        (["demo", root / "absent.txt"], "is not a file"),
        (["demo", root / "empty.txt"], "is empty"),
    ]:
        (line,) = muster(*arguments, status=2).splitlines()
        assert message in line


def test_version_and_help(muster):
    assert muster("--version").startswith("muster 0.")
    assert all(
        name in muster("--help") for name in ("run", "demo", "ls", "verify", "export", "clean")
    )
