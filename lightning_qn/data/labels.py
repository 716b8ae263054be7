"""Raw labels from a data file, and their conversion to numbers or text."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lightning_qn.data.numerals import parse_numbers
from lightning_qn.data.options import ReadOptions
from lightning_qn.data.problems import describe_cells
from lightning_qn.data.text import normalize_text

# Digit strings that do not round-trip through a float: a leading zero, or 16 digits or more.
_IDENTIFIER_PATTERN = re.compile(r"0\d+|\d{16,}")


class Labels(NamedTuple):
    """Labels as they appear in a file, with their locations for error messages.

    Attributes:
        values: Numbers or strings, of shape (rows,) unless `codes` is given.
        row_numbers: One-based row number of each label, of shape (rows,).
        column_name: Name of the label column or array, or None for a LIBSVM file.
        decimal_mark: Decimal mark of numbers that are stored as strings.
        codes: Each row's index into `values`, which are then normalized strings.
    """

    values: NDArray[Any]
    row_numbers: NDArray[np.int64]
    column_name: str | None = None
    decimal_mark: str = "."
    codes: NDArray[Any] | None = None

    def raise_invalid(
        self, is_invalid: NDArray[np.bool_], template: str, hint: str = ""
    ) -> NoReturn:
        """Raise a ValueError that locates the invalid labels.

        Args:
            is_invalid: Mask of shape (rows,), with at least one true element.
            template: The message for one row, in which "{label}" is replaced by the label.
            hint: How to correct the labels.
        """

        def describe_label(index: int) -> str:
            value = self.values[index if self.codes is None else self.codes[index]]
            if self.values.dtype.kind == "f":
                return template.format(label=f"{value:.15g}")
            return template.format(label=repr(normalize_text(value)[:60]))

        raise ValueError(
            describe_cells(is_invalid, self.row_numbers, self.column_name, describe_label, hint)
        )

    def factorize(self) -> tuple[list[str], NDArray[Any]]:
        """Return the distinct labels as normalized text, and each row's index into that list."""
        if self.codes is not None:
            return self.values.tolist(), self.codes
        index_by_value: dict[Any, int] = {}
        codes = [
            index_by_value.setdefault(value, len(index_by_value)) for value in self.values.tolist()
        ]
        return [normalize_text(value) for value in index_by_value], np.array(codes)

    def to_numbers(self) -> NDArray[np.float64]:
        """Return the labels as floats of shape (rows,), with NaN for non-numeric labels."""
        if self.values.dtype.kind in "iuf":
            return self.values.astype(np.float64, copy=False)
        texts, codes = self.factorize()
        numbers: NDArray[np.float64] = parse_numbers(pa.array(texts), self.decimal_mark)[codes]
        return numbers

    def has_identifiers(self) -> bool:
        """Return whether any label is a digit string that a float cannot preserve, such as 007."""
        if self.values.dtype.kind == "f":
            return False
        texts, _ = self.factorize()
        return any(_IDENTIFIER_PATTERN.fullmatch(text) for text in texts)

    def select_rows(self, is_selected: NDArray[np.bool_]) -> "Labels":
        """Return the labels of the selected rows."""
        labels = self._replace(row_numbers=self.row_numbers[is_selected])
        if self.codes is None:
            return labels._replace(values=self.values[is_selected])
        used_codes, codes = np.unique(self.codes[is_selected], return_inverse=True)
        return labels._replace(values=self.values[used_codes], codes=codes)

    def find_missing(self, options: ReadOptions) -> NDArray[np.bool_]:
        """Return a mask of the labels that are empty or spell a missing value, such as NA."""
        if self.values.dtype.kind in "iuf":
            is_listed = np.isin(self.values, parse_missing_numbers(options))
            return np.asarray(is_listed | ~np.isfinite(self.values))
        texts, codes = self.factorize()
        is_word = np.isnan(parse_numbers(pa.array(texts), self.decimal_mark))
        words = {texts[index].lower() for index in np.flatnonzero(is_word)}
        tokens = options.get_missing_tokens(is_text=False)
        if is_word.all() or not words <= tokens:
            tokens = options.get_missing_tokens(is_text=True)
        is_missing: NDArray[np.bool_] = np.array([text.lower() in tokens for text in texts])[codes]
        return is_missing

    def check_missing(self, options: ReadOptions) -> None:
        """Raise ValueError if a label is missing."""
        is_missing = self.find_missing(options)
        if not is_missing.any():
            return
        hint = "Fill it in, or remove the row."
        if (is_missing & ~self.find_missing(options._replace(missing_values=[]))).any():
            hint += " If it is the name of a class, set data.missing_values=[]."
        self.raise_invalid(is_missing, "the label is missing ({label}).", hint)


def parse_missing_numbers(options: ReadOptions) -> list[float]:
    """Return the numbers among `options.missing_values`, such as -999."""
    if not options.missing_values:
        return []
    numbers = parse_numbers(pa.array(list(options.missing_values)), ".")
    return [number for number in numbers.tolist() if not np.isnan(number)]


def concatenate_labels(chunk_labels: Sequence[Labels]) -> Labels:
    """Concatenate the labels of consecutive chunks of one file. They must have no `codes`."""
    return chunk_labels[0]._replace(
        values=np.concatenate([labels.values for labels in chunk_labels]),
        row_numbers=np.concatenate([labels.row_numbers for labels in chunk_labels]),
    )
