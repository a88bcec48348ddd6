import contextlib
import os
import socket
import struct
import subprocess
import sys

import jax
import numpy as np
import pytest

from muster import barrier, testing
from muster.checkpointing._base._errors import Damage, Unreachable
from muster.checkpointing._peers import _transport
from muster.checkpointing._peers._transport import Client, Reply, Server
from tests import hosts
from tests.checkpointing import scenario as s
from tests.helpers import ONE_DEVICE, ROOT, write_script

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


@testing.multiprocess(processes=2)
def test_a_job_serves_by_id_only_and_ignores_strangers(tmp_path):
    with s.manager(tmp_path) as manager:
        s.save(manager, [1])
        manager.wait_until_finished()
        job = manager._session.tiers
        client, save = (
            job.peers[1 - jax.process_index()].client,
            job.local.slots[0].manifest.save.id,
        )
        assert client._address[0] == "127.0.0.1"
        with pytest.raises(Damage):
            client.fetch({"ask": "describe", "save": "../../etc/passwd", "bundle": 0}, dict)
        for span in ([-64, 8], [2**40, 8]):
            with pytest.raises(Unreachable, match="outside the bundle"):
                request = {"ask": "read", "save": save, "bundle": 0, "spans": [span]}
                client.stream(request, [memoryview(bytearray(8))])
        barrier.wait()
        with (
            socket.create_connection(client._address, 5),
            socket.create_connection(client._address, 5) as noisy,
        ):
            noisy.sendall(np.random.default_rng(0).bytes(1000))
            s.save(manager, [2, 3])
            s.check(manager, 3)


def test_a_wiped_host_recovers_across_network_namespaces(tmp_path, remote):
    script = write_script(
        tmp_path,
        """
        import pathlib, sys, jax
        from muster import runtime, testing
        from tests.checkpointing import scenario as s

        me, root = int(sys.argv[1]), pathlib.Path(__file__).parent
        jax.config.update("jax_cpu_collectives_implementation", None)  # Muster uses none.
        # As on Debian, where a host's own name is a loopback address.
        address = "10.77.0.1:4000" if me else "127.0.0.1:4000"
        runtime.initialize(address, 2, me, coordinator_bind_address="0.0.0.0:4000")
        s.train(root, [1, 2])
        s.once(testing.wipe_host, s.host(root, 1))
        with s.manager(root) as manager:
            assert (s.check(manager, 2).sources["local"] == 0) == (me == 1)
            print(*(manager._session.tiers.peers.address(p).ip for p in range(2)))
        """,
    )
    environment = {**os.environ, **ONE_DEVICE, "PYTHONPATH": str(ROOT)}
    with contextlib.ExitStack() as stack:
        children = []
        for i, name in enumerate(hosts.NAMES):
            command = [*hosts.on(remote, name), sys.executable, script, str(i)]
            children.append(
                subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
            )
            stack.callback(children[-1].kill)
        outputs = [child.communicate(timeout=90)[0] for child in children]
    assert [child.returncode for child in children] == [0, 0]
    assert outputs == ["10.77.0.1 10.77.0.2\n"] * 2
