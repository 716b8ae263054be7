"""The encoding of parsed columns: imputation, one-hot categories and calendar features.

The numeric inputs of all columns come first, and then their indicator inputs.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_qn.data.parsing import ParsedColumn
from lightning_qn.data.text import fold_text, normalize_text

# The length of each cycle in days. A cycle is used if the training dates span two of them.
_CYCLE_DAYS = {"month": 365, "weekday": 7, "hour": 1}
_MIN_ROWS_PER_CALENDAR_VALUE = 20

Rows = slice | NDArray[np.intp]


class ColumnEncoding(NamedTuple):
    """The inputs that one column yields.

    Attributes:
        name: The column's name.
        column_type: "number", "boolean", "date", "list" or "category".
        fill_values: The training mean of each numeric input, which replaces a missing cell.
        has_missing: Whether an indicator input marks the missing cells of the numeric inputs.
        categories: The text of each indicator input of a category column. "" is a missing cell.
        calendar: For "month", "weekday" or "hour", the values that have an indicator input.
        date_order: The order of day and month in the training file, if it had one.
    """

    name: str
    column_type: str
    fill_values: list[float]
    has_missing: bool
    categories: list[str]
    calendar: dict[str, list[int]]
    date_order: str | None

    @property
    def numeric_names(self) -> list[str]:
        """The name of each numeric input."""
        if self.column_type == "list":
            return [f"{self.name}[{index}]" for index in range(len(self.fill_values))]
        return [self.name] * len(self.fill_values)

    @property
    def indicator_names(self) -> list[str]:
        """The name of each indicator input."""
        names = [f"{self.name}={category}" for category in self.categories]
        for part, values in self.calendar.items():
            names += [f"{self.name}.{part}={value}" for value in values]
        return [*names, f"{self.name}="] if self.has_missing else names


class TableEncoding(NamedTuple):
    """The encoding of all feature columns.

    Attributes:
        columns: The encoding of each column.
        match_case: Whether text that differs only as `fold_text` describes is another category.
        missing_values: See `ReadOptions`.
    """

    columns: list[ColumnEncoding]
    match_case: bool
    missing_values: list[str] | None

    @property
    def input_names(self) -> list[str]:
        """The name of each input."""
        names = [name for column in self.columns for name in column.numeric_names]
        return names + [name for column in self.columns for name in column.indicator_names]


def fit_column_encoding(column: ParsedColumn, rows: Rows, *, match_case: bool) -> ColumnEncoding:
    """Fit the encoding of `column` to its training `rows`."""
    values = column.values[rows]
    encoding = ColumnEncoding(
        name=column.name,
        column_type=column.column_type,
        fill_values=[],
        has_missing=False,
        categories=[],
        calendar={},
        date_order=column.date_order,
    )
    if column.column_type == "category":
        category_by_key: dict[str, str] = {}
        for code in np.flatnonzero(np.bincount(values)).tolist():
            text = normalize_text(column.texts[code])
            category_by_key.setdefault(_get_category_key(text, match_case), text)
        return encoding._replace(categories=[text for _, text in sorted(category_by_key.items())])

    means = values.mean(axis=0, dtype=np.float64)
    has_missing = bool(np.isnan(means).any())
    if has_missing:
        is_missing = np.isnan(values)
        sums = np.where(is_missing, 0, values).sum(axis=0, dtype=np.float64)
        counts = len(values) - is_missing.sum(axis=0, dtype=np.int32)
        means = sums / counts.clip(min=1)
    if column.column_type == "date":
        encoding = encoding._replace(calendar=_fit_calendar(values[~np.isnan(values)]))
    return encoding._replace(fill_values=means.tolist(), has_missing=has_missing)


def compute_standardization(
    encoding: TableEncoding, columns: Sequence[ParsedColumn], rows: Rows, *, dates_only: bool
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the mean and the scale of each input over `rows`. Indicators keep 0 and 1."""
    input_count = len(encoding.input_names)
    mean, scale = np.zeros(input_count), np.ones(input_count)
    start = 0
    for column_encoding, column in zip(encoding.columns, columns, strict=True):
        inputs = slice(start, start + len(column_encoding.fill_values))
        start = inputs.stop
        if column.column_type == "date" or (column_encoding.fill_values and not dates_only):
            mean[inputs] = column_encoding.fill_values
            deviations = column.values[rows] - mean[inputs]
            deviations[np.isnan(deviations)] = 0
            deviation = np.sqrt(np.square(deviations, out=deviations).mean(axis=0))
            # The deviation of a constant is the rounding error of its mean.
            is_constant = deviation <= len(deviations) * np.spacing(np.abs(mean[inputs]))
            scale[inputs] = np.where(is_constant, 1, deviation)
    return mean, scale


def find_category_indices(
    encoding: ColumnEncoding, column: ParsedColumn, *, match_case: bool
) -> NDArray[np.int32]:
    """Return the index in `encoding.categories` of each of `column.texts`, or -1 if unseen."""
    index_by_key = {
        _get_category_key(text, match_case): index for index, text in enumerate(encoding.categories)
    }
    keys = (_get_category_key(normalize_text(text), match_case) for text in column.texts)
    return np.array([index_by_key.get(key, -1) for key in keys], np.int32)


def _get_category_key(text: str, match_case: bool) -> str:
    return text if match_case else fold_text(text) or text


def _fit_calendar(days: NDArray[np.float64]) -> dict[str, list[int]]:
    calendar = {}
    span = np.ptp(days) if len(days) else 0
    row_count = len(days)
    if 0 < 24 * span < row_count:  # one date for each hour that occurs is enough
        hours = _convert_to_hours(days)
        first_hour = hours.min()
        days = (first_hour + np.flatnonzero(np.bincount(hours - first_hour))) / 24
    parts = [part for part, cycle_days in _CYCLE_DAYS.items() if span >= 2 * cycle_days]
    for part, row_values in compute_calendar_parts(days, parts).items():
        values = np.flatnonzero(np.bincount(row_values))
        if 1 < len(values) <= row_count / _MIN_ROWS_PER_CALENDAR_VALUE:
            calendar[part] = values.tolist()
    return calendar


def compute_calendar_parts(
    days: NDArray[np.float64], parts: Iterable[str]
) -> dict[str, NDArray[np.int64]]:
    """Return the month from 1, the weekday from 0 for Monday, or the hour of finite `days`."""
    hours = _convert_to_hours(days)
    whole_days = hours // 24
    values = {}
    # Subtracting the quotient is several times faster than NumPy's remainder.
    for part in parts:
        if part == "hour":
            values[part] = hours - 24 * whole_days
        elif part == "weekday":
            values[part] = whole_days + 3 - 7 * ((whole_days + 3) // 7)
        else:
            first_day = whole_days.min()
            all_days = np.arange(first_day, whole_days.max() + 1).astype("datetime64[D]")
            months = all_days.astype("datetime64[M]").astype(np.int64) % 12 + 1
            values[part] = months.take(whole_days - first_day)
    return values


def _convert_to_hours(days: NDArray[np.float64]) -> NDArray[np.int64]:
    return np.floor(days * 24 + 1e-7).astype(np.int64)  # the offset exceeds the rounding error
