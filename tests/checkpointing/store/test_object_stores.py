"""The persistent tier on emulators of S3 and GCS."""

import contextlib
import json
import os
import pathlib
import sys
from unittest import mock

import jax
import numpy as np
import pytest

from muster import testing
from muster.checkpointing import CheckpointError, load
from muster.launcher._agreement import StoredFiles
from tests.checkpointing import scenario as s
from tests.checkpointing import seams
from tests.helpers import MUSTER, ROOT, command, until, write_script


def train_through_an_outage(root, url):
    options = {"store": url, "every": 2, "max_to_keep": 2}
    s.train(root, range(1, 5), asynchronous=False, **options)
    with s.crashing(root, store_timeout=4, **options) as manager:
        s.check(manager, 4)
        s.save(manager, [5])
        manager.wait_until_finished()
        s.once((root / "armed").touch)
        s.save(manager, [6])
        until((root / "down").exists)
        s.save(manager, [7, 9])  # Local saves go on.
        with pytest.raises(CheckpointError, match="Cannot upload step 6"):
            manager.wait_until_finished()
        s.once(lambda: [(root / name).unlink() for name in ("armed", "down")])
        s.save(manager, [11])
    s.once(lambda: [testing.wipe_host(s.host(root, p)) for p in range(jax.process_count())])
    with s.manager(root, **options) as manager:
        assert manager.all_steps() == [4, 11]
        assert s.check(manager, 11).sources["persistent"] > 0


def open_with_orbax(root, url):
    """From a copy: given a gs:// path, Orbax also calls a Google service that has no emulator."""
    import orbax.checkpoint as ocp

    store = seams.open_store(url)
    for name in store.files("11"):
        (root / "copy" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "copy" / name).write_bytes(store.read(f"11/{name}"))
    with ocp.StandardCheckpointer() as checkpointer:
        s.assert_same(checkpointer.restore(root / "copy" / "state", s.state(0)), s.state(11))
        if url.startswith("s3:"):  # As the docs say.
            with pytest.raises(ValueError, match="should be absolute"):
                checkpointer.restore(f"{url}11/state", s.state(0))


def test_uploads_retention_an_outage_and_recovery(tmp_path, bucket):
    testing.run(train_through_an_outage, tmp_path, bucket, timeout=200)
    listing = command(*MUSTER, "ls", bucket, "--json")
    assert [step["step"] for step in json.loads(listing.stdout)[0]["steps"]] == [4, 11], (
        listing.stderr
    )
    assert not [name for name in os.listdir(tmp_path) if ":" in name]
    assert not pathlib.Path("/gs").exists() and not pathlib.Path("/s3").exists()
    testing.run(open_with_orbax, tmp_path, bucket, processes=1)


def upload_beside_other_files(root, url):
    store = seams.open_store(url)
    mine = {"2/eval.json": b"mine", "2/state/notes.txt": b"mine too"}
    unfinished = {"4/_CHECKPOINT_METADATA": b"{}", "4/state/manifest.ocdbt": b"Orbax's"}
    for path, data in (mine | unfinished).items():
        store.write(path, data)
    with s.manager(root, store=url, every=2, max_to_keep=1, asynchronous=False) as manager:
        s.save(manager, [2])
        assert {path: store.read(path) for path in mine} == mine
        s.save(manager, [4])
    assert {f"2/{path}" for path in store.files("2")} == set(mine)
    aside = {p.partition("/")[2]: f"muster-abandoned/{p}" for p in store.files("muster-abandoned")}
    assert {name: store.read(path) for name, path in aside.items()} == unfinished
    with s.manager(root, store=url, hosts=[1]) as manager:
        s.check(manager, 4)


def test_an_upload_deletes_no_file_that_muster_did_not_write(tmp_path, bucket):
    testing.run(upload_beside_other_files, tmp_path, bucket, processes=1)


@pytest.mark.compat
def test_the_last_upload_reaches_a_bucket_by_host_name_while_python_exits(tmp_path, bucket):
    """Looking up a name takes an executor, and those refuse work by then."""
    script = write_script(
        tmp_path,
        """
        import pathlib, sys, fsspec
        from tests.checkpointing import scenario as s

        manager = s.manager(pathlib.Path(__file__).parent, store=sys.argv[1])
        s.save(manager, [1, 2])
        fsspec.get_filesystem_class(sys.argv[1][:2]).clear_instance_cache()  # No open connection.
        """,
    )
    names = ("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST")
    by_name = {name: os.environ[name].replace("127.0.0.1", "localhost") for name in names}
    result = command(sys.executable, script, bucket, PYTHONPATH=str(ROOT), **by_name)
    assert result.returncode == 0 and "ERROR:absl" not in result.stderr, result.stderr
    listing = json.loads(command(*MUSTER, "ls", bucket, "--json").stdout)
    assert [step["step"] for step in listing[0]["steps"]] == [2]


def use_a_zonal_bucket(root, url):
    assert seams.open_store(url).spec("")["driver"] == "gcs_grpc"
    with mock.patch("muster.launcher._agreement._files.KeyValueStore") as opened:
        StoredFiles(url)._open()
    assert opened.call_args.args[0]["driver"] == "gcs_grpc"
    os.environ["TENSORSTORE_GCS_BACKEND"] = "gcs"  # There is no emulator of GCS's gRPC.
    noise = np.random.default_rng(0).integers(2**31, size=1 << 16, dtype=np.int32)
    state = [jax.device_put(noise + leaf) for leaf in range(12)]
    settings = {"store": url, "every": 1, "max_to_keep": 2, "asynchronous": False}
    with seams.an_upload_batch_for_each_array(), s.manager(root, **settings) as manager:
        for step in (1, 2, 3):
            manager.save(step, state)
        manager.restore(state, step=2)
        manager.save(3, state[::-1])
    (aside,) = seams.open_store(url).directories("muster-abandoned")
    s.assert_same(load(f"{url}muster-abandoned/{aside}/3", state).state, state)
    s.assert_same(load(url, state).state, state[::-1])


def test_a_zonal_bucket_gets_no_copy_no_empty_folder_and_one_write_an_object(tmp_path, monkeypatch):
    from tests import buckets

    rules = buckets.Zonal()
    with contextlib.contextmanager(buckets.serve)("gs", tmp_path, monkeypatch, rules=rules) as url:
        testing.run(use_a_zonal_bucket, tmp_path, url, processes=1)
    assert {folder.split("/")[1] for folder in rules.folders} & set("123") == set("23")
    step = {name: count for name, count in rules.writes.items() if name.startswith("my run/2/")}
    assert set(step.values()) == {1} and sum(name.endswith(".ocdbt") for name in step) == 2
