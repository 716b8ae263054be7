"""Tests of a sweep's summary.csv and printed table."""

import math
from pathlib import Path

import pytest

from lightning_qn.outputs.job_record import JobRecord
from lightning_qn.outputs.sweep_summary import summarize_sweep


def make_record(job_number, override, loss=None, metrics=None):
    """Return the record of a finished job, or without `loss` that of a failed job."""
    record = JobRecord(
        directory=Path(f"job{job_number}"),
        sweep_id="sweep",
        job_number=job_number,
        overrides={"seed": "0", "+name": override},
        metric="loss",
        sign=1,
        error="=failure" if loss is None else None,
    )
    if loss is not None:
        record.result = {
            "loss": loss,
            "reason": "max_epochs",
            "iterations": 20,
            "evaluations": 23,
            "seconds": 1.5,
            "world_size": 1,
            "metrics": metrics or {},
        }
    return record


@pytest.mark.slow
def test_summary_ranks_jobs_and_keeps_integers_nan_and_escaped_text(tmp_path, capsys):
    records = [
        make_record(0, "-1"),
        make_record(1, "1e-3", loss=math.nan, metrics={"nonzero_weights": 7}),
        make_record(2, "'@a,b'", loss=0.1 + 0.2),
    ]
    summarize_sweep(tmp_path, records)
    assert (tmp_path / "summary.csv").read_bytes().decode().split("\r\n") == [
        "rank,job,'+name,loss,reason,iterations,evaluations,seconds,world_size,folder,error,"
        "nonzero_weights",
        '1,2,"\'@a,b",0.30000000000000004,max_epochs,20,23,1.5,1,job2,,',
        "2,1,0.001,nan,max_epochs,20,23,1.5,1,job1,,7",
        ",0,-1,,failed,,,,,job0,'=failure,",
        "",
    ]
    assert capsys.readouterr().out.splitlines()[1:7] == [
        "Jobs by loss, best first:",
        "rank  job  +name  loss  reason      iterations  seconds",
        "1     2    @a,b   0.3   max_epochs  20          1.50",
        "2     1    0.001  nan   max_epochs  20          1.50",
        "      0    -1           failed",
        "Job 0 failed. =failure",
    ]
