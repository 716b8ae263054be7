"""Parsing of dates, timestamps and times of day in their common spellings."""

import warnings
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_qn.data.numerals import match_pattern
from lightning_qn.data.text import MONTH_PATTERN

_TIME = r"\d{1,2}:\d\d"
_YEAR_FIRST = r"^(\d{4})[-/.年] ?(\d{1,2})[-/.月] ?(\d{1,2})[日.]?"
_YEAR_LAST = r"^(?P<first>\d{1,2})(?P<mark>[-/.]) ?(?P<second>\d{1,2})[-/.] ?(?P<year>\d{4}|\d\d)\b"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_DAY_AND_MONTH = f"{_DAY}[-/. ]*{MONTH_PATTERN}|{MONTH_PATTERN}[-/. ]+{_DAY}"
_DATE_SPELLINGS = (
    _YEAR_FIRST,
    r"^\d{1,2}[-/.] ?\d{1,2}[-/.] ?\d{4}",
    r"^(?:\d{1,2}[-/]\d{1,2}[-/]|\d\d\.\d\d\.)\d\d",  # but not a version such as 1.2.10
    r"^(?:19|20)\d\d-(?:0[1-9]|1[0-2])",
    rf"^(?:[a-z]+,? )?(?:{_DAY_AND_MONTH})[-/., ]+\d{{2,4}}",
    rf"^(?:\d\d{MONTH_PATTERN}|{MONTH_PATTERN}[-., ]+)\d{{4}}",
)
_TIME_ONLY = r"(?i)^(?:[01]?\d|2[0-3]):[0-5]\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?$"
_DATE_PATTERN = rf"(?i)(?:{'|'.join(_DATE_SPELLINGS)})(?:(?:T|,? +){_TIME}.*)?$|{_TIME_ONLY}"
_COMPACT_PATTERN = r"^(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])$"
# The last format accepts any spelling, but parses each text in Python.
_FORMATS = ("ISO8601", "%Y-%m-%d %I:%M %p", "%Y-%m-%d %I:%M:%S %p", "mixed")
_MICROSECONDS_PER_DAY = 86_400e6


def find_dates(texts: pa.Array) -> NDArray[np.bool_]:
    """Return a mask of the `texts` that are spelled like a date, a timestamp or a time of day."""
    return match_pattern(texts, _DATE_PATTERN)


def find_compact_dates(texts: pa.Array) -> NDArray[np.bool_]:
    """Return a mask of the `texts` that are spelled like 20240131."""
    return match_pattern(texts, _COMPACT_PATTERN)


def detect_date_order(texts: pa.Array) -> str | None:
    """Return the order of day and month that dates such as 31/01/2024 show, or None."""
    first, second, has_periods = _extract_day_and_month(texts)
    day_first_count, month_first_count = (first > 12).sum(), (second > 12).sum()
    if month_first_count > day_first_count:
        return "month_first"
    return "day_first" if day_first_count or has_periods else None


def find_ambiguous_dates(texts: pa.Array) -> NDArray[np.bool_]:
    """Return a mask of the `texts` whose value depends on the order of day and month."""
    first, second, _ = _extract_day_and_month(texts)
    is_ambiguous: NDArray[np.bool_] = first != second
    return is_ambiguous


def convert_to_days(timestamps: pa.Array) -> NDArray[np.float64]:
    """Convert an array of dates or timestamps to days since 1970 in UTC, with NaN for null."""
    microseconds = timestamps.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
    return np.asarray(pc.divide(microseconds.cast(pa.float64(), safe=False), _MICROSECONDS_PER_DAY))


def parse_iso_dates(texts: pa.Array) -> NDArray[np.float64] | None:
    """Return days since 1970 if all `texts` are null or in one ISO 8601 form, and None if not."""
    for time_zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            timestamp_type = pa.timestamp("us", time_zone)
            texts[:100].cast(timestamp_type)  # a failing cast would still process every text
            return convert_to_days(texts.cast(timestamp_type))
    return None


def parse_dates(texts: pa.Array, date_order: str | None) -> NDArray[np.float64]:
    """Return days since 1970 in UTC, or NaN where a text is not a valid date.

    A time without a date is on the first day of 1970, and a two-digit year is from 1970 to 2069.
    """
    import pandas as pd

    is_pending = find_dates(texts) | find_compact_dates(texts)
    month_and_day = r"\1-\3" if date_order == "month_first" else r"\3-\1"
    for pattern, replacement in (
        (_YEAR_FIRST, r"\1-\2-\3"),
        (_YEAR_LAST, rf"\4-{month_and_day}"),
        (r"^([0-6]\d-\d+-\d)", r"20\1"),
        (r"^([7-9]\d-\d+-\d)", r"19\1"),
        (f"^({_TIME})", r"1970-01-01 \1"),
    ):
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    strings = texts.to_numpy(zero_copy_only=False)
    days = np.full(len(texts), np.nan)
    for date_format in _FORMATS:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about unknown time zones
            parsed = pd.to_datetime(
                strings[is_pending], format=date_format, errors="coerce", utc=True
            )
        days[is_pending] = convert_to_days(pa.array(parsed))
        is_pending &= np.isnan(days)
    return days


def _extract_day_and_month(texts: pa.Array) -> tuple[NDArray[np.int8], NDArray[np.int8], bool]:
    """Return the two leading numbers of year-last dates, or 0, and whether periods divide them."""
    matches = pc.extract_regex(texts, _YEAR_LAST)
    first, second = (
        np.asarray(pc.struct_field(matches, name).cast(pa.int8()).fill_null(0))
        for name in ("first", "second")
    )
    return first, second, bool(pc.all(pc.equal(pc.struct_field(matches, "mark"), ".")).as_py())
