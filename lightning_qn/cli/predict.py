"""Apply a model saved by task=linear to a data file, and write one CSV row per input row."""

import argparse
import csv
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lightning_qn.data.options import DATE_ORDERS, DECIMAL_MARKS, DEFAULT_ENCODING, ReadOptions
from lightning_qn.data.reader import prefix_errors_with_path
from lightning_qn.data.text import escape_spreadsheet_cell
from lightning_qn.tasks.prediction import Predictions, iter_predictions, read_input_chunks
from lightning_qn.tasks.saved_model import SavedModel, load_model

# A spreadsheet preserves such an identifier, and an apostrophe would break a join on it.
_PLAIN_INTEGER_PATTERN = re.compile(r"0|-?[1-9][0-9]{0,14}")


def main() -> None:
    """Run the command with the arguments in `sys.argv`, and exit with a message on an error."""
    arguments = _parse_arguments()
    try:
        model = load_model(arguments.model)
        _check_output_path(arguments.output, input_paths=[arguments.model, arguments.data])
        options = ReadOptions(
            ignore=arguments.ignore,
            decimal_mark=DECIMAL_MARKS.get(arguments.decimal),
            date_order=arguments.date_order,
            encoding=arguments.encoding,
            sheet=arguments.sheet,
        )
        rows = _iter_csv_rows(model, arguments.data, options, escape_text=not arguments.raw)
        _write_csv(rows, arguments.output)
    except BrokenPipeError:
        sys.exit(1)
    except (ValueError, LookupError, OSError) as error:
        sys.exit(f"Error: {error}")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the model.pt in a run's output directory")
    parser.add_argument("data", type=Path, help="the data file; labels are optional and ignored")
    parser.add_argument("-o", "--output", type=Path, help="the CSV file (default: standard output)")
    parser.add_argument("--raw", action="store_true", help="do not escape text for spreadsheets")
    parser.add_argument("--ignore", nargs="+", default=[], help="same as data.ignore in training")
    parser.add_argument("--decimal", choices=DECIMAL_MARKS, help="same as data.decimal")
    parser.add_argument("--encoding", default=DEFAULT_ENCODING, help="same as data.encoding")
    parser.add_argument("--date-order", choices=DATE_ORDERS, help="same as data.date_order")
    parser.add_argument("--sheet", help="same as data.sheet")
    return parser.parse_args()


def _check_output_path(output_path: Path | None, input_paths: list[Path]) -> None:
    if output_path is None or not output_path.exists():
        return
    if any(path.exists() and output_path.samefile(path) for path in input_paths):
        raise ValueError(f"the output would overwrite the input {output_path}")


def _iter_csv_rows(
    model: SavedModel, data_path: Path, options: ReadOptions, *, escape_text: bool
) -> Iterator[list[Any]]:
    """Yield the header, and then each input row's identifier, prediction and probabilities."""
    class_labels = [
        int(label) if isinstance(label, float) and label.is_integer() else label
        for label in model.targets.classes
    ]
    header: list[Any] = ["prediction", *(f"p({label})" for label in class_labels)]
    format_identifier = _escape_identifier if escape_text else str
    if escape_text:
        class_labels = [escape_spreadsheet_cell(label) for label in class_labels]
    with prefix_errors_with_path(data_path):
        chunks = read_input_chunks(model, data_path, options, notify=_print_note)
        for batch_index, batch in enumerate(iter_predictions(model, chunks)):
            if batch_index == 0:
                if batch.identifiers is not None and model.id_column is not None:
                    header.insert(0, format_identifier(model.id_column))
                elif model.id_column is not None:
                    _print_note(f"{data_path} has no column {model.id_column!r} to copy.")
                yield header
            rows = _format_predictions(batch, class_labels)
            if batch.identifiers is not None:
                for row, identifier in zip(rows, batch.identifiers, strict=True):
                    row.insert(0, format_identifier(identifier))
            yield from rows


def _format_predictions(batch: Predictions, class_labels: list[Any]) -> list[list[Any]]:
    targets = batch.targets.tolist()
    if batch.probabilities is None:
        return [[value] for value in targets]
    return [
        [class_labels[index], *probabilities]
        for index, probabilities in zip(targets, batch.probabilities.tolist(), strict=True)
    ]


def _escape_identifier(text: str) -> object:
    return text if _PLAIN_INTEGER_PATTERN.fullmatch(text) else escape_spreadsheet_cell(text)


def _print_note(line: str) -> None:
    print(line, file=sys.stderr)


def _write_csv(rows: Iterable[list[Any]], output_path: Path | None) -> None:
    """Write `rows` to `output_path` or standard output, only after all were produced."""
    with tempfile.TemporaryFile("w+", newline="", encoding="utf-8") as temporary_file:
        csv.writer(temporary_file, lineterminator="\n").writerows(rows)
        temporary_file.seek(0)
        if output_path is None:
            shutil.copyfileobj(temporary_file, sys.stdout)
        else:
            with output_path.open("w", newline="", encoding="utf-8") as output_file:
                shutil.copyfileobj(temporary_file, output_file)
