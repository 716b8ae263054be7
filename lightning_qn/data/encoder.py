"""Construction of the model's input matrix from the parsed columns of a table."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.sparse import csr_array

from lightning_qn.data.chunks import Chunk
from lightning_qn.data.encoding import (
    Rows,
    TableEncoding,
    compute_calendar_parts,
    find_category_indices,
)
from lightning_qn.data.features import Features
from lightning_qn.data.parsing import ParsedColumn

# The matrix is sparse if it has more entries than this, and at most this fraction is stored.
MAX_DENSE_ENTRIES = 2**22
MAX_SPARSE_DENSITY = 0.3
_ENTRIES_PER_BLOCK = 2**17  # a block of the matrix stays in the cache while its columns are written
_MIN_ROWS_PER_BLOCK = 1024


class TableEncoder:
    """A builder of the standardized input matrix for any rows of a table.

    Args:
        features: The model's input transformation.
        encoding: The encoding of the columns, which `features` lacks for an .npz file.
        columns: The parsed column for each of `encoding.columns`.

    Raises:
        ValueError: If the columns do not yield the number of inputs that `features` has.
    """

    def __init__(
        self, features: Features, encoding: TableEncoding, columns: Sequence[ParsedColumn]
    ) -> None:
        self._input_count = len(encoding.input_names)
        features.check_count(self._input_count)
        self._features = features
        self._columns = list(zip(encoding.columns, columns, strict=True))
        self._category_indices = {
            column.name: find_category_indices(
                column_encoding, column, match_case=encoding.match_case
            )
            for column_encoding, column in self._columns
            if column.column_type == "category"
        }
        self._row_count = len(columns[0].values)
        self._numeric_count = sum(len(column.fill_values) for column in encoding.columns)
        self._stored_count = self._numeric_count + len(list(self._iter_indicators(slice(1))))
        # It depends on the whole table, so that all ranks agree.
        self._is_sparse = (
            self._row_count * self._input_count > MAX_DENSE_ENTRIES
            and self._stored_count <= MAX_SPARSE_DENSITY * self._input_count
        )

    @property
    def entries_per_row(self) -> int:
        """The largest number of entries that the matrix stores for one row."""
        return self._stored_count if self._is_sparse else self._input_count

    def encode_rows(self, rows: Rows) -> Chunk:
        """Return a chunk with a dense or CSR matrix of shape (rows, inputs)."""
        row_indices = range(self._row_count)[rows] if isinstance(rows, slice) else rows
        values = np.zeros((len(row_indices), self.entries_per_row))
        index_type = np.int32 if values.size < 2**31 else np.int64
        input_indices = np.empty(values.shape, index_type) if self._is_sparse else None
        block_size = max(_MIN_ROWS_PER_BLOCK, _ENTRIES_PER_BLOCK // self.entries_per_row)

        def write_block(start: int) -> None:
            block = slice(start, start + block_size)
            source = row_indices[block]
            if isinstance(source, range):  # a slice avoids a copy
                block_rows: Rows = slice(source.start, source.stop, source.step)
            else:
                block_rows = source
            self._write_numeric_inputs(values[block], block_rows)
            if input_indices is None:
                self._write_dense_indicators(values[block], block_rows)
            else:
                self._write_sparse_indicators(values[block], input_indices[block], block_rows)

        with ThreadPoolExecutor(pa.cpu_count()) as executor:
            list(executor.map(write_block, range(0, len(values), block_size)))
        if input_indices is None:
            return Chunk(values, labels=None, is_transformed=True)
        row_offsets = np.arange(len(values) + 1, dtype=index_type) * self.entries_per_row
        matrix = csr_array(
            (values.ravel(), input_indices.ravel(), row_offsets),
            shape=(len(values), self._input_count),
        )
        matrix.eliminate_zeros()
        return Chunk(matrix, labels=None, is_transformed=True)

    def _write_numeric_inputs(self, values: NDArray[np.float64], rows: Rows) -> None:
        mean, scale = self._features.mean, self._features.scale
        start = 0
        for encoding, column in self._columns:
            if not encoding.fill_values:
                continue
            inputs = slice(start, start + len(encoding.fill_values))
            start = inputs.stop
            block = column.values[rows]
            is_missing = np.isnan(block)
            if is_missing.any():
                block = np.where(is_missing, encoding.fill_values, block)
            if mean is not None and scale is not None:
                is_identity = not mean[inputs].any() and (scale[inputs] == 1).all()
                if not is_identity:
                    block = (block - mean[inputs]) / scale[inputs]
            values[:, inputs] = block

    def _write_dense_indicators(self, values: NDArray[np.float64], rows: Rows) -> None:
        start = self._numeric_count
        for indices, count in self._iter_indicators(rows):
            row_indices = np.flatnonzero(indices >= 0)
            values[row_indices, start + indices[row_indices]] = 1
            start += count

    def _write_sparse_indicators(
        self, values: NDArray[np.float64], input_indices: NDArray[Any], rows: Rows
    ) -> None:
        """Write one entry for each group of indicators, which is 0 if none of them is set."""
        input_indices[:, : self._numeric_count] = np.arange(self._numeric_count)
        start = self._numeric_count
        for entry, (indices, count) in enumerate(self._iter_indicators(rows), self._numeric_count):
            values[:, entry] = indices >= 0
            input_indices[:, entry] = start + np.maximum(indices, 0)
            start += count

    def _iter_indicators(self, rows: Rows) -> Iterator[tuple[NDArray[np.int32], int]]:
        """Yield, for each group of exclusive indicators, each row's index or -1, and its size."""
        for encoding, column in self._columns:
            if encoding.column_type == "category":
                indices = self._category_indices[column.name].take(column.values[rows])
                yield indices, len(encoding.categories)
            if not encoding.calendar and not encoding.has_missing:
                continue
            values = column.values[rows]
            is_missing = np.isnan(values).any(axis=1)
            if encoding.calendar:
                days = np.where(is_missing, encoding.fill_values[0], values[:, 0])
                for part, row_values in compute_calendar_parts(days, encoding.calendar).items():
                    part_values = encoding.calendar[part]
                    index_by_value = np.full(24, -1, np.int32)
                    index_by_value[part_values] = np.arange(len(part_values))
                    indices = index_by_value.take(row_values)
                    indices[is_missing] = -1
                    yield indices, len(part_values)
            if encoding.has_missing:
                yield is_missing.astype(np.int32) - 1, 1
