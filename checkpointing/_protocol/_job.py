"""What the processes of one manager share: directories, threads, and ways to talk."""

import contextlib
import functools
import ipaddress
import itertools
import pathlib
import secrets
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import msgspec
from absl import logging

from muster import barrier
from muster.barrier import _internal as _barrier
from muster.checkpointing import _base, _local, _model
from muster.checkpointing._base import CheckpointError, CheckpointManagerOptions, Worker
from muster.checkpointing._local import LocalTier, OwnSlots, Peer, Reply
from muster.checkpointing._model import Entry, Location
from muster.checkpointing._persistent import PersistentTier
from muster.checkpointing._protocol import _runs
from muster.checkpointing._protocol._group import BarrierGroup
from muster.checkpointing._protocol._relay import RelayGroup
from muster.checkpointing._reading import Reader, Source
from muster.runtime import _internal as _runtime

_LONGEST_STALL = 30.0

T = TypeVar("T")


class Job:
    def __init__(self, options: CheckpointManagerOptions, has_persistent: bool) -> None:
        self.options = options
        self.index, self.size = jax.process_index(), jax.process_count()
        number = barrier.unique_name("muster.checkpointing").rpartition("-")[2]
        outer, name = _barrier.current_scope.get(), f"muster.checkpointing {number}"
        timeouts = options.timeout, options.timeout + has_persistent * options.persistent.timeout
        # Uploads have their own scope, so that one can end after a process has left the saves.
        self.saves = BarrierGroup((*outer, name), *timeouts)
        self.uploads = BarrierGroup((*outer, f"{name} uploads"), *timeouts)
        self.relay = RelayGroup(lambda process: self.peer(process).client, *timeouts)
        self.stall = min(options.timeout / 4, _LONGEST_STALL)
        self._numbers = itertools.count()
        self._cleanups: list[Callable[[], None]] = []
        self._peers: dict[int, Peer] = {}
        self.notice = b""  # A record that process 0 serves to the others.

    def open(self, directory: pathlib.Path, persistent: PersistentTier | None) -> None:
        self.directory, self.persistent, group = directory, persistent, self.saves
        settings = _base.comparable_options(self.options) | {
            "persistent_directory": str(persistent and persistent.root)
        }
        keys: Any = [_model.new_id(), secrets.token_hex(32)] if self.index == 0 else None
        ballots = group.vote("open", (settings, keys), tuple[dict[str, Any], Any])
        _check_equal([(process, ballot[0]) for process, ballot in ballots])
        self.id, secret = ballots[0][1][1]
        self._secret = bytes.fromhex(secret)

        with group.together("lease", f"Cannot use the local directory {directory}"):
            lease = _local.Lease(directory, self.id, self.index)
            self._cleanups.append(lease.release)
            lease.refuse_others()
        sharers = lease.sharers()
        report = functools.partial(self._report, directory, sharers)
        reports = group.gather("hosts", "Cannot start", report, dict[str, Any], group.store_timeout)
        self.locations = [Location(*report["location"]) for report in reports]
        self._warn_if_few_hosts()
        self.run, how = _runs.choose(
            group,
            persistent,
            [msgspec.convert(report["runs"], _runs.Report) for report in reports],
            self.id,
        )
        self.is_new, self.recreated = how == "new", how == "recreated"
        lease.name_run(self.run)
        path = _local.run_path(directory, self.run)
        self.local = LocalTier(path, sharers.index(self.index), len(sharers))
        self._cleanups.append(self.local.close)
        self._own = OwnSlots(self.local)

        def start() -> _local.Address | None:
            self.saving, self.uploading = self._worker("save"), self._worker("upload")
            if self.index == sharers[0]:
                _runs.deal_with_others(directory, self.run, self.options.local.remove_other_runs)
            return self._listen([report["address"] for report in reports])

        self._addresses = group.gather("addresses", "Cannot start", start, Any)

    def _worker(self, name: str) -> Worker:
        worker = Worker(name)
        self._cleanups.append(worker.stop)
        return worker

    def _report(self, directory: pathlib.Path, sharers: list[int]) -> dict[str, Any]:
        coordinator = _runtime.coordinator()
        return {
            "location": Location(_runtime.slice_of(jax.local_devices()[0]), machine(), sharers[0]),
            "address": coordinator and _local.route_to(coordinator.address.rpartition(":")[0]),
            "runs": _runs.report(directory, self.persistent, self.index, self.index == sharers[0]),
        }

    def _listen(self, hosts: list[str]) -> _local.Address | None:
        if self.size == 1:
            return None
        host = hosts[self.index]
        remote = [other for other in hosts if not ipaddress.ip_address(other).is_loopback]
        if remote and host not in remote:  # The coordinator's host knows its own name as loopback.
            host = _local.route_to(remote[0])
        server = _local.Server(host, self._secret, self.stall, self._answer)
        self._cleanups += [server.close, self.hang_up]
        return server.address

    def _answer(self, request: dict[str, Any]) -> Reply:
        if request["ask"] == "notice":
            return Reply("the summary of the save", self.notice)
        if request["ask"] == "vote":
            return self.relay.answer(request)
        return self._own.answer(request)

    def _warn_if_few_hosts(self) -> None:
        hosts, copies = (
            len({location.host for location in self.locations}),
            self.options.local.copies,
        )
        if hosts < copies and self.index == 0:
            logging.warning(
                "copies=%d, but the job has %d host(s), so local checkpoints survive the loss of "
                "only %d. Processes that share a local directory count as one host.",
                *(copies, hosts, hosts - 1),
            )

    def new_id(self) -> str:
        """The same on every process, and never seen before."""
        return f"{self.id}-{next(self._numbers)}"

    def peer(self, process: int) -> Peer:
        if process not in self._peers:
            host, port = self._addresses[process] or ("", 0)
            client = _local.Client(f"process {process}", (host, port), self._secret, self.stall)
            same_host = self.locations[process].host == self.locations[self.index].host
            self._peers.setdefault(process, Peer(client, "local" if same_host else "peer"))
        return self._peers[process]

    def sources(self, holders: Iterable[int], turn: int = 0) -> list[Source]:
        """Nearest first. Equally near ones take turns, which spreads the load."""
        here, holders = self.locations[self.index], sorted(set(holders))
        turn = (turn + self.index) % max(len(holders), 1)
        holders = holders[turn:] + holders[:turn]

        def distance(process: int) -> tuple[bool, ...]:
            location = self.locations[process]
            apart = (
                location.slice != here.slice,
                location.machine != here.machine,
                location.host != here.host,
            )
            return (*apart, process != self.index)

        ordered = sorted(holders, key=distance)
        return [self._own if process == self.index else self.peer(process) for process in ordered]

    def reader(self, entry: Entry) -> Reader:
        stored: list[Source] = (
            [self.persistent.source(entry.stored)] if self.persistent and entry.stored else []
        )

        return Reader(entry.save, lambda b: self.sources(entry.holders_of(b), b or 0) + stored)

    def hang_up(self) -> None:
        for peer in list(self._peers.values()):
            peer.client.close()

    def stop_unless_shared(self, error: BaseException) -> None:
        """Gives up voting after an error, unless every process is known to have got it too.

        After any other error, this process may be a vote behind the rest or hold another history.
        """
        if self.size == 1 or isinstance(error, CheckpointError | barrier.BarrierTimeout):
            return
        self.saves.abandon(error)
        if not isinstance(error, barrier.BarrierError):
            self.uploads.abandon(error)

    def guarded(self, work: Callable[[], T]) -> T:
        """Does work that votes."""
        try:
            return work()
        except BaseException as error:
            self.stop_unless_shared(error)
            raise

    def abandon(self, error: BaseException | None) -> None:
        """Fails this manager's waits on every process."""
        for group in (self.relay, self.saves, self.uploads):
            group.abandon(error)
        self.hang_up()

    def close(self) -> None:
        """Safe to repeat, from any thread."""
        with contextlib.ExitStack() as stack:
            for cleanup in self._cleanups:
                stack.callback(cleanup)


def machine() -> str:
    """Containers on one machine have their own host names, but share its boot id."""
    return pathlib.Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _check_equal(settings: list[tuple[int, dict[str, Any]]]) -> None:
    first, expected = settings[0]
    for process, found in settings:
        for name in expected:
            if found.get(name) != expected[name]:
                raise ValueError(
                    f"{name} is {expected[name]!r} on process {first}, but {found.get(name)!r} on "
                    f"process {process}. Give every process the same."
                )
