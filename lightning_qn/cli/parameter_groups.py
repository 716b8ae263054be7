"""The parameter groups that a user's own `configure_optimizers` selects."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.optim import Optimizer

_PENALTY_OPTIONS = ("weight_decay", "l1", "bounds")


def extract_parameter_groups(configured: Any, *, keep_lr: bool) -> list[dict[str, Any]]:
    """Return the groups of the optimizers in `configured`, for use with another optimizer.

    A group keeps the options that distinguish it. Those of a whole optimizer are omitted.

    Args:
        configured: The result of `configure_optimizers`, in any form that Lightning accepts.
        keep_lr: Whether the new optimizer allows a different `lr` in each group.
    """
    groups = []
    seen_ids: set[int] = set()
    for optimizer in _iter_optimizers(configured):
        for group in optimizer.param_groups:
            params = [param for param in group["params"] if id(param) not in seen_ids]
            seen_ids.update(map(id, params))
            if params:
                options = _get_group_options(group, optimizer, keep_lr=keep_lr)
                groups.append({"params": params, **options})
    return groups


def _iter_optimizers(configured: Any) -> Iterator[Optimizer]:
    if isinstance(configured, Optimizer):
        yield configured
    elif isinstance(configured, Mapping):
        yield from _iter_optimizers(configured.get("optimizer"))
    elif isinstance(configured, list | tuple):
        for item in configured:
            yield from _iter_optimizers(item)


def _get_group_options(
    group: dict[str, Any], optimizer: Optimizer, *, keep_lr: bool
) -> dict[str, Any]:
    options = {}
    for name in _PENALTY_OPTIONS:
        if name not in group:
            continue
        is_exempt = not group[name] and any(other.get(name) for other in optimizer.param_groups)
        # torch fills a group with the default objects, and bounds may hold tensors.
        if is_exempt or group[name] is not optimizer.defaults.get(name):
            options[name] = group[name]
    has_several_lrs = len({_get_initial_lr(other) for other in optimizer.param_groups}) > 1
    if keep_lr and has_several_lrs and _get_initial_lr(group) != optimizer.defaults.get("lr"):
        options["lr"] = _get_initial_lr(group)
    return options


def _get_initial_lr(group: dict[str, Any]) -> float:
    """Return the group's `lr` before a scheduler changed it."""
    return float(group.get("initial_lr", group.get("lr", 0.0)))
