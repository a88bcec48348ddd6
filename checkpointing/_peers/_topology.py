"""Where the processes of a job are. Each tells process 0, which tells all in short."""

import collections
import contextlib
import dataclasses
import ipaddress
import pathlib
import socket
from collections.abc import Callable
from typing import Any

import jax
import msgspec
import psutil
from absl import logging

from muster.checkpointing import _base, _layout
from muster.checkpointing._base import LocalCheckpointOptions, Packed
from muster.checkpointing._layout import Hosts, Location
from muster.checkpointing._peers._group import Group
from muster.runtime import _internal as _runtime
from muster.runtime._internal import printable


@dataclasses.dataclass(frozen=True)
class Topology:
    """As one process sees it."""

    index: int
    address: str  # On which this process serves.
    locations: list[Location]
    disk_sharers: list[int]  # The processes whose local directories are on this one's disk.

    @property
    def size(self) -> int:
        return len(self.locations)

    def parity_groups(self, size: int) -> list[Hosts]:
        """Empty without parity."""
        groups = _layout.parity_groups(self.locations, size) if size else []
        return [hosts for hosts in groups if len(hosts) > 1]


class Introduction(msgspec.Struct):
    location: Location
    address: str
    disk: int
    report: Any


class PackedTopology(msgspec.Struct):
    """Its size depends on how irregular the job is, and not on how large."""

    places: list[Packed]  # The slice, machine, host and disk of each process.
    remote: str | None  # Some process's address that is not a loopback one.
    reports: list[tuple[Any, int]]  # The distinct ones, and how many made each.


def pack(everyone: list[Introduction]) -> PackedTopology:
    disks = [(own.location.machine, own.disk) for own in everyone]
    columns = [*zip(*(own.location for own in everyone), strict=True), disks]
    addresses = filter(None, (own.address for own in everyone))
    remote = next((a for a in addresses if not ipaddress.ip_address(a).is_loopback), None)
    texts = [_base.dump_json(own.report) for own in everyone]
    reports = dict(zip(texts, (own.report for own in everyone), strict=True))
    counted = [(reports[text], count) for text, count in collections.Counter(texts).items()]
    return PackedTopology(list(map(_base.numbered, columns)), remote, counted)


def discover(
    group: Group,
    directory: pathlib.Path,
    host: int,
    options: LocalCheckpointOptions,
    report: Callable[[], Any],
    kind: Any,
) -> tuple[Topology, list[Any]]:
    """Collective. `host` is the first process that shares this one's directory.

    To save a vote, it also returns every process's `report`, of type `kind`. Process 0's is first.
    """
    address = ""

    def introduce() -> Introduction:
        nonlocal address
        # Containers on one machine have their own host names, but share its boot id.
        machine = pathlib.Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        if options.interface:
            address = _address_on(options.interface)
        elif coordinator := _runtime.coordinator():
            address = _runtime.route_to(coordinator.address.rpartition(":")[0])
        location = Location(_runtime.slice_of(jax.local_devices()[0]), machine, host)
        return Introduction(location, address, directory.stat().st_dev, report())

    packed = group.reduce(
        "hosts", "Cannot start", introduce, Introduction, pack, PackedTopology, group.store_timeout
    )
    slices, machines, hosts, disks = map(_base.unpack, packed.places)
    # The coordinator's host knows its own name as loopback.
    if packed.remote and ipaddress.ip_address(address).is_loopback:
        address = _runtime.route_to(packed.remote)
    locations = list(map(Location, slices, map(str, machines), hosts))
    sharers = [process for process, disk in enumerate(disks) if disk == disks[group.index]]
    reports = [[msgspec.convert(found, kind)] * count for found, count in packed.reports]
    topology = Topology(group.index, address, locations, sharers)
    if group.leads:
        warn_if_exposed(topology, options.copies or _layout.USUAL_COPIES, options.parity or 0)
    return topology, [found for alike in reports for found in alike]


def _address_on(interface: str) -> str:
    """This host's address on an interface or in a subnet. IPv4 comes first."""
    found = {
        name: [a.address for a in addresses if a.family in (socket.AF_INET, socket.AF_INET6)]
        for name, addresses in psutil.net_if_addrs().items()
    }
    # A link-local IPv6 address names an interface of this host, and so is of no use to another.
    found = {name: [a for a in addresses if "%" not in a] for name, addresses in found.items()}
    candidates = found.get(interface := interface.strip(), [])
    with contextlib.suppress(ValueError):
        subnet = ipaddress.ip_network(interface, strict=False)
        candidates = [a for own in found.values() for a in own if ipaddress.ip_address(a) in subnet]
    if not candidates:
        known = ", ".join(f"{name} ({own[0]})" for name, own in found.items() if own)
        raise ValueError(
            f"interface is '{printable(interface)}', but {printable(socket.gethostname())} has no "
            f"address there. It has {printable(known)}. Pass one of those names, or a subnet."
        )
    return str(min(candidates, key=lambda address: ":" in address))


def warn_if_exposed(topology: Topology, copies: int, parity: int) -> None:
    locations, groups = topology.locations, topology.parity_groups(parity)
    hosts = len({location.host for location in locations})
    machines = len({location.machine for location in locations})
    counting = "Processes that share a local directory count as one host."
    if not parity:
        if hosts < copies:
            logging.warning(
                "copies=%d, but the job has %d host(s), so local checkpoints survive the loss of "
                "only %d. %s",
                *(copies, hosts, hosts - 1, counting),
            )
    elif hosts < parity:
        effect = f"they form one group of {hosts}" if groups else "no parity is kept"
        message = "parity=%d, but the job has %d host(s), so %s. %s"
        logging.warning(message, parity, hosts, effect, counting)
    if machines > 1 and any(len({locations[h[0]].machine for h in g}) < len(g) for g in groups):
        logging.warning(
            "parity=%d puts two hosts of one machine into a group, so local checkpoints would not "
            "survive the loss of that machine. Use a smaller group, or one directory a machine.",
            parity,
        )
