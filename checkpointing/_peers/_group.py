"""The processes of a job, as they vote and share their errors."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import msgspec

from muster import barrier
from muster.barrier import _internal as _barrier
from muster.barrier._internal import Scope
from muster.checkpointing._base import CheckpointError, Permanent, Unreachable
from muster.checkpointing._peers import _tree
from muster.checkpointing._peers._tree import Cast, Tree
from muster.runtime import _internal as _runtime
from muster.runtime._internal import describe_error, printable

_MOST_CAUSES = 3

T = TypeVar("T")
U = TypeVar("U")
Kinds = Sequence[type[Exception]]  # Of errors, the gravest first. The last stands for all others.

_USUAL: Kinds = Permanent, CheckpointError


class MissedVoteError(barrier.BarrierError):
    """This process has missed the answer to a vote, which others may have got and acted on."""


class SharedError(msgspec.Struct, array_like=True):
    """An error as it travels in a ballot."""

    rank: int  # Of its kind.
    text: str

    @classmethod
    def of(cls, error: BaseException | None, kinds: Kinds) -> Self | None:
        if error is None:
            return None
        ranks = [rank for rank, kind in enumerate(kinds) if isinstance(error, kind)]
        return cls(min(ranks, default=len(kinds) - 1), cause(error, kinds))


class Blame(NamedTuple):
    """The errors of a vote."""

    kind: type[Exception]  # The gravest that any process had.
    causes: list[tuple[int, str]]  # Processes and their errors, the gravest first.

    def text(self, names_processes: bool) -> str:
        first: dict[str, int] = {}
        for process, text in self.causes:
            first.setdefault(text, process)
        lines = [f"process {p}: {text}" if names_processes else text for text, p in first.items()]
        more = [f"and {len(lines) - _MOST_CAUSES} more"] if len(lines) > _MOST_CAUSES else []
        return "\n  ".join(lines[:_MOST_CAUSES] + more)


def gravest(errors: Iterable[tuple[int, SharedError | None]], kinds: Kinds) -> Blame | None:
    found = sorted((error.rank, process, error.text) for process, error in errors if error)
    return Blame(kinds[found[0][0]], [(p, text) for _, p, text in found]) if found else None


class _Result(msgspec.Struct, omit_defaults=True):
    value: Any = None
    error: SharedError | None = None


class Group:
    """Every method that takes a `name` is collective."""

    def __init__(
        self,
        timeout: float,
        store_timeout: float,
        scope: Scope | None,
        make_tree: Callable[[Callable[[], None]], Tree] | None = None,
        members: Sequence[int] | None = None,
    ) -> None:
        """At each vote the processes meet at a barrier in `scope`, which can say who is missing.

        The ballots then go along the tree, encrypted, and at a cost that does not grow with the
        job. With no tree they go through the coordinator. With no scope there is no barrier, and
        that works even after a process has been interrupted, or has shut JAX's runtime down.
        """
        self._coordinator, self.scope, self._members = _runtime.coordinator(), scope, members
        everyone = range(self._coordinator.size if self._coordinator else 1)
        self.index, self.size = _runtime.process_index(), len(members or everyone)
        self.leads = self.index == (members or everyone)[0]
        self.timeout = timeout
        self.store_timeout = store_timeout  # For waits on a process that may be using the store.
        self.abandoned: str | None = None  # Why this process has stopped voting, if it has.
        self.tree = make_tree(self.check) if make_tree else None

    @property
    def coordinator(self) -> _runtime.Coordinator | None:
        """None in a job of one process, and after `jax.distributed.shutdown`."""
        connected = self.size > 1 and _runtime.coordinator() is self._coordinator
        return self._coordinator if connected else None

    def abandon(self, error: BaseException | None) -> None:
        """Fails this group's votes from now on, on every process."""
        self.abandoned = self.abandoned or (cause(error) if error else "it was left")
        if self.scope is not None and self.coordinator:
            _barrier.abandon_scope(self.scope, error)

    def check(self) -> None:
        if self.abandoned:
            raise barrier.BarrierError(f"This manager has stopped: {self.abandoned}")
        # A barrier would pass with nobody else there.
        if self.scope is not None and self.size > 1 and not self.coordinator:
            raise barrier.BarrierError("JAX's distributed runtime has been shut down.")

    def vote(
        self,
        name: str,
        ballot: T | None,
        kind: type[T],
        timeout: float | None = None,
        meet: bool = True,
    ) -> list[tuple[int, T]]:
        """The distinct ballots, each with one process that cast it. None abstains.

        Processes that have only just met need not `meet` again.
        """
        self.check()
        if self.size == 1:
            return [] if ballot is None else [(self.index, ballot)]
        ballots = self._exchange(name, msgspec.to_builtins(ballot), timeout or self.timeout, meet)
        return [(p, msgspec.convert(cast, kind, str_keys=True)) for p, cast in ballots]

    def share(
        self,
        name: str,
        value: Any,
        error: Exception | None,
        kinds: Kinds = _USUAL,
        timeout: float | None = None,
        meet: bool = True,
    ) -> tuple[Any, Blame | None]:
        """Gives every process the leader's value, as plain data, and the errors of all."""
        own = _Result(msgspec.to_builtins(value), SharedError.of(error, kinds))
        votes = self.vote(name, None if own == _Result() else own, _Result, timeout, meet)
        blame = gravest(((process, result.error) for process, result in votes), kinds)
        return votes[0][1].value if votes else None, blame

    def raise_for(self, blame: Blame | None, problem: str, own: BaseException | None) -> None:
        if blame:
            raise blame.kind(f"{problem}: {blame.text(self.size > 1)}") from own

    @contextlib.contextmanager
    def together(
        self,
        name: str,
        problem: str,
        timeout: float | None = None,
        around_vote: contextlib.AbstractContextManager[None] | None = None,
        meet: bool = True,
    ) -> Iterator[None]:
        """If the block raises on any process, raises `problem` with the cause on all of them."""
        error = None
        try:
            yield
        except Exception as caught:
            error = caught
        with around_vote or contextlib.nullcontext():
            _, blame = self.share(name, None, error, _USUAL, timeout, meet)
        self.raise_for(blame, problem, error)

    def lead(self, name: str, problem: str, produce: Callable[[], T], kind: Any) -> T:
        """Process 0 calls `produce`, and all get its result, of type `kind`, or its error."""
        value, error = attempt(produce) if self.leads else (None, None)
        value, blame = self.share(name, value, error, _USUAL, self.store_timeout)
        if blame:
            raise blame.kind(f"{problem}: {blame.text(False)}") from error
        result: T = msgspec.convert(value, kind)
        return result

    def reduce(
        self,
        name: str,
        problem: str,
        produce: Callable[[], T],
        kind: Any,
        join: Callable[[list[T]], U],
        result_kind: Any,
        timeout: float | None = None,
    ) -> U:
        """Process 0 joins all the results of `produce`. All get that, or the error of any."""
        value, error = attempt(lambda: msgspec.to_builtins(produce()))
        self.check()
        results = [_Result(value, SharedError.of(error, _USUAL))]
        if self.size > 1:
            collected = self._collect(
                name, msgspec.to_builtins(results[0]), timeout or self.timeout
            )
            results = msgspec.convert(collected, list[_Result])

        def join_or_blame() -> U:
            if blame := gravest(enumerate(result.error for result in results), _USUAL):
                raise blame.kind(blame.text(self.size > 1))
            return join([msgspec.convert(result.value, kind) for result in results])

        try:
            return self.lead(f"{name} joined", problem, join_or_blame, result_kind)
        except CheckpointError as shared:
            raise shared from error or shared.__cause__

    def _exchange(self, name: str, ballot: Any, timeout: float, meet: bool) -> Cast:
        if not self.tree:
            return self._in_scope(lambda: _barrier.vote(ballot, name, timeout, self._members))
        own = [] if ballot is None else [(self.index, ballot)]
        return self._round(name, own, _tree.distinct, True, timeout, meet)

    def _in_scope(self, work: Callable[[], T]) -> T:
        assert self.scope is not None
        return _barrier.run_in_scope(self.scope, work)

    def _round(
        self,
        name: str,
        own: Cast,
        join: Callable[[Cast], Cast],
        share: bool,
        timeout: float,
        meet: bool = True,
    ) -> Cast:
        assert self.tree
        if self.scope is None:
            try:
                return self.tree.round(own, join, share, timeout)
            except BaseException as error:
                self.abandon(error)  # Its peers can learn of this in no other way.
                raise
        if meet:
            self._in_scope(lambda: barrier.wait(name, timeout=timeout))
        try:
            return self.tree.round(own, join, share, self.timeout)
        except (Unreachable, barrier.BarrierError) as error:
            raise MissedVoteError(f"The vote {name!r} has failed: {error}") from error

    def _collect(self, name: str, value: Any, timeout: float) -> list[Any]:
        """Gives process 0 every process's value, and the others nothing."""
        if self.tree:
            values = dict(self._round(name, [(self.index, value)], list, False, timeout))
            return [values[process] for process in sorted(values)]
        unique = self._in_scope(lambda: barrier.unique_name(f"{name} key"))
        key, coordinator = f"muster/collected/{unique}", self._coordinator
        assert coordinator
        try:
            coordinator.set(f"{key}/{self.index}", json.dumps(value).encode())
            self._in_scope(lambda: barrier.wait(name, timeout=timeout))
            if self.index != 0:
                return []
            posted = coordinator.read_all(key)
            coordinator.delete(key)
        except _runtime.ServiceError as error:
            raise barrier.BarrierError(
                f"{name!r} lost the coordination service: {error}"
            ) from error
        return [json.loads(posted[str(process)]) for process in range(self.size)]


def cause(error: BaseException, kinds: Kinds = _USUAL) -> str:
    """Muster's own errors speak for themselves. Any other needs the name of its class."""
    text = str(error) if isinstance(error, tuple(kinds)) else describe_error(error)
    return printable(text[:4000])


def failure(problem: str, error: BaseException) -> CheckpointError:
    """Wraps an error from a background thread, so that a later call can raise it."""
    if isinstance(error, CheckpointError):
        return error
    wrapped = CheckpointError(f"{problem}: {describe_error(error)}")
    wrapped.__cause__ = error
    return wrapped


def attempt(work: Callable[[], T]) -> tuple[T | None, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        return None, error
