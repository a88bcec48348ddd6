"""Stores as they behave: a real S3 server, AWS's settings, NFS's memory, and gcsfuse."""

import asyncio
import contextlib
import errno
import os
import subprocess
import sys
import urllib.request

import pytest

from muster import checkpointing, testing
from muster.checkpointing._base import ABSENT, Conflict, Store
from muster.launcher._agreement import Outage, StoredFiles
from muster.runtime._internal import KeyValueStore, StoreRequest, store_spec
from tests.checkpointing import scenario as s
from tests.helpers import free_port, running, tool, until, write_script


@pytest.fixture
def aws(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_") and "EC2" not in name]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return lambda **values: [monkeypatch.setenv(f"AWS_{n}", v) for n, v in values.items()]


def test_s3_is_where_awss_own_tools_would_look(aws, tmp_path):
    def place():
        return tuple(map(store_spec("s3://bucket/run").get, ["endpoint", "aws_region"]))

    assert place() == (None, None)
    (tmp_path / "config").write_text("[profile p]\nregion=eu-north-1\nendpoint_url=http://a:1/\n")
    aws(PROFILE="p")
    assert place() == ("http://a:1", "eu-north-1")
    aws(ENDPOINT_URL="http://b:2", REGION="garage")
    assert place() == ("http://b:2", "garage")
    aws(ENDPOINT_URL_S3="http://c:3/")
    assert place() == ("http://c:3", "garage")


def train_and_restore(root):
    settings = {"store": "s3://bucket/my run", "every": 1, "max_to_keep": 2, "asynchronous": False}
    with s.manager(root, **settings) as manager:
        s.save(manager, [1, 2, 3])
    with s.manager(root, hosts=[1], **settings) as manager:
        assert manager.all_steps() == [2, 3] and s.check(manager, 3).sources["persistent"]
    store = Store("s3://bucket/other", 30)
    store.write("once", b"1", ABSENT)
    _, version = store.read_with_version("once")
    store.write("once", b"2", version)
    for stale in ABSENT, version:
        with pytest.raises(Conflict):
            store.write("once", b"3", stale)


def test_a_run_on_a_real_s3_server_that_checks_signatures(aws, tmp_path):
    ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
    flags = [f"-{name}.port={port}" for name, port in ports.items()]
    flags += [f"-{name}.port.grpc={free_port()}" for name in ports]
    flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={tmp_path}", "-master.raftHashicorp"]
    flags += ["-master.telemetry=false", "-master.volumeSizeLimitMB=16", "-volume.max=100"]
    flags += ["-s3.port.iceberg=0"]
    url = f"http://127.0.0.1:{ports['s3']}/"
    aws(ENDPOINT_URL_S3=url, REGION="eu-north-1", ACCESS_KEY_ID="id", SECRET_ACCESS_KEY="key")

    def is_up():
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(f"{url}status", timeout=5).status == 200

    with running(tool("weed"), "server", "-s3", *flags, stderr=subprocess.DEVNULL, cwd=tmp_path):
        until(is_up)
        Store("s3://bucket", 30)._filesystem().call_s3("create_bucket", Bucket="bucket")
        with testing.reuse_processes():
            testing.run(train_and_restore, tmp_path, processes=1)


@pytest.fixture
def forgetful(monkeypatch):
    """As on NFS, a name that was missing stays so until its folder is opened."""
    missing, read, keys = set(), KeyValueStore.read, KeyValueStore.keys

    def remembering(ask, nothing):
        def answer(store, path, *arguments):
            request, whole = ask(store, path, *arguments), store._store.path + path.rstrip("/")

            def convert(found):
                if not os.path.exists(whole):
                    missing.add(whole)
                return nothing if whole in missing else request._convert(found)

            return StoreRequest(request._future, 10, convert)

        return answer

    def on_open(event, arguments):
        if missing and event == "open":
            missing.difference_update([n for n in missing if os.path.dirname(n) == arguments[0]])

    monkeypatch.setattr(KeyValueStore, "read", remembering(read, (None, ABSENT)))
    monkeypatch.setattr(KeyValueStore, "keys", remembering(keys, []))
    sys.addaudithook(on_open)
    yield
    missing.clear()


def test_a_name_is_found_although_the_client_remembers_it_as_missing(tmp_path, forgetful):
    store, files = Store(str(tmp_path), 10), StoredFiles(tmp_path)
    for name, look in {
        "a/x": lambda: store.read("a/x"),
        "b/x": lambda: store.keys("b"),
        "c/x": lambda: asyncio.run(files.read("c/x")),
        "d/x": lambda: asyncio.run(files.names("d")),
    }.items():
        assert not look()
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("here")
        assert look(), name


def test_a_store_error_while_joining_is_retried(tmp_path, cli, monkeypatch):
    failures, names = [Outage("it is down")], StoredFiles.names

    async def flaky(files, directory):
        if failures:
            raise failures.pop()
        return await names(files, directory)

    monkeypatch.setattr(StoredFiles, "names", flaky)
    flags = "--rendezvous", tmp_path / "job", "--address=127.0.0.1"
    result = cli("run", *flags, write_script(tmp_path, ""))
    assert result.returncode == 0 and "for now: it is down" in result.stderr


def test_a_flat_gcsfuse_mount_is_named(tmp_path, monkeypatch):
    def refuse(old, new, rename=os.rename):
        if os.path.isdir(old):
            raise OSError(errno.EMFILE, "Too many open files")
        rename(old, new)

    monkeypatch.setattr(os, "rename", refuse)
    with pytest.raises(checkpointing.CheckpointError, match=r"gcsfuse.*gs://"):
        s.manager(tmp_path)
