"""Options shared by all file readers."""

from collections.abc import Sequence
from typing import NamedTuple

DATE_ORDERS = ("day_first", "month_first")
DECIMAL_MARKS: dict[str | None, str] = {"point": ".", "comma": ","}
DEFAULT_ENCODING = "utf-8-sig"
DEFAULT_TARGET_NAMES = ("label", "labels", "target", "targets", "class", "y")
_MISSING_TEXT = frozenset({"", "na", "n/a", "n.a.", "#n/a", "#na", "nan", "<na>", "null", "?"})
# These mean a missing number or date, but are plausible names of a class or category.
_MISSING_NUMBER = _MISSING_TEXT | {"none", "nat", "\\n", ".", "-", "--", "\u2013", "\u2014"}


class ReadOptions(NamedTuple):
    """Options for reading a data file.

    Attributes:
        target: Name of the label column or array. None searches `DEFAULT_TARGET_NAMES`.
        ignore: Names of the columns or arrays to exclude from the features.
        id_column: Name of the column or array that identifies the rows.
        categorical: Names of the columns to read as categories, whatever they contain.
        numeric: Names of the columns to read as numbers, even if they resemble row identifiers.
        missing_values: Text of the cells that are missing, besides empty ones. None uses defaults.
        read_labels: Whether to read the labels. If False, the file does not need to have any.
        decimal_mark: "." or ",". None detects it from the file.
        date_order: One of `DATE_ORDERS`. None detects it from the file.
        encoding: Encoding of a text file.
        sheet: Name of the worksheet in an .xlsx file. None detects it.
        feature_names: Names of the columns that a trained model reads.
        feature_count: Number of inputs of a trained model, or None for the training file.
        array_name: Name of the matrix in the .npz file on which a model was trained.
    """

    target: str | None = None
    ignore: Sequence[str] = ()
    id_column: str | None = None
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
    missing_values: Sequence[str] | None = None
    read_labels: bool = True
    decimal_mark: str | None = None
    date_order: str | None = None
    encoding: str = DEFAULT_ENCODING
    sheet: str | None = None
    feature_names: Sequence[str] | None = None
    feature_count: int | None = None
    array_name: str | None = None

    def get_missing_tokens(self, *, is_text: bool) -> frozenset[str]:
        """Return the lowercase spellings of a missing value among text, or among other values."""
        if self.missing_values is not None:
            return frozenset({"", *(token.strip().lower() for token in self.missing_values)})
        return _MISSING_TEXT if is_text else _MISSING_NUMBER
