"""Detection of the header among the first rows of a text file or worksheet."""

from statistics import mode
from typing import NamedTuple

import pyarrow as pa

from lightning_qn.data.dates import find_dates
from lightning_qn.data.numerals import is_number
from lightning_qn.data.options import DEFAULT_TARGET_NAMES, ReadOptions
from lightning_qn.data.text import normalize_text

MAX_SAMPLE_ROWS = 60
_MAX_SAMPLE_COLUMNS = 40


class Record(NamedTuple):
    """A non-empty row.

    Attributes:
        row_number: One-based number of the row, as a spreadsheet shows it.
        cells: The normalized cells, without trailing empty ones.
    """

    row_number: int
    cells: list[str]


def make_record(row_number: int, cells: list[str]) -> Record:
    """Return a record of the normalized `cells`. It has none if the row is empty."""
    cells = [normalize_text(cell) for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return Record(row_number, cells)


def find_header(records: list[Record], options: ReadOptions) -> Record:
    """Return the header, which may be below a title.

    Raises:
        ValueError: If there are no records, or the first row of the table holds data.
    """
    if not records:
        raise ValueError("it is empty.")
    header = find_named_header(records, options)
    if header is not None:
        return header
    width = _get_common_width(records)
    # A header may lack the name of the first column, which then holds row names.
    candidates = [next(record for record in records if len(record.cells) >= width)]
    previous_index = records.index(candidates[0]) - 1
    if previous_index >= 0 and len(records[previous_index].cells) == width - 1:
        candidates.append(records[previous_index])
    for record in candidates:
        if _resembles_header(record, records, has_expected_name=False):
            return record
    raise ValueError(
        f"row {candidates[0].row_number} holds data, and no header above it names all {width} "
        "columns. Add a first row with the column names."
    )


def find_named_header(records: list[Record], options: ReadOptions) -> Record | None:
    """Return the first header with an expected column name, preferring rows of full width."""
    target_names = [options.target] if options.target else DEFAULT_TARGET_NAMES
    expected_names = {
        normalize_text(name).casefold() for name in options.feature_names or target_names
    }
    width = _get_common_width(records)
    full_width_records = [record for record in records if len(record.cells) >= width]
    multi_cell_records = [record for record in records if len(record.cells) > 1]
    for record in full_width_records + multi_cell_records:
        matches = expected_names.intersection(cell.casefold() for cell in record.cells)
        if not matches:
            continue
        if options.feature_names and len(matches) == len(expected_names) > 1:
            return record
        has_text_match = not all(is_number(name) for name in matches)
        if _resembles_header(record, records, has_expected_name=has_text_match):
            return record
    return None


def _get_common_width(records: list[Record]) -> int:
    return mode(len(record.cells) for record in reversed(records))


def _resembles_header(record: Record, records: list[Record], *, has_expected_name: bool) -> bool:
    """Return whether `record` differs from the other rows as names differ from values.

    An expected name alone is no proof, because a label can be "y".
    """
    rows = [other.cells for other in records if other.row_number > record.row_number]
    if not rows:
        return all(len(other.cells) < len(record.cells) for other in records[:-1])
    numbers = [cell for cell in record.cells if is_number(cell)]
    if len(numbers) > 1 and numbers == [str(index) for index in range(len(numbers))]:
        is_default_header = all(row[: len(record.cells)] != record.cells for row in rows)
        if is_default_header and len(numbers) == len(list(filter(None, record.cells))):
            return True  # the names that pandas gives by default
    indices = [index for index, cell in enumerate(record.cells) if cell]
    is_value = _find_values(record.cells)
    text_indices = [index for index in indices if not is_value[index]]
    missing_tokens = ReadOptions().get_missing_tokens(is_text=False)
    unique_count = 0
    for index in text_indices[:_MAX_SAMPLE_COLUMNS]:
        name = record.cells[index].casefold()
        cells = [row[index] for row in rows if index < len(row) and row[index]]
        if name not in missing_tokens and 2 * sum(_find_values(cells)) > len(cells):
            return True  # text above numbers or dates
        if name not in missing_tokens and all(cell.casefold() != name for cell in cells):
            unique_count += 1
    if len(text_indices) == len(indices):  # a table of text only
        return unique_count > 0
    # The other names are numbers, such as years or wavelengths.
    is_first = not any(
        _find_values(other.cells) == is_value
        for other in records
        if other.row_number < record.row_number
    )
    has_name = has_expected_name or any(
        record.cells[index].casefold() in DEFAULT_TARGET_NAMES for index in text_indices
    )
    is_unique = unique_count == min(len(text_indices), _MAX_SAMPLE_COLUMNS)
    return has_name and is_first and is_unique and not _has_yes_no_label(record, rows)


def _has_yes_no_label(record: Record, rows: list[list[str]]) -> bool:
    """Return whether `record` has a "y" above an "n"."""
    indices = [index for index, cell in enumerate(record.cells) if cell.casefold() == "y"]
    return any(row[index : index + 1] in (["n"], ["N"]) for index in indices for row in rows)


def _find_values(cells: list[str]) -> list[bool]:
    """Return whether each cell is a number or a date."""
    is_date = find_dates(pa.array(cells, pa.string())).tolist()
    return [date or is_number(cell) for cell, date in zip(cells, is_date, strict=True)]
