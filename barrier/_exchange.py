"""Small values, exchanged at a barrier."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from muster.barrier import _codec, _naming, _wait
from muster.barrier._errors import BarrierError
from muster.barrier._meeting import Meeting
from muster.barrier._member import Member
from muster.barrier._naming import CallSite, Name
from muster.runtime._internal import (
    check_integer,
    check_seconds,
    describe_processes,
    describe_size,
    printable,
)

LARGEST_VALUE = 1 << 20

_REFUSAL = b"!"  # No encoded value starts with this.


def _body(member: Member, entries: dict[str, bytes]) -> Callable[[Meeting], dict[str, bytes]]:
    """A wait that first posts `entries`, and returns what all members posted."""

    def body(meeting: Meeting) -> dict[str, bytes]:
        coordinator, channel = member.coordinator, meeting.channel
        if coordinator is None or len(channel.members) == 1:
            member.meet(meeting)
            return entries
        directory = f"muster/values/{meeting.key}"
        for key, value in entries.items():
            coordinator.set(f"{directory}/of/{key}", value)
        try:
            member.meet(meeting)
            return coordinator.read_all(f"{directory}/of")
        finally:
            if coordinator.increment(f"{directory}/left") == len(channel.members):
                coordinator.delete(directory)

    return body


def _share(
    member: Member,
    name: Name,
    site: CallSite,
    timeout: float,
    value: Any,
    senders: Iterable[int],
) -> dict[int, Any]:
    senders, timeout = sorted(senders), check_seconds("timeout", timeout)
    label = name.text if name.explicit else site.line
    encoder = _codec.Encoder(LARGEST_VALUE)
    key = str(member.index)
    try:
        data = encoder.encode(value)
    except (TypeError, ValueError) as error:
        if member.index in senders:
            problem = (
                f"Process {member.index} cannot send its value at {label!r}: {error}. Send up to "
                f"{describe_size(LARGEST_VALUE)} of JSON values, bytes and host-local arrays."
            )
            # Arrive anyway, so that the others fail at once, but do not wait for them.
            refusal = {key: _REFUSAL + printable(problem).encode()}
            member.enter(name, site, timeout, _body(member, refusal), lambda _: None, False)
            raise BarrierError(problem, name=label) from error
        data = b""
    entries = {key: data} if member.index in senders else {}
    posted = member.call(name, site, timeout, _body(member, entries))
    for data in posted.values():
        if data.startswith(_REFUSAL):
            raise BarrierError(data[1:].decode(), name=label)
    if sorted(map(int, posted)) != senders:
        found = describe_processes(map(int, posted)) if posted else "none"
        raise BarrierError(
            f"Expected values at {label!r} from {describe_processes(senders)}, but they came from "
            f"{found}. Make the same call, with the same source, on every member.",
            name=label,
        )
    return {sender: _codec.decode_values(posted[str(sender)], encoder.nodes) for sender in senders}


def all_gather(
    value: Any,
    name: str | None = None,
    *,
    processes: Iterable[int] | None = None,
    timeout: float = 300,
    stacklevel: int = 1,
) -> dict[int, Any]:
    """Waits as `wait` does, and returns every member's value, by process.

    A value is up to 1 MiB of JSON values, bytes, and NumPy or host-local JAX arrays, in pytrees.
    JAX arrays arrive as NumPy arrays, except for typed PRNG keys. A value that cannot be sent
    raises `BarrierError` on every member.
    """
    member, full_name, site = _wait.resolve(name, processes, stacklevel)
    return _share(member, full_name, site, timeout, value, full_name.members or range(member.size))


def broadcast(
    value: Any,
    name: str | None = None,
    *,
    source: int = 0,
    processes: Iterable[int] | None = None,
    timeout: float = 300,
    stacklevel: int = 1,
) -> Any:
    """Waits as `wait` does, and returns the value of process `source`, which must be a member.

    Values are as for `all_gather`. The others may pass None, unless the value holds a custom
    pytree node: they then pass one of the same structure.
    """
    member, full_name, site = _wait.resolve(name, processes, stacklevel)
    source = check_integer("source", source)
    members = full_name.members or range(member.size)
    if source not in members:
        raise ValueError(f"source must be among {describe_processes(members)}, but is {source}.")
    return _share(member, full_name, site, timeout, value, [source])[source]


def vote(
    ballot: Any, name: str, timeout: float, processes: Iterable[int] | None = None
) -> list[tuple[int, Any]]:
    """The distinct ballots, each with one process that cast it. None abstains.

    Equal ballots share a key, so while processes agree, what each sends and receives does not
    grow with their number.
    """
    member, full_name, site = _wait.resolve(name, processes, 1)
    entry = {_naming.digest(ballot): json.dumps([member.index, ballot]).encode()}
    posted = member.call(full_name, site, timeout, _body(member, {} if ballot is None else entry))
    return sorted((process, cast) for process, cast in map(json.loads, posted.values()))
