"""Detection of linear probes, and collection of the moments of their inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.optim.curvature.moments import InputMoments, LinearLayer, MomentSketch


def may_be_linear_probe(params: list[Tensor]) -> bool:
    """Return whether all `params` could be weights and biases that the preconditioner supports."""
    return all(
        param.ndim in (1, 2) and param.numel() > 0 and not (param.is_complex() or param.is_mps)
        for param in params
    )


class InputMomentCollector(TorchFunctionMode):
    """A mode that accumulates the moments of the inputs of each call of `linear`.

    A model is a linear probe if all its trainable parameters are weights and biases of such calls,
    on inputs that require no gradient. Parameters are identified by name, since FSDP2 replaces
    them during the forward pass.

    Args:
        module: The model.
        params: The optimizer's trainable parameters.
    """

    def __init__(self, module: nn.Module, params: list[Tensor]) -> None:
        super().__init__()
        self._module = module
        self._params = params
        index_by_id = {id(param): index for index, param in enumerate(params)}
        self._index_by_name = {
            name: index_by_id.get(id(param)) for name, param in module.named_parameters()
        }
        # None once an input has shown that the model is not a linear probe.
        self._sketches: dict[LinearLayer, MomentSketch] | None = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        if func is nn.functional.linear:
            self._record_linear_call(*args, **(kwargs or {}))
        return output

    def compute_moments(self, communicator: Communicator) -> list[InputMoments]:
        """Return each layer's input moments over all ranks. This is a collective.

        The list is empty if the model is not a linear probe, or if the moments overflow.
        """
        sketches = self._sketches
        local_layers = None if sketches is None else list(sketches)
        layers_by_rank = communicator.all_gather_objects(local_layers)
        if sketches is None or None in layers_by_rank:
            return []
        layers = sorted({layer for layers in layers_by_rank for layer in layers}, key=repr)
        used_indices = [layer.weight for layer in layers]
        used_indices += [layer.bias for layer in layers if layer.bias is not None]
        if sorted(used_indices) != list(range(len(self._params))):
            return []
        results = []
        for layer in layers:
            sketch = sketches.get(layer) or MomentSketch(layer, self._params[layer.weight])
            results.append(sketch.compute_moments(communicator))
        finite_results = [moments for moments in results if moments is not None]
        return finite_results if len(finite_results) == len(results) else []

    # The parameters have the names of `linear`'s, which a caller may pass by keyword.
    def _record_linear_call(self, input: Any, weight: Tensor, bias: Tensor | None = None) -> None:
        if self._sketches is None or weight.ndim != 2:
            return
        weight_index = self._find_index(weight)
        if weight_index is None:
            return
        is_tensor = isinstance(input, Tensor)  # otherwise it is a `SparseRows`
        if is_tensor and (input.requires_grad or input.layout != torch.strided or input.is_nested):
            self._sketches = None
            return
        layer = LinearLayer(weight_index, self._find_index(bias), sparse=not is_tensor)
        if layer not in self._sketches:
            self._sketches[layer] = MomentSketch(layer, self._params[weight_index])
        self._sketches[layer].add(input)

    def _find_index(self, tensor: Tensor | None) -> int | None:
        """Return the index of `tensor` among the trainable parameters, or None."""
        if tensor is None or not tensor.requires_grad:
            return None
        for name, param in self._module.named_parameters():
            if param is tensor:
                return self._index_by_name.get(name)
        return None
