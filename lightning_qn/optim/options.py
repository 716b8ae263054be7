"""The options of a `ClosureOptimizer`, read from its parameter groups and validated."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from lightning_qn.optim.line_search import FixedStep, LineSearch, create_line_search
from lightning_qn.optim.penalties import Penalties, read_penalties
from lightning_qn.optim.rules import StopRules, read_stop_rules
from lightning_qn.optim.vectors.parameters import ParamGroups
from lightning_qn.validation import (
    check_choice,
    check_non_negative,
    check_number,
    check_positive_integer,
)

T = TypeVar("T")
# All groups take part in one iteration, so these must be equal in all of them.
SHARED_OPTIONS = (
    "max_iter",
    "max_eval",
    "tolerance_grad",
    "tolerance_change",
    "history_size",
    "line_search_fn",
    "stop",
    "maximize",
    "update",
)


class Tolerances(NamedTuple):
    """The inputs of the convergence tests.

    Attributes:
        grad: `tolerance_grad`. None selects the scale-free test, and 0 disables the test.
        change: `tolerance_change`, likewise.
        rules: The user's additional rules.
        closure_eps: The machine epsilon of the closure's arithmetic, if larger than the weights'.
    """

    grad: float | None
    change: float | None
    rules: StopRules
    closure_eps: float = 0.0

    @property
    def are_disabled(self) -> bool:
        """Whether both tests are off, which requests the plain method for a fixed budget."""
        return self.grad == 0 and self.change == 0


class Options(NamedTuple):
    """The validated options of one step. `penalties` has one entry per parameter group."""

    lr: float
    max_iter: float
    max_eval: float | None
    tolerances: Tolerances
    history_size: int | None
    line_search: LineSearch
    penalties: list[Penalties]
    maximize: bool = False


def read_options(
    groups: ParamGroups, read_line_search: Callable[[Any], LineSearch] = create_line_search
) -> Options:
    """Return the current options, which users and schedulers may edit between steps.

    A method that has no history or no line search omits those keys from its groups.

    Args:
        groups: The optimizer's parameter groups.
        read_line_search: Returns the line search for a value of `line_search_fn`.
    """
    first = groups[0]
    line_search = read_line_search(first.get("line_search_fn"))
    for group in groups[1:]:
        for name in SHARED_OPTIONS:
            if group.get(name) == first.get(name):
                continue
            if name != "line_search_fn" or read_line_search(group[name]) != line_search:
                raise ValueError(
                    f"{name} must be the same in all parameter groups, which share one line "
                    f"search, got {first.get(name)!r} and {group.get(name)!r}. "
                    "Only lr, weight_decay, l1 and bounds can differ."
                )

    def read_optional(name: str, check: Callable[[str, Any], T]) -> T | None:
        return None if first.get(name) is None else check(name, first[name])

    return Options(
        lr=_read_lr(groups, line_search),
        max_iter=_read_max_iter(first["max_iter"]),
        max_eval=read_optional("max_eval", _read_limit),
        tolerances=Tolerances(
            grad=read_optional("tolerance_grad", _read_tolerance),
            change=read_optional("tolerance_change", _read_tolerance),
            rules=read_stop_rules(first["stop"]),
        ),
        history_size=read_optional("history_size", check_positive_integer),
        line_search=line_search,
        penalties=[read_penalties(group) for group in groups],
        maximize=check_choice("maximize", first.get("maximize", False), (True, False)),
    )


def _read_lr(groups: ParamGroups, line_search: LineSearch) -> float:
    """Return the one step length of all groups that move, which are those with a positive `lr`.

    A line search corrects its first trial, so it takes the largest, and a fixed step the smallest.
    """
    rates = [check_non_negative("lr", group["lr"]) for group in groups]
    if isinstance(line_search, FixedStep):
        return min(filter(None, rates), default=0.0)
    return max(rates)


def _read_max_iter(value: Any) -> float:
    if check_number("max_iter", value) <= 0:
        raise ValueError(f"max_iter must be a positive number, got {value!r}.")
    return _read_limit("max_iter", value)


def _read_limit(name: str, value: Any) -> float:
    """Return the first positive count that reaches the limit `value`, or infinity."""
    limit = max(check_number(name, value), 1)
    return limit if limit == math.inf else math.ceil(limit)


def _read_tolerance(name: str, value: Any) -> float:
    """Return a tolerance. No test can meet a negative one, so it disables the test, as 0 does."""
    return max(check_number(name, value), 0.0)
