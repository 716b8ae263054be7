"""The trainable parameters as one flat real vector."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

ParamGroups = Sequence[dict[str, Any]]
_REAL_DTYPES = {
    torch.float32: torch.float32,
    torch.float64: torch.float64,
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
}


def get_parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Return the parameters of all groups, frozen ones included."""
    return [param for group in optimizer.param_groups for param in group["params"]]


def has_supported_dtype(param: Tensor) -> bool:
    """Return whether `FlatParameters` can hold `param`."""
    return param.dtype in _REAL_DTYPES


@dataclass(slots=True)
class Point:
    """Flat weights, with the objective and its gradient at those weights.

    Attributes:
        x: The weights, of shape (padded_length,).
        grad: The gradient of the objective without its L1 term, of the same shape.
        pseudo: The pseudo-gradient: the negative of the steepest descent direction that the L1 term
            and the bounds allow. Without them it is the tensor `grad` itself.
        reduce_buffer: `grad`, followed by the scalars that are all-reduced with it.
        x_views: Views of `x` in the parameters' shapes.
        grad_views: Views of `grad` in the parameters' shapes.
        loss: The objective, penalties included. It is infinite if the evaluation failed.
        grad_norm: The largest absolute entry of `pseudo`.
    """

    x: Tensor
    grad: Tensor
    pseudo: Tensor
    reduce_buffer: Tensor
    x_views: list[Tensor]
    grad_views: list[Tensor]
    loss: float = math.nan
    grad_norm: float = math.nan

    @property
    def has_constraints(self) -> bool:
        """Whether the point was evaluated with an L1 term or bounds."""
        return self.pseudo is not self.grad


class FlatParameters:
    """Copies values between the trainable parameters and flat vectors.

    Parameters never become views of a vector, because `.double()` or a change of memory format
    would silently detach them.

    Args:
        groups: Parameter groups that contain only the trainable parameters.

    Attributes:
        params: The trainable parameters.
        numel: The number of vector entries that they occupy, over all ranks if they are sharded.
        local_numel: The number in this rank's vectors, which may be padded with zeros beyond it.
        group_slices: The entries of each parameter group.
        group_indices: The index of each parameter's group.
        eps: The machine epsilon of the least precise parameter.
    """

    def __init__(self, groups: ParamGroups) -> None:
        self.params: list[Tensor] = []
        self.group_slices: list[slice] = []
        self.group_indices: list[int] = []
        self._param_slices: list[slice] = []
        self._shapes: list[torch.Size] = []
        self.local_numel = 0
        for group_index, group in enumerate(groups):
            start = self.local_numel
            for param in group["params"]:
                self._append_parameter(param)
                self.group_indices.append(group_index)
            self.group_slices.append(slice(start, self.local_numel))
        self.numel = self.local_numel
        if not any(param.numel() for param in self.params):
            raise ValueError("There is nothing to optimize: no parameter requires a gradient.")
        devices = {str(param.device) for param in self.params}
        if len(devices) > 1:
            raise ValueError(f"All parameters must be on one device, got {sorted(devices)}.")
        dtypes = {_REAL_DTYPES[param.dtype] for param in self.params}
        self.device = self.params[0].device
        self.dtype = torch.float64 if torch.float64 in dtypes else torch.float32
        self.eps = max(torch.finfo(dtype).eps for dtype in dtypes)
        self._has_mixed_dtypes = len(dtypes) > 1

    def _append_parameter(self, param: Tensor) -> None:
        if not has_supported_dtype(param):
            raise ValueError(
                f"Parameters must be float32 or float64 for a line search, got {param.dtype}. "
                "Keep the weights in float32 and use autocast (precision='bf16-mixed')."
            )
        width = 2 if param.is_complex() else 1
        start = self.local_numel + self.local_numel % width  # A complex view needs an even offset.
        shape = self.get_local_values(param, param).shape
        self.local_numel = start + width * shape.numel()
        self._shapes.append(shape)
        self._param_slices.append(slice(start, self.local_numel))
        self.params.append(param)

    def get_local_values(self, param: Tensor, values: Tensor) -> Tensor:
        """Return this rank's part of `values`, which have the shape of `param`."""
        return values

    def _get_local_parameters(self) -> list[Tensor]:
        return self.params

    def _get_local_gradients(self) -> list[Tensor | None]:
        return [param.grad for param in self.params]

    def gather_full(self, vectors: Tensor) -> Tensor:
        """Convert (..., padded_length) vectors to (..., numel), a form independent of sharding."""
        return vectors[..., : self.numel]

    def select_local(self, vectors: Tensor) -> Tensor:
        """Convert (..., numel) vectors to this rank's (..., local_numel) entries."""
        return vectors

    def export_vector(self, vector: Tensor) -> Tensor:
        """Return a CPU copy of `vector` for a saved state. This is a collective under FSDP2."""
        return self.gather_full(vector).to("cpu", copy=True)

    def import_vector(self, saved: Tensor, out: Tensor) -> None:
        """Copy the result of `export_vector`, from any number of ranks, into `out`."""
        out[: self.local_numel] = self.select_local(saved)

    def new_zeros(self, length: int) -> Tensor:
        """Return a vector of zeros with the flat vectors' dtype and device."""
        return torch.zeros(length, dtype=self.dtype, device=self.device)

    def allocate_point(self, length: int, scalar_count: int) -> Point:
        """Allocate a point whose `reduce_buffer` has room for `scalar_count` scalars."""
        x, buffer = self.new_zeros(length), self.new_zeros(length + scalar_count)
        grad = buffer[:length]
        return Point(x, grad, grad, buffer, self.unflatten(x), self.unflatten(buffer))

    def unflatten(self, vector: Tensor) -> list[Tensor]:
        """Return views of `vector` in the parameters' shapes."""
        layouts = zip(self.params, self._param_slices, self._shapes, strict=True)
        return [
            torch.view_as_complex(vector[entries].view(*shape, 2))
            if param.is_complex()
            else vector[entries].view(shape)
            for param, entries, shape in layouts
        ]

    def read_weights(self, point: Point) -> None:
        """Copy the parameters into `point.x`."""
        torch._foreach_copy_(point.x_views, self._get_local_parameters())

    def write_weights(self, point: Point) -> None:
        """Copy `point.x` into the parameters, and round it as they do."""
        torch._foreach_copy_(self._get_local_parameters(), point.x_views)
        torch.clear_autocast_cache()
        if self._has_mixed_dtypes:
            self.read_weights(point)

    def read_gradient(self, point: Point) -> bool:
        """Copy the gradients into `point.grad`, zero where missing, and return if any exists."""
        views, grads = [], []
        for view, grad in zip(point.grad_views, self._get_local_gradients(), strict=True):
            if grad is None:
                view.zero_()
            else:
                views.append(view)
                grads.append(grad.to_dense() if grad.is_sparse else grad)
        if grads:
            torch._foreach_copy_(views, grads)
        return bool(grads) or any(param.grad is not None for param in self.params)

    def reduce_replicated_gradients(self, point: Point) -> None:
        """Average the gradients that neither FSDP2 nor the objective's all-reduce covers."""
