"""Strangers, hosts with several networks, and a coordinator behind a forwarded port."""

import concurrent.futures
import contextlib
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

from muster import barrier, checkpointing, testing
from tests import hosts
from tests.checkpointing import scenario as s
from tests.checkpointing import seams
from tests.helpers import ONE_DEVICE, ROOT, command, write_script

SCRIPT = """
    import os, sys, time
    import numpy as np, psutil
    from muster import checkpointing, runtime

    runtime.initialize()
    rank, (root, interface) = os.environ["RANK"], sys.argv[1:]
    local = checkpointing.LocalCheckpointOptions(interface=interface or None)
    options = checkpointing.CheckpointManagerOptions(local=local)
    with checkpointing.CheckpointManager(f"{root}/{rank}", options=options) as manager:
        manager.save(0, np.ones(1 << 20))
    counters = psutil.net_io_counters(pernic=True)
    print(*[name for name, counts in counters.items() if counts.bytes_recv >= 8 << 20])
    if rank == "0":
        raise ValueError("the end")
    time.sleep(100)
    """
FORWARDER = """
import asyncio
async def pipe(reader, writer):
    while data := await reader.read(1 << 16):
        writer.write(data)
    writer.close()
async def forward(reader, writer):
    far_reader, far_writer = await asyncio.open_connection("north", 4000)
    await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))
async def serve():
    await (await asyncio.start_server(forward, "service", 4000)).serve_forever()
asyncio.run(serve())
"""


@pytest.fixture
def network(tmp_path):
    with contextlib.closing(hosts.Network(tmp_path)) as network:
        for name in (*hosts.NAMES, "service"):
            network.add(name)
        network.join(*hosts.NAMES)
        yield network


def run(network, coordinator, interfaces):
    script = write_script(network.root, SCRIPT)
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": coordinator, "MASTER_PORT": "4000"}

    def process(rank, host, interface):
        python = [*hosts.on(network.remote, host), sys.executable, "-u"]
        return command(*python, script, network.root, interface, RANK=rank, timeout=90, **shared)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        return list(pool.map(process, "01", hosts.NAMES, interfaces))


def test_copies_take_the_chosen_network(network):
    results = run(network, "north", ["fast", " 10.78.0.0/16"])
    assert [result.stdout for result in results] == ["fast\n"] * 2, results


def test_process_0_may_be_behind_a_service_that_forwards_one_port(network):
    arguments = [*hosts.on(network.remote, "service"), sys.executable, "-c", FORWARDER]
    with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as forwarder:
        try:
            results = run(network, "service", ["", ""])
        finally:
            forwarder.kill()
    assert [result.stdout for result in results] == ["cable\n"] * 2, results
    assert "process 0 (north) raised ValueError: the end" in results[1].stderr


def test_an_interface_that_the_host_lacks_is_refused_with_those_that_it_has(tmp_path):
    def open_on(interface):
        local = checkpointing.LocalCheckpointOptions(interface=interface)
        options = checkpointing.CheckpointManagerOptions(local=local)
        checkpointing.CheckpointManager(tmp_path, options=options).close()

    open_on("lo")
    open_on("127.0.0.0/8")
    for interface in ("ib99", "203.0.113.0/24"):
        text = r"has no address there. It has .*lo \(127.0.0.1\)"
        with pytest.raises(checkpointing.CheckpointError, match=text):
            open_on(interface)


@testing.multiprocess(processes=2)
def test_a_job_serves_by_id_only_and_ignores_strangers(tmp_path):
    with s.manager(tmp_path) as manager:
        s.save(manager, [1])
        manager.wait_until_finished()
        client, address = seams.client_of(manager, 1 - jax.process_index())
        save = seams.id_of_the_first_save(manager)
        assert address[0] == "127.0.0.1"
        with pytest.raises(seams.Damage):
            client.fetch({"ask": "describe", "save": "../../etc/passwd", "bundle": 0}, dict)
        for span in ([-64, 8], [2**40, 8]):
            with pytest.raises(seams.Unreachable, match="outside the bundle"):
                request = {"ask": "read", "save": save, "bundle": 0, "spans": [span]}
                client.stream(request, [memoryview(bytearray(8))])
        barrier.wait()
        with (
            socket.create_connection(address, 5),
            socket.create_connection(address, 5) as noisy,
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
        from tests.checkpointing import scenario as s, seams

        me, root = int(sys.argv[1]), pathlib.Path(__file__).parent
        jax.config.update("jax_cpu_collectives_implementation", None)  # Muster uses none.
        # As on Debian, where a host's own name is a loopback address.
        address = "10.77.0.1:4000" if me else "127.0.0.1:4000"
        runtime.initialize(address, 2, me, coordinator_bind_address="0.0.0.0:4000")
        s.train(root, [1, 2])
        s.once(testing.wipe_host, s.host(root, 1))
        with s.manager(root) as manager:
            assert (s.check(manager, 2).sources["local"] == 0) == (me == 1)
            print(*(seams.address_of(manager, p).ip for p in range(2)))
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
