"""What the analysis knows about torch's functions, and access to the operands of a call."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

# Their result has the value of the first operand, in another dtype or on another device.
CASTS = frozenset(
    {"to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "as_subclass"}
)
# Their result holds entries of the first operand, and may share its memory.
VIEWS = CASTS | {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "squeeze", "unsqueeze"),
    *("expand", "expand_as", "contiguous", "getitem", "select", "unbind", "t", "T", "atleast_1d"),
    *("detach", "data"),
}
PRODUCTS = frozenset({"mul", "rmul", "multiply"})
INNER_PRODUCTS = frozenset({"dot", "inner", "matmul", "rmatmul"})
DIVISIONS = frozenset({"div", "divide", "true_divide", "truediv"})
SUMS = frozenset({"add", "radd", "sub", "rsub", "subtract"})
# A Python number among their operands may be a count. Elsewhere it is an option, such as `dim`.
ARITHMETIC = PRODUCTS | DIVISIONS | SUMS | {"rdiv", "rtruediv", "pow"}
# They are linear in all their floating-point operands together.
LINEAR = (
    VIEWS
    | SUMS
    | {"neg", "positive", "clone", "copy", "setitem", "stack", "hstack", "cat", "concat"}
    | {"sum", "nansum", "mean", "nan_to_num", "where", "masked_fill"}
)
# They only guard against the NaN of an empty batch.
NAN_TESTS = frozenset({"isnan", "isfinite", "isinf"})
PIECEWISE_CONSTANT = frozenset({"sign", "sgn", "round", "floor", "ceil", "trunc", "heaviside"})
VALUE_READS = frozenset({"item", "tolist", "numpy", "__float__", "__int__", "__index__"})
DIFFERENTIATIONS = frozenset({"grad", "backward"})

_SEQUENCE_TYPES = frozenset({list, tuple})
_IN_PLACE_OPERATORS = {"iadd", "isub", "imul", "idiv", "itruediv", "ipow"}
_CLASS_LOSSES = {"cross_entropy", "nll_loss"}
_ELEMENTWISE_LOSSES = {
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "soft_margin_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "hinge_embedding_loss"),
    *("poisson_nll_loss", "gaussian_nll_loss", "margin_ranking_loss"),
}
_VECTOR_LOSSES = {
    *("cosine_embedding_loss", "triplet_margin_loss", "triplet_margin_with_distance_loss"),
    *("multi_margin_loss", "multilabel_margin_loss", "multilabel_soft_margin_loss"),
}
REDUCTIONS = frozenset(
    {"sum", "nansum", "mean", "nanmean", *_CLASS_LOSSES, *_ELEMENTWISE_LOSSES, *_VECTOR_LOSSES}
)


@cache
def describe_function(function: Callable[..., Any]) -> tuple[str, bool]:
    """Return the name of the out-of-place form of `function`, and whether it works in place."""
    name: str = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):  # an attribute, such as `data`
        attribute = getattr(function, "__self__", None)
        return getattr(attribute, "__name__", ""), name == "__set__"
    if name in VALUE_READS:
        return name, False
    stem = name.strip("_")
    if stem in _IN_PLACE_OPERATORS:
        return stem[1:], True
    return stem, stem == "setitem" or (name.endswith("_") and not name.endswith("__"))


def flatten_operands(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return the arguments of a call, with the items of each list or tuple in its position."""
    arguments = [*args, *kwargs.values()]
    if _SEQUENCE_TYPES.isdisjoint(map(type, arguments)):
        return arguments
    operands: list[Any] = []
    for argument in arguments:
        if type(argument) in _SEQUENCE_TYPES:
            operands.extend(argument)
        else:
            operands.append(argument)
    return operands


def unflatten_operands(
    operands: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Return `operands` in the structure of `args` and `kwargs`."""
    if not kwargs and _SEQUENCE_TYPES.isdisjoint(map(type, args)):
        return list(operands), {}
    remaining = iter(operands)

    def take_argument(template: Any) -> Any:
        if type(template) in _SEQUENCE_TYPES:
            return type(template)(next(remaining) for _ in template)
        return next(remaining)

    new_args = [take_argument(argument) for argument in args]
    return new_args, {name: take_argument(argument) for name, argument in kwargs.items()}


def get_value_operands(name: str, operands: list[Any]) -> list[Any]:
    """Return the leading operands whose values, not only shapes or dtypes, enter the result."""
    if name.endswith("_like"):
        return []
    if name.startswith("new_"):
        return [None, *operands[1:]]
    return operands[:1] if name in CASTS or name.endswith("_as") else operands


def selects_rows(name: str, operands: list[Any]) -> bool:
    """Return whether the size or the denominator of the result may depend on a tensor's values."""
    if name == "getitem":
        return any(isinstance(index, Tensor) for index in operands[1:])
    return name in _CLASS_LOSSES or name in ("masked_select", "index_select", "nonzero", "nanmean")


def uses_batch_statistics(name: str, kwargs: Mapping[str, Any]) -> bool:
    """Return whether the call is that of a BatchNorm layer in training mode."""
    return name == "batch_norm_stats" or (name == "batch_norm" and bool(kwargs.get("training")))


def is_sum(name: str, kwargs: Mapping[str, Any]) -> bool:
    """Return whether the call adds up its operand's entries, or its rows' losses."""
    return name in ("sum", "nansum") or kwargs.get("reduction") == "sum"


def compute_denominator(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> float | None:
    """Return the denominator of a call that returns a scalar mean, or None if it is not known."""
    values = args[0] if args else kwargs.get("input")
    if not isinstance(values, Tensor):
        return None
    if name == "mean":
        return values.numel()
    if name == "nanmean":
        return float(values.isnan().logical_not().sum())
    reduction = kwargs.get("reduction")
    if reduction == "batchmean":
        return len(values) if values.ndim else 1
    if reduction != "mean" or len(args) < 2:
        return None
    if name in _CLASS_LOSSES:
        return _count_targets(values, args[1], kwargs.get("weight"), kwargs["ignore_index"])
    if name in ("mse_loss", "l1_loss") and kwargs.get("weight") is not None:
        return _sum_exactly(kwargs["weight"])
    if name in _ELEMENTWISE_LOSSES:
        return int(torch.broadcast_shapes(values.shape, args[1].shape).numel())
    return values.shape[:-1].numel() if name in _VECTOR_LOSSES else None


def _count_targets(
    scores: Tensor, targets: Tensor, class_weights: Tensor | None, ignore_index: int
) -> float:
    if targets.is_floating_point():  # class probabilities
        return scores.numel() / scores.shape[min(1, scores.ndim - 1)]
    counted = targets[targets != ignore_index]
    return len(counted) if class_weights is None else _sum_exactly(class_weights[counted.long()])


def _sum_exactly(values: Tensor) -> float:
    return float(values.detach().sum(dtype=torch.float32 if values.is_mps else torch.float64))
