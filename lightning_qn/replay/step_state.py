"""The state that a checkpoint needs in order to continue an unfinished optimizer step.

A resumed fit returns to the start of the step, so that the window's data, logs and BatchNorm
statistics are reproduced. The optimizer then restores its own accepted weights and continues.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_qn.distributed.dtensor import gather_full_tensor, get_local_tensor, shard_like
from lightning_qn.optim.status import Status
from lightning_qn.replay.terms.analyzer import AnalyzerState
from lightning_qn.replay.window_state import WindowState


class StepStartState(NamedTuple):
    """The model and the optimizer's status at the start of a step.

    Attributes:
        buffers: Holds the module's buffers before the window's first batch.
        weights: The parameters' values, or None if the live pass has not ended.
        status: The optimizer's status, or None if the live pass has not ended.
    """

    buffers: WindowState | None = None
    weights: list[Tensor] | None = None
    status: Status | None = None

    def state_dict(self) -> dict[str, Any]:
        """Return the state for a checkpoint. This is a collective if the weights are sharded."""
        weights = None
        if self.weights is not None:
            weights = [gather_full_tensor(weight).cpu() for weight in self.weights]
        return {
            "buffers": {} if self.buffers is None else self.buffers.state_dict(),
            "weights": weights,
            "status": None if self.status is None else self.status.as_dict(),
        }


class StepperState(NamedTuple):
    """The part of a `WindowStepper` that a checkpoint stores.

    Attributes:
        step_start: The start of the step in progress, or None between steps.
        max_loss: The largest absolute loss at the start of any step so far.
        loss_terms: What the analysis of the loss had learned before the step in progress.
        mask_checksum: Identifies the gradient masks of the last completed step.
    """

    step_start: StepStartState | None = None
    max_loss: float = 0.0
    loss_terms: AnalyzerState = AnalyzerState()
    mask_checksum: int = 0


@torch.no_grad()
def restore_step_start(
    state: dict[str, Any], module: nn.Module, params: list[Tensor]
) -> StepStartState:
    """Reset the buffers of `module`, and `params`, from the result of `StepStartState.state_dict`.

    Returns:
        The state without its buffers, which the next window captures again.
    """
    buffers = dict(module.named_buffers())
    for name, value in state["buffers"].items():
        if name in buffers and buffers[name].shape == value.shape:
            buffers[name].copy_(value)
    if state["weights"] is None:
        return StepStartState()
    for param, value in zip(params, state["weights"], strict=True):
        get_local_tensor(param).copy_(get_local_tensor(shard_like(param, value)))
    weights = [param.detach().clone() for param in params]
    return StepStartState(weights=weights, status=Status.from_dict(state["status"]))
