"""Reading one rank's rows of a file, without loading the other ranks' rows at once."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse, vstack

from lightning_qn.data.chunks import Chunk
from lightning_qn.data.features import Features
from lightning_qn.data.labels import Labels, concatenate_labels
from lightning_qn.data.options import ReadOptions
from lightning_qn.data.reader import read_chunks


class FileShard(NamedTuple):
    """One rank's rows of a file, with the metadata that must be equal on all ranks.

    Attributes:
        chunk: The feature values of this rank's rows, without labels.
        labels: The labels of all rows in the file.
        features: The columns that occur anywhere in the file.
    """

    chunk: Chunk
    labels: Labels
    features: Features


def read_shard(path: Path, options: ReadOptions, rank: int, world_size: int) -> FileShard:
    """Read a labeled LIBSVM or .npz file, and keep the feature values of rows `rank::world_size`.

    Raises:
        ValueError: If `read_chunks` fails.
    """
    blocks: list[Any] = []
    chunk_labels = []
    column_indices = [np.zeros(0, np.int32)]  # the first array is deduplicated, the rest are not
    array_name = None
    row_count = 0
    for chunk in read_chunks(path, options):
        assert chunk.labels is not None
        matrix = chunk.matrix
        if world_size == 1:
            blocks.append(matrix)
        else:
            first_row = (rank - row_count) % world_size
            blocks.append(matrix[first_row::world_size].copy())
        chunk_labels.append(chunk.labels)
        array_name = chunk.array_name
        row_count += matrix.shape[0]
        if issparse(matrix):
            column_indices.append(matrix.indices)
            # Deduplicating only when the size has doubled amortizes the cost of sorting.
            if sum(map(len, column_indices)) > 2 * len(column_indices[0]):
                column_indices = [_merge_unique(column_indices)]

    is_sparse = issparse(blocks[0])
    if is_sparse:
        columns = _merge_unique(column_indices)
        local_matrix = vstack(blocks, format="csr")
    else:
        columns = np.arange(blocks[0].shape[1], dtype=np.int32)
        local_matrix = _pop_and_concatenate(blocks)
    return FileShard(
        chunk=Chunk(local_matrix, labels=None, is_libsvm=is_sparse),
        labels=concatenate_labels(chunk_labels),
        features=Features(columns, is_sparse, array_name=array_name),
    )


def _pop_and_concatenate(blocks: list[NDArray[np.float64]]) -> NDArray[np.float64]:
    """Concatenate `blocks`, removing each one after it is copied to limit the peak memory."""
    end = sum(map(len, blocks))
    matrix = np.empty((end, blocks[0].shape[1]))
    while blocks:
        block = blocks.pop()
        start = end - len(block)
        matrix[start:end] = block
        end = start
    return matrix


def _merge_unique(arrays: list[NDArray[np.int32]]) -> NDArray[np.int32]:
    """Return the distinct values of non-negative `arrays`, in ascending order."""
    values = np.sort(np.concatenate(arrays))  # many times faster than the hashing in np.unique
    return values[np.diff(values, prepend=-1) > 0]
