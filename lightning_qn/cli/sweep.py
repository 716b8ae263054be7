"""Sweeps: running each job in a subprocess, and reporting on all of them at the end."""

import sys
from pathlib import Path
from typing import Any, ClassVar

from filelock import BaseFileLock
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import DictConfig
from typing_extensions import override

from lightning_qn.cli.direction import check_sweep_direction
from lightning_qn.cli.job import run_in_subprocess
from lightning_qn.cli.output_directory import OutputDirectory
from lightning_qn.errors import UsageError
from lightning_qn.outputs.job_record import JobRecord, read_job_records

_SWEEP_CONFIG = "multirun.yaml"
_SWEEP_OUTPUTS = ("summary.csv", "curves.png", "optimization_results.yaml", _SWEEP_CONFIG)


class SweepDirectoryCallback(Callback):
    """A Hydra callback that prepares the sweep's directory, which Hydra exposes only to callbacks.

    Attributes:
        directory: The directory of the current sweep, or None if no sweep has started.
        lock: The lock on that directory, which `report_sweep` releases.
    """

    directory: ClassVar[Path | None] = None
    lock: ClassVar[BaseFileLock | None] = None

    @override
    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        directory = OutputDirectory(Path(config.hydra.sweep.dir).resolve(), "hydra.sweep.dir")
        try:
            check_sweep_direction(config)
            SweepDirectoryCallback.lock = directory.acquire_lock()
            _archive_previous_sweep(directory)
        except UsageError as error:  # Hydra would only warn about an exception.
            sys.exit(f"Error: {error}")
        SweepDirectoryCallback.directory = directory.path


def _archive_previous_sweep(directory: OutputDirectory) -> None:
    """Move the summary and the config of a previous sweep. Each job archives its own outputs."""
    has_previous_sweep = (directory.path / _SWEEP_CONFIG).exists()
    previous_outputs = directory.select_existing(_SWEEP_OUTPUTS) if has_previous_sweep else []
    directory.check_no_user_files(_SWEEP_OUTPUTS, previous_outputs)
    if previous_outputs:
        directory.archive_files(previous_outputs)


def run_sweep_job(config: DictConfig, sweep_id: str) -> float:
    """Run one job and return its metric, or the worst possible value if it fails."""
    try:
        check_sweep_direction(config)  # A swept metric differs from that of the sweep's config.
    except UsageError as error:
        sys.exit(f"Error: {error}")
    hydra_config = HydraConfig.get()
    overrides = {}
    for argument in hydra_config.overrides.task:
        key, _, value = argument.partition("=")
        overrides[key] = value
    record = JobRecord(
        directory=Path(hydra_config.runtime.output_dir),
        sweep_id=sweep_id,
        job_number=hydra_config.job.num,
        overrides=overrides,
        metric=config.metric,
        sign=-1 if config.direction == "maximize" else 1,
        error="It was interrupted.",  # Remains on disk if the sweep exits during the job.
    )
    record.write()
    record.error = run_in_subprocess(config)
    record.write()
    record.load_result()
    return record.sign * record.cost


def report_sweep(sweep_id: str) -> int:
    """Write and print the summary of the sweep, if any, and return the number of failed jobs."""
    directory, lock = SweepDirectoryCallback.directory, SweepDirectoryCallback.lock
    try:
        return 0 if directory is None else _summarize_jobs(directory, sweep_id)
    finally:
        if lock is not None:
            lock.release()


def _summarize_jobs(directory: Path, sweep_id: str) -> int:
    records = read_job_records(directory, sweep_id)
    if not records:
        return 0
    from lightning_qn.outputs.sweep_summary import summarize_sweep  # Imports Lightning and pandas.

    summarize_sweep(directory, records)
    return sum(1 for record in records if record.error)
