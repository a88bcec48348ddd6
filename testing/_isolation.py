"""Gives each test case a barrier scope of its own."""

import collections
import contextlib
import functools
import inspect
import os
import unittest
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from muster.barrier import _internal as _barrier
from muster.barrier._internal import Scope

T = TypeVar("T", bound=Callable[..., Any])

_LONGEST_LABEL = 200
_runs: collections.Counter[Scope] = collections.Counter()


def isolated_barriers(test: T) -> T:
    """Runs each case in its own barrier scope, so that one failure cannot break the next case.

    Decorates a test function, or a class under pytest, unittest or absltest. Each parameter set
    and each rerun gets a new scope, the same on every process. On a class, the scope also covers
    `setUp` and `tearDown`, or `setup_method` and `teardown_method`. When a case fails on one
    process, the waits in its scope fail on the others.
    """
    if not callable(test):
        raise TypeError(f"isolated_barriers decorates a test function or class, not {test!r}.")
    if not inspect.isclass(test):
        return _within(test, lambda *_: new_scope(f"{test.__module__}.{test.__qualname__}"))
    if issubclass(test, unittest.TestCase):
        _isolate_test_case(test)
    else:
        _isolate_pytest_class(test)
    return test


def new_scope(case: str) -> Scope:
    """Counts by case and parameters, so that a case which one process skips shifts no other."""
    current = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]
    label = case + current[current.find("[", current.find("::")) :] * current.endswith("]")
    if len(label) > _LONGEST_LABEL:
        label = f"{label[:_LONGEST_LABEL]}~{_barrier.digest(label)}"
    parent = _barrier.current_scope.get()
    _runs[*parent, label] += 1
    return (*parent, f"{label} #{_runs[*parent, label]}")


@contextlib.contextmanager
def guarded(scope: Scope) -> Iterator[None]:
    with _barrier.scope_at(scope):
        try:
            yield
        except BaseException as error:
            _barrier.abandon_scope(scope, error)
            raise


def _within(function: T, scope_of: Callable[..., Scope]) -> T:
    """`scope_of` gets the call's first argument, if there is one."""

    @functools.wraps(function)
    def plain(*args: Any, **kwargs: Any) -> Any:
        with guarded(scope_of(*args[:1])):
            return function(*args, **kwargs)

    @functools.wraps(function)
    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with guarded(scope_of(*args[:1])):
            return await function(*args, **kwargs)

    wrapper: Any = coroutine if inspect.iscoroutinefunction(function) else plain
    return wrapper  # type: ignore[no-any-return]


def _isolate_test_case(cls: Any) -> None:
    original = cls.run

    @functools.wraps(original)
    def run(self: Any, result: Any = None) -> Any:
        # Not `id()`, in which absl may put the address of a parameter.
        scope = new_scope(
            f"{type(self).__module__}.{type(self).__qualname__}.{self._testMethodName}"
        )
        # `run` swallows exceptions, so each stage has to report its own.
        stages = ["setUp", "asyncSetUp", self._testMethodName, "asyncTearDown", "tearDown"]
        before = {name: vars(self)[name] for name in stages if name in vars(self)}
        self.subTest = functools.partial(_sub_test, self.subTest)
        for name in filter(functools.partial(hasattr, self), stages):
            setattr(self, name, _within(getattr(self, name), lambda *_: scope))
        try:
            with _barrier.scope_at(scope):
                return original(self, result)
        finally:
            for name in [*stages, "subTest"]:
                vars(self).pop(name, None)
            vars(self).update(before)

    cls.run = run


@contextlib.contextmanager
def _sub_test(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[None]:
    with original(*args, **kwargs), guarded(new_scope("subtest")):
        yield


def test_methods(cls: type) -> dict[str, Callable[..., Any]]:
    members = {
        name: inspect.getattr_static(cls, name) for name in dir(cls) if name.startswith("test")
    }
    return {name: member for name, member in members.items() if inspect.isfunction(member)}


def _isolate_pytest_class(cls: Any) -> None:
    original = getattr(cls, "setup_method", None)

    def scope_of(self: Any) -> Scope:
        if "_muster_scope" not in vars(self):  # A subclass's setup_method did not call ours.
            self._muster_scope = new_scope(f"{type(self).__module__}.{type(self).__qualname__}")
        return tuple(self._muster_scope)

    def setup_method(self: Any, method: Any) -> None:
        self._muster_scope = new_scope(f"{type(self).__module__}.{method.__qualname__}")
        with guarded(self._muster_scope):
            if original:
                call_with_optional(original.__get__(self), method)

    for name, method in test_methods(cls).items():
        setattr(cls, name, _within(method, scope_of))
    cls.setup_method = setup_method
    inherited = cls.__init_subclass__.__func__ if "__init_subclass__" in vars(cls) else None

    def init_subclass(subclass: Any, /, **kwargs: Any) -> None:
        if inherited:
            inherited(subclass, **kwargs)
        for name in test_methods(subclass).keys() & vars(subclass).keys():
            setattr(subclass, name, _within(vars(subclass)[name], scope_of))

    cls.__init_subclass__ = classmethod(init_subclass)
    if teardown := getattr(cls, "teardown_method", None):

        def teardown_method(self: Any, method: Any) -> None:
            with guarded(scope_of(self)):
                call_with_optional(teardown.__get__(self), method)

        cls.teardown_method = teardown_method


def call_with_optional(hook: Callable[..., Any], argument: Any) -> None:
    """pytest lets its set-up hooks leave out their argument."""
    hook(*[argument][: len(inspect.signature(hook).parameters)])
