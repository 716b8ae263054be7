"""The options that each parameter group may set separately: weight decay, L1 and bounds."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_qn.distributed.dtensor import gather_full_tensor
from lightning_qn.optim.vectors.parameters import ParamGroups
from lightning_qn.validation import check_non_negative

Bound = float | Tensor | None


@dataclass(frozen=True, eq=False)
class Bounds:
    """Lower and upper bounds of equal shape, in float64 on the CPU."""

    low: Tensor
    high: Tensor

    def round_inward(self, param: Tensor) -> list[Tensor]:
        """Return both bounds in the shape and dtype of `param`, rounded toward the interior."""
        low, high = self.low.to(param.dtype), self.high.to(param.dtype)
        inner_low = torch.where(low < self.low, low.nextafter(high), low)
        inner_high = torch.where(high > self.high, high.nextafter(inner_low), high)
        return [bound.to(param.device).expand(param.shape) for bound in (inner_low, inner_high)]

    def __repr__(self) -> str:
        """Return a checksum of all values, since the ranks compare their options by repr."""
        return f"Bounds({zlib.crc32(torch.stack([self.low, self.high]).numpy().tobytes())})"


class Penalties(NamedTuple):
    """The validated penalties and bounds of one parameter group."""

    weight_decay: float
    l1: float
    bounds: Bounds | None

    @property
    def is_smooth(self) -> bool:
        """Whether there is neither an L1 term nor a bound."""
        return not (self.l1 or self.bounds)


def read_penalties(group: dict[str, Any]) -> Penalties:
    """Return the penalties of a parameter group, or raise ValueError if they are invalid."""
    penalties = Penalties(
        check_non_negative("weight_decay", group["weight_decay"]),
        check_non_negative("l1", group.get("l1", 0)),
        _read_bounds(group.get("bounds"), group["params"]),
    )
    if not penalties.is_smooth and any(param.is_complex() for param in group["params"]):
        raise ValueError("l1 and bounds need real weights. Put complex ones in their own group.")
    return penalties


def compute_penalty(param_groups: ParamGroups) -> float:
    """Return the weight decay and L1 terms of any optimizer's groups, summed in float64.

    Pass the result of `get_penalized_groups`, which omits the parameters that get no gradient.
    This is a collective if the parameters are sharded.
    """
    penalty = 0.0
    for group in param_groups:
        weight_decay, l1 = group.get("weight_decay", 0), group.get("l1", 0)
        for param in group["params"]:
            if param.requires_grad or param.grad is not None:
                size = gather_full_tensor(param).abs().double()
                penalty += weight_decay / 2 * size.square().sum().item() + l1 * size.sum().item()
    return float(penalty)


def normalize_bounds(bounds: Any) -> tuple[Bound, ...] | None:
    """Validate the form of `bounds`, and return it as a tuple that `weights_only=True` can load."""
    if bounds is None:
        return None
    is_pair = isinstance(bounds, Sequence) and len(bounds) == 2
    if not (is_pair and all(isinstance(b, Real | Tensor | np.ndarray | None) for b in bounds)):
        raise ValueError(
            f"bounds must be (low, high), each a number, a tensor or None, got {bounds!r}."
        )
    return tuple(map(_normalize_bound, bounds))


def _normalize_bound(bound: Any) -> Bound:
    if isinstance(bound, np.ndarray):
        return torch.tensor(bound)
    return float(bound) if isinstance(bound, Real) else bound


def _read_bounds(option: Any, params: list[Tensor]) -> Bounds | None:
    pair = normalize_bounds(option)
    if pair is None or all(bound is None for bound in pair):
        return None
    low, high = (
        torch.as_tensor(default if bound is None else bound, dtype=torch.float64, device="cpu")
        for bound, default in zip(pair, (-math.inf, math.inf), strict=True)
    )
    for bound in (low, high):
        for param in params:
            _check_broadcastable(bound, param)
    low, high = torch.broadcast_tensors(low.detach(), high.detach())
    is_empty = ~((low <= high) & (low < math.inf) & (high > -math.inf))
    if is_empty.any():
        raise ValueError(
            f"bounds must contain a finite value, got low={low[is_empty][0]} and "
            f"high={high[is_empty][0]}."
        )
    return Bounds(low, high)


def _check_broadcastable(bound: Tensor, param: Tensor) -> None:
    sizes = zip(reversed(bound.shape), reversed(param.shape), strict=False)
    if bound.ndim > param.ndim or any(size not in (1, param_size) for size, param_size in sizes):
        raise ValueError(
            f"bounds of shape {tuple(bound.shape)} do not broadcast to a parameter of shape "
            f"{tuple(param.shape)}. Give each parameter its own group."
        )
