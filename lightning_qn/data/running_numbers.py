"""Detection of columns that number the rows, which leak the label if the rows are sorted by it.

The values cannot distinguish a customer number from a dose of 1, 2, 3, and so on. A column is
therefore a feature unless its name or the order of the labels is further evidence.
"""

import re

import numpy as np
from numpy.typing import NDArray

from lightning_qn.data.labels import Labels

_SAMPLE_SIZE = 1000
_MIN_DISTINCT_FRACTION = 0.9
# Random integers are all distinct with a probability below exp(-count**2 / (2 * range)).
_MIN_DISTINCTNESS_EXPONENT = 9
_ENTITY = (
    "account|acct|applicant|booking|case|claim|client|cliente|contract|cust|customer|emp|employee"
    "|entry|individual|instance|invoice|item|kunde|kunden|line|loan|member|obs|observation|order"
    "|participant|passenger|patient|person|policy|product|receipt|record|ref|reference|respondent"
    "|row|sample|seq|serial|sku|student|subject|ticket|transaction|txn|user|visitor"
)
_SUFFIX = "#|code|id|idx|index|key|no|nr|num|number|nummer"
# These patterns apply to the lowercase words of a name, joined by spaces.
_IDENTIFIER_NAME_PATTERN = re.compile(
    rf"\bid\b|\b(?:{_ENTITY}) ?(?:{_SUFFIX})$|^(?:idx|index|key|nr|row|uid)$| (?:key|nr)$|#$"
)
_ENTITY_NAME_PATTERN = re.compile(rf"^(?:{_ENTITY})$|\b(?:{_SUFFIX})$")
_QUANTITY_NAME_PATTERN = re.compile(
    r"^[a-hj-z]$|\b(?:age|amount|angle|area|atomic|concentration|cost|count|cycle|date|day|degree"
    r"|depth|distance|dosage|dose|duration|epoch|feature|frequency|height|hour|income|iteration"
    r"|length|load|mass|minute|month|period|pressure|price|quantity|quarter|radius|rate|score"
    r"|second|size|speed|step|t|temp|temperature|tenure|time|timestamp|voltage|volume|wavelength"
    r"|week|weight|width|x|year|cm|hz|kg|km|mg|ml|mm|ms|nm)s?\b"
)


def is_running_number(
    name: str, values: NDArray[np.float64], labels: Labels | None, *, is_only: bool
) -> bool:
    """Return whether a column of distinct integers identifies the rows.

    A name such as "CustomerID" suffices. Otherwise the values must be too dense to be distinct by
    chance, the name must not be that of a quantity, and either the name is one such as "customer"
    or the column sorts the labels.

    Args:
        name: The column's name.
        values: The column's values of shape (rows,), with NaN for a missing cell.
        labels: The labels of the same rows, or None if they are invalid.
        is_only: Whether no other feature exists, as in a curve fit. Only a name such as
            "CustomerID" then excludes the column.
    """
    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|#", name)).lower()
    has_identifier_name = bool(_IDENTIFIER_NAME_PATTERN.search(words))
    if not has_identifier_name and (is_only or _QUANTITY_NAME_PATTERN.search(words)):
        return False
    for sample in (values[:_SAMPLE_SIZE], values):  # the first pass rejects most columns quickly
        sample = sample[~np.isnan(sample)]
        if len(sample) < 4 or (sample != np.floor(sample)).any():
            return False
        span = np.ptp(sample) + 1
        if span < _MIN_DISTINCT_FRACTION * len(sample):
            return False
    distinct_count = 1 + np.count_nonzero(np.diff(np.sort(sample)))
    if has_identifier_name:
        return bool(distinct_count > _MIN_DISTINCT_FRACTION * len(sample))
    if distinct_count < len(sample) or len(sample) ** 2 / (2 * span) <= _MIN_DISTINCTNESS_EXPONENT:
        return False
    if _ENTITY_NAME_PATTERN.search(words):
        return True
    return labels is not None and _is_sorted_by_label(labels, np.argsort(values)[: len(sample)])


def _is_sorted_by_label(labels: Labels, row_indices: NDArray[np.intp]) -> bool:
    """Return whether, in the order of `row_indices`, the labels are monotonic or grouped."""
    keys = labels.to_numbers()
    if np.isnan(keys).any():
        _, keys = labels.factorize()
    differences = np.diff(keys[row_indices].astype(np.float64))
    if (differences >= 0).all() or (differences <= 0).all():
        return True
    # Two groups per class allow for two sorted files that were concatenated.
    group_count = 1 + np.count_nonzero(differences)
    return bool(group_count <= min(2 * len(np.unique(keys)), len(row_indices) / 3))
