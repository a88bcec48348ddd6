import contextlib
import socket
import struct

import pytest

from muster.checkpointing._base._errors import Unreachable
from muster.checkpointing._peers import _transport
from muster.checkpointing._peers._transport import Client, Reply, Server

SECRET = b"s" * 32


@pytest.fixture
def server():
    def answer(request):
        requests.append(request)
        return Reply("file", b"payload")

    requests = []
    with contextlib.closing(Server("127.0.0.1", SECRET, 5, answer)) as running:
        running.requests = requests
        yield running


def payload(server, secret=SECRET):
    data = bytearray(7)
    with contextlib.closing(Client("peer", server.address, secret, 5)) as client:
        client.stream({}, [memoryview(data)])
    return data


def everything_from(connection):
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while chunk := connection.recv(1024):
            data += chunk
    return data


def test_the_wrong_secret_gets_nothing(server):
    with pytest.raises(Unreachable):
        payload(server, b"x" * 32)
    assert server.requests == [] and payload(server) == b"payload"


@pytest.mark.parametrize("sent", [b"", b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 4, b"\xff" * 4096])
def test_garbage_and_silence_get_only_the_challenge(server, sent, monkeypatch):
    monkeypatch.setattr(_transport, "HANDSHAKE_SECONDS", 0.2)
    with socket.create_connection(server.address, 10) as stranger:
        stranger.sendall(sent)
        assert len(everything_from(stranger)) <= 32
    assert server.requests == [] and payload(server) == b"payload"


def test_a_crowd_of_silent_connections_keeps_nobody_out(server):
    with contextlib.ExitStack() as stack:
        crowd = [
            stack.enter_context(socket.create_connection(server.address, 5)) for _ in range(300)
        ]
        assert payload(server) == b"payload"
        assert len(everything_from(crowd[0])) == 32  # It has made way.


def test_huge_lengths_are_refused_before_memory_is_allocated(server):
    client = Client("peer", server.address, SECRET, 5)
    with client._connection() as connection:
        connection.sendall(struct.pack(">I", 2**32 - 1))
        assert everything_from(connection) == b""
    with pytest.raises(Unreachable, match="claims 7 bytes"):
        client.stream({}, [memoryview(bytearray(8))])
    liar = Server("127.0.0.1", SECRET, 5, lambda _: Reply("file", spans=[(-1, 0, 2**50)]))
    with (
        contextlib.closing(liar),
        pytest.raises(Unreachable, match="claims 1125899906842624 bytes"),
    ):
        Client("peer", liar.address, SECRET, 5).fetch({}, dict)
