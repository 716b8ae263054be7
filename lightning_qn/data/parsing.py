"""Conversion of a table's cells to values of a known type, with errors that name each cell."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_qn.data import dates, numerals
from lightning_qn.data.labels import Labels, parse_missing_numbers
from lightning_qn.data.options import ReadOptions
from lightning_qn.data.problems import describe_cells
from lightning_qn.data.table import Column, Table
from lightning_qn.data.text import ENCODING_HINT, normalize_text


class ParsedColumn(NamedTuple):
    """The values of a feature column.

    Attributes:
        name: The column's name.
        column_type: "number", "boolean", "date", "list" or "category".
        values: For categories, indices into `texts` of shape (rows,). Otherwise floats of shape
            (rows, width), with NaN for a missing cell. The width is 1 except for lists, and dates
            are in days since 1970.
        texts: The distinct cells of a category column, with "" for a missing one.
        date_order: The order of day and month that was applied to the cells, if any.
    """

    name: str
    column_type: str
    values: NDArray[Any]
    texts: Sequence[str] = ()
    date_order: str | None = None


class ColumnParser:
    """A parser for the columns of one table. Its methods raise ValueError for invalid cells.

    Args:
        table: The table.
        options: The user's options.
        typed_columns: The columns that will be parsed, with their types. Together they determine
            the decimal mark and the default order of day and month.
    """

    def __init__(
        self, table: Table, options: ReadOptions, typed_columns: Sequence[tuple[Column, str]]
    ) -> None:
        self._table = table
        self._options = options
        self._date_columns = [
            column
            for column, column_type in typed_columns
            if column_type == "date" and not column.has_date_type
        ]
        self._decimal_mark = options.decimal_mark or table.decimal_mark
        if self._decimal_mark is None:
            counts = Counter({table.default_decimal_mark: 0})  # the first mark wins a tie
            for column, column_type in typed_columns:
                if column_type == "number" and not column.has_numeric_type:
                    counts.update(numerals.count_decimal_marks(column.distinct.texts))
            if counts.total():
                self._decimal_mark = max(counts, key=counts.__getitem__)

    def parse_column(
        self, column: Column, column_type: str, default_date_order: str | None = None
    ) -> ParsedColumn:
        """Parse a feature column. `default_date_order` applies if the file shows no order."""
        if column_type == "category":
            return self._parse_categories(column)
        if column_type == "date":
            return self._parse_dates(column, default_date_order)
        if column_type == "list":
            return ParsedColumn(column.name, column_type, self._parse_lists(column))
        return ParsedColumn(column.name, column_type, self._parse_numbers(column)[:, None])

    def parse_labels(self, column: Column) -> Labels:
        """Return the labels in `column`."""
        row_numbers = self._table.row_numbers
        if column.has_list_type:
            raise ValueError(f"column {column.name!r} must contain one label per row, got lists.")
        if pa.types.is_floating(column.cells.type):
            return Labels(np.asarray(column.cells.cast(pa.float64())), row_numbers, column.name)
        texts = np.array([normalize_text(text) for text in column.distinct.texts.tolist()], object)
        decimal_mark = "." if column.has_numeric_type else self._get_decimal_mark(column)
        return Labels(texts, row_numbers, column.name, decimal_mark, column.distinct.codes)

    def check_decoding(self, column: Column) -> None:
        """Raise ValueError if a cell of `column` has bytes that are invalid in the encoding."""
        is_invalid = numerals.match_pattern(column.distinct.texts, "\N{REPLACEMENT CHARACTER}")
        self._check_texts(column, is_invalid, "is not UTF-8.", ENCODING_HINT, first_only=True)

    def check_rows(self, name: str, is_invalid: NDArray[np.bool_], reason: str) -> None:
        """Raise ValueError with `reason` for each invalid row of the column `name`."""
        if is_invalid.any():
            row_numbers = self._table.row_numbers
            raise ValueError(describe_cells(is_invalid, row_numbers, name, lambda _: reason))

    def _check_texts(
        self,
        column: Column,
        is_invalid: NDArray[np.bool_],
        reason: str,
        hint: str,
        *,
        first_only: bool = False,
    ) -> None:
        """Raise ValueError for the rows whose distinct text `is_invalid`."""
        if not is_invalid.any():
            return
        texts, codes = column.distinct
        is_invalid_row = is_invalid[codes]
        if first_only:
            is_invalid_row[is_invalid_row.argmax() + 1 :] = False

        def describe_cell(index: int) -> str:
            return f"{texts[codes[index]].as_py()[:60]!r} {reason}"

        row_numbers = self._table.row_numbers
        raise ValueError(
            describe_cells(is_invalid_row, row_numbers, column.name, describe_cell, hint)
        )

    def _get_correction_hint(self, column: Column) -> str:
        if self._options.feature_count is not None:
            return "Correct the cell, or leave it empty."
        return (
            f"Correct the cell, or set data.categorical=[{column.name}], "
            f"data.ignore=[{column.name}] or data.missing_values."
        )

    def _get_decimal_mark(self, column: Column) -> str:
        if self._decimal_mark is not None:
            return self._decimal_mark
        default_mark = self._table.default_decimal_mark
        self._check_texts(
            column,
            numerals.find_ambiguous_numbers(column.distinct.texts, default_mark),
            "could have a decimal mark or a thousands separator.",
            "Set data.decimal=point or data.decimal=comma.",
            first_only=True,
        )
        return default_mark

    def _parse_numbers(self, column: Column) -> NDArray[np.float64]:
        values: NDArray[np.float64]
        if column.has_numeric_type or pa.types.is_boolean(column.cells.type):
            values = np.asarray(column.cells.cast(pa.float64(), safe=False))
            if np.isinf(values).any():
                is_infinite = numerals.match_pattern(column.distinct.texts, "inf")
                self._check_texts(column, is_infinite, "is not a finite number.", hint="")
        else:
            values = self._parse_number_texts(column)[column.distinct.codes]
        if missing_numbers := parse_missing_numbers(self._options):
            values = np.where(np.isin(values, missing_numbers), np.nan, values)
        return values

    def _parse_number_texts(self, column: Column) -> NDArray[np.float64]:
        """Return the value of each distinct text."""
        distinct = column.distinct
        decimal_mark = self._get_decimal_mark(column)
        values = numerals.parse_numbers(distinct.texts, decimal_mark)
        values[distinct.find_tokens(["true"])] = 1
        values[distinct.find_tokens(["false"])] = 0
        is_missing = distinct.find_tokens(self._options.get_missing_tokens(is_text=False))
        is_invalid = np.isnan(values) & ~is_missing
        invalid_texts = distinct.texts.filter(is_invalid)
        reason, hint = "is not a finite number.", self._get_correction_hint(column)
        if sum(numerals.count_decimal_marks(invalid_texts).values()) == len(invalid_texts):
            reason = f"does not have {decimal_mark!r} as its decimal mark."
            hint = "Correct the cell, or set data.decimal."
        self._check_texts(column, is_invalid, reason, hint)

        matches = pc.extract_regex(distinct.texts, f"(?P<symbol>{numerals.CURRENCY_PATTERN})")
        symbols = pc.struct_field(matches, "symbol")
        if symbols.null_count < len(symbols):
            symbol = symbols.drop_null()[0]
            is_foreign = np.asarray(pc.not_equal(symbols, symbol).fill_null(False))
            reason = f"is in another currency than the earlier amounts in {symbol}."
            self._check_texts(column, is_foreign, reason, "Convert them to one currency.")
        return values

    def _parse_dates(self, column: Column, default_order: str | None) -> ParsedColumn:
        if column.has_date_type:
            return ParsedColumn(column.name, "date", dates.convert_to_days(column.cells)[:, None])
        cells = column.convert_to_text()
        is_empty = pc.equal(cells, "")
        if is_empty.true_count:
            cells = pc.if_else(is_empty, None, cells)
        days = dates.parse_iso_dates(cells)
        if days is not None:
            return ParsedColumn(column.name, "date", days[:, None])

        distinct = column.distinct
        order = self._options.date_order
        for other_column in [column, *self._date_columns]:
            order = order or dates.detect_date_order(other_column.distinct.texts)
        order = order or default_order
        if order is None:
            self._check_texts(
                column,
                dates.find_ambiguous_dates(distinct.texts),
                "could start with the day or the month.",
                "Set data.date_order=day_first or data.date_order=month_first.",
                first_only=True,
            )
        days = dates.parse_dates(distinct.texts, order)
        is_missing = distinct.find_tokens(self._options.get_missing_tokens(is_text=False))
        days[is_missing] = np.nan
        reason = "is not a valid date." if order is None else f"is not a valid date ({order})."
        hint = self._get_correction_hint(column)
        self._check_texts(column, np.isnan(days) & ~is_missing, reason, hint)
        return ParsedColumn(column.name, "date", days[distinct.codes, None], date_order=order)

    def _parse_categories(self, column: Column) -> ParsedColumn:
        self.check_decoding(column)
        distinct = column.distinct
        is_missing = distinct.find_tokens(self._options.get_missing_tokens(is_text=True))
        texts = pc.if_else(is_missing, "", distinct.texts).tolist()
        return ParsedColumn(column.name, "category", distinct.codes, texts)

    def _parse_lists(self, column: Column) -> NDArray[Any]:
        """Return an array of shape (rows, width). A null or empty list is a missing cell."""
        elements = Column(column.name, column.cells.flatten()) if column.has_list_type else None
        if elements is None or not (
            elements.has_numeric_type or elements.cells.type in (pa.bool_(), pa.null())
        ):
            raise ValueError(
                f"column {column.name!r} must contain lists of numbers, got type "
                f"{column.cells.type}. Exclude it with data.ignore=[{column.name}]."
            )
        lengths = np.asarray(pc.list_value_length(column.cells).fill_null(0))
        is_present = lengths > 0
        if not is_present.any():
            return np.full((len(lengths), 1), np.nan)
        width = int(np.bincount(lengths[is_present]).argmax())
        reason = f"the list must have the same length as in the other rows, {width}."
        self.check_rows(column.name, is_present & (lengths != width), reason)
        cells = elements.cells
        if cells.type != pa.float32():  # the usual type of embeddings, which is converted last
            cells = cells.cast(pa.float64(), safe=False)
        values = np.asarray(cells).reshape(-1, width)
        if not is_present.all():
            present_values, values = values, np.full((len(lengths), width), np.nan, values.dtype)
            values[is_present] = present_values
        reason = "the list must contain finite numbers."
        self.check_rows(column.name, np.asarray(np.isinf(values).any(axis=1)), reason)
        return values
