"""Two hosts on this machine, with their own addresses, names and temporary directories."""

import contextlib
import itertools
import os
import shlex
import shutil
import subprocess

from tests.helpers import need

NAMES = ["north", "south"]
NETWORK = "10.77.0.0/24"
ADDRESSES = ["10.77.0.1", "10.77.0.2"]

# As with Docker's bridge, each host's first address leads only to itself.
_BRIDGE = [
    "link add docker0 type veth peer stub",
    "addr add 172.17.0.1/16 dev docker0",
    "link set stub up",
    "link set docker0 up",
]
_ENTER = """#!/bin/sh
export TMPDIR={root}/"$1"
exec ip netns exec "{prefix}-$1" unshare --uts sh -c \\
    'hostname "$1" && mount --bind "$0" /etc/hosts && shift && exec "$@"' {root}/hosts "$@"
"""
_REMOTE = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
host=$1
shift
exec "${0%/*}/enter" "$host" sh -c "$*"
"""


def _ip(line):
    return subprocess.run(["ip", *line.split()], capture_output=True, timeout=30).returncode


@contextlib.contextmanager
def two_hosts(root):
    """Network namespaces, joined by a cable and to nothing else.

    Yields a program that is used like ssh: `remote HOST COMMAND...`.
    """
    prefix = f"muster-{os.getpid()}"
    spaces = [f"{prefix}-{name}" for name in NAMES]
    need(shutil.which("ip") and _ip(f"netns add {spaces[0]}") == 0, "root and iproute2")
    try:
        assert _ip(f"netns add {spaces[1]}") == 0
        for space, line in itertools.product(spaces, _BRIDGE):
            assert _ip(f"-n {space} {line}") == 0
        assert _ip(f"-n {spaces[0]} link add cable type veth peer cable netns {spaces[1]}") == 0
        table = "127.0.0.1 localhost\n"
        for name, space, address in zip(NAMES, spaces, ADDRESSES, strict=True):
            for line in (f"addr add {address}/24 dev cable", "link set cable up", "link set lo up"):
                assert _ip(f"-n {space} {line}") == 0
            (root / name).mkdir()
            table += f"{address} {name}\n"
        (root / "hosts").write_text(table)
        (root / "enter").write_text(_ENTER.format(root=shlex.quote(str(root)), prefix=prefix))
        (root / "remote").write_text(_REMOTE)
        for script in ("enter", "remote"):
            (root / script).chmod(0o755)
        yield root / "remote"
    finally:
        for space in spaces:
            _ip(f"netns delete {space}")


def on(remote, host):
    """The start of a command line that runs on a host, with its arguments as they are."""
    return [remote.with_name("enter"), host]
