"""Setup and shutdown of each process of a run: logging, signals and the process group."""

import logging
import multiprocessing
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from lightning_qn.trainer.internals import signal_other_ranks, uses_spawn_launcher

# Tips, and messages about the devices and the stop reason, which the run reports itself.
_SUPPRESSED_MESSAGE_FRAGMENTS = (
    "Tip:",
    "PU available",
    "All distributed",
    "fit` stopped",
    "stopped after",
    "Tensor Cores",
)


class SpawnedRankCallback(Callback):
    """Process setup and shutdown for the ranks of ddp_spawn, which never enter `run_training`."""

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if uses_spawn_launcher(trainer):
            configure_lightning_logging()
            # A rank receives SIGINT when its parent dies, and a background job would ignore it.
            signal.signal(signal.SIGINT, signal.default_int_handler)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if uses_spawn_launcher(trainer):
            leave_process_group()


@contextmanager
def forward_sigterm_to_spawned_ranks(trainer: Trainer) -> Iterator[None]:
    """Under ddp_spawn, forward SIGTERM to the ranks and exit once they have saved and exited."""

    def forward_signal(signal_number: int, frame: FrameType | None) -> None:
        rank_processes = multiprocessing.active_children()
        signal_other_ranks(trainer, signal_number)
        for process in rank_processes:
            process.join()
        sys.exit(128 + signal_number)

    previous_handler = signal.getsignal(signal.SIGTERM)
    if uses_spawn_launcher(trainer):
        signal.signal(signal.SIGTERM, forward_signal)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def leave_process_group() -> None:
    """Destroy the default process group, if there is one.

    This joins gloo's threads. A thread that still runs when Python exits can abort the process.
    """
    if dist.is_available() and dist.is_initialized():
        # torch 2.6 holds the GIL while it joins the threads, which need it to free their tensors.
        time.sleep(0.1)
        dist.destroy_process_group()


def configure_lightning_logging() -> None:
    """Print each of Lightning's messages once, and suppress those that do not apply to a run."""
    logger = logging.getLogger("lightning")
    logger.propagate = False  # Hydra's root handler would print every message a second time.
    for handler in logger.handlers:
        handler.setFormatter(logging.Formatter("%(message)s"))
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(_should_log_record)
    for name in ("fabric.utilities.distributed", "pytorch.accelerators.cuda"):
        logging.getLogger(f"lightning.{name}").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", message=".*LeafSpec")


def _should_log_record(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    return not any(fragment in message for fragment in _SUPPRESSED_MESSAGE_FRAGMENTS)
