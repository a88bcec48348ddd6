"""Checks of the arguments that many calls share."""

import operator
from numbers import Real
from typing import Any


def check_integer(what: str, value: Any, minimum: int | None = None) -> int:
    """Accepts Python, NumPy and JAX integers, but no bool and no float."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(
            f"{what} must be an integer, but is {value!r} ({type(value).__name__})."
        ) from None
    if minimum is not None and number < minimum:
        raise ValueError(f"{what} must be at least {minimum}, but is {number}.")
    return number


def check_seconds(what: str, value: Any) -> float:
    if type(value) not in (int, float) and (type(value) is bool or not isinstance(value, Real)):
        raise TypeError(f"{what} must be a number of seconds, but is {value!r}.")
    number = float(value)
    if not number > 0:
        raise ValueError(f"{what} must be a positive number of seconds, but is {value!r}.")
    return number
