"""Scopes: namespaces for barriers."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from muster.barrier import _naming, _threads
from muster.barrier._naming import Scope

current_scope: contextvars.ContextVar[Scope] = contextvars.ContextVar("muster_scope", default=())

T = TypeVar("T")


@contextlib.contextmanager
def scope(name: str) -> Iterator[None]:
    """Gives the barriers inside the `with` block names of their own. Scopes nest.

    A scope is a context variable: asyncio tasks inherit it, and a thread of your own joins it
    through `contextvars.copy_context().run`, or by entering the same scopes itself.
    """
    _threads.note_use(threading.current_thread())
    with scope_at((*current_scope.get(), _naming.checked("A scope", name))):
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
