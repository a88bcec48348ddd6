"""Launchers on hosts that are network namespaces, and ways to break them."""

import contextlib
import json
import os
import pathlib
import re
import shutil
import subprocess
import threading
import time

import psutil

from tests import hosts
from tests.helpers import MUSTER, ONE_DEVICE, until

TRAINER = pathlib.Path(__file__).with_name("trainer.py")


def muster(root, *options, script=None):
    script = script or [TRAINER, root]
    return [*MUSTER, "run", "--rendezvous", root / "my job é", *options, *script]


class Rig:
    """Every line of JSON that a process prints becomes an event, with its host and time."""

    def __init__(self, root):
        self.root, self.network = root, hosts.Network(root)
        self.launchers, self.lines, self.events = {}, [], []
        self._readers = []

    def start(self, host, command, **environment):
        if host not in self.launchers:
            self.network.add(host)
        self.launchers[host] = launcher = subprocess.Popen(
            [*hosts.on(self.network.remote, host), *map(str, command)],
            env=os.environ | ONE_DEVICE | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._readers.append(
            threading.Thread(target=self._read, args=(host, launcher), daemon=True)
        )
        self._readers[-1].start()

    def _read(self, host, launcher):
        with launcher.stdout:
            for line in launcher.stdout:
                if (start := line.find('{"event"')) < 0:
                    line = re.sub(r"^[\d-]{10} [\d:]{8} ", "", line)
                    self.lines.append(f"{host}: {line.rstrip()}")
                else:
                    self.events.append(
                        json.loads(line[start:]) | {"host": host, "time": time.time()}
                    )

    def of(self, kind, since=0):
        return [e for e in self.events[:] if e["event"] == kind and e["time"] > since]

    def said(self, text):
        return [line for line in self.lines if text in line]

    def next_step(self, since, timeout=90):
        """The first step that a process reports after a restore, for each process."""

        def stepped():
            restores = {event["pid"] for event in self.of("restored", since)}
            steps = [event for event in self.of("step", since) if event["pid"] in restores]
            firsts = {event["process"]: event for event in reversed(steps)}
            return steps and len(firsts) == steps[0]["size"] and [firsts[p] for p in sorted(firsts)]

        return until(stepped, timeout)

    def family(self, host):
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.launchers[host].poll() is None:
                launcher = psutil.Process(self.launchers[host].pid)
                return [launcher, *launcher.children(recursive=True)]
        return []

    def kill(self, host):
        for process in self.family(host):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.launchers[host].wait(30)

    def vanish(self, host):
        """The host goes without a packet, and its RAM with it."""
        self.network.plug(host, None)
        self.kill(host)
        shutil.rmtree(self.root / host / "ram", ignore_errors=True)

    def statuses(self, names, timeout=60):
        statuses = [self.launchers[name].wait(timeout) for name in names]
        for reader in self._readers:
            reader.join(0.5)
        return statuses

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        for host in self.launchers:
            self.kill(host)
        self.network.close()
        if kind:
            print("\n".join(self.lines[-300:]))
