"""A loader that indexes batches from in-memory data, avoiding DataLoader's per-row collation."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer

from lightning_qn import validation


def check_batch_size(batch_size: object) -> int | None:
    """Return `batch_size` as a positive int or None, or raise ValueError."""
    if batch_size is None:
        return None
    return validation.check_positive_integer("batch_size", batch_size)


class RowShard(NamedTuple):
    """The rows `rank::world_size` of a dataset.

    Attributes:
        tensors: Tensors or `SparseRows` of equal length, such as the inputs and the labels.
        global_row_count: Number of rows on all ranks together.
        world_size: Number of shards. 1 means that `tensors` contain the entire dataset.
    """

    tensors: tuple[Any, ...]
    global_row_count: int
    world_size: int = 1

    def get_local_shard(self, trainer: Trainer) -> "RowShard":
        """Return this rank's rows of an entire dataset, or `self` if it is already sharded."""
        if self.world_size == trainer.world_size:
            return self
        indices = torch.arange(self.global_row_count)[trainer.global_rank :: trainer.world_size]
        tensors = tuple(tensor[indices] for tensor in self.tensors)
        return RowShard(tensors, self.global_row_count, trainer.world_size)


class ShardLoader:
    """An iterable over batches of this rank's rows.

    All ranks yield the same number of batches, and no row is repeated as padding.

    Args:
        shard: This rank's rows, or the entire dataset.
        trainer: The source of the rank, the world size and the current epoch.
        batch_size: Maximum rows per batch, or None for a single batch. It is exceeded only where
            another rank would otherwise have an empty batch.
        shuffle: Whether to shuffle the rows in each epoch, if there are several batches.
    """

    def __init__(
        self, shard: RowShard, trainer: Trainer, *, batch_size: int | None, shuffle: bool
    ) -> None:
        self._tensors = shard.get_local_shard(trainer).tensors
        self._trainer = trainer
        self._batch_count = _count_batches(shard.global_row_count, trainer.world_size, batch_size)
        self._seed = torch.initial_seed() if shuffle else None

    def __len__(self) -> int:
        return self._batch_count

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        if self._batch_count == 1:
            yield self._tensors
            return
        row_count = len(self._tensors[0])
        if self._seed is None:
            indices = torch.arange(row_count)
        else:
            generator = torch.Generator().manual_seed(self._seed + self._trainer.current_epoch)
            indices = torch.randperm(row_count, generator=generator)
        for batch_indices in indices.tensor_split(self._batch_count):
            yield tuple(tensor[batch_indices] for tensor in self._tensors)


def _count_batches(global_row_count: int, world_size: int, batch_size: int | None) -> int:
    if batch_size is None:
        return 1
    global_batch_size = world_size * batch_size
    batch_count = (global_row_count + global_batch_size - 1) // global_batch_size
    smallest_shard_size = global_row_count // world_size
    return max(1, min(batch_count, smallest_shard_size))
