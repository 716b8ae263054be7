"""Flat vectors over parameters that FSDP2 has sharded. Each rank holds only its shards."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.distributed.dtensor import get_local_tensor, is_sharded, slice_local_shard
from lightning_qn.distributed.wrappers import find_fsdp_modules
from lightning_qn.optim.vectors.parameters import FlatParameters, ParamGroups, Point


class ShardedParameters(FlatParameters):
    """Flat parameters under FSDP2. Replicated ones are in rank 0's vectors only, to count once."""

    def __init__(self, groups: ParamGroups, communicator: Communicator) -> None:
        self._communicator = communicator
        super().__init__(groups)
        for param in self.params:
            _check_placements(param, communicator.world_size)
        self.numel = sum(param.numel() for param in self.params)
        self._replicated_params = [param for param in self.params if not is_sharded(param)]
        self._fsdp_modules = find_fsdp_modules()

    @override
    def get_local_values(self, param: Tensor, values: Tensor) -> Tensor:
        if not is_sharded(param):
            return values if self._communicator.rank == 0 else values.new_empty(0)
        return get_local_tensor(values) if is_sharded(values) else slice_local_shard(param, values)

    @override
    def _get_local_parameters(self) -> list[Tensor]:
        return [self.get_local_values(param, param) for param in self.params]

    @override
    def write_weights(self, point: Point) -> None:
        # After a forward pass with no backward pass, FSDP2 keeps using its gathered copies.
        for module in self._fsdp_modules:
            module.reshard()
        super().write_weights(point)
        for param in self._replicated_params:
            self._communicator.broadcast(param)

    @override
    def _get_local_gradients(self) -> list[Tensor | None]:
        # FSDP2 has averaged the sharded ones. `reduce_replicated_gradients` reads the others.
        return [get_local_tensor(p.grad) if is_sharded(p) else None for p in self.params]

    @override
    def reduce_replicated_gradients(self, point: Point) -> None:
        for param, view in zip(self.params, point.grad_views, strict=True):
            if not is_sharded(param):
                grad = torch.zeros_like(param) if param.grad is None else param.grad.to_dense()
                mean = grad.contiguous() / self._communicator.world_size
                self._communicator.all_reduce(mean)
                view.copy_(self.get_local_values(param, mean))

    @cached_property
    def global_indices(self) -> Tensor:
        """The index of each local entry in a full vector, of shape (local_numel,)."""
        local_indices, start = [], 0
        for param in self.params:
            indices = torch.arange(start, start + param.numel(), device=self.device)
            shard = self.get_local_values(param, indices.view(param.shape))
            local_indices.append(shard.flatten().clone())
            start += param.numel()
        return torch.cat(local_indices)

    @override
    def gather_full(self, vectors: Tensor) -> Tensor:
        full = vectors.new_zeros(*vectors.shape[:-1], self.numel)
        full[..., self.global_indices] = vectors[..., : self.local_numel]
        self._communicator.all_reduce(full)
        return full

    @override
    def select_local(self, vectors: Tensor) -> Tensor:
        return vectors[..., self.global_indices.to(vectors.device)]


def _check_placements(param: Any, world_size: int) -> None:
    if param.is_complex():
        raise ValueError("Complex weights cannot be sharded. Use DDP, which shards the history.")
    if not is_sharded(param):
        return
    mesh = param.device_mesh
    shard_count = math.prod(
        mesh.size(axis) for axis, placement in enumerate(param.placements) if placement.is_shard()
    )
    if shard_count != world_size:
        raise ValueError(
            f"A parameter must be sharded across all {world_size} ranks or not at all, got "
            f"placements {param.placements} on a mesh of shape {tuple(mesh.shape)}. "
            "Call fully_shard with a one-dimensional mesh of all ranks."
        )
