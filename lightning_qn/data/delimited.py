"""Reader for delimited text files such as CSV and TSV.

pyarrow parses a regular file. pandas, which is slower, parses one with rows of different lengths,
aligned columns or undecodable bytes, and locates the error in a malformed one.
"""

import codecs
import re
import warnings
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from lightning_qn.data.compression import is_compressed, open_text
from lightning_qn.data.dialect import Dialect, detect_dialect
from lightning_qn.data.options import ReadOptions
from lightning_qn.data.table import Table, build_table, find_empty_rows

# The dialect is detected from this many characters, plus a few lines in case the lines are long.
_SAMPLE_CHARACTERS = 2**16
_EXTRA_SAMPLE_LINES = 20
_MIN_BLOCK_BYTES = 2**20
_BLOCK_BYTES_PER_COLUMN = 2**13  # pyarrow has a fixed cost for each column of each block


def read_delimited(path: Path, options: ReadOptions) -> Table:
    """Read the non-empty rows below the header."""
    with open_text(path, options.encoding) as file:
        lines = [*file.readlines(_SAMPLE_CHARACTERS), *islice(file, _EXTRA_SAMPLE_LINES)]
    dialect = detect_dialect(lines, options)
    cell_arrays = None
    # pyarrow would keep the quotes of a cell that starts with a space.
    if dialect.separator != " " and not re.search(f'[{dialect.separator}] +"', "".join(lines)):
        cell_arrays = _read_regular_file(path, dialect, options)
    if cell_arrays is None:
        cell_arrays = _read_with_pandas(path, dialect, options.encoding)
    table = build_table(
        dialect.column_names,
        cell_arrays,
        row_numbers=np.arange(len(cell_arrays[0])) + dialect.header_row_number + 1,
        header_row_number=dialect.header_row_number,
        hint=f" A cell that contains the separator {dialect.separator!r} must be quoted.",
    )
    return table._replace(
        decimal_mark=dialect.decimal_mark,
        default_decimal_mark="," if dialect.separator == ";" else ".",
    )


def _read_regular_file(path: Path, dialect: Dialect, options: ReadOptions) -> list[pa.Array] | None:
    """Return the cells of each column, or None if pyarrow cannot parse the file."""
    cell_arrays = None
    if dialect.float_indices:
        with suppress(pa.ArrowInvalid):
            cell_arrays = _read_with_pyarrow(path, dialect, options)
    # A row of NAs needs a prediction and an empty row does not, but as floats both are null.
    if cell_arrays is None or (not options.read_labels and len(find_empty_rows(cell_arrays))):
        try:
            cell_arrays = _read_with_pyarrow(path, dialect._replace(float_indices=set()), options)
        except pa.ArrowInvalid:
            return None
    # pyarrow accepts a quote that is never closed, and puts the rest of the file in the last cell.
    last_cells = cell_arrays[-1][-1:].to_pylist()
    if any(isinstance(cell, str) and re.search("[\r\n]", cell) for cell in last_cells):
        return None
    return cell_arrays


def _read_with_pyarrow(path: Path, dialect: Dialect, options: ReadOptions) -> list[pa.Array]:
    column_types = {
        str(index): pa.float64() if index in dialect.float_indices else pa.large_string()
        for index in range(dialect.cell_count)
    }
    tokens = options.get_missing_tokens(is_text=False)
    block_size = max(_MIN_BLOCK_BYTES, min(_BLOCK_BYTES_PER_COLUMN * dialect.cell_count, 2**28))
    file, has_quotes = _open_utf8(path, options.encoding)
    with file:
        columns: list[pa.Array] = pyarrow.csv.read_csv(
            file,
            pyarrow.csv.ReadOptions(
                skip_rows=dialect.header_line_count,
                column_names=list(column_types),
                block_size=block_size,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.separator, newlines_in_values=has_quotes, ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(
                column_types=column_types,
                null_values=[*tokens, *map(str.upper, tokens), *map(str.title, tokens)],
                decimal_point=dialect.decimal_mark or ("," if dialect.separator == ";" else "."),
            ),
        ).columns
    for index, column in enumerate(columns):  # in place, to free each column's blocks at once
        columns[index] = column.combine_chunks()
    return columns


def _open_utf8(path: Path, encoding: str) -> tuple[pa.NativeFile, bool]:
    """Return the file as UTF-8, and whether it has quotes, which make it slower to parse."""
    if codecs.lookup(encoding).name in ("utf-8", "utf-8-sig") and not is_compressed(path):
        with path.open("rb") as file:
            has_quotes = any(b'"' in block for block in iter(lambda: file.read(2**18), b""))
        return pa.OSFile(str(path)), has_quotes
    with open_text(path, encoding) as text_file:
        content = text_file.read().encode()
    return pa.BufferReader(content), b'"' in content


def _read_with_pandas(path: Path, dialect: Dialect, encoding: str) -> list[pa.Array]:
    """Return the text of each column, and of one more column that receives extra cells."""
    import pandas as pd

    with open_text(path, encoding) as file, warnings.catch_warnings():
        warnings.simplefilter("error", pd.errors.ParserWarning)
        for _ in range(dialect.header_line_count):
            file.readline()
        try:
            frame = pd.read_csv(
                file,
                sep=r"\s+" if dialect.separator == " " else dialect.separator,
                names=range(dialect.cell_count + 1),
                index_col=False,
                dtype=object,
                keep_default_na=False,
                na_values=[""],
                skipinitialspace=True,
                skip_blank_lines=False,
                low_memory=False,
            )
        except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
            raise ValueError(_describe_parser_error(error, dialect)) from None
    return [pa.array(frame.pop(name), pa.large_string()) for name in list(frame)]


def _describe_parser_error(error: Exception, dialect: Dialect) -> str:
    """Reword an error of pandas, which counts rows from below the header."""
    if match := re.search(r"inside string starting at row (\d+)", str(error)):
        row_number = dialect.header_row_number + int(match[1]) + 1
        return f"row {row_number} opens a quote that is never closed."
    if match := re.search(r"in line (\d+), saw", str(error)):
        row_number = dialect.header_row_number + int(match[1])
    elif isinstance(error, Warning):  # it has no row number, and refers to the first row
        row_number = dialect.header_row_number + 1
    else:
        return str(error)
    return (
        f"row {row_number} has more cells than the {len(dialect.column_names)} columns of the "
        f"header in row {dialect.header_row_number}."
    )
