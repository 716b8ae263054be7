"""The forward and backward pass of one batch, and the accumulation of its gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_qn.distributed.dtensor import get_local_tensor
from lightning_qn.replay.matmul import FastMatmulMode, LazySparseRows

_FREED_WEIGHTS_MESSAGE = (
    "FSDP2 has freed weights that the backward pass needs, which happens when training_step "
    "computes derivatives of its own. Use strategy='ddp', which still shards the optimizer's "
    "history."
)


class BatchRunner:
    """Runs batches through the model, and accumulates their gradients in the parameters' `.grad`.

    Args:
        params: The optimizer's parameters.
        forward: Takes a batch and any further arguments, and returns the training step's output.
        backward: Takes a loss, and adds its gradient to `.grad`.
        is_sharded: Whether each backward pass averages the gradient over ranks, as under FSDP2.
    """

    def __init__(
        self,
        params: list[Tensor],
        forward: Callable[..., Any],
        backward: Callable[[Tensor], object],
        *,
        is_sharded: bool,
    ) -> None:
        self._params = params
        self._forward = forward
        self._backward = backward
        self._is_sharded = is_sharded
        self._transpose_linear = False

    def set_transpose_linear(self, enabled: bool) -> None:
        """Set the `transpose_linear` option of `FastMatmulMode` for later forward passes."""
        self._transpose_linear = enabled

    def run_forward(
        self,
        batch: Any,
        args: tuple[Any, ...],
        tensors: list[Tensor],
        sparse_matrices: dict[int, LazySparseRows],
    ) -> Any:
        """Return `forward(batch, *args)`. The other arguments are those of `FastMatmulMode`."""
        if not (sparse_matrices or self._transpose_linear):
            return self._forward(batch, *args)
        with FastMatmulMode(tensors, sparse_matrices, self._transpose_linear):
            return self._forward(batch, *args)

    def run_backward(self, loss: Tensor, factor: float = 1.0) -> None:
        """Add the gradient of `factor * loss` to `.grad`."""
        try:
            if factor or self._is_sharded:
                self._backward(loss if factor == 1 else loss * factor)
            elif loss.requires_grad:
                # Other ranks wait in the collectives of this pass, such as SyncBatchNorm's.
                gradients = self.get_gradients()
                self.clear_gradients()
                self._backward(loss)
                self.set_gradients(gradients)
        except RuntimeError as error:
            if self._is_sharded and "storage of size 0" in str(error):
                raise RuntimeError(_FREED_WEIGHTS_MESSAGE) from error
            raise

    def get_gradients(self) -> list[Tensor | None]:
        """Return each parameter's `.grad`."""
        return [param.grad for param in self._params]

    def find_unused_ids(self, gradients: Sequence[Tensor | None]) -> set[int]:
        """Return the ids of the parameters that have no entry in `gradients`."""
        pairs = zip(self._params, gradients, strict=True)
        return {id(param) for param, gradient in pairs if gradient is None}

    def set_gradients(self, gradients: Sequence[Tensor | None]) -> None:
        """Assign each parameter's `.grad`, without copying."""
        for param, gradient in zip(self._params, gradients, strict=True):
            param.grad = gradient

    def clear_gradients(self) -> None:
        """Set each parameter's `.grad` to None."""
        for param in self._params:
            param.grad = None

    def add_gradients(self, gradients: Sequence[Tensor | None], factor: float) -> None:
        """Add `factor * gradients` to `.grad`, without modifying or aliasing `gradients`."""
        for param, gradient in zip(self._params, gradients, strict=True):
            if gradient is None:
                continue
            if param.grad is None:
                param.grad = gradient * factor
            else:
                param.grad.add_(gradient, alpha=factor)

    def divide_gradients(self, divisor: float) -> None:
        """Divide each `.grad` by `divisor`, in place."""
        if divisor == 1:
            return
        shards = [get_local_tensor(param.grad) for param in self._params if param.grad is not None]
        if shards:
            with torch.no_grad():
                torch._foreach_div_(shards, divisor)
