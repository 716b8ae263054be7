"""A seeded division of a file's rows into training and validation rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def split_rows(
    strata: NDArray[Any], val_fraction: float, seed: int
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the ascending indices of the training rows and of the validation rows.

    Each stratum contributes `val_fraction` of its rows, to within one row, and keeps at least one
    for training. scikit-learn's stratified split would reject a class with a single row.

    Args:
        strata: Each row's class index, or zeros for no stratification.
        val_fraction: The fraction of the rows to use for validation.
        seed: The seed, which alone determines the split on every rank.

    Raises:
        ValueError: If no row is left for validation.
    """
    row_count = len(strata)
    order = np.random.default_rng(seed).permutation(row_count)
    order = order[np.argsort(strata[order], kind="stable")]
    is_selected = np.diff(np.floor(np.arange(row_count + 1) * val_fraction + 0.5)) > 0
    stratum_starts = np.flatnonzero(np.diff(strata[order], prepend=-1))
    has_no_training_row = np.logical_and.reduceat(is_selected, stratum_starts)
    is_selected[stratum_starts[has_no_training_row]] = False
    if not is_selected.any():
        raise ValueError(
            f"data.val_fraction must leave at least one of the {row_count:,} rows for validation, "
            f"got {val_fraction}."
        )
    return np.sort(order[~is_selected]), np.sort(order[is_selected])
