"""The block of rows from which model inputs are computed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_qn.data.labels import Labels

CELLS_PER_CHUNK = 2**21


class Chunk(NamedTuple):
    """A block of rows from a data file.

    Attributes:
        matrix: Feature values, as a float64 array or a CSR array of shape (rows, features). For a
            LIBSVM file, column j corresponds to index j.
        labels: Labels of the rows, or None if they were not read.
        is_libsvm: Whether the file is in LIBSVM format.
        identifiers: Text of the identifier column for each row, or None if it was not read.
        array_name: Name of the matrix in an .npz file.
        is_transformed: Whether `matrix` already holds the model's inputs.
    """

    matrix: Any
    labels: Labels | None
    is_libsvm: bool = False
    identifiers: Sequence[str] | None = None
    array_name: str | None = None
    is_transformed: bool = False
