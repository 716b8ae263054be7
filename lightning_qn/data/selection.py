"""Selection and parsing of a table's feature columns, for training or for a trained model."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_qn.data import column_types
from lightning_qn.data.columns import NameIndex, find_id_index
from lightning_qn.data.encoding import ColumnEncoding, TableEncoding, fit_column_encoding
from lightning_qn.data.features import Features
from lightning_qn.data.labels import Labels
from lightning_qn.data.options import ReadOptions
from lightning_qn.data.parsing import ColumnParser, ParsedColumn
from lightning_qn.data.problems import ProblemReport
from lightning_qn.data.running_numbers import is_running_number
from lightning_qn.data.table import Column, Table
from lightning_qn.data.text import ENCODING_HINT, format_list, has_decoding_error


class ParsedTable(NamedTuple):
    """The parsed columns of a table. It is complete only if no problem was reported.

    Attributes:
        columns: The feature columns.
        labels: The labels, or None if they were not read or are invalid.
        identifiers: Text of each row's identifier, if labels were not read and the file has any.
        excluded: The name of each other column of a training file, and why it is no feature.
        id_column: The name of the identifier column, as the training file spells it.
    """

    columns: list[ParsedColumn]
    labels: Labels | None
    identifiers: list[str] | None = None
    excluded: Sequence[tuple[str, str]] = ()
    id_column: str | None = None


def parse_training_table(table: Table, options: ReadOptions, report: ProblemReport) -> ParsedTable:
    """Infer the type of each column and parse it. Invalid cells are added to `report`.

    Raises:
        ValueError: If a column name is missing, ambiguous or undecodable, or no feature remains.
    """
    name_index = NameIndex(table.names)
    target = table.columns[name_index.find_target_index(options.target)]
    reasons = _find_excluded_columns(table, name_index, target, options)
    explicit_types = _find_explicit_types(table, name_index, options)
    types: dict[Column, str] = {}
    for column in table.columns:
        if column in reasons:
            continue
        if has_decoding_error(column.name):
            raise ValueError(f"the column name {column.name!r} is not UTF-8. {ENCODING_HINT}")
        if column is target:
            continue
        if column.is_index and column not in explicit_types:
            reasons[column] = "row index"
            continue
        name_index.find_index(column.name)  # rejects duplicate names
        with report.collect_error():
            column_type = explicit_types.get(column)
            if column_type is None:
                column_type = column_types.infer_column_type(column, options)
                if column_type == "category" and column_types.is_text_identifier(column, options):
                    reasons[column] = (
                        f"nearly every row has its own text; data.categorical=[{column.name}] "
                        "includes it"
                    )
                    continue
            if column_type == "empty":
                reasons[column] = "no values"
                continue
            if column_type == "category":
                _check_category_count(column)
            types[column] = column_type

    parser = _create_parser(table, options, list(types.items()), target)
    columns: dict[Column, ParsedColumn] = {}
    for column, column_type in types.items():
        with report.collect_error():
            columns[column] = parser.parse_column(column, column_type)
    labels = _parse_labels(parser, target, report)
    running_numbers = [
        column
        for column, parsed in columns.items()
        if parsed.column_type == "number"
        and column not in explicit_types
        and is_running_number(column.name, parsed.values[:, 0], labels, is_only=len(types) == 1)
    ]
    for column in running_numbers:
        reasons[column] = f"running number; data.numeric=[{column.name}] includes it"
        del columns[column]
    excluded = [(column.name, reasons[column]) for column in table.columns if column in reasons]
    if len(excluded) == len(table.columns) - 1:
        details = "".join(f" {name!r} is excluded ({reason})." for name, reason in excluded[:12])
        raise ValueError(
            f"no column is left as a feature. The columns are {format_list(table.names)}.{details}"
        )
    id_index = find_id_index(name_index, options)
    return ParsedTable(
        list(columns.values()),
        labels,
        excluded=excluded,
        id_column=None if id_index is None else table.columns[id_index].name,
    )


def adapt_options(options: ReadOptions, features: Features) -> ReadOptions:
    """Return the options with which to read another file for a model with these `features`."""
    options = options._replace(
        feature_names=features.names,
        feature_count=len(features.columns),
        array_name=features.array_name,
    )
    if features.encoding is None:
        return options
    columns = features.encoding.columns
    return options._replace(
        feature_names=[column.name for column in columns],
        categorical=[column.name for column in columns if column.column_type == "category"],
        missing_values=features.encoding.missing_values,
    )


def parse_table_for_model(
    table: Table, features: Features, options: ReadOptions
) -> tuple[ParsedTable, TableEncoding]:
    """Parse the columns that a trained model reads, and return them with their encoding.

    Args:
        table: A validation file, or the input of a prediction.
        features: The model's input transformation.
        options: The result of `adapt_options`.

    Raises:
        ValueError: If a column is missing or has invalid cells.
    """
    features.check_format(is_libsvm=False)
    name_index = NameIndex(table.names)
    target = None
    if options.read_labels:
        target = table.columns[name_index.find_target_index(options.target)]
    encodings: Sequence[ColumnEncoding | None]
    if features.encoding is None:
        typed_columns = [
            (column, "list" if column.has_list_type else "number")
            for column in _select_numeric_columns(table, name_index, target, options)
        ]
        encodings = [None] * len(typed_columns)
    else:
        encodings = features.encoding.columns
        typed_columns = [
            (table.columns[name_index.find_index(encoding.name)], encoding.column_type)
            for encoding in features.encoding.columns
        ]

    report = ProblemReport()
    parser = _create_parser(table, options, typed_columns, target)
    columns = []
    for (column, column_type), encoding in zip(typed_columns, encodings, strict=True):
        with report.collect_error():
            columns.append(_parse_for_encoding(parser, column, column_type, encoding))
    labels = None if target is None else _parse_labels(parser, target, report)
    identifiers = None
    id_index = find_id_index(name_index, options)
    if id_index is not None and not options.read_labels:
        with report.collect_error():
            parser.check_decoding(table.columns[id_index])
            identifiers = table.columns[id_index].convert_to_text().tolist()
    report.raise_errors()
    table_encoding = features.encoding or TableEncoding(
        [fit_column_encoding(column, slice(None), match_case=True) for column in columns],
        match_case=True,
        missing_values=None,
    )
    return ParsedTable(columns, labels, identifiers), table_encoding


def _find_excluded_columns(
    table: Table, name_index: NameIndex, target: Column, options: ReadOptions
) -> dict[Column, str]:
    """Return the columns that the options exclude, each with the option's name."""
    reasons = {}
    for name in options.ignore:
        for index in name_index.find_matches(name) or [name_index.find_index(name)]:
            reasons[table.columns[index]] = "data.ignore"
    reasons.pop(target, None)
    id_index = find_id_index(name_index, options)
    if id_index is not None:
        if table.columns[id_index] is target:
            raise ValueError(f"data.id_column must differ from the target, got {target.name!r}.")
        reasons[table.columns[id_index]] = "data.id_column"
    return reasons


