"""Detection of the separator, header and numeric columns from the first lines of a text file."""

import csv
import re
from collections import Counter
from contextlib import suppress
from statistics import mode
from typing import NamedTuple

import pyarrow as pa

from lightning_qn.data.columns import NameIndex
from lightning_qn.data.header import MAX_SAMPLE_ROWS, Record, find_header, make_record
from lightning_qn.data.numerals import count_decimal_marks, is_number
from lightning_qn.data.options import DEFAULT_TARGET_NAMES, ReadOptions

# The first of equally good separators wins. The comma is late because decimal commas also match it.
_SEPARATORS = "\t;|, "
_MAX_SAMPLE_CELLS = 2**16


class Dialect(NamedTuple):
    """The format of a delimited text file.

    Attributes:
        separator: The column separator. A space means any run of whitespace.
        decimal_mark: "." or ",", or None if the first rows do not determine it.
        column_names: The cells of the header, without trailing empty ones.
        header_row_number: One-based row number of the header.
        header_line_count: Number of lines up to the end of the header. It exceeds
            `header_row_number` if a quoted cell contains a line break.
        cell_count: Number of cells in most rows, including trailing empty ones.
        float_indices: The columns that hold plain numbers in the first rows, and whose text is
            not needed.
    """

    separator: str
    decimal_mark: str | None
    column_names: list[str]
    header_row_number: int
    header_line_count: int
    cell_count: int
    float_indices: set[int]


class _Row(NamedTuple):
    row_number: int
    last_line_number: int
    cells: list[str]


def detect_dialect(lines: list[str], options: ReadOptions) -> Dialect:
    """Detect the dialect from the first `lines` of a file.

    Raises:
        ValueError: If the file is not text, is empty or has no header.
    """
    if any("\0" in line for line in lines[:2]):
        raise ValueError("it is not UTF-8 text. Save it as CSV UTF-8, or set data.encoding=utf-16.")
    separator = max(_SEPARATORS, key=lambda candidate: _score_separator(lines, candidate))
    rows = _split_rows(lines, separator)
    records = [make_record(row.row_number, row.cells) for row in rows]
    header = find_header(records, options)
    header_index = records.index(header)
    header_line_count = rows[header_index].last_line_number
    data_records = records[header_index + 1 :]
    names = header.cells
    is_quoted = lines[header_line_count - 1].lstrip().startswith('"')
    if (is_quoted or separator in " \t") and _has_row_names(header, data_records):
        names = ["", *names]

    samples = _collect_samples(names, data_records, options)
    decimal_mark = options.decimal_mark or _detect_decimal_mark(samples)
    cell_counts = [len(row.cells) for row in rows[header_index + 1 :]]
    return Dialect(
        separator=separator,
        decimal_mark=decimal_mark,
        column_names=names,
        header_row_number=header.row_number,
        header_line_count=header_line_count,
        cell_count=max(len(names), mode(cell_counts or [0])),
        float_indices=_find_float_columns(names, samples, decimal_mark, options),
    )


def _split_rows(lines: list[str], separator: str) -> list[_Row]:
    """Return the first non-empty rows."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = []
    cell_count = 0
    with suppress(csv.Error):  # a cell exceeds the size limit, which a wrong separator can cause
        for row_number, cells in enumerate(reader, start=1):
            if "".join(cells).strip():
                rows.append(_Row(row_number, reader.line_num, cells))
                cell_count += len(cells)
            if len(rows) == MAX_SAMPLE_ROWS or (len(rows) > 20 and cell_count > _MAX_SAMPLE_CELLS):
                break
    return rows


def _score_separator(lines: list[str], separator: str) -> float:
    """Return the fraction of rows that `separator` splits, plus that with the commonest width."""
    if not any(separator in line for line in lines[:MAX_SAMPLE_ROWS] + lines[-1:]):
        return 0
    if separator == " ":  # it also occurs inside the cells of files with another separator
        lines = ["?" if _has_other_separator(line) else line for line in lines[:MAX_SAMPLE_ROWS]]
    rows = _split_rows(lines, separator)
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return (widths.total() + max(widths.values(), default=0)) / max(len(rows), 1)


def _has_other_separator(line: str) -> bool:
    words = re.sub(r'"[^"]*"', "", line).strip().split(" ")
    return any(re.search("[\t;|,]", word) and not is_number(word) for word in words)


def _has_row_names(header: Record, data_records: list[Record]) -> bool:
    """Return whether each row starts with a name that the header omits, as R writes tables."""
    if not data_records:
        return False
    row_names = {record.cells[0] for record in data_records}
    return (
        mode(len(record.cells) for record in data_records) == len(header.cells) + 1
        and len(row_names) == len(data_records)
        and all(name.isdigit() or not is_number(name) for name in row_names)
    )


def _collect_samples(
    names: list[str], data_records: list[Record], options: ReadOptions
) -> dict[int, list[str]]:
    """Return the non-missing cells of each column that may be read as numbers, by its index."""
    name_index = NameIndex(names)
    text_names = [*options.ignore, *options.categorical, options.id_column or ""]
    text_indices = {index for name in text_names for index in name_index.find_matches(name)}
    missing_tokens = options.get_missing_tokens(is_text=False)
    samples: dict[int, list[str]] = {
        index: [] for index in range(len(names)) if index not in text_indices
    }
    for record in data_records:
        for index, cell in enumerate(record.cells):
            if index in samples and cell.lower() not in missing_tokens:
                samples[index].append(cell)
    return samples


def _detect_decimal_mark(samples: dict[int, list[str]]) -> str | None:
    cells = [cell for sample in samples.values() if all(map(is_number, sample)) for cell in sample]
    counts = count_decimal_marks(pa.array(cells, pa.string()))
    marks = [mark for mark, count in counts.items() if count]
    return marks[0] if len(marks) == 1 else None


def _find_float_columns(
    names: list[str], samples: dict[int, list[str]], decimal_mark: str | None, options: ReadOptions
) -> set[int]:
    fraction = "" if decimal_mark is None else rf"([{decimal_mark}]\d*)?([eE][-+]?\d+)?"
    pattern = re.compile(rf"-?\d+{fraction}", re.ASCII)
    indices = {
        index for index, cells in samples.items() if cells and all(map(pattern.fullmatch, cells))
    }
    name_index = NameIndex(names)
    for name in [options.target] if options.target else DEFAULT_TARGET_NAMES:
        for index in name_index.find_matches(name):
            if all(cell.isdigit() for cell in samples.get(index, [])):  # 007 and 7 are two classes
                indices.discard(index)
    return indices
