"""Parsing of numbers with either decimal mark, thousands separators, currencies and percentages."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

CURRENCY_PATTERN = r"(?:(?:US|R)?\$|[€£¥￥₹₩₽₺]|USD|EUR|GBP|CHF|JPY)"
_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_SIGN = "[-+\N{MINUS SIGN}]"


def _build_pattern(decimal_mark: str, thousands_mark: str) -> str:
    """Return a regular expression for a number, in the syntax common to `re` and pyarrow."""
    thousands = f"[{thousands_mark}{_SPACES}'\N{RIGHT SINGLE QUOTATION MARK}]"
    integer = rf"(?:[1-9]\d{{0,2}}(?:{thousands}\d{{2}})*(?:{thousands}\d{{3}})+|\d+)"
    digits = rf"(?:{integer}(?:[{decimal_mark}]\d*)?|[{decimal_mark}]\d+)(?:[eE]{_SIGN}?\d+)?"
    prefix = f"(?:{CURRENCY_PATTERN}[{_SPACES}]*)"
    amount = f"{digits}(?:[{_SPACES}]?(?:{CURRENCY_PATTERN}|%))?"
    return rf"^(?:(?:{_SIGN}?{prefix}?|{prefix}{_SIGN}){amount}|{prefix}?\({prefix}?{amount}\))$"


_PATTERNS = {".": _build_pattern(".", ","), ",": _build_pattern(",", ".")}
_ANY_NUMBER_PATTERN = re.compile("|".join(_PATTERNS.values()))


def match_pattern(texts: pa.Array, pattern: str) -> NDArray[np.bool_]:
    """Return a mask of the `texts` in which the regular expression `pattern` occurs."""
    return np.array(pc.match_substring_regex(texts, pattern))


def is_number(text: str) -> bool:
    """Return whether `text` is a number with at least one of the decimal marks."""
    return _ANY_NUMBER_PATTERN.match(text) is not None


def parse_numbers(texts: pa.Array, decimal_mark: str) -> NDArray[np.float64]:
    """Return the value of each text, or NaN where it is no finite number with this decimal mark.

    A percentage is divided by 100, and an amount in parentheses is negative.
    """
    values = None
    if decimal_mark == ".":
        with suppress(pa.ArrowInvalid):  # fast path for plain numbers
            values = np.asarray(texts.cast(pa.float64()))
    if values is None:
        values = _parse_formatted_numbers(texts, decimal_mark)
    return np.where(np.isfinite(values), values, np.nan)


def count_decimal_marks(texts: pa.Array) -> dict[str, int]:
    """Count, for each decimal mark, the `texts` that are numbers with that mark only."""
    has_point, has_comma = (match_pattern(texts, _PATTERNS[mark]) for mark in ".,")
    return {".": int((has_point & ~has_comma).sum()), ",": int((has_comma & ~has_point).sum())}


def find_ambiguous_numbers(texts: pa.Array, default_mark: str) -> NDArray[np.bool_]:
    """Return a mask of the numbers whose only mark is not `default_mark`, such as "1,250"."""
    other_mark = "," if default_mark == "." else "."
    is_ambiguous = match_pattern(texts, f"[{other_mark}]")
    if is_ambiguous.any():
        is_ambiguous &= match_pattern(texts, _PATTERNS["."]) & match_pattern(texts, _PATTERNS[","])
    return is_ambiguous


def _parse_formatted_numbers(texts: pa.Array, decimal_mark: str) -> NDArray[np.float64]:
    has_wide_digits = match_pattern(texts, "[\uff10-\uff19]")
    if has_wide_digits.any():
        texts = pc.if_else(has_wide_digits, pc.utf8_normalize(texts, "NFKC"), texts)
    is_valid = match_pattern(texts, _PATTERNS[decimal_mark])
    texts = texts.filter(is_valid)
    digits = pc.replace_substring(texts, "\N{MINUS SIGN}", "-")
    digits = pc.replace_substring_regex(digits, f"EUR|[^-0-9eE{decimal_mark}]", "")
    numbers = np.array(pc.replace_substring(digits, ",", ".").cast(pa.float64()))
    numbers[np.asarray(pc.match_substring(texts, "%"))] /= 100
    numbers[np.asarray(pc.ends_with(texts, ")"))] *= -1
    values = np.full(len(is_valid), np.nan)
    values[is_valid] = numbers
    return values
