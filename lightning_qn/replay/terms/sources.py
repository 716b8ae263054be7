"""The loaders that the tensors of a batch come from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_qn.replay.batches import FlatBatch, flatten_batch


class BatchSource(NamedTuple):
    """One loader's part of a batch.

    Attributes:
        data: That part, or None if the loader has run out.
        batch_size: The loader's number of rows per batch, if it is known.
        is_repeat: Whether the window already has these rows, since the loader is cycled or padded.
    """

    data: Any
    batch_size: int | None = None
    is_repeat: bool = False


class IndexedSource(NamedTuple):
    """A `BatchSource` that refers to its tensors by their indices in `FlatBatch.tensors`."""

    tensor_indices: Sequence[int]
    batch_size: int | None = None
    is_repeat: bool = False


def index_sources(batch: FlatBatch, sources: Sequence[BatchSource]) -> tuple[IndexedSource, ...]:
    """Locate `sources` in `batch`. Without any, the batch is taken to come from one loader."""
    if len(sources) <= 1:
        batch_size = sources[0].batch_size if sources else None
        return (IndexedSource(range(len(batch.tensors)), batch_size),)
    index_by_id = {id(tensor): index for index, tensor in enumerate(batch.tensors)}
    return tuple(
        IndexedSource(
            [index_by_id[id(tensor)] for tensor in flatten_batch(source.data).tensors],
            source.batch_size,
            source.is_repeat,
        )
        for source in sources
    )
