"""What the processes of one manager share: a barrier scope, directories, and ways to talk."""

import contextlib
import functools
import ipaddress
import pathlib
import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from absl import logging

from muster import barrier
from muster.barrier import _exchange, _process, _scope
from muster.checkpointing import _directory, _options, _timeline, _transport
from muster.checkpointing._catalog import Entry
from muster.checkpointing._errors import CheckpointError
from muster.checkpointing._local import LocalTier
from muster.checkpointing._options import CheckpointManagerOptions
from muster.checkpointing._persistent import PersistentTier
from muster.checkpointing._placement import Site
from muster.checkpointing._reader import Reader
from muster.checkpointing._sources import OwnSlots, Peer, Source
from muster.checkpointing._transport import Reply
from muster.runtime import _devices, _jax, _text

_LONGEST_STALL = 30.0
_MOST_CAUSES = 3


class Job:
    """Every method that takes a `name` is collective."""

    def __init__(self, options: CheckpointManagerOptions) -> None:
        self.options = options
        self.index, self.size = jax.process_index(), jax.process_count()
        number = barrier.unique_name("muster.checkpointing").rpartition("-")[2]
        self._scope = (*_scope.current.get(), f"muster.checkpointing {number}")
        self._stall = min(options.timeout / 4, _LONGEST_STALL)
        self._cleanup = contextlib.ExitStack()
        self._peers: dict[int, Peer] = {}
        self.notice = b""  # A record that process 0 serves to the others.
        self.abandoned = False

    def open(self, directory: pathlib.Path, store: PersistentTier | None) -> None:
        self.store = store
        settings = _options.shared(self.options) | {
            "persistent_directory": str(store and store.root)
        }
        keys = [_timeline.new_id(), secrets.token_hex(32)] if self.index == 0 else None
        ballots = self.vote("open", {"settings": settings, "keys": keys})
        _check_equal([(process, ballot["settings"]) for process, ballot in ballots])
        self.id, secret = ballots[0][1]["keys"]
        self._secret = bytes.fromhex(secret)

        with self.together("lease", f"Cannot use the local directory {directory}"):
            lease = _directory.Lease(directory, self.id, self.index)
            self._cleanup.callback(lease.release)
            lease.refuse_others()
        sharers = lease.sharers()
        report = functools.partial(self._report, directory, sharers)
        reports = self.gather("hosts", "Cannot start", report, self.store_timeout)
        self.sites = [Site(*report["site"]) for report in reports]
        self._warn_if_few_hosts()
        self.run: str = reports[0]["run"] or _local_run(reports) or self.id
        self.is_new: bool = reports[0]["created"] if store else self.run == self.id
        lease.name_run(self.run)
        path = _directory.run_path(directory, self.run)
        self.local = LocalTier(path, sharers.index(self.index), len(sharers))
        self._cleanup.callback(self.local.close)
        self._own = OwnSlots(self.local)

        def start() -> _transport.Address | None:
            if self.index == sharers[0]:
                self._deal_with_other_runs(directory)
            return self._listen([report["address"] for report in reports])

        self._addresses = self.gather("addresses", "Cannot start", start)

    def _report(self, directory: pathlib.Path, sharers: list[int]) -> dict[str, Any]:
        run, created = self.store.open_run() if self.store and self.index == 0 else (None, False)
        coordinator = _jax.coordinator()
        runs = _directory.runs(directory) if self.index == sharers[0] else []
        return {
            "site": Site(_devices.slice_of(jax.local_devices()[0]), machine(), sharers[0]),
            "address": coordinator and _transport.route_to(coordinator.address.rpartition(":")[0]),
            "runs": {run: _directory.has_commits(directory, run) for run in runs},
            "run": run,
            "created": created,
        }

    def _listen(self, hosts: list[str]) -> _transport.Address | None:
        if self.size == 1:
            return None
        host = hosts[self.index]
        remote = [other for other in hosts if not ipaddress.ip_address(other).is_loopback]
        if remote and host not in remote:  # The coordinator's host knows its own name as loopback.
            host = _transport.route_to(remote[0])
        server = _transport.Server(host, self._secret, self._stall, self._answer)
        self._cleanup.callback(server.close)
        self._cleanup.callback(self.hang_up)
        return server.address

    def _answer(self, request: dict[str, Any]) -> Reply:
        if request["ask"] == "notice":
            return Reply("the summary of the save", self.notice)
        return self._own.answer(request)

    def _warn_if_few_hosts(self) -> None:
        hosts, copies = len({site.host for site in self.sites}), self.options.local.copies
        if hosts < copies and self.index == 0:
            logging.warning(
                "copies=%d, but the job has %d host(s), so local checkpoints survive the loss of "
                "only %d. Processes that share a local directory count as one host.",
                *(copies, hosts, hosts - 1),
            )

    def _deal_with_other_runs(self, directory: pathlib.Path) -> None:
        for run in set(_directory.runs(directory)) - {self.run}:
            path = _text.printable(_directory.run_path(directory, run))
            size = _text.size(_directory.run_size(directory, run))
            if self.options.local.remove_other_runs:
                logging.warning("Removing another run's files at %s (%s).", path, size)
                _directory.remove_run(directory, run)
            else:
                logging.warning(
                    "%s holds %s of another run, which this one ignores. To delete it, use "
                    "`muster clean` or remove_other_runs=True.",
                    *(path, size),
                )

    def vote(self, name: str, ballot: Any, timeout: float | None = None) -> list[tuple[int, Any]]:
        with _scope.at(self._scope):
            return _exchange.vote(ballot, name, timeout or self.options.timeout)

    @contextlib.contextmanager
    def together(
        self,
        name: str,
        problem: str,
        timeout: float | None = None,
        around_vote: contextlib.AbstractContextManager[None] | None = None,
    ) -> Iterator[None]:
        """If the block raises on any process, raises `problem` with the cause on all of them."""
        error = None
        try:
            yield
        except Exception as caught:
            error = caught
        with around_vote or contextlib.nullcontext():
            causes = self.vote(name, error and cause(error), timeout)
        if causes:
            raise CheckpointError(f"{problem}: {self.blame(causes)}") from error

    def lead(self, name: str, problem: str, produce: Callable[[], Any]) -> Any:
        """Process 0 calls `produce`, and all get its JSON result or its error."""
        error, ballot = _attempt(produce) if self.index == 0 else (None, None)
        ((_, result),) = self.vote(name, ballot, self.store_timeout)
        if "error" in result:
            raise CheckpointError(f"{problem}: {result['error']}") from error
        return result["value"]

    def gather(
        self, name: str, problem: str, produce: Callable[[], Any], timeout: float | None = None
    ) -> list[Any]:
        """Every process's JSON result of `produce`. Errors are shared as in `together`."""
        error, own = _attempt(produce)
        with _scope.at(self._scope):
            results = _exchange.gather_json(own, name, timeout or self.options.timeout)
        if causes := [
            (i, result["error"]) for i, result in enumerate(results) if "error" in result
        ]:
            raise CheckpointError(f"{problem}: {self.blame(causes)}") from error
        return [result["value"] for result in results]

    def blame(self, causes: Iterable[tuple[int, str]]) -> str:
        first: dict[str, int] = {}
        for process, text in causes:
            first.setdefault(text, process)
        lines = [text if self.size == 1 else f"process {p}: {text}" for text, p in first.items()]
        more = [f"and {len(lines) - _MOST_CAUSES} more"] if len(lines) > _MOST_CAUSES else []
        return "\n  ".join(lines[:_MOST_CAUSES] + more)

    @property
    def store_timeout(self) -> float:
        """For waits on a process that may be using the persistent tier."""
        return self.options.timeout + (self.options.persistent.timeout if self.store else 0)

    def peer(self, process: int) -> Peer:
        if process not in self._peers:
            host, port = self._addresses[process]
            client = _transport.Client(
                f"process {process}", (host, port), self._secret, self._stall
            )
            same_host = self.sites[process].host == self.sites[self.index].host
            self._peers.setdefault(process, Peer(client, "local" if same_host else "peer"))
        return self._peers[process]

    def sources(self, holders: Iterable[int], turn: int = 0) -> list[Source]:
        """Nearest first. Equally near ones take turns, which spreads the load."""
        here, holders = self.sites[self.index], sorted(set(holders))
        turn = (turn + self.index) % max(len(holders), 1)
        holders = holders[turn:] + holders[:turn]

        def distance(process: int) -> tuple[bool, ...]:
            site = self.sites[process]
            apart = site.slice != here.slice, site.machine != here.machine, site.host != here.host
            return (*apart, process != self.index)

        ordered = sorted(holders, key=distance)
        return [self._own if process == self.index else self.peer(process) for process in ordered]

    def reader(self, entry: Entry) -> Reader:
        stored: list[Source] = (
            [self.store.source(entry.stored)] if self.store and entry.stored else []
        )

        return Reader(entry.save, lambda b: self.sources(entry.holders_of(b), b or 0) + stored)

    def hang_up(self) -> None:
        for peer in list(self._peers.values()):
            peer.client.close()

    def abandon(self, error: BaseException | None) -> None:
        """Fails this manager's waits on every process."""
        self.abandoned = True
        _process.abandon(self._scope, error)
        self.hang_up()

    def close(self) -> None:
        self._cleanup.close()


