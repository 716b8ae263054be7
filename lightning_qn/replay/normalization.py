"""Running statistics of BatchNorm and InstanceNorm layers that describe the current weights.

A step moves the weights far, so the moving average of the live passes would lag behind them.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.instancenorm import _InstanceNorm

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.torch_settings import FORCE_EAGER

# A window that is not the whole dataset replaces the statistics if it has this many values per
# channel. A smaller one is averaged in with a proportional weight.
_SUFFICIENT_COUNT = 256


class RunningStatistics:
    """The running statistics of the layers that are updating them, with their present values.

    Args:
        module: The model.
    """

    def __init__(self, module: nn.Module) -> None:
        self._layers: list[Any] = [
            layer
            for layer in module.modules()
            if isinstance(layer, _NormBase) and _is_updating_statistics(layer)
        ]
        self._initial_values = [buffer.clone() for buffer in self._get_buffers()]

    def restore(self) -> None:
        """Give the statistics the values that they had at construction."""
        if self._layers:
            torch._foreach_copy_(self._get_buffers(), self._initial_values)

    def update(
        self,
        run_window: Callable[[Callable[[], ExitStack]], object],
        communicator: Communicator,
        *,
        covers_dataset: bool,
    ) -> None:
        """Set the statistics to those of the window's rows on all ranks. This is a collective.

        Args:
            run_window: Runs the forward passes, each in a new context from its argument, and undoes
                their side effects. It does not use the context for padding batches.
            communicator: The ranks that share the window.
            covers_dataset: Whether the window holds a whole epoch.
        """
        if not self._layers:
            return
        sums = [_create_sums(layer) for layer in self._layers]

        def observe_inputs() -> ExitStack:
            stack = ExitStack()
            for layer, layer_sums in zip(self._layers, sums, strict=True):
                hook = partial(_add_input, layer_sums)
                stack.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            return stack

        with FORCE_EAGER:
            run_window(observe_inputs)
        all_sums = torch.cat(sums, dim=1)
        communicator.all_reduce(all_sums)
        self.restore()
        sizes = [layer_sums.shape[1] for layer_sums in sums]
        for layer, layer_sums in zip(self._layers, all_sums.split(sizes, dim=1), strict=True):
            _write_statistics(layer, layer_sums, covers_dataset=covers_dataset)

    def _get_buffers(self) -> list[Tensor]:
        return [
            buffer for layer in self._layers for buffer in (layer.running_mean, layer.running_var)
        ]


def _is_updating_statistics(layer: _NormBase) -> bool:
    if layer.running_mean is None or nn.parameter.is_lazy(layer.running_mean):
        return False
    return layer.training and layer.track_running_stats and layer.momentum != 0


def _create_sums(layer: Any) -> Tensor:
    """Return zeros of shape (3, channels), for the count, the sum and the sum of squares."""
    mean = layer.running_mean
    dtype = torch.float32 if mean.is_mps else torch.float64
    return torch.zeros(3, len(mean), dtype=dtype, device=mean.device)


@torch.no_grad()
def _add_input(sums: Tensor, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    inputs = args[0] if args else next(iter(kwargs.values()))
    if not (layer.training and inputs.numel()):
        return
    inputs = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
    channel_count = sums.shape[1]
    count = inputs.numel() // channel_count
    if isinstance(layer, _InstanceNorm):
        if inputs.ndim == layer._get_no_batch_dim():
            inputs = inputs.unsqueeze(0)
        variances, means = torch.var_mean(inputs.flatten(2), dim=2)
        mean, second_moment = means.mean(0).to(sums.dtype), variances.mean(0).to(sums.dtype)
    else:
        dims = [0, *range(2, inputs.ndim)]
        variance, mean = torch.var_mean(inputs, dim=dims, correction=0)
        mean = mean.to(sums.dtype)
        second_moment = variance + mean.square()
    sums.add_(torch.stack([torch.ones_like(mean), mean, second_moment]), alpha=count)


def _write_statistics(layer: Any, sums: Tensor, *, covers_dataset: bool) -> None:
    count = sums[0, 0].item()
    if count < 2:
        return
    mean, variance = sums[1] / count, sums[2] / count
    if not isinstance(layer, _InstanceNorm):  # which tracks the variance within an instance
        variance = (variance - mean.square()).clamp(min=0) * (count / (count - 1))
    weight = 1.0 if covers_dataset else min(1.0, count / _SUFFICIENT_COUNT)
    for buffer, value in ((layer.running_mean, mean), (layer.running_var, variance)):
        buffer.lerp_(value.to(buffer.dtype), weight)
