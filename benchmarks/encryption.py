"""What encryption costs, between two network namespaces. See docs/benchmarks.md. It needs root.

python -m benchmarks.encryption
"""

import concurrent.futures
import contextlib
import json
import os
import socket
import sys
import time

import jax
import numpy as np

from benchmarks import common
from benchmarks.checkpoints import Trainer
from benchmarks.common import MIB, ms, times
from muster import barrier, checkpointing, runtime
from muster.checkpointing._peers._transport import Client, Pass, Reply, Server
from muster.runtime import _internal as _runtime
from tests import hosts
from tests.helpers import command

SIZE, BATCH, ROUNDS = 256 * MIB, 8 * MIB, 7
IDENTITY = _runtime.identity_from(b"benchmark")


def cpu_seconds(work):
    """Of both processes together."""
    barrier.wait()
    start = time.process_time()
    work()
    barrier.wait()
    return sum(barrier.all_gather(time.process_time() - start).values())


def transfers():
    """Process 0 sends a file in RAM to process 1. A bare stream sends from memory."""
    sends, memory, sender = jax.process_index() == 0, memoryview(np.ones(SIZE, "u1")), "10.77.0.1"
    os.write(file := os.memfd_create("slot"), memory)
    if sends:
        with socket.create_server((sender, 4001)) as listener:
            barrier.wait("listening")
            plain = listener.accept()[0]
    else:
        barrier.wait("listening")
        plain = socket.create_connection((sender, 4001))
    stream = _runtime.tls_context(IDENTITY, sends).wrap_socket(plain, server_side=sends)

    def bare():
        if sends:
            return stream.sendall(memory)
        rest = memory
        while len(rest):
            rest = rest[stream.recv_into(rest) :]

    def through_muster(encrypt):
        own = Pass(IDENTITY, "benchmark", encrypt)
        answer = lambda at: Reply("slot", spans=[(file, at, BATCH)])  # noqa: E731
        address = barrier.broadcast(Server(sender, own, 60, answer).address if sends else None)
        client, starts = (
            Client("process 0", address, own, 60),
            () if sends else range(0, SIZE, BATCH),
        )
        return lambda: [client.stream(at, [memory[at : at + BATCH]]) for at in starts]

    ways = {"a bare TLS stream": bare, "Muster": through_muster(True)}
    ways["Muster, `encrypt=False`"] = through_muster(False)
    rounds = [[cpu_seconds(work) for work in ways.values()] for _ in range(ROUNDS)]
    return dict(zip(ways, np.median(rounds, axis=0).tolist(), strict=True))


def saves(root, idle):
    """Seconds that training loses per save, with and without encryption, which take turns."""
    trainer, managers = Trainer(common.abstract(common.even(32, 128), 1), idle), {}
    with contextlib.ExitStack() as stack:
        for encrypt in (True, False):
            local = checkpointing.LocalCheckpointOptions(encrypt=encrypt)
            options = checkpointing.CheckpointManagerOptions(local=local)
            directory = f"{root}/{idle}-{encrypt}-{jax.process_index()}"
            managers[encrypt] = checkpointing.CheckpointManager(directory, options=options)
            trainer.loop(4, stack.enter_context(managers[encrypt]).save)
        rounds = []
        for _ in range(ROUNDS):
            bare, costs = trainer.loop(4)[0], []
            for manager in managers.values():
                costs.append(trainer.loop(4, manager.save)[0] - bare)
                manager.wait_until_finished()
            rounds.append(costs)
    return np.max(list(barrier.all_gather(np.median(rounds, axis=0)).values()), axis=0).tolist()


def on_a_host(root):
    runtime.initialize()
    print(json.dumps([transfers(), [(idle, *saves(root, idle)) for idle in (0.6, 0.1)]]))


if __name__ == "__main__":
    common.print_machine()
    with common.ram_directory() as root, hosts.two_hosts(root) as remote:
        job = {"WORLD_SIZE": "2", "MASTER_ADDR": hosts.NAMES[0], "MASTER_PORT": "4000"}
        code = f"from benchmarks import encryption; encryption.on_a_host({str(root)!r})"

        def start(rank, host):
            line = *hosts.on(remote, host), sys.executable, "-c", code
            return command(*line, RANK=rank, timeout=900, **job)

        with concurrent.futures.ThreadPoolExecutor() as pool:
            first, _ = pool.map(start, "01", hosts.NAMES)
    assert first.returncode == 0, first.stderr
    cpu, lost = json.loads(first.stdout.splitlines()[-1])
    floor = cpu["a bare TLS stream"]
    rows = [[name, ms(seconds), times(seconds / floor)] for name, seconds in cpu.items()]
    common.print_table("256 MiB", ["", "CPU of both ends, ms", "of a bare stream's"], rows)
    rows = [[ms(idle), ms(on), ms(off), times(on / off)] for idle, on, off in lost]
    headers = ["idle in each step, ms", "encrypted", "not", "ratio"]
    common.print_table("Training time lost per save, in ms", headers, rows)
