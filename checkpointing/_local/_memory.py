"""The limits that a RAM disk's pages count against: the host's memory, and each cgroup's."""

import contextlib
import functools
import os
import pathlib
from typing import NamedTuple

import psutil

OWN_PROCESS = pathlib.Path("/proc/self")


class Pool(NamedTuple):
    name: str
    limit: int
    left: int  # Counting the page cache, which the kernel takes back before it kills.
    shared: int  # What RAM disks take of it.


@functools.cache
def is_in_ram(device: int) -> bool:
    for mount in psutil.disk_partitions(all=True):
        with contextlib.suppress(OSError):
            if mount.fstype in ("tmpfs", "ramfs") and os.stat(mount.mountpoint).st_dev == device:
                return True
    return False


def memory_pools() -> list[Pool]:
    host = psutil.virtual_memory()
    return [Pool("the host's memory", host.total, host.available, host.shared), *cgroup_pools()]


def cgroup_pools() -> list[Pool]:
    pools = []
    for folder in _cgroups(OWN_PROCESS):
        with contextlib.suppress(OSError, ValueError, KeyError):  # It sets no limit, or "max".
            lines = (folder / "memory.stat").read_text().splitlines()
            stat = {name: int(value) for name, value in map(str.split, lines)}
            if limit := stat.get("hierarchical_memory_limit"):  # Version 1.
                used, all_ = int((folder / "memory.usage_in_bytes").read_text()), "total_"
            else:
                limit = int((folder / "memory.max").read_text())
                used, all_ = int((folder / "memory.current").read_text()), ""
            left = limit - used + stat[f"{all_}active_file"] + stat[f"{all_}inactive_file"]
            pools.append(Pool("the job's memory limit", limit, left, stat.get(f"{all_}shmem", 0)))
    return pools


@functools.cache
def _cgroups(process: pathlib.Path) -> list[pathlib.Path]:
    """The folders of a process's memory cgroup and of those above it, as far as it sees them."""
    found = []
    with contextlib.suppress(OSError):
        groups = [line.split(":", 2) for line in (process / "cgroup").read_text().splitlines()]
        paths = {name: path for _, names, path in groups for name in names.split(",")}
        for line in (process / "mountinfo").read_text(errors="replace").splitlines():
            _, _, _, root, point, *_, kind, _, flags = line.split(" ")
            is_memory = kind == "cgroup" and "memory" in flags.split(",")
            if path := paths.get("memory" if is_memory else "" if kind == "cgroup2" else "none"):
                with contextlib.suppress(ValueError):  # That mount shows another part of the tree.
                    own = pathlib.Path(path).relative_to(root)
                    found += [point / folder for folder in (own, *own.parents)]
    return found
