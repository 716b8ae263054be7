"""Descriptions of how a table's columns were read, for the user."""

from collections.abc import Sequence

import numpy as np

from lightning_qn.data.encoding import ColumnEncoding, TableEncoding, find_category_indices
from lightning_qn.data.parsing import ParsedColumn
from lightning_qn.data.text import format_list

_MAX_LISTED_COLUMNS = 60  # in a wider table, columns with the same description share a line


def describe_columns(encoding: TableEncoding, excluded: Sequence[tuple[str, str]]) -> list[str]:
    """Return indented lines with the encoding of each column, or why it is `excluded`."""
    entries = [(column.name, _describe_column(column)) for column in encoding.columns]
    entries += [(name or "(unnamed)", f"not a feature ({reason})") for name, reason in excluded]
    if len(entries) <= _MAX_LISTED_COLUMNS:
        return [f"  {name}: {description}" for name, description in entries]
    names_by_description: dict[str, list[str]] = {}
    for name, description in entries:
        names_by_description.setdefault(description, []).append(name)
    return [
        f"  {format_list(names)}: {description}"
        for description, names in names_by_description.items()
    ]


def describe_unseen_values(encoding: TableEncoding, columns: Sequence[ParsedColumn]) -> list[str]:
    """Return a line for each column with categories or missing cells that training did not have."""
    lines = []
    for column_encoding, column in zip(encoding.columns, columns, strict=True):
        if column.column_type == "category":
            indices = find_category_indices(column_encoding, column, match_case=encoding.match_case)
            if (indices < 0).any():
                texts = [column.texts[index] for index in np.flatnonzero(indices < 0).tolist()]
                lines.append(
                    f"Column {column.name!r}: {(indices < 0)[column.values].sum():,} row(s) have a "
                    f"category that training did not ({format_list(texts, max_items=6)}). It adds "
                    "nothing to their scores."
                )
        elif not column_encoding.has_missing:
            row_count = np.isnan(column.values).any(axis=1).sum()
            if row_count:
                lines.append(
                    f"Column {column.name!r}: {row_count:,} missing cell(s) get the training mean."
                )
    return lines


def _describe_column(column: ColumnEncoding) -> str:
    if column.column_type == "category":
        categories = [text[:30] for text in column.categories if text]
        description = f"category, {len(categories):,} values ({format_list(categories, 6)})"
        return f"{description} and missing cells" if "" in column.categories else description
    description = column.column_type
    if column.column_type == "list":
        description += f" of {len(column.fill_values):,} numbers"
    if column.column_type == "date":
        if column.date_order is not None:
            description += f" ({column.date_order})"
        description += f", as {', '.join(['elapsed time', *column.calendar])}"
    if column.has_missing:
        description += "; missing cells get the mean and an indicator"
    return description
