"""The message at the end of a fit: its result, why it ended, and what may surprise the user."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_qn.optim.dispatch import get_phase_schedule, get_status
from lightning_qn.optim.status import Status
from lightning_qn.trainer.optimizer_loop import OptimizerLoop

_CHANGED_OBJECTIVE_NOTE = (
    "The objective changed between epochs, as it does with dropout, augmentation, redrawn data, "
    "drop_last with shuffling or a schedule, so these figures hold for the last epoch only."
)
_MIN_EPOCHS_NOTE = (
    "If the loss is scheduled by epoch, set Trainer(min_epochs=...) to keep the fit going."
)


def log_final_report(
    trainer: Trainer, optimizer: Any, loop: OptimizerLoop | None, started_phase_index: int | None
) -> None:
    """Log the result of the fit, for the weights that it returns. This is a collective.

    Args:
        trainer: The Trainer of the fit.
        optimizer: A `ClosureOptimizer` or a `Phases`.
        loop: The optimizer loop, or None if the fit has ended in a first-order phase.
        started_phase_index: The phase of the last batch, or None if there was no such phase.
    """
    sentences = [] if loop is None else _describe_result(trainer, optimizer, loop)
    phases = get_phase_schedule(optimizer)
    if phases is not None and started_phase_index is not None:
        for index in range(started_phase_index + 1, len(phases.phases)):
            phase = phases.phases[index]
            if 0 not in (phase.epochs, phase.steps):
                sentences.append(
                    f"Phase {index + 1} of {len(phases.phases)} "
                    f"({type(phases.optimizers[index]).__name__}) never ran: the Trainer ended the "
                    "run first. Raise max_epochs or max_steps, or shorten the earlier phases."
                )
    if sentences:
        rank_zero_info(" ".join(sentences))


def _describe_result(trainer: Trainer, optimizer: Any, loop: OptimizerLoop) -> list[str]:
    name = type(optimizer).__name__
    status = get_status(optimizer)
    assert status is not None
    counts = (
        f"{name} stopped after {status.iterations} iterations and {status.evaluations} evaluations"
    )
    if loop.stepper.weight_guard.has_modified_weights():
        replaced = "A callback or hook then replaced its weights, for example by their average."
        if not loop.evaluate_current_weights():
            return [f"{counts}.", replaced, "The loss of the returned weights is unknown."]
        figures = _format_figures(optimizer.status)
        sentences = [f"{counts}.", replaced, f"The returned weights are {figures}."]
    else:
        cause = "It has not converged: the Trainer ended the run first."
        if status.finished:
            cause = status.message
        sentences = [f"{counts}, {_format_figures(status)}.", cause]
    if loop.stepper.losses.has_objective_changed:
        sentences.append(_CHANGED_OBJECTIVE_NOTE)
    has_epochs_left = trainer.current_epoch != trainer.max_epochs
    if loop.should_stop and status.converged and has_epochs_left and not trainer.min_epochs:
        sentences.append(_MIN_EPOCHS_NOTE)
    return sentences


def _format_figures(status: Status) -> str:
    return f"at loss {status.loss:.9g} and gradient norm {status.grad_norm:.2g}"