def _find_explicit_types(
    table: Table, name_index: NameIndex, options: ReadOptions
) -> dict[Column, str]:
    types = {table.columns[name_index.find_index(name)]: "number" for name in options.numeric}
    for name in options.categorical:
        if types.setdefault(table.columns[name_index.find_index(name)], "category") != "category":
            raise ValueError(f"data.categorical and data.numeric both contain {name!r}.")
    return types


def _check_category_count(column: Column) -> None:
    count = len(column.distinct.texts)
    if count > column_types.MAX_CATEGORY_COUNT:
        raise ValueError(
            f"column {column.name!r} has {count:,} categories, and the limit is "
            f"{column_types.MAX_CATEGORY_COUNT:,}. Merge the rare ones, or exclude it with "
            f"data.ignore=[{column.name}]."
        )


def _create_parser(
    table: Table,
    options: ReadOptions,
    typed_columns: list[tuple[Column, str]],
    target: Column | None,
) -> ColumnParser:
    """Create a parser for which numeric labels, too, are evidence of the decimal mark."""
    if target is not None and column_types.infer_column_type(target, options) == "number":
        typed_columns = [*typed_columns, (target, "number")]
    return ColumnParser(table, options, typed_columns)


def _parse_labels(parser: ColumnParser, target: Column, report: ProblemReport) -> Labels | None:
    with report.collect_error():
        return parser.parse_labels(target)
    return None


def _select_numeric_columns(
    table: Table, name_index: NameIndex, target: Column | None, options: ReadOptions
) -> list[Column]:
    """Select the columns for a model that was trained on an .npz file, or is in format 2."""
    if options.feature_names is not None:  # "v[0]" and "v[1]" select the list column "v"
        names = dict.fromkeys(
            name if name_index.find_matches(name) else re.sub(r"\[\d+\]$", "", name)
            for name in options.feature_names
        )
        return [table.columns[name_index.find_index(name)] for name in names]
    excluded_names = [*options.ignore, options.target or "", options.id_column or ""]
    excluded = {index for name in excluded_names for index in name_index.find_matches(name)}
    columns = [
        column
        for index, column in enumerate(table.columns)
        if index not in excluded and not column.is_index and column is not target
    ]
    if not columns:
        raise ValueError(f"no column is a feature. The columns are {format_list(table.names)}.")
    return columns


def _parse_for_encoding(
    parser: ColumnParser, column: Column, column_type: str, encoding: ColumnEncoding | None
) -> ParsedColumn:
    """Parse a column for `encoding`. Without one, no value can replace a missing cell."""
    if encoding is None:
        parsed = parser.parse_column(column, column_type)
        is_missing = np.asarray(np.isnan(parsed.values).any(axis=1))
        parser.check_rows(column.name, is_missing, "the value is missing.")
        return parsed
    if column_type != "list":
        return parser.parse_column(column, column_type, encoding.date_order)
    shape = (len(column.cells), len(encoding.fill_values))
    if column.cells.null_count < len(column.cells):
        parsed = parser.parse_column(column, column_type)
        if parsed.values.shape == shape:
            return parsed
        if not np.isnan(parsed.values).all():
            raise ValueError(
                f"column {column.name!r} must contain lists of length {shape[1]:,}, as in the "
                f"training file, got {parsed.values.shape[1]:,}."
            )
    return ParsedColumn(column.name, column_type, np.full(shape, np.nan))
