"""The summary of a sweep: summary.csv, curves.png and a printed ranking of the jobs."""

from pathlib import Path
from typing import Any

import pandas as pd

from lightning_qn.data.text import escape_spreadsheet_cell
from lightning_qn.outputs.curve import read_curve
from lightning_qn.outputs.job_record import JobRecord
from lightning_qn.outputs.plots import save_convergence_plot

_RESULT_COLUMNS = ("loss", "reason", "iterations", "evaluations", "seconds", "world_size")
_FLOAT_FORMATS = {"loss": ".9g", "seconds": ".2f"}
_DEFAULT_FLOAT_FORMAT = ".4g"


def summarize_sweep(sweep_directory: Path, records: list[JobRecord]) -> None:
    """Write summary.csv and curves.png, and print the jobs from best to worst."""
    records = sorted(records, key=_get_sort_key)
    swept_keys = _find_swept_keys(records)
    rows = [_build_row(record, rank, swept_keys) for rank, record in enumerate(records, start=1)]
    _write_csv(sweep_directory / "summary.csv", rows)
    filenames = ["summary.csv"]
    curves = {
        _format_legend_label(record, swept_keys): read_curve(record.directory)
        for record in records
        if record.result
    }
    if curves:
        save_convergence_plot(sweep_directory / "curves.png", curves, x_field="seconds")
        filenames.append("curves.png")

    metric = records[0].metric
    columns = ["rank", "job", *swept_keys, metric, "loss", "reason", "iterations", "seconds"]
    print(f"\nJobs by {metric}, best first:\n{_format_table(rows, list(dict.fromkeys(columns)))}")
    for record in records:
        if record.error:
            print(f"Job {record.job_number} failed. {record.error}")
    print(f"Files: {sweep_directory} ({', '.join(filenames)} and a directory for each job)")


def _get_sort_key(record: JobRecord) -> tuple[float, bool, int]:
    return record.cost, bool(record.error), record.job_number


def _find_swept_keys(records: list[JobRecord]) -> list[str]:
    """Return the override keys whose values differ between the jobs."""
    overrides = pd.DataFrame([record.overrides for record in records])
    return [key for key, values in overrides.items() if values.nunique(dropna=False) > 1]


def _build_row(record: JobRecord, rank: int, swept_keys: list[str]) -> dict[str, Any]:
    result = record.result or {"reason": "failed"}
    return {
        "rank": rank if record.result else None,
        "job": record.job_number,
        **_parse_overrides(record, swept_keys),
        **{column: result.get(column) for column in _RESULT_COLUMNS},
        **result.get("metrics", {}),
        "folder": str(record.directory),
        "error": record.error,
    }


def _parse_overrides(record: JobRecord, keys: list[str]) -> dict[str, int | float | str]:
    return {key: _parse_value(record.overrides.get(key, "")) for key in keys}


def _parse_value(text: str) -> int | float | str:
    try:
        number = float(text)
    except ValueError:
        return text.strip("'\"")
    return int(text) if text.lstrip("-").isdigit() else number


def _write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    """Write the union of the rows' columns, with text escaped for spreadsheets."""
    # As strings, integers stay integers and NaN stays distinct from a missing value.
    table = pd.DataFrame(
        {
            column: None if value is None else str(escape_spreadsheet_cell(value))
            for column, value in row.items()
        }
        for row in rows
    )
    table.rename(columns=escape_spreadsheet_cell).to_csv(path, index=False, lineterminator="\r\n")


def _format_legend_label(record: JobRecord, swept_keys: list[str]) -> str:
    assignments = [
        f"{key.rpartition('.')[2]}={_format_cell(value, key)}"
        for key, value in _parse_overrides(record, swept_keys).items()
    ]
    return f"{record.job_number}: {', '.join(assignments)}"


def _format_cell(value: object, column: str) -> str:
    if isinstance(value, float):
        return format(value, _FLOAT_FORMATS.get(column, _DEFAULT_FLOAT_FORMAT))
    return "" if value is None else str(value)


def _format_table(rows: list[dict[str, Any]], columns: list[str]) -> str:
    """Return the rows as left-aligned text. `DataFrame.to_string` right-aligns every cell."""
    lines = [columns]
    lines += [[_format_cell(row.get(column), column) for column in columns] for row in rows]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
