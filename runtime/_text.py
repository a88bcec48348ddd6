"""Wording that many messages share."""

import itertools
from collections.abc import Callable, Iterable, Sequence

_MOST_RANGES = 8
_MOST_HOSTS = 3
_MOST_GROUPS = 8
_PLURALS = {"is": "are", "holds": "hold", "has": "have", "does": "do"}


def printable(text: object) -> str:
    """Escapes control characters, so that users' text can steer no terminal and forge no line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def spans(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """The first and last of each run of consecutive numbers."""
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    return [(run[0][1], run[-1][1]) for run in (list(pairs) for _, pairs in runs)]


def describe_processes(indices: Iterable[int]) -> str:
    """'process 3' or 'processes 0-5, 9', short however many there are."""
    indices = list(indices)
    words = [f"{a}" if a == b else f"{a}-{b}" for a, b in spans(indices)]
    if len(words) > _MOST_RANGES:
        words[_MOST_RANGES:] = [f"... ({len(indices)} in all)"]
    return f"{'process' if len(indices) == 1 else 'processes'} {', '.join(words)}"


def describe_hosts(names: Iterable[str]) -> str:
    hosts = list(dict.fromkeys(names))
    if len(hosts) > _MOST_HOSTS:
        hosts[_MOST_HOSTS:] = [f"{len(hosts) - _MOST_HOSTS} more hosts"]
    return printable(", ".join(hosts))


def describe_group(group: Sequence[int], hosts: Iterable[str], phrase: str) -> str:
    """Such as 'processes 0-3 (node-1) are stopped', from the phrase for one: 'is stopped'."""
    verb, space, rest = phrase.partition(" ")
    if len(group) > 1:
        verb, rest = _PLURALS.get(verb, verb), rest.replace("its host is", "their hosts are")
    return f"{describe_processes(group)} ({describe_hosts(hosts)}) {verb}{space}{rest}"


def describe_groups(
    groups: Sequence[list[int]], describe: Callable[[list[int]], str], elsewhere: str
) -> list[str]:
    """A line for each group of processes, oddest first. Of too many, the last is still shown."""
    groups = list(groups)
    if len(groups) > _MOST_GROUPS:
        groups.insert(_MOST_GROUPS - 1, groups.pop())
    lines = list(map(describe, groups[:_MOST_GROUPS]))
    if rest := [process for group in groups[_MOST_GROUPS:] for process in group]:
        lines.append(f"{describe_processes(rest)}: {elsewhere}")
    return lines


def describe_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
