"""job.json: the record that each job of a sweep leaves in its output directory."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_qn.outputs.scores import get_metric_value, read_result

_RECORD_FILENAME = "job.json"


@dataclass
class JobRecord:
    """The overrides and the outcome of one job.

    Attributes:
        directory: The job's output directory.
        sweep_id: Distinguishes the job from those of other sweeps in the same directory.
        job_number: Hydra's index of the job.
        overrides: The job's command line overrides, with unparsed values.
        metric: The name of the metric that ranks the jobs.
        sign: 1 if the metric is minimized, and -1 if it is maximized.
        error: The error message, or None if the job succeeded.
        result: The contents of result.json. Empty before `load_result`, and for a failed job.
    """

    directory: Path
    sweep_id: str
    job_number: int
    overrides: dict[str, str]
    metric: str
    sign: int
    error: str | None
    result: dict[str, Any] = field(default_factory=dict)

    @property
    def cost(self) -> float:
        """The metric times `sign`, so that lower is better. Infinite for a failure or NaN."""
        if not self.result:
            return math.inf
        value = get_metric_value(self.result, self.metric)
        return math.inf if math.isnan(value) else self.sign * value

    def write(self) -> None:
        """Write job.json."""
        contents = {
            "sweep": self.sweep_id,
            "job": self.job_number,
            "settings": self.overrides,
            "metric": self.metric,
            "sign": self.sign,
            "error": self.error,
        }
        (self.directory / _RECORD_FILENAME).write_text(json.dumps(contents))

    def load_result(self) -> None:
        """Read `result` from result.json, unless the job failed."""
        if not self.error:
            self.result = read_result(self.directory)


def read_job_records(sweep_directory: Path, sweep_id: str) -> list[JobRecord]:
    """Return the records of the sweep's jobs, with their results, in no particular order."""
    records = []
    for path in sweep_directory.rglob(_RECORD_FILENAME):
        contents = json.loads(path.read_text())
        if contents["sweep"] != sweep_id:
            continue
        record = JobRecord(
            directory=path.parent,
            sweep_id=sweep_id,
            job_number=contents["job"],
            overrides=contents["settings"],
            metric=contents["metric"],
            sign=contents["sign"],
            error=contents["error"],
        )
        record.load_result()
        records.append(record)
    return records
