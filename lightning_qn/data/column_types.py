"""Inference of a column's type from its cells, and detection of columns that identify rows."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_qn.data.dates import find_compact_dates, find_dates
from lightning_qn.data.numerals import match_pattern, parse_numbers
from lightning_qn.data.options import ReadOptions
from lightning_qn.data.table import Column

MAX_CATEGORY_COUNT = 10_000
_SAMPLE_SIZE = 1000
_SMALL_DISTINCT_COUNT = 10
_MIN_IDENTIFIER_FRACTION = 0.9  # of distinct values among the cells


def infer_column_type(column: Column, options: ReadOptions) -> str:
    """Return "number", "boolean", "date", "list", "category" or "empty".

    The majority of the cells decides, so that a typo is an error and not a reason for categories.
    """
    if column.cells.null_count == len(column.cells):
        return "empty"
    if column.has_list_type:
        return "list"
    if column.has_date_type:
        return "date"
    if column.has_numeric_type:
        return "date" if _has_compact_dates(column) else "number"
    if pa.types.is_boolean(column.cells.type):
        return "boolean"

    # A random sample, because a fixed stride could coincide with a period in the rows.
    sample = Column(column.name, column.cells.take(_sample_indices(len(column.cells)))).distinct
    tokens = options.get_missing_tokens(is_text=False)
    if (~sample.find_tokens(tokens)).sum() < _SMALL_DISTINCT_COUNT:
        sample = column.distinct
    is_present = ~sample.find_tokens(tokens)
    if not is_present.any():
        is_empty = sample.find_tokens(options.get_missing_tokens(is_text=True)).all()
        return "empty" if is_empty or len(sample.texts) == 1 else "category"
    texts = sample.texts.filter(is_present)
    counts = np.bincount(sample.codes)[is_present]
    is_boolean = sample.find_tokens(("true", "false"))[is_present]
    if _is_majority(is_boolean, counts):
        return "boolean"
    # Compiling the patterns below costs more than matching them, so skip them for plain words.
    if not is_boolean.any() and not match_pattern(texts, "[0-9\uff10-\uff19]").any():
        return "category"
    if _is_majority(find_dates(texts), counts) or find_compact_dates(texts).all():
        return "date"
    is_number = ~(np.isnan(parse_numbers(texts, ".")) & np.isnan(parse_numbers(texts, ",")))
    return "number" if _is_majority(is_number | is_boolean, counts) else "category"


def is_text_identifier(column: Column, options: ReadOptions) -> bool:
    """Return whether nearly every cell of a text column is distinct, as names and notes are."""
    is_present = ~column.distinct.find_tokens(options.get_missing_tokens(is_text=True))
    cell_count = is_present[column.distinct.codes].sum()
    threshold = max(_SMALL_DISTINCT_COUNT, _MIN_IDENTIFIER_FRACTION * cell_count)
    return bool(is_present.sum() > threshold)


def _sample_indices(row_count: int) -> NDArray[np.int64]:
    if row_count <= 2 * _SAMPLE_SIZE:
        return np.arange(row_count)
    return np.random.default_rng(0).integers(row_count, size=2 * _SAMPLE_SIZE)


def _is_majority(is_match: NDArray[np.bool_], counts: NDArray[np.intp]) -> bool:
    """Return whether half of the cells match, or many distinct values and most of them."""
    if 2 * counts[is_match].sum() >= counts.sum():
        return True
    return bool(is_match.sum() > max(_SMALL_DISTINCT_COUNT, len(is_match) / 2))


def _has_compact_dates(column: Column) -> bool:
    """Return whether all numbers are dates such as 20240131, and not a running number."""
    first_index = pc.index(column.cells.is_valid(), True).as_py()
    if not 19000101 <= column.cells[first_index].as_py() <= 20991231:
        return False
    cells = column.cells.drop_null()
    is_date = find_compact_dates(Column(column.name, cells).distinct.texts)
    return bool(is_date.all()) and not re.search(r"(?i:\bid|_id)|I[dD]$", column.name)
