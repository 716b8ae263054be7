"""Transformation of a file's columns into model inputs."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from lightning_qn.data.chunks import Chunk
from lightning_qn.data.encoding import TableEncoding


class Features(NamedTuple):
    """The input transformation, which is fitted to the training file and saved with the model.

    Input i is `(value - mean[i]) / scale[i]`, or the raw value if `scale` is None.

    Attributes:
        columns: Each input's index in a LIBSVM file or in a dense matrix, in ascending order.
        is_sparse: Whether the training file was in LIBSVM format.
        names: Name of each input, or None if the training file had no column names.
        mean: Offsets of shape (features,), or None without standardization.
        scale: Divisors of shape (features,), or None without standardization.
        encoding: The encoding of a table's columns, or None if all features must be numbers.
        array_name: Name of the matrix, if the training file was in .npz format.
    """

    columns: NDArray[np.int32]
    is_sparse: bool
    names: list[str] | None = None
    mean: NDArray[np.float64] | None = None
    scale: NDArray[np.float64] | None = None
    encoding: TableEncoding | None = None
    array_name: str | None = None

    def check_format(self, *, is_libsvm: bool) -> None:
        """Raise ValueError if only one of a file and the training file is in LIBSVM format."""
        if is_libsvm != self.is_sparse:
            training_format = "LIBSVM" if self.is_sparse else "not LIBSVM"
            raise ValueError(
                f"the training file was {training_format}, and this file must match it, because "
                "LIBSVM indices cannot be mapped to table columns."
            )

    def check_count(self, feature_count: int) -> None:
        """Raise ValueError if `feature_count` differs from the training file's."""
        if feature_count != len(self.columns):
            raise ValueError(
                f"the file must have the {len(self.columns):,} features of the training file, "
                f"got {feature_count:,}."
            )

    def transform_chunk(self, chunk: Chunk) -> Any:
        """Return the model inputs for `chunk`. Its matrix may be modified in place.

        Returns:
            A dense or CSR array of shape (rows, features).

        Raises:
            ValueError: If the format or the feature count differs from the training file's.
        """
        matrix = chunk.matrix
        if chunk.is_transformed:
            return matrix
        self.check_format(is_libsvm=chunk.is_libsvm)
        if self.is_sparse:
            matrix = select_sparse_columns(matrix, self.columns)
            if self.scale is not None:
                matrix.data /= self.scale[matrix.indices]
            return matrix
        self.check_count(matrix.shape[1])
        if self.scale is not None:
            matrix -= self.mean
            matrix /= self.scale
        return matrix

    def fit_standardization(self, chunks: Iterable[Chunk]) -> "Features":
        """Return a copy with `mean` and `scale` computed from `chunks`.

        Sparse inputs are scaled but not centered, so that they stay sparse. The optimum is the
        same, because the intercept is not penalized.
        """
        from sklearn.preprocessing import StandardScaler

        scaler = StandardScaler(with_mean=False)
        for chunk in chunks:
            scaler.partial_fit(self.transform_chunk(chunk))
        mean = np.zeros_like(scaler.scale_) if self.is_sparse else scaler.mean_
        return self._replace(mean=mean, scale=scaler.scale_)


def select_sparse_columns(matrix: csr_array, columns: NDArray[np.int32]) -> csr_array:
    """Return `matrix[:, columns]`, in time and memory independent of the largest column index.

    Args:
        matrix: A CSR array of any width.
        columns: Distinct column indices in ascending order.
    """
    if columns[-1] < matrix.nnz:  # a lookup table is then small, and faster than a binary search
        lookup_table = np.zeros(columns[-1] + 1, np.int32)
        lookup_table[columns] = np.arange(len(columns))
        new_indices = lookup_table.take(matrix.indices, mode="clip")
    else:
        new_indices = columns.searchsorted(matrix.indices).clip(max=len(columns) - 1)
        new_indices = new_indices.astype(np.int32)
    # Entries of unselected columns were mapped to arbitrary indices. Zero and then remove them.
    values = np.where(columns[new_indices] == matrix.indices, matrix.data, 0)
    selected = csr_array(
        (values, new_indices, matrix.indptr.copy()), shape=(matrix.shape[0], len(columns))
    )
    selected.eliminate_zeros()
    return selected
