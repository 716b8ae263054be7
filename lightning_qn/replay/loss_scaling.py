"""Loss scaling for 16-mixed precision.

A line search cannot skip an evaluation whose gradient overflows, so it is rerun at a lower scale.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_qn.distributed.communicator import Communicator

_BACKOFF_FACTOR = 16.0
_MAX_SCALE = 2.0**30
# The outcomes of an evaluation. The largest over all ranks decides.
_SUCCEEDED, _OVERFLOWED, _FAILED = range(3)


class LossScaler:
    """Controls the scale of a `GradScaler`, and unscales the gradients of each evaluation.

    Args:
        grad_scaler: The `GradScaler` that scales each backward pass and stores the scale.
        communicator: The ranks, which all use the same scale.
        get_params: Returns the optimizer's parameters.
    """

    def __init__(
        self, grad_scaler: Any, communicator: Communicator, get_params: Callable[[], list[Tensor]]
    ) -> None:
        self._grad_scaler = grad_scaler
        self._communicator = communicator
        self._get_params = get_params
        self._was_lowered = False  # in the current window

    def evaluate_unscaled(self, evaluate: Callable[[], Any], replay: Callable[[], Any]) -> Any:
        """Return the loss of `evaluate()`, with the unscaled gradient in `.grad`. A collective.

        While a finite loss has a non-finite gradient, it lowers the scale and calls `replay`.
        """
        initial_scale = self._grad_scaler.get_scale()
        while True:
            scale = self._grad_scaler.get_scale()
            try:
                loss = evaluate()
            except Exception:
                self._communicator.all_gather_scalar(_FAILED)
                raise
            are_gradients_finite = self._unscale_gradients(scale)
            has_overflowed = not are_gradients_finite and math.isfinite(loss)
            # All ranks replay together, since the training step may run collectives.
            local_outcome = _OVERFLOWED if has_overflowed else _SUCCEEDED
            outcome = max(self._communicator.all_gather_scalar(local_outcome))
            if outcome != _OVERFLOWED or scale <= 1:
                break
            self._set_scale(max(scale / _BACKOFF_FACTOR, 1.0))
            evaluate = replay
        if outcome == _OVERFLOWED:  # the unscaled gradient overflows, so no scale would help
            self._set_scale(initial_scale)
        if self._grad_scaler.get_scale() < initial_scale:
            self._was_lowered = True
        return loss

    def end_window(self) -> None:
        """Double the scale unless this window lowered it: gradients shrink as a fit converges."""
        if not self._was_lowered:
            self._set_scale(min(2 * self._grad_scaler.get_scale(), _MAX_SCALE))
        self._was_lowered = False

    def _unscale_gradients(self, scale: float) -> bool:
        """Divide the gradients by `scale`, and return whether they are all finite."""
        gradients = [param.grad for param in self._get_params() if param.grad is not None]
        if not gradients:
            return True
        torch._foreach_div_(gradients, scale)
        return bool(torch.stack([gradient.sum().isfinite() for gradient in gradients]).all())

    def _set_scale(self, scale: float) -> None:
        self._grad_scaler.load_state_dict({**self._grad_scaler.state_dict(), "scale": scale})
