import contextlib
import random
import select
import socket
import ssl
import struct
import threading

import pytest

from muster.checkpointing._base._errors import Unreachable
from muster.checkpointing._peers import _transport
from muster.checkpointing._peers._transport import Client, Pass, Reply, Server
from muster.runtime._internal import identity_from


class Encrypting(Pass):
    def may_skip_encryption(self, connection):
        return False


OWN = Pass(identity_from(b"this job"), "manager")
STRANGER = Pass(identity_from(b"another job"), "manager")


@pytest.fixture(params=[Pass, Encrypting])
def server(request):
    def answer(request):
        requests.append(request)
        return Reply("file", b"payload")

    requests = []
    with contextlib.closing(Server("127.0.0.1", request.param(*OWN), 5, answer)) as running:
        running.requests = requests
        yield running


def payload(server, own=OWN):
    data = bytearray(7)
    with contextlib.closing(Client("peer", server.address, own, 5)) as client:
        client.stream({}, [memoryview(data)])
    return data


def everything_from(connection):
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while chunk := connection.recv(1024):
            data += chunk
    return data


@pytest.mark.parametrize(
    "other",
    [
        STRANGER,
        OWN._replace(identity=STRANGER.identity._replace(authority=OWN.identity.authority)),
        OWN._replace(manager="an earlier manager"),
        STRANGER._replace(encrypt=False),
    ],
)
def test_a_client_with_another_key_gets_nothing(server, other):
    with pytest.raises(Unreachable):
        payload(server, other)
    assert server.requests == [] and payload(server) == b"payload"


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_3, ssl.TLSVersion.TLSv1_2])
def test_a_client_with_no_key_gets_nothing(server, version):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.maximum_version = version
    with (
        pytest.raises((ssl.SSLError, ConnectionError)),
        context.wrap_socket(socket.create_connection(server.address, 10)) as stranger,
    ):
        stranger.sendall(b'["manager", true]')
        stranger.recv(1)
    assert server.requests == [] and payload(server) == b"payload"


def test_a_server_with_another_key_is_told_nothing():
    requests = []
    with contextlib.closing(Server("127.0.0.1", STRANGER, 5, requests.append)) as impostor:
        with pytest.raises(Unreachable, match="certificate is not of this job"):
            payload(impostor)
        assert not requests


@pytest.mark.parametrize("server_kind", [Pass, Encrypting])
@pytest.mark.parametrize("client_kind", [Pass, Encrypting])
def test_files_arrive_whole_and_encryption_is_skipped_only_if_both_agree(
    tmp_path, server_kind, client_kind
):
    (path := tmp_path / "file").write_bytes(data := random.Random(0).randbytes(1_000_003))
    with contextlib.ExitStack() as stack:
        descriptor = stack.enter_context(open(path, "rb")).fileno()
        reply = Reply("file", b"head", [(descriptor, 7, 900_000), (descriptor, 0, 5)])
        server = Server("127.0.0.1", server_kind(*OWN), 0.2, lambda _: reply)
        client = Client("peer", server.address, client_kind(*OWN), 5)
        stack.callback(server.close), stack.callback(client.close)
        for _ in range(2):
            buffers = [memoryview(bytearray(size)) for size in (3, 0, 40_000, 860_006)]
            client.stream({}, buffers)
            assert b"".join(buffers) == b"head" + data[7:900_007] + data[:5]
            with client._connection() as connection:
                is_encrypted = isinstance(connection, ssl.SSLSocket)
                assert is_encrypted == (Encrypting in (server_kind, client_kind))
                assert not select.select([connection], [], [], 0.3)[0]  # Idle, it stays open.


def test_a_peer_that_stalls_on_an_encrypted_connection_is_given_up():
    over = threading.Event()
    server = Server("127.0.0.1", Encrypting(*OWN), 5, lambda _: over.wait(60))
    with contextlib.closing(server), pytest.raises(Unreachable, match=r"sent nothing for 1 s"):
        Client("peer", server.address, OWN, 1).fetch({}, dict)
    over.set()


@pytest.mark.parametrize("sent", [b"", b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 4, b"\xff" * 4096])
def test_garbage_and_silence_get_only_an_alert(server, sent, monkeypatch):
    monkeypatch.setattr(_transport, "HANDSHAKE_SECONDS", 0.2)
    with socket.create_connection(server.address, 10) as stranger:
        stranger.sendall(sent)
        assert len(everything_from(stranger)) <= 7
    assert server.requests == [] and payload(server) == b"payload"


def test_a_crowd_of_silent_connections_keeps_nobody_out(server):
    with contextlib.ExitStack() as stack:
        crowd = [
            stack.enter_context(socket.create_connection(server.address, 5)) for _ in range(300)
        ]
        assert payload(server) == b"payload"
        assert everything_from(crowd[0]) == b""  # It has made way.


def test_huge_lengths_are_refused_before_memory_is_allocated(server):
    client = Client("peer", server.address, OWN, 5)
    with client._connection() as connection:
        connection.sendall(struct.pack(">I", 2**32 - 1))
        assert everything_from(connection) == b""
    with pytest.raises(Unreachable, match="claims 7 bytes"):
        client.stream({}, [memoryview(bytearray(8))])
    liar = Server("127.0.0.1", OWN, 5, lambda _: Reply("file", spans=[(-1, 0, 2**50)]))
    with (
        contextlib.closing(liar),
        pytest.raises(Unreachable, match="claims 1125899906842624 bytes"),
    ):
        Client("peer", liar.address, OWN, 5).fetch({}, dict)
