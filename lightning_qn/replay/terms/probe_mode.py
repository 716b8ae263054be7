"""The mode under which the parts of a batch run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# The constants that replace random draws.
_DRAWS = {
    **dict.fromkeys(("bernoulli", "exponential"), 1.0),
    **dict.fromkeys(("rand", "rand_like", "uniform", "randn", "randn_like", "normal"), 0.5),
}
_INTEGER_DRAWS = ("randint", "randint_like", "random")
_ATTENTION_PREFIX = "scaled_dot_product"
# Their arguments start with a tensor, a dimension and indices.
_INDEXED_ALONG_DIM = {
    *("index_select", "index_add", "index_copy", "index_fill", "index_reduce"),
    *("gather", "scatter", "scatter_add", "scatter_reduce"),
}


class ProbeMode(TorchDispatchMode):
    """Makes random draws constant, so that a row gets the same dropout mask in any batch.

    It also checks indices. A wrong guess at the layout can put them out of range, which would be
    fatal on a GPU.

    Attributes:
        has_random_result: Whether an operation has drawn numbers that could not be replaced.
    """

    def __init__(self) -> None:
        super().__init__()
        self.has_random_result = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.strip("_")
        _check_indices(name, args)
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **(kwargs or {}))
        return self._draw_constants(name, func, args, kwargs or {})

    def _draw_constants(
        self, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if name == "native_dropout":
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        result = function(*args, **kwargs)
        if name in _DRAWS:
            return result.fill_(_DRAWS[name])
        if name in _INTEGER_DRAWS and result.numel():
            is_low_given = name == "randint" and isinstance(args[1], int)
            return result.fill_(args[0] if is_low_given else 0)
        has_dropout = any(isinstance(argument, float) and argument > 0 for argument in args)
        if has_dropout or not name.startswith(_ATTENTION_PREFIX):
            self.has_random_result = True
        return result


def _check_indices(name: str, args: Any) -> None:
    if name in _INDEXED_ALONG_DIM:
        _check_range(args[2], args[0].shape[args[1]] if args[0].ndim else 1)
    elif name == "embedding":
        _check_range(args[1], len(args[0]))
    elif name in ("index", "index_put", "index_put_impl"):
        dim = 0
        for indices in args[1]:
            is_mask = indices is not None and indices.dtype in (torch.bool, torch.uint8)
            if indices is not None and not is_mask:
                _check_range(indices, args[0].shape[dim])
            dim += indices.ndim if is_mask else 1
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        scores, targets, _, _, ignore_index = args
        _check_range(targets[targets != ignore_index], scores.shape[min(1, scores.ndim - 1)])


def _check_range(indices: Tensor, size: int) -> None:
    if indices.numel() and (largest := int(indices.max())) >= size:
        raise IndexError(f"An index must be less than the size {size}, got {largest}.")
