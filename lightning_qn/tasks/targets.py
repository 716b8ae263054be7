"""Inference of the model kind and the classes from a file's labels, and encoding of labels."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_qn import validation
from lightning_qn.data.labels import Labels
from lightning_qn.data.text import ENCODING_HINT, fold_text, has_decoding_error

MODEL_KINDS = ("logistic", "softmax", "least_squares")
MAX_CLASS_COUNT = 100_000
# Up to this many distinct integer or text labels are always treated as classes.
_SMALL_CLASS_COUNT = 10
# More distinct integers are classes if they are consecutive and average this many rows each.
_MIN_ROWS_PER_CLASS = 5
_KIND_HINT = "Set model.kind=softmax or model.kind=least_squares."
_UNKNOWN_LABEL_TEMPLATE = "the label {label} does not occur in the training file."


class Targets(NamedTuple):
    """The model kind and its label encoding.

    Attributes:
        kind: One of `MODEL_KINDS`.
        classes: Numbers or strings in ascending order. Empty for least squares.
        match_case: Whether labels that differ only in letter case, character width, spacing or a
            trailing period are distinct classes.
    """

    kind: str
    classes: list[Any]
    match_case: bool = True

    @property
    def output_count(self) -> int:
        """The number of model outputs."""
        return len(self.classes) if self.kind == "softmax" else 1

    @property
    def has_text_classes(self) -> bool:
        """Whether the classes are strings."""
        return bool(self.classes) and isinstance(self.classes[0], str)

    def encode_labels(self, labels: Labels) -> NDArray[Any]:
        """Return class indices, or regression targets for least squares, of shape (rows,).

        Raises:
            ValueError: If a label is not one of the classes, or is not a number where required.
        """
        if self.has_text_classes:
            return self._encode_text_labels(labels)
        numbers = labels.to_numbers()
        if np.isnan(numbers).any():
            labels.raise_invalid(np.isnan(numbers), "the label {label} is not a number.")
        if not self.classes:
            return numbers
        if self.classes in ([0, 1], [-1, 1]):  # both 0 and -1 denote the negative class
            numbers = np.where(np.isin(numbers, (0, -1)), self.classes[0], numbers)
        is_unknown = ~np.isin(numbers, self.classes)
        if is_unknown.any():
            labels.raise_invalid(is_unknown, _UNKNOWN_LABEL_TEMPLATE)
        return np.searchsorted(self.classes, numbers)

    def _encode_text_labels(self, labels: Labels) -> NDArray[Any]:
        get_key = str if self.match_case else fold_text
        index_by_key = {get_key(name): index for index, name in enumerate(self.classes)}
        texts, codes = labels.factorize()
        class_indices = np.array([index_by_key.get(get_key(text), -1) for text in texts])[codes]
        if (class_indices < 0).any():
            labels.raise_invalid(class_indices < 0, _UNKNOWN_LABEL_TEMPLATE)
        return np.asarray(class_indices)


def infer_targets(kind: str, labels: Labels, match_case: bool | None = None) -> Targets:
    """Determine the model kind and the classes from the training labels.

    Args:
        kind: One of `MODEL_KINDS`, or "auto" to infer it.
        labels: The labels of all training rows.
        match_case: See `Targets`. With None, labels for which it would matter are an error.

    Raises:
        ValueError: If the labels are ambiguous or incompatible with `kind`.
    """
    validation.check_choice("model.kind", kind, ("auto", *MODEL_KINDS))
    if kind == "least_squares":
        return Targets(kind, classes=[])
    numbers = labels.to_numbers()
    row_count = len(numbers)
    is_text = np.isnan(numbers)
    classes: list[Any]
    if is_text.any() or (not _has_fractions(numbers) and labels.has_identifiers()):
        if kind == "auto":
            _check_mixed_labels(labels, is_text)
        classes = _find_text_classes(labels, match_case)
        if kind == "auto" and len(classes) > max(_SMALL_CLASS_COUNT, row_count / 2):
            raise ValueError(
                f"{row_count:,} rows have {len(classes):,} distinct labels, which look like row "
                "identifiers. Check data.target, or set model.kind=softmax."
            )
    else:
        distinct_values = np.unique(numbers)
        if kind == "auto" and _is_regression(distinct_values, row_count):
            return Targets("least_squares", classes=[])
        classes = distinct_values.tolist()
    if kind == "auto":
        kind = "logistic" if len(classes) <= 2 else "softmax"
    _check_class_count(kind, classes)
    return Targets(kind, classes, match_case=bool(match_case))


def _has_fractions(numbers: NDArray[np.float64]) -> bool:
    return bool((numbers % 1).any())


def _check_mixed_labels(labels: Labels, is_text: NDArray[np.bool_]) -> None:
    """Reject likely typos among numbers, which would turn all numbers into classes."""
    if 0 < 2 * is_text.sum() < len(is_text):
        labels.raise_invalid(
            is_text,
            "{label} is text among numbers.",
            "Correct the label, or set model.kind=softmax to treat all labels as classes.",
        )


def _find_text_classes(labels: Labels, match_case: bool | None) -> list[str]:
    """Return the sorted class names. Each class is named by its first spelling in the file."""
    texts, codes = labels.factorize()
    class_by_key: dict[str, str] = {}
    for code, text in enumerate(texts):
        if has_decoding_error(text):
            labels.raise_invalid(codes == code, "{label} is not UTF-8.", ENCODING_HINT)
        key = text if match_case else fold_text(text)
        first_spelling = class_by_key.setdefault(key, text)
        if first_spelling != text and match_case is None:
            labels.raise_invalid(
                codes == code,
                "{label} differs from an earlier label only in letter case, character width, "
                "spacing or a trailing period.",
                "Set data.match_case=false to merge them, or true to keep them distinct.",
            )
    return sorted(class_by_key.values())


def _check_class_count(kind: str, classes: list[Any]) -> None:
    class_count = len(classes)
    if class_count == 1:
        label = repr(classes[0]) if isinstance(classes[0], str) else f"{classes[0]:.15g}"
        raise ValueError(f"every row has the label {label}, but at least 2 classes are required.")
    if kind == "logistic" and class_count > 2:
        raise ValueError(f"model.kind=logistic needs 2 classes, got {class_count:,}. {_KIND_HINT}")
    if class_count > MAX_CLASS_COUNT:
        raise ValueError(
            f"there are {class_count:,} classes, and the limit is {MAX_CLASS_COUNT:,}."
        )


def _is_regression(distinct_values: NDArray[np.float64], row_count: int) -> bool:
    """Return whether sorted labels are regression targets, or raise ValueError if ambiguous."""
    value_count = len(distinct_values)
    if value_count > 2 and _has_fractions(distinct_values):
        return True
    if value_count <= _SMALL_CLASS_COUNT:
        return False
    minimum, maximum = distinct_values[0], distinct_values[-1]
    is_consecutive = minimum in (0, 1) and maximum - minimum + 1 == value_count
    if is_consecutive and row_count >= _MIN_ROWS_PER_CLASS * value_count:
        return False
    raise ValueError(
        f"the labels are {value_count:,} distinct integers from {minimum:.15g} to {maximum:.15g}, "
        f"which could be classes or regression targets. {_KIND_HINT}"
    )
