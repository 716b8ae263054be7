"""The progress bar of a run."""

import io
import logging
import math
import os
import sys
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.utilities.types import STEP_OUTPUT
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm
from typing_extensions import override

from lightning_qn.optim.dispatch import get_closure_optimizer, get_phase_schedule
from lightning_qn.outputs.curve import CurveRow, CurveWriter
from lightning_qn.trainer.internals import get_local_progress_bar_metrics

_FORMAT_WITH_TOTAL = "iteration {n_fmt}/{total_fmt} |{bar:10}| {elapsed}{postfix}"
_FORMAT_WITHOUT_BAR = "iteration {n_fmt}/{total_fmt} | {elapsed}{postfix}"
_FORMAT_WITHOUT_TOTAL = "iteration {n_fmt} | {elapsed}{postfix}"


class IterationProgressBar(ProgressBar):
    """A progress bar that counts iterations, so that it also advances within one window.

    Args:
        curve_writer: The source of the displayed values. It must precede the bar in the callbacks.
    """

    def __init__(self, curve_writer: CurveWriter) -> None:
        super().__init__()
        self._curve_writer = curve_writer
        self._bar: Any = None
        self._exit_stack = ExitStack()
        self._is_enabled = True
        self._has_rendered = False

    @override
    def disable(self) -> None:
        self._is_enabled = False

    @override
    def enable(self) -> None:
        self._is_enabled = True

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._is_enabled:
            return
        is_terminal = sys.stdout.isatty()
        refresh_seconds = 0.1 if is_terminal else 5.0
        total = _get_iteration_limit(trainer)
        format_with_total = _FORMAT_WITH_TOTAL if is_terminal else _FORMAT_WITHOUT_BAR
        if is_terminal:
            self._exit_stack.enter_context(logging_redirect_tqdm([logging.getLogger("lightning")]))
        self._bar = self._exit_stack.enter_context(
            tqdm(
                total=total,
                initial=int(self._curve_writer.latest_row.iteration),
                bar_format=_FORMAT_WITHOUT_TOTAL if total is None else format_with_total,
                file=sys.stdout if is_terminal else _LineWriter(),
                dynamic_ncols=is_terminal,
                mininterval=float(os.environ.get("TQDM_MININTERVAL", refresh_seconds)),
                miniters=0,
                delay=1e-6,  # Defers rendering to the first update, which has a loss.
            )
        )

    def on_qn_iteration(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Advance the bar to the curve's latest row."""
        row = self._curve_writer.latest_row
        if self._bar is None or row.iteration <= self._bar.n:
            return
        self._bar.set_postfix_str(_format_postfix(trainer, row), refresh=False)
        was_rendered = self._bar.update(int(row.iteration) - self._bar.n)
        if not was_rendered and not self._has_rendered:
            self._bar.refresh()
        self._has_rendered = True

    @override
    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: STEP_OUTPUT,
        batch: Any,
        batch_idx: int,
    ) -> None:
        self.on_qn_iteration(trainer, pl_module)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close_bar()

    @override
    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._close_bar()

    def _close_bar(self) -> None:
        self._exit_stack.close()
        self._bar = None


class _LineWriter(io.TextIOBase):
    """A stream that prints each distinct rendering of a bar as a complete line of stdout."""

    def __init__(self) -> None:
        self._previous_line = ""

    @override
    def write(self, text: str) -> int:
        line = text.strip()
        if line and line != self._previous_line:
            print(line, flush=True)
            self._previous_line = line
        return len(text)


def _format_postfix(trainer: Trainer, row: CurveRow) -> str:
    values = [f"loss {row.loss:.7g}", f"grad {row.grad_norm:.2e}"]
    for name, value in get_local_progress_bar_metrics(trainer).items():
        if not name.startswith(("qn/", "train")):
            values.append(f"{name} {value:.4g}")
    return ", ".join(values)


def _get_iteration_limit(trainer: Trainer) -> int | None:
    """Return the most iterations that the Trainer's limits allow, or None if that is unknown.

    A quasi-Newton run usually converges long before.
    """
    optimizer = trainer.optimizers[0]
    if get_phase_schedule(optimizer) is not None:
        return None
    if get_closure_optimizer(optimizer) is None:
        iterations_per_step = 1
        steps_per_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
    else:
        window: Any = trainer.lightning_module.qn_window
        iterations_per_step = optimizer.param_groups[0]["max_iter"]  # may be infinite
        steps_per_epoch = 1 if window == "epoch" else math.inf
    max_steps = math.inf
    max_epochs = trainer.max_epochs or -1
    if max_epochs > 0 and steps_per_epoch < math.inf:
        max_steps = max_epochs * math.ceil(steps_per_epoch)
    if trainer.max_steps > 0:
        max_steps = min(max_steps, trainer.max_steps)
    max_iterations = max_steps * iterations_per_step
    return int(max_iterations) if max_iterations < math.inf else None
