"""The persistent tier on emulators of S3 and GCS, on loopback."""

import contextlib
import json
import os
import pathlib
import socket
import threading
import urllib.request

import jax
import pytest
from gcp_storage_emulator.handlers import objects
from gcp_storage_emulator.server import create_server
from moto.server import ThreadedMotoServer

from muster import testing
from muster.checkpointing import CheckpointError, _store
from tests.checkpointing import scenario as s
from tests.helpers import MUSTER, command, free_port, until

pytestmark = pytest.mark.compat


class Relay:
    """Forwards connections. While the file `armed` exists, an array upload brings it down."""

    def __init__(self, port, switches):
        self.port, self.armed, self.down = port, switches / "armed", switches / "down"
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                server = socket.create_connection(("127.0.0.1", self.port))
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self.forward, args=ends, daemon=True).start()

    def forward(self, source, sink):
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 16):
                if b"ocdbt.process_" in data and self.armed.exists():
                    self.down.touch()
                if self.down.exists():
                    break
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()


def download_with_generation(request, response, storage, download=objects.download):
    """The emulator leaves out a header that GCS sends and tensorstore needs."""
    download(request, response, storage)
    if response.status < 300:
        found = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
        response["x-goog-generation"] = str(found["generation"])


@pytest.fixture(params=["s3", "gs"])
def bucket(request, tmp_path, monkeypatch):
    port = free_port()
    if request.param == "s3":
        server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    else:
        monkeypatch.setattr(objects, "download", download_with_generation)
        server = create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket")
    server.start()
    relay = Relay(port, tmp_path)
    if request.param == "s3":
        urllib.request.urlopen(
            urllib.request.Request(f"{relay.url}/bucket", method="PUT"), timeout=10
        )
    environment = {
        "AWS_ENDPOINT_URL": relay.url,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_REGION": "us-east-1",
        "STORAGE_EMULATOR_HOST": relay.url,
        "TENSORSTORE_GCS_HTTP_URL": relay.url,
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "test",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "FSSPEC_GCS": json.dumps({"token": "anon"}),
        "FSSPEC_GS": json.dumps({"token": "anon"}),
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    with testing.reuse_processes():
        yield f"{request.param}://bucket/my run/"
    relay.close()
    server.stop()


def train_through_an_outage(root, url):
    options = {"store": url, "every": 2, "max_to_keep": 2}
    s.train(root, range(1, 5), **options)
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

    store = _store.Store(url, 60)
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
