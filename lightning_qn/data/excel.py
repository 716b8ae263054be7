"""Reader for .xlsx workbooks, based on openpyxl."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from datetime import timedelta
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import ZipFile

import numpy as np
import openpyxl
import pyarrow as pa

from lightning_qn.data.columns import NameIndex
from lightning_qn.data.header import (
    MAX_SAMPLE_ROWS,
    Record,
    find_header,
    find_named_header,
    make_record,
)
from lightning_qn.data.options import ReadOptions
from lightning_qn.data.table import Table, build_table
from lightning_qn.data.text import format_list, normalize_text

MAX_WORKBOOK_BYTES = 2**29  # after decompression
MAX_CELL_COUNT = 2 * 10**7


def read_excel(path: Path, options: ReadOptions) -> Table:
    """Read the non-empty rows below the header of one worksheet. Formulas give their values."""
    with ZipFile(path) as archive:
        byte_count = sum(member.file_size for member in archive.infolist())
    if byte_count > MAX_WORKBOOK_BYTES:
        raise ValueError(
            f"the workbook has {byte_count:,} bytes after decompression, and the limit is "
            f"{MAX_WORKBOOK_BYTES:,}. Save it as CSV."
        )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # about styles and extensions
            with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
                return _read_sheet(_select_sheet(workbook, options), options)
    except (KeyError, ParseError) as error:
        raise ValueError(f"it is not a valid .xlsx workbook: {error}") from None


def _select_sheet(workbook: Any, options: ReadOptions) -> Any:
    """Return `options.sheet`, or else the only sheet with data or with the expected columns."""
    sheets = workbook.worksheets
    if options.sheet is not None:
        names = [normalize_text(sheet.title) for sheet in sheets]
        return sheets[NameIndex(names, kind="sheet").find_index(options.sheet)]
    samples = {sheet: records for sheet in sheets if (records := _read_records(sheet))}
    if not samples:
        raise ValueError("it is empty.")
    matches = [sheet for sheet, records in samples.items() if find_named_header(records, options)]
    candidates = matches or list(samples)
    if len(candidates) > 1:
        titles = format_list(sheet.title for sheet in candidates)
        raise ValueError(f"several sheets have data. Set data.sheet to one of {titles}.")
    return candidates[0]


def _read_sheet(sheet: Any, options: ReadOptions) -> Table:
    header = find_header(_read_records(sheet), options)
    rows = {}
    width = len(header.cells)
    for row_number, cells in _iter_rows(sheet):
        if row_number > header.row_number:
            rows[row_number] = cells
            width = max(width, len(cells))
            if len(rows) * width > MAX_CELL_COUNT:
                raise ValueError(
                    f"the sheet exceeds the limit of {MAX_CELL_COUNT:,} cells. Save it as CSV."
                )
    columns = list(zip_longest(*rows.values()))
    columns += [(None,) * len(rows)] * (width - len(columns))
    cell_arrays = [_convert_cells(cells) for cells in columns]
    return build_table(header.cells, cell_arrays, np.array(list(rows)), header.row_number)


def _iter_rows(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    """Yield the number and the values of each non-empty row, without trailing empty cells.

    Durations are converted to seconds.
    """
    sheet.reset_dimensions()  # some programs store wrong ones
    for row_number, row in enumerate(sheet.iter_rows(values_only=True), start=1):
        cells = [cell.total_seconds() if isinstance(cell, timedelta) else cell for cell in row]
        while cells and not _format_cell(cells[-1]).strip():
            cells.pop()
        if cells:
            yield row_number, cells


def _read_records(sheet: Any) -> list[Record]:
    return [
        make_record(row_number, [_format_cell(cell) for cell in cells])
        for row_number, cells in islice(_iter_rows(sheet), MAX_SAMPLE_ROWS)
    ]


def _convert_cells(cells: tuple[Any, ...]) -> pa.Array:
    if all(cell is None or type(cell) in (int, float) for cell in cells):
        return pa.array(np.array(cells, np.float64), from_pandas=True)
    return pa.array([_format_cell(cell) for cell in cells], pa.large_string())


def _format_cell(cell: object) -> str:
    return "" if cell is None else str(cell)
