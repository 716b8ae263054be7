"""Execution of one job, in the current process or in a subprocess."""

import gc
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from functools import cache
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import FrameType
from typing import Any

from omegaconf import DictConfig, OmegaConf

from lightning_qn.cli import hydra_internals
from lightning_qn.cli.resolvers import register_resolvers
from lightning_qn.errors import UsageError

_JOB_FILENAME = "job.pickle"
_ERROR_FILENAME = "error.txt"


def run_in_process(config: DictConfig) -> float | None:
    """Run the job and return its metric on rank 0. A `UsageError` exits without a traceback."""
    try:
        return _import_run_training()(config)
    except UsageError as error:
        sys.exit(f"Error: {error}")


def run_in_subprocess(config: DictConfig) -> str | None:
    """Run the current job of a sweep in a subprocess.

    In the sweep's own process, each rank that ddp launches would run the whole sweep again, and a
    crash would end the sweep. On Linux the subprocess is forked, which saves the import time.

    Returns:
        The error message if the job failed, and otherwise None.
    """
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    _import_run_training()
    job = {"config": OmegaConf.to_container(config), "hydra": hydra_internals.export_hydra_config()}
    with tempfile.TemporaryDirectory() as directory:
        job_path = Path(directory, _JOB_FILENAME)
        job_path.write_bytes(pickle.dumps(job))
        process = context.Process(target=_run_job_file, args=(job_path,))
        process.start()
        _join_and_forward_signals(process)
        if not process.exitcode:
            return None
        error_path = job_path.with_name(_ERROR_FILENAME)
        if error_path.exists():
            return error_path.read_text(encoding="utf-8")
    if process.exitcode < 0:
        return f"It was killed by {signal.Signals(-process.exitcode).name}."
    return f"It exited with status {process.exitcode}."


@cache
def _import_run_training() -> Callable[[DictConfig], float | None]:
    """Import the training code, and with it Lightning, which takes seconds."""
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # Hides the font cache warning.
    # The imports create half a million long-lived objects, which the collector need never scan.
    gc.disable()
    from lightning_qn.cli.run import run_training

    gc.freeze()
    gc.enable()
    return run_training


def _get_requeue_signals() -> list[int]:
    """Return the user signals that have a handler, such as submitit's for a timeout."""
    signal_numbers = [getattr(signal, name, None) for name in ("SIGUSR1", "SIGUSR2")]
    return [number for number in signal_numbers if number and callable(signal.getsignal(number))]


def _join_and_forward_signals(process: BaseProcess) -> None:
    """Wait for `process`. On a signal, let it save a checkpoint and then exit.

    A second SIGINT or SIGTERM kills it. The handler of a requeue signal runs once it has exited.
    """
    requeue_signals = _get_requeue_signals()
    received_signals: list[int] = []

    def forward_signal(signal_number: int, frame: FrameType | None) -> None:
        received_signals.append(signal_number)
        if len(received_signals) == 1:
            process.terminate()
        elif not set(received_signals).intersection(requeue_signals):
            process.kill()

    previous_handlers = {
        signal_number: signal.signal(signal_number, forward_signal)
        for signal_number in (signal.SIGINT, signal.SIGTERM, *requeue_signals)
    }
    try:
        process.join()
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
    for signal_number in set(received_signals).intersection(requeue_signals):
        signal.raise_signal(signal_number)
    if received_signals:
        sys.exit(128 + received_signals[0])


def _run_job_file(job_path: Path) -> None:
    """Run one rank of the pickled job. If it fails, write the error message next to `job_path`."""
    hydra_internals.set_rank_command(__spec__, [str(job_path)])
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # submitit's handler ignores SIGTERM.
    for signal_number in _get_requeue_signals():  # Only the parent process requeues the job.
        signal.signal(signal_number, signal.SIG_IGN)
    if os.environ.get("SLURM_NTASKS") == "1":
        # Under any other job name, Lightning expects srun to launch the ranks.
        os.environ["SLURM_JOB_NAME"] = "interactive"
    job = pickle.loads(job_path.read_bytes())
    hydra_internals.restore_hydra_config(job["hydra"])
    register_resolvers()
    error_path = job_path.with_name(_ERROR_FILENAME)
    try:
        _import_run_training()(OmegaConf.create(job["config"]))
    except UsageError as error:
        error_path.write_text(str(error), encoding="utf-8")
        sys.exit(f"Error: {error}")
    except Exception as error:
        error_path.write_text(f"{type(error).__name__}: {error}", encoding="utf-8")
        sys.exit(traceback.format_exc())


if __name__ == "__main__":  # The entry point of the ranks that Lightning launches.
    _run_job_file(Path(sys.argv[1]))
