"""The raw cells of a file with named columns, as the table readers return them."""

import re
from collections.abc import Collection
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

# The names that pandas and R give to a saved row index.
_INDEX_NAME_PATTERN = re.compile(r"|Unnamed: 0(\.\d+)*|__index_level_\d+__|\.\.\.1", re.IGNORECASE)


class DistinctTexts(NamedTuple):
    """The cells of a column as text, so that each distinct cell is parsed only once.

    Attributes:
        texts: The distinct cells, without surrounding whitespace. A null cell is "".
        codes: Each row's index into `texts`.
    """

    texts: pa.Array
    codes: NDArray[Any]

    def find_tokens(self, tokens: Collection[str]) -> NDArray[np.bool_]:
        """Return a mask of the `texts` whose lowercase form is in `tokens`."""
        value_set = pa.array(list(tokens), self.texts.type)
        return np.array(pc.is_in(pc.utf8_lower(self.texts), value_set=value_set))


class Column:
    """A column of a table.

    Args:
        name: The normalized name, which may be empty.
        cells: The cells, as text or in the type that the file gives them.
        is_index: Whether the file's metadata marks the column as a row index.
    """

    def __init__(self, name: str, cells: pa.Array, *, is_index: bool = False) -> None:
        self.name = name
        self.cells = cells
        self.is_index = is_index or bool(_INDEX_NAME_PATTERN.fullmatch(name))

    @property
    def has_numeric_type(self) -> bool:
        """Whether the cells are stored as numbers."""
        checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
        return any(check(self.cells.type) for check in checks)

    @property
    def has_date_type(self) -> bool:
        """Whether the cells are stored as dates or timestamps."""
        return bool(pa.types.is_timestamp(self.cells.type) or pa.types.is_date(self.cells.type))

    @property
    def has_list_type(self) -> bool:
        """Whether the cells are stored as lists."""
        checks = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
        return any(check(self.cells.type) for check in checks)

    @cached_property
    def distinct(self) -> DistinctTexts:
        """The cells as text."""
        encoded = self.convert_to_text().dictionary_encode()
        return DistinctTexts(
            pc.utf8_trim_whitespace(encoded.dictionary), np.asarray(encoded.indices)
        )

    def convert_to_text(self) -> pa.Array:
        """Return each cell as text, or raise ValueError if the column's type has no text form."""
        cells = self.cells
        try:
            if pa.types.is_floating(cells.type):  # avoid an exponent in a long integer
                cells = cells.cast(pa.float64())
                is_integer = pc.and_(pc.equal(pc.floor(cells), cells), pc.less(pc.abs(cells), 1e18))
                integers = pc.if_else(is_integer, cells, 0).cast(pa.int64(), safe=False)
                cells = pc.if_else(is_integer, integers.cast(pa.string()), cells.cast(pa.string()))
            elif pa.types.is_boolean(cells.type):
                cells = pc.if_else(cells, "True", "False")
            cells = cells.cast(pa.large_string())
            return cells.fill_null("") if cells.null_count else cells
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise ValueError(
                f"column {self.name!r} must contain one number, date or text per row, got type "
                f"{cells.type}. Exclude it with data.ignore=[{self.name}]."
            ) from None


class Table(NamedTuple):
    """The rows below the header of a file.

    Attributes:
        columns: The columns, in file order.
        row_numbers: One-based number of each row, as a spreadsheet shows it.
        decimal_mark: The decimal mark, if the reader has already determined it.
        default_decimal_mark: The decimal mark to assume if no cell determines it.
    """

    columns: list[Column]
    row_numbers: NDArray[np.int64]
    decimal_mark: str | None = None
    default_decimal_mark: str = "."

    @property
    def names(self) -> list[str]:
        """The name of each column."""
        return [column.name for column in self.columns]


def find_blank_cells(cells: pa.Array) -> NDArray[np.bool_]:
    """Return a mask of the null and whitespace-only cells."""
    if pa.types.is_large_string(cells.type):
        return np.array(pc.equal(pc.utf8_trim_whitespace(cells), "").fill_null(True))
    return np.array(cells.is_null())


def find_empty_rows(cell_arrays: list[pa.Array]) -> NDArray[np.intp]:
    """Return the indices of the rows that are blank in every array."""
    first_cells, *other_arrays = sorted(cell_arrays, key=lambda cells: cells.type != pa.float64())
    indices = np.flatnonzero(find_blank_cells(first_cells))
    for cells in other_arrays:
        if len(indices):
            indices = indices[find_blank_cells(cells.take(indices))]
    return indices


def build_table(
    names: list[str],
    cell_arrays: list[pa.Array],
    row_numbers: NDArray[np.int64],
    header_row_number: int,
    hint: str = "",
) -> Table:
    """Build a table from the cells below a header, without empty rows and unnamed columns.

    Raises:
        ValueError: If an unnamed column has a value, except for the first, which is a row index.
            `hint` is appended to the message.
    """
    empty_rows = find_empty_rows(cell_arrays)
    if len(empty_rows):
        kept_rows = np.delete(np.arange(len(row_numbers)), empty_rows)
        row_numbers = row_numbers[kept_rows]
        for index, cells in enumerate(cell_arrays):
            cell_arrays[index] = cells.take(kept_rows)
    columns: list[Column] = []
    for index, cells in enumerate(cell_arrays):
        name = names[index] if index < len(names) else ""
        if not name:
            is_blank = find_blank_cells(cells)
            if is_blank.all():
                continue
            if columns:
                raise ValueError(
                    f"row {row_numbers[is_blank.argmin()]} has a value in column {index + 1}, "
                    f"which has no name in the header in row {header_row_number}.{hint}"
                )
        columns.append(Column(name, cells))
    return Table(columns, row_numbers)
