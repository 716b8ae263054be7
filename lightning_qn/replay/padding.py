"""Removal of the duplicate rows with which `DistributedSampler` gives all ranks equal lengths.

Rows are removed by index, before collation, so the batch's structure does not matter. Each rank
keeps its number of batches, since Lightning and `sync_dist` run collectives for every batch.
"""

from collections.abc import Iterator
from copy import copy
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler


class UnpaddedBatchSampler:
    """A batch sampler that omits the one duplicate row of a padded rank.

    Attributes:
        sampler: The underlying sampler, on which Lightning calls `set_epoch`.
        padding_batch_index: The index of this epoch's batch that holds only the duplicate, or
            None. Such a batch occurs only if the previous batch is absent or has one row.
    """

    def __init__(self, batch_sampler: Any, sampler: DistributedSampler[Any]) -> None:
        self._batch_sampler = batch_sampler
        self.sampler = sampler
        self.padding_batch_index: int | None = None

    def __len__(self) -> int:
        return len(self._batch_sampler)

    def __iter__(self) -> Iterator[list[int]]:
        batches = [list(batch) for batch in self._batch_sampler]
        self.padding_batch_index = None
        if sum(map(len, batches)) == len(self.sampler):  # otherwise drop_last has removed it
            keeps_order = type(self._batch_sampler) is BatchSampler
            duplicate = batches[-1][-1] if keeps_order else list(self.sampler)[-1]
            self._remove_duplicate(batches, duplicate)
        yield from batches

    def _remove_duplicate(self, batches: list[list[int]], duplicate: int) -> None:
        index = next(i for i in reversed(range(len(batches))) if duplicate in batches[i])
        batch, previous_batch = batches[index], batches[index - 1]
        batch.remove(duplicate)
        # Take the previous batch's last row, since BatchNorm rejects a batch of under two rows.
        if len(batch) < 2 and len(previous_batch) > len(batch) + 1:
            batch.insert(0, previous_batch.pop())
        if not batch:
            batch.append(duplicate)
            self.padding_batch_index = index


def remove_padding(loader: Any) -> Any:
    """Return a copy of `loader` without this rank's duplicate row, or `loader` if it has none."""
    batch_sampler = loader.batch_sampler if isinstance(loader, DataLoader) else None
    sampler: Any = getattr(batch_sampler, "sampler", None)
    if not _pads_this_rank(sampler):
        return loader
    unpadded = copy(loader)
    # DataLoader rejects the assignment of a sampler, and a subclass may not be reconstructible.
    vars(unpadded).update(
        batch_sampler=UnpaddedBatchSampler(batch_sampler, sampler), _iterator=None
    )
    return unpadded


def is_padding_batch(loader: Any, batch_index: int) -> bool:
    """Return whether the batch at `batch_index` in this epoch holds nothing but a duplicate."""
    if not isinstance(loader, DataLoader):
        return False
    if isinstance(loader.batch_sampler, UnpaddedBatchSampler):
        return batch_index == loader.batch_sampler.padding_batch_index
    # With batch_size=None, each item of the dataset is a whole batch.
    pads_whole_batch = loader.batch_sampler is None and _pads_this_rank(loader.sampler)
    return pads_whole_batch and batch_index == len(loader) - 1


def _pads_this_rank(sampler: Any) -> bool:
    if not isinstance(sampler, DistributedSampler):
        return False
    row_count = len(sampler.dataset)  # type: ignore[arg-type]
    has_padded_length = len(sampler) == -(-row_count // sampler.num_replicas)
    local_row_count = len(range(sampler.rank, row_count, sampler.num_replicas))
    return has_padded_length and len(sampler) > local_row_count
