"""Validation of option values, with errors that name the option and the value received."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")


def check_number(name: str, value: Any) -> float:
    """Return `value` as a float, which may be infinite but not NaN, or raise ValueError."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real) or math.isnan(value):
        raise ValueError(f"{name} must be a number, got {value!r}.")
    return float(value)


def check_non_negative(name: str, value: Any, below: float = math.inf) -> float:
    """Return `value` as a float in [0, below), or raise ValueError."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < below:
        limit = "" if below == math.inf else f" and below {below:g}"
        raise ValueError(f"{name} must be a finite number of at least 0{limit}, got {value!r}.")
    return float(value)


def check_fraction(name: str, value: Any) -> float:
    """Return `value` as a float in (0, 1), or raise ValueError."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"{name} must be a number between 0 and 1, got {value!r}.")
    return float(value)


def check_positive_integer(name: str, value: Any) -> int:
    """Return `value` as a positive int, or raise ValueError. Floats such as 1e4 are accepted."""
    is_integer = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not is_integer or value < 1:
        raise ValueError(f"{name} must be an integer of at least 1, got {value!r}.")
    return int(value)


def check_choice(name: str, value: T, choices: Sequence[object]) -> T:
    """Return `value` if it is one of `choices`, or raise ValueError."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")
    return value
