"""Emulators of S3 and GCS, on loopback."""

import collections
import contextlib
import json
import pathlib
import socket
import socketserver
import threading
import time
import urllib.request
from http import HTTPStatus

import fsspec
from gcp_storage_emulator import server as emulator
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import objects
from gcp_storage_emulator.server import HANDLERS, create_server
from moto.server import ThreadedMotoServer

from muster import testing
from tests.helpers import free_port


class Relay:
    """Forwards connections. While the file `armed` exists, an array upload brings it down."""

    def __init__(self, port, switches, latency):
        self.latency = latency  # The GCS emulator takes one request on each connection.
        self.port, self.armed, self.down = port, switches / "armed", switches / "down"
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                threading.Thread(target=self.connect, args=(client,), daemon=True).start()

    def connect(self, client):
        time.sleep(self.latency)
        with contextlib.suppress(OSError):
            server = socket.create_connection(("127.0.0.1", self.port))
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self.forward, args=(server, client), daemon=True).start()
            self.forward(client, server)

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


def with_generation_match(handler, name_of, note):
    """The emulator ignores `ifGenerationMatch`, to which GCS answers 412 unless it holds."""

    def checked(request, response, storage):
        if wanted := request.query.get("ifGenerationMatch"):
            try:
                found = storage.get_file_obj(request.params["bucket_name"], name_of(request))
            except NotFound:
                found = {"generation": 0}
            if str(found["generation"]) != wanted[0]:
                _ = request.data  # Reads the body off the connection.
                response.status = HTTPStatus.PRECONDITION_FAILED
                return response.json({"error": {"code": 412, "message": "Precondition Failed"}})
        if note:
            note(name_of(request))
        return handler(request, response, storage)

    return checked


def list_between_offsets(request, response, storage, ls=objects.ls):
    """The emulator ignores `startOffset` and `endOffset`, by which tensorstore lists."""
    (start,), (end,) = (request.query.get(f"{edge}Offset", [""]) for edge in ("start", "end"))
    if not (start or end):
        return ls(request, response, storage)
    files, _ = storage.get_file_list(request.params["bucket_name"], None, None)
    items = [file for file in files if start <= file["name"] and (not end or file["name"] < end)]
    response.json({"kind": "storage#objects", "items": items})


class Zonal:
    """The documented rules of a zonal bucket, which is hierarchical too, that reach the JSON API.

    Writing an object makes its folders, and deleting it leaves them. A folder can be deleted only
    when it is empty. No object can be copied. It also counts the writes to each object.
    """

    def __init__(self):
        self.folders, self.writes = set(), collections.Counter()

    def routes(self):
        bucket = r"^/storage/v1/b/bucket"
        return [
            (f"{bucket}/storageLayout$", {"GET": self.layout}),
            (f"{bucket}/folders$", {"GET": self.list_folders}),
            (f"{bucket}/folders/(?P<folder>.+)$", {"DELETE": self.delete_folder}),
            (f"{bucket}/o/.*/(rewrite|copy)To/.*$", {"POST": self.refuse}),
        ]

    def layout(self, request, response, storage):
        response.json({"locationType": "zone", "hierarchicalNamespace": {"enabled": True}})

    def note(self, name):
        self.writes[name] += 1
        self.folders |= {f"{parent}/" for parent in pathlib.PurePosixPath(name).parents[:-1]}

    def list_folders(self, request, response, storage):
        after = request.query.get("pageToken", [""])[0]
        names = [n for n in sorted(self.folders) if n.startswith(request.query["prefix"][0])]
        page = [name for name in names if name > after][:3]
        response.json({"items": [{"name": n} for n in page], "nextPageToken": "".join(page[2:])})

    def delete_folder(self, request, response, storage):
        folder = request.params["folder"]
        names = {file["name"] for file in storage.get_file_list("bucket", None, None)[0]}
        if any(name.startswith(folder) for name in (names | self.folders) - {folder}):
            return self.refuse(request, response, storage, HTTPStatus.CONFLICT)
        self.folders.discard(folder)

    def refuse(self, request, response, storage, status=HTTPStatus.BAD_REQUEST):
        response.status = status
        response.json({"error": {"code": status, "message": status.phrase}})


def serve(scheme, tmp_path, monkeypatch, latency=0, rules=None):
    port = free_port()
    if scheme == "s3":
        server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    else:
        monkeypatch.setattr(objects, "download", download_with_generation)
        monkeypatch.setattr(socketserver.TCPServer, "request_queue_size", 1024)
        monkeypatch.setattr(emulator, "HANDLERS", (*(rules.routes() if rules else ()), *HANDLERS))
        names = {
            objects.insert: lambda request: request.query["name"][0],
            objects.delete: lambda request: request.params["object_id"],
        }
        for _, handlers in HANDLERS:
            for method, handler in list(handlers.items()):
                if handler is objects.ls:
                    monkeypatch.setitem(handlers, method, list_between_offsets)
                elif handler in names:
                    note = rules.note if rules and handler is objects.insert else None
                    checked = with_generation_match(handler, names[handler], note)
                    monkeypatch.setitem(handlers, method, checked)
        server = create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket")
    server.start()
    relay = Relay(port, tmp_path, latency)
    if scheme == "s3":
        # The servers of one process share their objects.
        for method, path in (("POST", "moto-api/reset"), ("PUT", "bucket")):
            call = urllib.request.Request(f"{relay.url}/{path}", method=method)
            urllib.request.urlopen(call, timeout=10).close()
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
    fsspec.get_filesystem_class(scheme).clear_instance_cache()  # They have an earlier address.
    with testing.reuse_processes():
        yield f"{scheme}://bucket/my run/"
    relay.close()
    server.stop()
