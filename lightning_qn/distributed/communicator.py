"""The collectives between the processes that share one objective."""

import platform
import zlib
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_qn.distributed.fingerprint import compute_arithmetic_checksum

E = TypeVar("E", bound=BaseException)

_ALL_RANKS_MARKER = "_raised_on_all_ranks"
_FAILED = -1


class Communicator:
    """The default process group, or the current process alone.

    The constructor and all methods are collectives: every rank must call them in the same order.

    Args:
        device: The device of the tensors that are sent.
        distributed: False ignores an initialized process group.
        has_sharded_parameters: Whether each rank's flat vectors hold only its shard of the
            parameters, as under FSDP2.

    Attributes:
        is_homogeneous: Whether all ranks round identically: they have the same build and thread
            count, and the same checksum of a sample of the solver's operations.
    """

    def __init__(
        self, device: torch.device, distributed: bool = True, has_sharded_parameters: bool = False
    ) -> None:
        uses_group = distributed and dist.is_available() and dist.is_initialized()
        self.world_size = dist.get_world_size() if uses_group else 1
        self.rank = dist.get_rank() if uses_group else 0
        self.has_sharded_parameters = has_sharded_parameters and self.world_size > 1
        self._device = device
        self.is_homogeneous = self.world_size == 1 or self.is_same_on_all_ranks(
            _describe_platform(device)
        )

    def all_reduce(self, tensor: Tensor) -> None:
        """Sum `tensor` over all ranks, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor)

    def total(self, partial_sums: Tensor) -> Tensor:
        """Turn sums over this rank's flat vectors into sums over all parameters, in place."""
        if self.has_sharded_parameters:
            self.all_reduce(partial_sums)
        return partial_sums

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite `tensor` with that of rank 0."""
        if self.world_size > 1:
            target = tensor.detach()
            buffer = target.to(self._device).contiguous()
            dist.broadcast(buffer, src=0)
            if buffer is not target:
                target.copy_(buffer)

    def sync_scalars(self, values: list[float]) -> list[float]:
        """Return rank 0's `values`, so that all ranks take the same branch.

        Each rank must have computed them from the same data. Homogeneous ranks send nothing.
        """
        if self.is_homogeneous:
            return values
        buffer = torch.tensor(values, dtype=torch.float64, device=self._device)
        self.broadcast(buffer)
        return buffer.tolist()

    def sync_vector(self, vector: Tensor) -> None:
        """Overwrite a flat vector with rank 0's, if ranks that replicate it round differently."""
        if not (self.is_homogeneous or self.has_sharded_parameters):
            self.broadcast(vector)

    def sum_scalars(self, values: list[float]) -> list[float]:
        """Return the elementwise sum of every rank's `values`."""
        if self.world_size == 1:
            return values
        buffer = torch.tensor(values, dtype=torch.float64, device=self._device)
        self.all_reduce(buffer)
        return buffer.tolist()

    def all_gather_tensor(self, tensor: Tensor) -> Tensor:
        """Return every rank's `tensor`, stacked to shape (world_size, *tensor.shape)."""
        stacked = tensor.new_zeros(self.world_size, *tensor.shape)
        stacked[self.rank] = tensor
        self.all_reduce(stacked)
        return stacked

    def all_gather_scalar(self, value: float) -> list[float]:
        """Return every rank's `value`, in rank order."""
        scalar = torch.tensor(value, dtype=torch.float64, device=self._device)
        return self.all_gather_tensor(scalar).tolist()

    def all_gather_objects(self, value: Any) -> list[Any]:
        """Return every rank's picklable `value`, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def all_gather_into(self, output: Tensor, shard: Tensor) -> None:
        """Fill `output` with every rank's `shard`, concatenated along dimension 0."""
        dist.all_gather(list(output.chunk(self.world_size)), shard)

    def is_same_on_all_ranks(self, value: object) -> bool:
        """Return whether every rank passed a value with the same repr."""
        if self.world_size == 1:
            return True
        return len(set(self.all_gather_scalar(zlib.crc32(repr(value).encode())))) == 1

    def are_vectors_equal(self, first: Tensor, second: Tensor) -> bool:
        """Return whether two flat vectors are equal, on all shards."""
        is_equal = torch.equal(first, second)
        return all(self.all_gather_scalar(is_equal)) if self.has_sharded_parameters else is_equal

    def call_and_gather(self, name: str, function: Callable[[], float]) -> list[float]:
        """Call `function` and return every rank's result. If it raises on one rank, all raise.

        Args:
            name: The subject of the error message on the other ranks, such as "The callback".
            function: Returns a non-negative number.
        """
        error: Exception | None = None
        try:
            result = function()
        except Exception as raised:
            result, error = _FAILED, raised
        results = self.all_gather_scalar(result) if self.world_size > 1 else [result]
        if _FAILED in results:
            self.raise_on_all_ranks(name, error)
        return results

    def raise_on_all_ranks(self, name: str, error: Exception | None) -> NoReturn:
        """Raise this rank's `error`, or if that is None, a RuntimeError that quotes another's."""
        description = None if error is None else f"{type(error).__name__}: {error}"
        causes = self.all_gather_objects(description)
        if error is None:
            rank = next(rank for rank, cause in enumerate(causes) if cause)
            error = RuntimeError(f"{name} raised an exception on rank {rank}. {causes[rank]}")
        raise mark_raised_on_all_ranks(error)


def mark_raised_on_all_ranks(error: E) -> E:
    """Record on `error` that every rank raises at the same point, and return it."""
    vars(error)[_ALL_RANKS_MARKER] = True
    return error


def is_raised_on_all_ranks(error: BaseException) -> bool:
    """Return whether every rank raised at the same point, so that collectives still work."""
    return _ALL_RANKS_MARKER in vars(error)


def _describe_platform(device: torch.device) -> tuple[object, ...]:
    chip = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    checksum = compute_arithmetic_checksum(device, torch.get_num_threads())
    return chip, torch.__version__, checksum, torch.backends.cpu.get_cpu_capability()
