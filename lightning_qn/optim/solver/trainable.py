"""The choice of the parameters that an optimizer trains."""

from collections.abc import Callable
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.distributed.dtensor import get_local_tensor
from lightning_qn.optim.solver.objective import Closure
from lightning_qn.optim.vectors.parameters import ParamGroups, has_supported_dtype


class TrainableSelection:
    """Selects the parameters that require a gradient, or whose gradient the closure supplies.

    A closure may assign `.grad` to a plain tensor, or set `requires_grad` itself. Only a call of
    the closure distinguishes such a parameter from a frozen one, which takes no history.

    Attributes:
        supplied_indices: The indices, over all groups, of the parameters that the closure trains
            although `requires_grad` was False before it ran. They are equal on all ranks.
    """

    def __init__(self, supplied_indices: frozenset[int] = frozenset()) -> None:
        self.supplied_indices = supplied_indices

    def get_mask(self, groups: ParamGroups) -> list[bool]:
        """Return whether each parameter is trained. A group whose `lr` alone is 0 is not."""
        params = [param for group in groups for param in group["params"]]
        mask = [p.requires_grad or i in self.supplied_indices for i, p in enumerate(params)]
        if len(groups) == 1:
            return mask
        has_lr = [bool(group["lr"]) for group in groups for _ in group["params"]]
        moving_mask = [all(flags) for flags in zip(mask, has_lr, strict=True)]
        return moving_mask if any(moving_mask) else mask

    def assume_supplied_if_all_frozen(self, params: list[Tensor]) -> None:
        """Select all parameters if none requires a gradient, until `observe_closure` knows more."""
        if not (self.supplied_indices or any(param.requires_grad for param in params)):
            indices = [index for index, param in enumerate(params) if has_supported_dtype(param)]
            self.supplied_indices = frozenset(indices)

    def observe_closure(
        self, closure: Closure, params: list[Tensor], communicator: Communicator
    ) -> Closure:
        """Call `closure` and update `supplied_indices`. This is a collective.

        Returns:
            A closure whose first call repeats that call's result or exception without evaluating.
        """
        candidates = {
            index: _get_gradient_version(param)
            for index, param in enumerate(params)
            if index in self.supplied_indices or not param.requires_grad
        }
        loss, error = None, None
        try:
            with torch.enable_grad():
                loss = closure()
        except Exception as raised:
            error = raised

        flags = [0.0] * len(params) + [float(error is not None)]
        for index, old_version in candidates.items():
            flags[index] = float(self._has_supplied_gradient(index, params[index], old_version))
        *counts, error_count = communicator.sum_scalars(flags)
        if not error_count:
            self.supplied_indices = frozenset(index for index, count in enumerate(counts) if count)
        elif "does not require grad" in str(error) and not any(counts):
            self.supplied_indices = frozenset()

        def repeat_result() -> Any:
            if error is not None:
                raise error
            return loss

        calls = chain[Callable[[], Any]]([repeat_result], repeat(closure))
        return lambda: next(calls)()

    def _has_supplied_gradient(
        self, index: int, param: Tensor, old_version: tuple[Tensor, int] | None
    ) -> bool:
        if param.requires_grad or (index in self.supplied_indices and param.grad is not None):
            return True
        # A parameter that was frozen after training may keep a stale or zeroed gradient.
        version = _get_gradient_version(param)
        if version is None or old_version is None:
            return version is not None
        return version[0] is not old_version[0] or version[1] != old_version[1]


def _get_gradient_version(param: Tensor) -> tuple[Tensor, int] | None:
    """Return `.grad` and its count of in-place changes, or None if it is None or zero."""
    grad = param.grad
    if grad is None or not get_local_tensor(grad).any():
        return None
    return grad, grad._version