def machine() -> str:
    """Containers on one machine have their own host names, but share its boot id."""
    return pathlib.Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def cause(error: BaseException) -> str:
    text = str(error) if isinstance(error, CheckpointError) else _text.exception(error)
    return _text.printable(text[:4000])


def failure(problem: str, error: Exception) -> CheckpointError:
    """The error to keep from a background thread."""
    if isinstance(error, CheckpointError):
        return error
    wrapped = CheckpointError(f"{problem}: {_text.exception(error)}")
    wrapped.__cause__ = error
    return wrapped


def _attempt(produce: Callable[[], Any]) -> tuple[Exception | None, dict[str, Any]]:
    try:
        return None, {"value": produce()}
    except Exception as error:
        return error, {"error": cause(error)}


def _check_equal(settings: list[tuple[int, dict[str, Any]]]) -> None:
    first, expected = settings[0]
    for process, found in settings:
        for name in expected:
            if found.get(name) != expected[name]:
                raise ValueError(
                    f"{name} is {expected[name]!r} on process {first}, but {found.get(name)!r} on "
                    f"process {process}. Give every process the same."
                )


def _local_run(reports: list[dict[str, Any]]) -> str | None:
    """Without a persistent directory, the run is the one that most hosts have commits of."""
    votes: dict[str, list[int]] = {}
    for report in reports:
        for run, has_commits in report["runs"].items():
            votes.setdefault(run, []).append(has_commits)
    ranked = sorted(votes, key=lambda run: (-sum(votes[run]), -len(votes[run]), run))
    if len(ranked) > 1 and sum(votes[ranked[0]]) == sum(votes[ranked[1]]) > 0:
        raise CheckpointError(
            f"The local directories hold the runs {ranked[0]} and {ranked[1]} on equally many "
            "hosts, and there is no persistent directory to say which this is. "
            "Remove the other with `muster clean`."
        )
    return ranked[0] if ranked else None
