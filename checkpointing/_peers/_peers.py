"""The other processes of a job, as places to read saves from and as clients to serve."""

import contextlib
import functools
import json
import socket
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec

from muster.checkpointing import _base
from muster.checkpointing._local import LocalTier, OwnSlots
from muster.checkpointing._peers import _slot_access
from muster.checkpointing._peers._group import Group
from muster.checkpointing._peers._slot_access import Peer
from muster.checkpointing._peers._topology import Topology
from muster.checkpointing._peers._transport import Client, Pass, Reply, Server
from muster.checkpointing._peers._tree import Tree
from muster.checkpointing._reading import Source
from muster.runtime import _internal as _runtime

_LONGEST_STALL = 30.0


class PeerAddress(NamedTuple):
    """Where a process serves."""

    ip: str
    port: int
    hostname: str


class Peers:
    """It looks a process up when it first needs it. Only process 0 knows them all."""

    def __init__(
        self, group: Group, job: str, topology: Topology, encrypt: bool, local: LocalTier
    ) -> None:
        """Collective."""
        self.topology, self._index = topology, topology.index
        self._job, self._encrypt = job, encrypt
        self._local, self._own = local, OwnSlots(local)
        self.stall = min(group.timeout / 4, _LONGEST_STALL)  # Seconds that a peer may be silent.
        # What this process answers besides requests for its slots, by the request's "ask".
        self.services: dict[str, Callable[[dict[str, Any]], Reply]] = {
            "address": self._give_address
        }
        self._group, self._key = group, f"muster/peers/{job}"
        self._addresses: dict[int, PeerAddress] = {}
        self._peers: dict[int, Peer] = {}
        self._clients: dict[int, Client] = {}
        self._server: Server | None = None
        try:
            self._addresses[0] = group.reduce(
                "addresses", "Cannot start", self._listen, PeerAddress, self._enrol, PeerAddress
            )
        except BaseException:
            self.close()
            raise

    def _listen(self) -> PeerAddress:
        if not (coordinator := self._group.coordinator):
            return PeerAddress("", 0, socket.gethostname())
        # Every process has asked for its certificate before the vote that came last.
        (enrolment := _runtime.enrol(coordinator)).certify_others()
        if not (identity := enrolment.identity(self._group.timeout)):
            raise TimeoutError("process 0 has not signed this process's certificate")
        self._pass = Pass(identity, self._job, self._encrypt)
        self._server = Server(self.topology.address, self._pass, self.stall, self._answer)
        own = self._addresses[self._index] = PeerAddress(
            *self._server.address, socket.gethostname()
        )
        coordinator.set(f"{self._key}/{self._index}", _base.dump_json(own))
        return own

    def _enrol(self, addresses: list[PeerAddress]) -> PeerAddress:
        self._addresses = dict(enumerate(addresses))
        return addresses[0]

    def address(self, process: int) -> PeerAddress:
        """From the coordinator, or from process 0 once JAX's distributed runtime is shut down."""
        if process not in self._addresses:
            text = None
            with contextlib.suppress(_runtime.ServiceError):
                coordinator = self._group.coordinator
                text = coordinator.get(f"{self._key}/{process}", 0) if coordinator else None
            request = {"ask": "address", "process": process}
            found = (
                json.loads(text)
                if text
                else self._client(0).fetch(request, dict[str, Any])["address"]
            )
            self._addresses[process] = msgspec.convert(found, PeerAddress)
        return self._addresses[process]

    def _give_address(self, request: dict[str, Any]) -> Reply:
        return Reply(
            "an address", _base.encode_record({"address": self._addresses[request["process"]]})
        )

    def serve_slots(self, request: dict[str, Any]) -> Reply:
        return _slot_access.answer(self._local, request)

    def _answer(self, request: dict[str, Any]) -> Reply:
        return self.services.get(request["ask"], self.serve_slots)(request)

    def tree(self, name: str, check: Callable[[], None]) -> Tree:
        """Every process must have made it before any starts a round."""
        tree = Tree(name, (self._index, self.topology.size), self._client, check)
        self.services[name] = tree.answer
        return tree

    def _client(self, process: int) -> Client:
        if process not in self._clients:
            client = Client(f"process {process}", self.address(process)[:2], self._pass, self.stall)
            self._clients.setdefault(process, client)
        return self._clients[process]

    def __getitem__(self, process: int) -> Peer:
        if process not in self._peers:
            same_host = (
                self.topology.locations[process].host == self.topology.locations[self._index].host
            )
            peer = Peer(functools.partial(self._client, process), "local" if same_host else "peer")
            self._peers.setdefault(process, peer)
        return self._peers[process]

    def sources(self, holders: Iterable[int], turn: int = 0) -> list[Source]:
        """Nearest first. Equally near ones take turns, which spreads the load."""
        me, holders = self._index, sorted(set(holders))
        turn = (turn + me) % max(len(holders), 1)

        def distance(process: int) -> list[bool]:
            levels = zip(self.topology.locations[process], self.topology.locations[me], strict=True)
            return [*(theirs != ours for theirs, ours in levels), process != me]

        ordered = sorted(holders[turn:] + holders[:turn], key=distance)
        return [self._own if process == me else self[process] for process in ordered]

    def hang_up(self) -> None:
        for client in list(self._clients.values()):
            client.close()

    def close(self) -> None:
        self.hang_up()
        if self._server:
            self._server.close()
        with contextlib.suppress(_runtime.ServiceError):
            if self._index == 0 and self._addresses and (coordinator := self._group.coordinator):
                coordinator.delete(self._key)
