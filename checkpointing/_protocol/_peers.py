"""The other processes of a job, as places to read saves from and as clients to serve."""

import contextlib
import functools
import json
import socket
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec

from muster.checkpointing import _base
from muster.checkpointing._local import Client, OwnSlots, Peer, Reply, Server
from muster.checkpointing._model import Location
from muster.checkpointing._protocol._group import BarrierGroup
from muster.checkpointing._protocol._tree import Tree
from muster.checkpointing._reading import Source
from muster.runtime import _internal as _runtime

_LONGEST_STALL = 30.0


class Card(NamedTuple):
    """Where a process serves."""

    address: str
    port: int
    hostname: str


class Peers:
    """It looks a process up when it first needs it. Only process 0 knows them all."""

    def __init__(
        self,
        group: BarrierGroup,
        job: str,
        locations: list[Location],
        address: str,
        secret: bytes,
        own: OwnSlots,
    ) -> None:
        """Collective. `address` is the one on which this process is to serve."""
        self.locations, self._index, self._secret, self.own = locations, group.index, secret, own
        self.stall = min(group.timeout / 4, _LONGEST_STALL)  # Seconds that a peer may be silent.
        # What this process answers besides requests for its slots, by the request's "ask".
        self.services: dict[str, Callable[[dict[str, Any]], Reply]] = {"card": self._give_card}
        self._group, self._key = group, f"muster/peers/{job}"
        self._cards: dict[int, Card] = {}
        self._peers: dict[int, Peer] = {}
        self._clients: dict[int, Client] = {}
        self._server: Server | None = None
        try:
            self._cards[0] = group.reduce(
                "addresses", "Cannot start", lambda: self._listen(address), Card, self._enrol, Card
            )
        except BaseException:
            self.close()
            raise

    def _listen(self, address: str) -> Card:
        if not (coordinator := self._group.coordinator):
            return Card("", 0, socket.gethostname())
        self._server = Server(address, self._secret, self.stall, self._answer)
        card = self._cards[self._index] = Card(*self._server.address, socket.gethostname())
        coordinator.set(f"{self._key}/{self._index}", _base.dump_json(card))
        return card

    def _enrol(self, cards: list[Card]) -> Card:
        self._cards = dict(enumerate(cards))
        return cards[0]

    def card(self, process: int) -> Card:
        """From the coordinator, or from process 0 once JAX's distributed runtime is shut down."""
        if process not in self._cards:
            text = None
            with contextlib.suppress(_runtime.ServiceError):
                coordinator = self._group.coordinator
                text = coordinator.get(f"{self._key}/{process}", 0) if coordinator else None
            request = {"ask": "card", "process": process}
            found = (
                json.loads(text) if text else self._client(0).fetch(request, dict[str, Any])["card"]
            )
            self._cards[process] = msgspec.convert(found, Card)
        return self._cards[process]

    def _give_card(self, request: dict[str, Any]) -> Reply:
        return Reply("an address", _base.encode_record({"card": self._cards[request["process"]]}))

    def _answer(self, request: dict[str, Any]) -> Reply:
        return self.services.get(request["ask"], self.own.answer)(request)

    def tree(self, name: str, check: Callable[[], None]) -> Tree:
        """Every process must have made it before any starts a round."""
        tree = Tree(name, (self._index, len(self.locations)), self._client, check)
        self.services[name] = tree.answer
        return tree

    def _client(self, process: int) -> Client:
        if process not in self._clients:
            client = Client(f"process {process}", self.card(process)[:2], self._secret, self.stall)
            self._clients.setdefault(process, client)
        return self._clients[process]

    def __getitem__(self, process: int) -> Peer:
        if process not in self._peers:
            same_host = self.locations[process].host == self.locations[self._index].host
            peer = Peer(functools.partial(self._client, process), "local" if same_host else "peer")
            self._peers.setdefault(process, peer)
        return self._peers[process]

    def sources(self, holders: Iterable[int], turn: int = 0) -> list[Source]:
        """Nearest first. Equally near ones take turns, which spreads the load."""
        me, holders = self._index, sorted(set(holders))
        turn = (turn + me) % max(len(holders), 1)

        def distance(process: int) -> list[bool]:
            levels = zip(self.locations[process], self.locations[me], strict=True)
            return [*(theirs != ours for theirs, ours in levels), process != me]

        ordered = sorted(holders[turn:] + holders[:turn], key=distance)
        return [self.own if process == me else self[process] for process in ordered]

    def hang_up(self) -> None:
        for client in list(self._clients.values()):
            client.close()

    def close(self) -> None:
        self.hang_up()
        if self._server:
            self._server.close()
        with contextlib.suppress(_runtime.ServiceError):
            if self._index == 0 and self._cards and (coordinator := self._group.coordinator):
                coordinator.delete(self._key)
