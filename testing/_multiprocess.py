"""The decorator that moves a test case onto real processes."""

import asyncio
import functools
import inspect
import unittest
from collections.abc import Callable
from typing import Any, TypeVar

from muster.testing import _isolation, _messages, _processes

T = TypeVar("T", bound=Callable[..., Any])

_HOOKS = ("setUp", "tearDown", "setUpClass", "tearDownClass")
_HOOKS_OF_PYTEST = ("setup_method", "teardown_method", "setup_class", "teardown_class")


def multiprocess(
    processes: int = 2, devices_per_process: int = 1, timeout: float = 120
) -> Callable[[T], T]:
    """Runs a test function, a test method, or each case of a class, on real processes.

    Each case has its own barrier scope, and fails as soon as any process does. Parameters and
    fixtures, such as `tmp_path`, are sent to every process, within the limits of `run`. Each
    process runs the class's set-up and tear-down itself. If only a method is decorated, the test
    runner's own process runs them too.
    """
    if callable(processes):
        raise TypeError("Write @multiprocess(processes=...), with the parentheses.")
    size, devices, seconds = _processes.check_shape(processes, devices_per_process, timeout)
    launch = functools.partial(
        _processes.run, processes=size, devices_per_process=devices, timeout=seconds
    )

    def decorate(test: Any) -> Any:
        if inspect.isclass(test):
            for name, method in _isolation.test_methods(test).items():
                setattr(test, name, decorate(method))
            # The hooks may need the job, and this process is not part of it.
            if not _processes.inside_worker:
                for name in filter(functools.partial(hasattr, test), _HOOKS + _HOOKS_OF_PYTEST):
                    setattr(
                        test,
                        name,
                        classmethod(_nothing) if name.lower().endswith("class") else _nothing,
                    )
            return test

        @functools.wraps(test)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if _processes.inside_worker:
                result = test(*args, **kwargs)
                return asyncio.run(result) if inspect.iscoroutine(result) else result
            if args and isinstance(args[0], unittest.TestCase):
                launch(_run_test_case, type(args[0]), args[0]._testMethodName)
            elif args and hasattr(type(args[0]), test.__name__):
                launch(_run_method, type(args[0]), test.__name__, args[1:], kwargs)
            else:
                launch(_run_function, _messages.reference(test), args, kwargs)
            return None

        return wrapper

    return decorate


def _nothing(_: Any) -> None:
    pass


def _run_function(where: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    _messages.resolve(*where)(*args, **kwargs)


def _run_method(cls: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    case = cls()
    method = getattr(case, name)

    def hook(hook_name: str, argument: Any) -> None:
        if hasattr(case, hook_name):
            _isolation.call_with_optional(getattr(case, hook_name), argument)

    hook("setup_class", cls)
    hook("setup_method", method)
    method(*args, **kwargs)
    hook("teardown_method", method)
    hook("teardown_class", cls)


class _Outcome(unittest.TestResult):
    """Raises at the first failure. The other processes may be waiting for this one."""

    def addError(self, test: Any, err: Any) -> None:
        raise err[1]

    def addFailure(self, test: Any, err: Any) -> None:
        raise err[1]

    def addExpectedFailure(self, test: Any, err: Any) -> None:
        raise err[1]

    def addSubTest(self, test: Any, subtest: Any, err: Any) -> None:
        if err:
            raise err[1]


def _run_test_case(cls: Any, name: str) -> None:
    outcome = unittest.TestSuite([cls(name)]).run(_Outcome())
    if outcome.skipped:
        raise unittest.SkipTest(outcome.skipped[0][1])
