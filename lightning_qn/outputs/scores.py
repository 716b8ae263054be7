"""Reading and formatting of result.json, without importing Lightning."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning_qn.errors import UsageError, describe_unknown_choice

RESULT_FILENAME = "result.json"

_TOP_LEVEL_METRICS = ("loss", "seconds", "iterations", "evaluations")


def read_result(output_directory: Path) -> dict[str, Any]:
    """Return the contents of a run's result.json."""
    return dict(json.loads((output_directory / RESULT_FILENAME).read_text()))


def get_metric_value(result: Mapping[str, Any], metric: str) -> float:
    """Return the value of `metric` in `result`, or raise `UsageError` if it has none."""
    check_metric_name(metric, result["metrics"])
    return float(result[metric] if metric in _TOP_LEVEL_METRICS else result["metrics"][metric])


def check_metric_name(metric: str, logged_names: Iterable[str]) -> None:
    """Raise `UsageError` unless `metric` is in `logged_names` or is a metric of every result."""
    valid_names = {*_TOP_LEVEL_METRICS, *logged_names}
    if metric not in valid_names:
        raise UsageError(describe_unknown_choice("metric", str(metric), valid_names))


def format_summary(result: Mapping[str, Any]) -> str:
    """Return two lines: why the run stopped, and its objective and metrics."""
    values = [f"Objective {result['loss']:.9g}"]
    for name, value in result["metrics"].items():
        values.append(f"{name} {value:,}" if isinstance(value, int) else f"{name} {value:.4g}")
    return (
        f"Stopped ({result['reason']}) after {result['iterations']:,} iterations and "
        f"{result['seconds']:.1f} s. {result['message']}\n{', '.join(values)}."
    )
