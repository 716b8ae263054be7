"""Normalization and formatting of text from data files."""

import re
import unicodedata
from collections.abc import Iterable

ENCODING_HINT = "Save the file as UTF-8, or set data.encoding, for example to cp1252."
MONTH_PATTERN = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
# Text that a spreadsheet would evaluate as a formula, or convert to a number or a date.
_SPREADSHEET_VALUE_PATTERN = re.compile(
    rf"\s*(?:[-+=@].*|[.($]?\d[-+\d.,:/e%) ]*|(?:\d+[- ]?)?{MONTH_PATTERN}[- ]?\d[-\d, ]*"
    rf"|\d+[- ]?{MONTH_PATTERN})",
    re.DOTALL | re.IGNORECASE,
)


def normalize_text(value: object) -> str:
    """Convert `value` to a string in Unicode NFC form, without surrounding whitespace."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return unicodedata.normalize("NFC", text).strip()


def fold_text(text: str) -> str:
    """Remove differences in letter case, character width, spacing and a trailing period."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".")


def has_decoding_error(text: str) -> bool:
    """Return whether `text` contains U+FFFD, which replaces undecodable bytes."""
    return "\N{REPLACEMENT CHARACTER}" in text


def format_list(items: Iterable[object], max_items: int = 12) -> str:
    """Join the reprs of `items` with commas, eliding the middle ones beyond `max_items`."""
    texts = [repr(item) for item in items]
    if len(texts) > max_items:
        texts[max_items // 2 : -max_items // 2] = ["..."]
    return ", ".join(texts)


def escape_spreadsheet_cell(value: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would not import as text."""
    if isinstance(value, str) and _SPREADSHEET_VALUE_PATTERN.fullmatch(value):
        return f"'{value}"
    return value
