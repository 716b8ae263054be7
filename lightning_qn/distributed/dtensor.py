"""Conversions between FSDP2's sharded tensors and plain ones. A plain tensor passes through."""

from typing import Any

from torch import Tensor


def is_sharded(tensor: object) -> bool:
    """Return whether `tensor` is a DTensor, without the slow import of that class."""
    return hasattr(tensor, "to_local")


def get_local_tensor(tensor: Any) -> Tensor:
    """Return this rank's shard of `tensor`."""
    local: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return local


def gather_full_tensor(tensor: Any) -> Tensor:
    """Return all shards of `tensor` as one plain tensor. This is a collective if it is sharded."""
    full: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return full


def shard_like(param: Any, values: Tensor) -> Tensor:
    """Return `values`, which every rank holds in full, with the sharding of `param`."""
    if not is_sharded(param):
        return values
    from torch.distributed.tensor import DTensor

    shard = slice_local_shard(param, values).to(param.device, copy=True).contiguous()
    return DTensor.from_local(
        shard, param.device_mesh, param.placements, shape=param.shape, stride=param.stride()
    )


def slice_local_shard(param: Any, values: Tensor) -> Tensor:
    """Return the view of the full `values` that corresponds to this rank's shard of `param`."""
    mesh = param.device_mesh
    for axis, placement in enumerate(param.placements):
        if placement.is_shard():
            size = values.shape[placement.dim]
            chunk_size = -(-size // mesh.size(axis))
            start = min(size, chunk_size * mesh.get_local_rank(axis))
            values = values.narrow(placement.dim, start, min(chunk_size, size - start))
    return values
