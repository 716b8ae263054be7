"""A matrix whose rows are flat vectors, optionally sharded by columns across ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.optim.vectors.parameters import FlatParameters
from lightning_qn.optim.vectors.sharded_parameters import ShardedParameters

Array = NDArray[np.float64]

# MKL runs a matrix-vector product on one thread on some processors, but always spreads a batch of
# them over all threads. So a large product on the CPU runs as a batch of column blocks: one per
# thread where that divides evenly, since long rows stream fastest.
_MAX_BLOCK_COUNT = 16
_MIN_BLOCKED_NUMEL = 300_000
_TRANSFORM_BLOCK_COLUMNS = 1024
_MAX_GATHER_NUMEL = 2**18  # per collective, unless one row is longer
_EXPORTS_VIEWS = ContextVar("exports_views", default=False)


@contextmanager
def export_history_views() -> Iterator[None]:
    """Make `state_dict()` return views of an unsharded CPU history, for writing it to a file.

    The views are valid only until the optimizer's next iteration.
    """
    token = _EXPORTS_VIEWS.set(True)
    try:
        yield
    finally:
        _EXPORTS_VIEWS.reset(token)


def get_padded_length(flat: FlatParameters, communicator: Communicator) -> int:
    """Return the shortest vector length that divides evenly into ranks and column blocks."""
    multiple = communicator.world_size * _MAX_BLOCK_COUNT
    return -(-max(flat.local_numel, 1) // multiple) * multiple


def get_row_length(flat: FlatParameters, communicator: Communicator, sharded: bool) -> int:
    """Return the number of columns that a `VectorStore` holds on each rank."""
    length = get_padded_length(flat, communicator)
    if sharded and not communicator.has_sharded_parameters:
        return length // communicator.world_size
    return length


class VectorStore:
    """Storage for up to `capacity` vectors, of which the first `len(self)` are active.

    A "local shard" below is this rank's columns of a flat vector, of shape (row_length,).

    Args:
        flat: The layout of the vectors.
        communicator: The ranks that share the store.
        capacity: The number of rows to allocate.
        sharded: Whether each rank holds only some of the columns.
        scalar_count: The number of `scalars`.

    Attributes:
        data: The rows, of shape (capacity, row_length).
        scalars: 0-dimensional tensors for other sums over this rank's columns. `project` reduces
            and returns them with its own result, in one all-reduce and one device-to-host read.
    """

    def __init__(
        self,
        flat: FlatParameters,
        communicator: Communicator,
        capacity: int,
        sharded: bool,
        scalar_count: int,
    ) -> None:
        self._flat, self._communicator = flat, communicator
        self.sharded = sharded
        # Under FSDP2 the solver's vectors are shards already. Otherwise they must be sliced.
        self._slices_vectors = sharded and not communicator.has_sharded_parameters
        row_length = get_row_length(flat, communicator, sharded)
        start = communicator.rank * row_length if self._slices_vectors else 0
        self._columns = slice(start, start + row_length)
        self.data = torch.empty(capacity, row_length, dtype=flat.dtype, device=flat.device)
        self._sums = flat.new_zeros(scalar_count + capacity)
        self.scalars = self._sums[:scalar_count].unbind()
        # Views for the active rows, which `resize` keeps up to date.
        self._active = self.data[:0]
        self._active_transposed = self._active.T
        self._reduce_buffer = self._sums[:scalar_count]
        self._products = self._sums[:0]
        self._blocks: Tensor | None = None  # of shape (blocks, rows, columns per block)

    def __len__(self) -> int:
        return len(self._active)

    def resize(self, row_count: int) -> None:
        """Make the first `row_count` rows the active ones."""
        self._active = self.data[:row_count]
        self._active_transposed = self._active.T
        self._reduce_buffer = self._sums[: len(self.scalars) + row_count]
        self._products = self._reduce_buffer[len(self.scalars) :]
        self._blocks = None
        if self.data.is_cpu and self._active.numel() >= _MIN_BLOCKED_NUMEL:
            thread_count = torch.get_num_threads()
            block_count = _MAX_BLOCK_COUNT if _MAX_BLOCK_COUNT % thread_count else thread_count
            self._blocks = self._active.view(row_count, block_count, -1).transpose(0, 1)

    def view_alternate_rows(self, start: int) -> "VectorStore":
        """Return a view of the active rows `start`, `start + 2`, and so on."""
        view = copy(self)
        view.data = self._active[start::2]
        view.resize(len(view.data))
        return view

    def get_local_shard(self, vector: Tensor) -> Tensor:
        """Return a view of this rank's columns of one of the solver's flat vectors."""
        return vector[self._columns] if self._slices_vectors else vector

    def get_global_indices(self) -> Tensor:
        """Return the index in a full vector of each of this rank's columns, without the padding."""
        if isinstance(self._flat, ShardedParameters):
            return self._flat.global_indices[self._columns]
        return torch.arange(self._flat.numel, device=self.data.device)[self._columns]

    def project(self, shard: Tensor) -> tuple[list[float], Array]:
        """Return the reduced `scalars`, and each active row's inner product with a vector.

        Args:
            shard: The vector's local shard.
        """
        # Every product here has `out=`, which also exempts it from autocast.
        if self._blocks is None:
            torch.mv(self._active, shard, out=self._products)
        else:
            block_count = len(self._blocks)
            partial_products = shard.new_empty(block_count, 1, len(self))
            torch.bmm(shard.view(block_count, 1, -1), self._blocks.mT, out=partial_products)
            torch.sum(partial_products, dim=(0, 1), out=self._products)
        if self.sharded:
            self._communicator.all_reduce(self._reduce_buffer)
        sums = self._reduce_buffer.numpy(force=True).astype(np.float64)
        scalar_count = len(self.scalars)
        return list(map(float, sums[:scalar_count])), sums[scalar_count:]

    def combine(self, coefficients: Array, shard: Tensor, scale: float, out: Tensor) -> None:
        """Compute `combine_local` on all ranks, and write the result to the flat vector `out`."""
        local_out = self.get_local_shard(out)
        self.combine_local(coefficients, shard, scale, local_out)
        if self._slices_vectors:
            self._communicator.all_gather_into(out, local_out)

    def combine_local(self, coefficients: Array, shard: Tensor, scale: float, out: Tensor) -> None:
        """Write `scale * shard + coefficients @ active_rows` to the local shard `out`."""
        weights = torch.from_numpy(coefficients).to(out, non_blocking=out.is_cuda)
        if self._blocks is None:
            torch.addmv(shard, self._active_transposed, weights, beta=scale, out=out)
        else:
            shape = (len(self._blocks), 1, -1)
            weights = weights.expand(shape)
            torch.baddbmm(shard.view(shape), weights, self._blocks, beta=scale, out=out.view(shape))

    def transform(self, matrix: Tensor) -> None:
        """Replace the active rows by `matrix @ active_rows`, without a second copy of them.

        Args:
            matrix: A float64 tensor of shape (new_row_count, len(self)).
        """
        matrix = matrix.to(self.data.device)
        for block in self._active.split(_TRANSFORM_BLOCK_COLUMNS, dim=1):
            block[: len(matrix)] = matrix @ block.double()
        self.resize(len(matrix))

    def gather_full(self, shards: Tensor) -> Tensor:
        """Convert local shards of shape (..., row_length) to full vectors of shape (..., numel)."""
        if self._slices_vectors:
            world_size = self._communicator.world_size
            gathered = shards.new_empty(world_size * len(shards), *shards.shape[1:])
            self._communicator.all_gather_into(gathered, shards)
            shards = torch.cat(gathered.chunk(world_size), dim=-1)
        return self._flat.gather_full(shards)

    def select_local(self, vectors: Tensor) -> Tensor:
        """Convert full vectors of shape (..., numel) to local shards of shape (..., row_length)."""
        shards = self._flat.select_local(vectors)[..., self._columns]
        return torch.nn.functional.pad(shards, (0, self.data.shape[1] - shards.shape[-1]))

    def export_rows(self) -> Tensor:
        """Return a CPU copy of the active rows, of shape (len(self), numel).

        If the store is sharded, this is a collective and ranks other than 0 receive no rows.
        See `export_history_views` for a way to avoid the copy.
        """
        if not self.sharded:
            if _EXPORTS_VIEWS.get() and self.data.is_cpu and len(self):
                # `torch.save` writes a view's whole storage. This one has only the active rows.
                return self.gather_full(torch.from_numpy(self._active.numpy()))
            return self.gather_full(self._active).to("cpu", copy=True)
        numel = self._flat.numel
        row_count = len(self) if self._communicator.rank == 0 else 0
        rows = torch.empty(row_count, numel, dtype=self.data.dtype, device="cpu")
        chunk_size = max(1, _MAX_GATHER_NUMEL // numel)
        for start in range(0, len(self), chunk_size):
            chunk = self.gather_full(self._active[start : start + chunk_size])
            if row_count:
                rows[start : start + chunk_size] = chunk
        return rows

    def import_rows(self, rows: Tensor) -> None:
        """Load the result of `export_rows`, from any number of ranks."""
        self.resize(len(rows))
        for row, saved in zip(self._active, rows, strict=True):
            row.copy_(self.select_local(saved))
