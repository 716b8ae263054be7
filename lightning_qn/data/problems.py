"""Collection of a file's invalid cells, so that one error reports all of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

MAX_CELLS_PER_PROBLEM = 20


def describe_cells(
    is_invalid: NDArray[np.bool_],
    row_numbers: NDArray[np.int64],
    column_name: str | None,
    describe_cell: Callable[[int], str],
    hint: str = "",
) -> str:
    """Return a line for each invalid cell of a column, up to `MAX_CELLS_PER_PROBLEM`.

    Args:
        is_invalid: Mask of shape (rows,), with at least one true element.
        row_numbers: One-based number of each row.
        column_name: Name of the column, or None if it has none.
        describe_cell: A function from a row's index to a sentence about its cell.
        hint: How to correct the cells. It is appended to the last line.
    """
    indices = np.flatnonzero(is_invalid)
    column = "" if column_name is None else f", column {column_name!r}"
    lines = [
        f"row {row_numbers[index]}{column}: {describe_cell(index)}"
        for index in indices[:MAX_CELLS_PER_PROBLEM].tolist()
    ]
    if len(indices) > len(lines):
        lines[-1] += f" The column has {len(indices) - len(lines):,} more such cells."
    if hint:
        lines[-1] += f" {hint}"
    return "\n".join(lines)


class ProblemReport:
    """The messages of the ValueErrors that were raised while a file was checked."""

    def __init__(self) -> None:
        self._messages: list[str] = []

    @contextmanager
    def collect_error(self) -> Iterator[None]:
        """Record a ValueError from the block, and continue after the block."""
        try:
            yield
        except ValueError as error:
            self._messages.append(str(error))

    def raise_errors(self) -> None:
        """Raise one ValueError with all recorded messages, if there are any."""
        if self._messages:
            raise ValueError("\n".join(self._messages))
