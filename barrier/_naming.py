"""Names: scope / (explicit name, else call site) / members / count."""

import contextlib
import contextvars
import hashlib
import itertools
import json
import os
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from muster.barrier import _threads
from muster.runtime._internal import check_integer, describe_processes, printable

LONGEST_NAME = 1024
_MOST_SITES = 4096

Scope = tuple[str, ...]
Members = tuple[int, ...] | None  # None is everyone.
current_scope: contextvars.ContextVar[Scope] = contextvars.ContextVar("muster_scope", default=())

T = TypeVar("T")


class CallSite(NamedTuple):
    identity: str  # The same on hosts that installed the code in different places.
    line: str  # The file and line, for messages.


# By the code's id, since its hash covers all the code within it, anew at each call. An entry holds
# the code, so that no other can get its id.
_sites: dict[tuple[str, int, int], tuple[CallSite, types.CodeType]] = {}


class Name(NamedTuple):
    """A full name less its count."""

    scope: Scope
    text: str
    explicit: bool
    members: Members

    def key(self) -> str:
        """The spelling on the wire: short, and free of the coordinator's separators."""
        return digest(self)

    def family(self) -> str:
        """What this name shares with the same barrier over other members."""
        return digest(self[:3])


def digest(value: object) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=16).hexdigest()


def checked(what: str, text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{what} must be text, but is {text!r} ({type(text).__name__}).")
    if len(text) > LONGEST_NAME:
        raise ValueError(
            f"{what} can have at most {LONGEST_NAME} characters, but has {len(text)}. Shorten it."
        )
    return text


def call_site(stacklevel: int, depth: int) -> CallSite:
    """The site `stacklevel` frames above the public function, which is `depth` above this one."""
    if stacklevel != 1:
        stacklevel = check_integer("stacklevel", stacklevel, 1)
    try:
        frame = sys._getframe(depth + stacklevel)
    except ValueError:
        raise ValueError(f"stacklevel is {stacklevel}, but the stack is not that deep.") from None
    module, code, instruction = frame.f_globals.get("__name__", ""), frame.f_code, frame.f_lasti
    known = _sites.get(key := (module, id(code), instruction))
    if known is None:
        if len(_sites) >= _MOST_SITES:
            _sites.clear()
        known = _sites[key] = _site(module, code, instruction), code
    return known[0]


def _site(module: str, code: types.CodeType, instruction: int) -> CallSite:
    line, _, column, end = next(itertools.islice(code.co_positions(), instruction // 2, None))
    line = line or code.co_firstlineno
    return CallSite(
        f"{module}:{code.co_qualname}+{line - code.co_firstlineno}:{column}-{end}",
        describe_line(code, line),
    )


def describe_line(code: types.CodeType, line: int | None) -> str:
    return printable(f"{os.path.basename(code.co_filename)}:{line} in {code.co_name}")


def members(processes: Iterable[int], index: int, size: int) -> Members:
    if not isinstance(processes, Iterable) or isinstance(processes, str | bytes):
        raise TypeError(f"processes must list process indices, such as [0, 2], not {processes!r}.")
    chosen = set()
    for process in processes:
        process = check_integer("Each of processes", process)
        if not 0 <= process < size:
            raise ValueError(f"processes must be from 0 to {size - 1}, but include {process}.")
        chosen.add(process)
    if not chosen:
        raise ValueError("processes is empty. List at least this process, or pass None for all.")
    if index not in chosen:
        raise ValueError(
            f"Process {index} is not a member of this barrier, which is for "
            f"{describe_processes(chosen)}. Only members may call it."
        )
    return None if len(chosen) == size else tuple(sorted(chosen))


@contextlib.contextmanager
def scope(name: str) -> Iterator[None]:
    """Gives the barriers inside the `with` block names of their own. Scopes nest.

    A scope is a context variable: asyncio tasks inherit it, and a thread of your own joins it
    through `contextvars.copy_context().run`, or by entering the same scopes itself.
    """
    _threads.note_use(threading.current_thread())
    with scope_at((*current_scope.get(), checked("A scope", name))):
        yield


@contextlib.contextmanager
def scope_at(path: Scope) -> Iterator[None]:
    """Enters a scope by its whole path, wherever the caller is."""
    token = current_scope.set(path)
    try:
        yield
    finally:
        current_scope.reset(token)


def run_in_scope(path: Scope, work: Callable[[], T]) -> T:
    """Like `scope_at`, but Ctrl-C cannot leave the caller inside the scope."""
    context = contextvars.copy_context()
    context.run(current_scope.set, path)
    return context.run(work)
