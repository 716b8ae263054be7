"""The callback through which the mixin takes over a fit, and restores the Trainer afterwards."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer
from typing_extensions import override

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.optim.base import ClosureOptimizer
from lightning_qn.optim.dispatch import (
    get_closure_optimizer,
    get_phase_schedule,
    get_status,
    has_closure_phase,
)
from lightning_qn.optim.phases import Phases
from lightning_qn.patching import wrap_methods
from lightning_qn.replay.padding import remove_padding
from lightning_qn.trainer import compatibility, fsdp, internals, reporting
from lightning_qn.trainer.checkpoints import read_checkpoint
from lightning_qn.trainer.communication import create_communicator
from lightning_qn.trainer.configured_options import preserve_configured_options
from lightning_qn.trainer.evaluation_padding import EvaluationPadding
from lightning_qn.trainer.final_report import log_final_report
from lightning_qn.trainer.optimizer_loop import DistributedContext, OptimizerLoop
from lightning_qn.trainer.protocols import QuasiNewtonModule
from lightning_qn.trainer.resume import FitCheckpointer
from lightning_qn.trainer.signals import SignalCoordinator
from lightning_qn.trainer.uneven_inputs import BatchSynchronizer, set_up_data_on_all_ranks


class QuasiNewtonCallback(Callback):
    """Runs an `OptimizerLoop` while the active optimizer is a `ClosureOptimizer`.

    At all other times Lightning takes the steps, with its own accumulation, clipping and DDP.

    Args:
        always: Whether a fit with only a first-order optimizer also gets the signal handling and
            the exact resume.
    """

    def __init__(self, always: bool = False) -> None:
        self._always = always
        self._patches = ExitStack()
        self._optimizer: Optimizer | None = None  # a `ClosureOptimizer` or a `Phases`
        self._phases: Phases | None = None
        self._phase_index: int | None = None  # that of the last batch
        self._context: DistributedContext | None = None
        self._loop: OptimizerLoop | None = None
        self._evaluation_padding: EvaluationPadding | None = None
        self._checkpointer: FitCheckpointer | None = None  # kept after the fit

    def __getstate__(self) -> dict[str, Any]:
        return vars(QuasiNewtonCallback(self._always))

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Lightning loads a checkpoint before it converts, which would round the weights to float32.
        if trainer.precision == "64-true":
            trainer.precision_plugin.convert_module(pl_module)
        if stage in ("validate", "test") and trainer.world_size > 1:
            internals.check_private_attributes(trainer, pl_module)
            self._remove_padding(trainer, pl_module, from_training=False)
        if stage != "fit":
            return
        internals.check_private_attributes(trainer, pl_module)
        self._checkpointer = None
        if not fsdp.is_fsdp2_strategy(trainer.strategy):  # FSDP2 loads after `on_fit_start`
            self._install_checkpoint_validation(trainer)
        is_supported = compatibility.is_strategy_supported(trainer.strategy)
        if not is_supported or compatibility.has_learning_rate_finder(trainer):
            wrapper = partial(compatibility.configure_and_check_optimizers, trainer)
            self._patches.enter_context(wrap_methods(pl_module, configure_optimizers=wrapper))
        if is_supported and trainer.world_size > 1:
            # `trainer.estimated_stepping_batches` sets up the data early, and the ranks must agree.
            communicator = Communicator(trainer.strategy.root_device)
            wrapper = partial(set_up_data_on_all_ranks, trainer, communicator)
            self._patches.enter_context(internals.wrap_data_setup(trainer, wrapper))

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not isinstance(pl_module, QuasiNewtonModule) or not trainer.optimizers:
            return
        preserve_configured_options(trainer)
        self._optimizer = optimizer = _find_managed_optimizer(trainer)
        if optimizer is None and not self._always:
            # Even idle hooks cost time. The mixin adds a new callback to the next fit.
            self._restore_trainer()
            internals.remove_callback(trainer, self)
            return
        if optimizer is not None and trainer.world_size == 1:
            optimizer.distributed = False  # another Trainer may have left a process group behind
        if has_closure_phase(optimizer):
            compatibility.check_setup(trainer, pl_module)
            reporting.set_up_displays(trainer, self._patches)
        if trainer.world_size > 1:
            self._remove_padding(trainer, pl_module, from_training=has_closure_phase(optimizer))
        _discard_early_loaders(trainer)
        self._set_up_coordination(trainer, pl_module)
        self._phases = get_phase_schedule(optimizer)
        if self._phases is not None:
            self._set_up_phases(trainer, self._phases)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._context is not None:
            self._context.signals.install_handlers()
        if self._optimizer is not None and self._phases is None:
            self._open_loop(trainer, pl_module, self._optimizer)

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._context is not None:
            self._context.synchronizer.start_epoch()
        if self._loop is not None:
            self._loop.start_epoch()

    @override
    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        phases = self._phases
        if phases is None:
            return
        assert self._context is not None
        if batch_idx == self._context.synchronizer.skipped_batch_count:
            phases.end_epoch()  # in case no batch of the last epoch was marked as its last
        if phases.index != self._phase_index:
            self._phase_index = phases.index
            self._close_loop()
            pl_module.zero_grad()
            reporting.log_phase_start(trainer, phases)
            if get_closure_optimizer(phases) is not None:
                self._open_loop(trainer, pl_module, phases)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if batch is None and self._loop is not None:
            self._loop.skip_batch()
        if self._optimizer is not None:
            if trainer.world_size > 1:
                internals.convert_logged_batch_sizes_to_float(trainer)
            self._update_stop_state(trainer, has_epoch_ended=trainer.is_last_batch)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._loop is not None:
            self._loop.end_epoch()
            self._update_stop_state(trainer, has_epoch_ended=False)
        if self._context is not None and self._checkpointer is not None:
            self._checkpointer.data_position.end_epoch()

    @override
    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._evaluation_padding is not None:
            self._evaluation_padding.start_batch(batch_idx, dataloader_idx)

    @override
    def on_validation_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self._evaluation_padding is not None:
            internals.convert_logged_batch_sizes_to_float(trainer)

    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end

    @override
    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._checkpointer is not None:
            self._checkpointer.add_state(checkpoint)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._context is not None:
            internals.sync_epoch_metrics(trainer)
            self._context.signals.gather_or_stop("The fit", lambda: 0)  # for a pending signal
        if self._optimizer is not None:
            log_final_report(trainer, self._optimizer, self._loop, self._phase_index)
        self._restore_trainer()

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore_trainer()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._restore_trainer()  # the Tuner ends a fit without calling any other hook

    @override
    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._restore_trainer()

    def _install_checkpoint_validation(self, trainer: Trainer) -> None:
        layer = internals.WrapperLayer.CHECKPOINT_VALIDATION
        self._patches.enter_context(internals.wrap_load_checkpoint(trainer, read_checkpoint, layer))

    def _remove_padding(
        self, trainer: Trainer, module: LightningModule, *, from_training: bool
    ) -> None:
        """Drop the sampler's duplicate rows from evaluations, and optionally from training."""

        def process_loader(process_dataloader: Callable[[Any], Any], loader: Any) -> Any:
            processed = process_dataloader(loader)
            is_evaluating = trainer.evaluating or trainer.sanity_checking
            return remove_padding(processed) if is_evaluating or from_training else processed

        self._patches.enter_context(internals.wrap_process_dataloader(trainer, process_loader))
        self._evaluation_padding = EvaluationPadding(trainer, module, self._patches)

    def _set_up_coordination(self, trainer: Trainer, module: LightningModule) -> None:
        """Set up checkpointing, signal handling and the synchronization of the ranks' batches."""
        if fsdp.is_fsdp2_strategy(trainer.strategy):
            fsdp.install_checkpoint_format(trainer.strategy)
            self._install_checkpoint_validation(trainer)
        communicator = create_communicator(trainer)
        signals = SignalCoordinator(trainer, communicator)
        self._checkpointer = FitCheckpointer(trainer, module, communicator, self._patches)
        synchronizer = BatchSynchronizer(trainer, communicator, signals, self._patches)
        self._context = DistributedContext(communicator, signals, synchronizer)

    def _set_up_phases(self, trainer: Trainer, phases: Phases) -> None:
        phases.steps_per_epoch = None  # this callback calls `end_epoch`
        wrapper = partial(_update_schedulers_in_first_phase, phases)
        self._patches.enter_context(internals.wrap_scheduler_update(trainer, wrapper))
        if compatibility.get_grad_scaler(trainer) is not None:
            self._patches.enter_context(internals.wrap_precision_step(trainer, _step_with_loss))

    def _update_stop_state(self, trainer: Trainer, *, has_epoch_ended: bool) -> None:
        """End the epoch, the phase or the fit, if due. Checkpoints are saved after this."""
        should_stop = self._loop is not None and self._loop.should_stop
        phases = self._phases
        if phases is not None:
            if has_epoch_ended or should_stop:
                phases.end_epoch(solved=should_stop)
            has_next_phase_started = phases.index != self._phase_index
            should_stop = phases.ended or (should_stop and not has_next_phase_started)
        if should_stop and not self._waits_for_minimum(trainer):
            trainer.should_stop = True

    def _waits_for_minimum(self, trainer: Trainer) -> bool:
        """Return whether `min_epochs` or `min_steps` keeps a converged fit going.

        Lightning would remember the request, and stop at the minimum even if the loss has changed.
        """
        status = get_status(self._optimizer)
        if status is None or not (status.converged or status.failed):
            return False
        has_min_epochs = trainer.current_epoch + 1 >= (trainer.min_epochs or 0)
        return not (has_min_epochs and trainer.global_step >= (trainer.min_steps or 0))

    def _open_loop(self, trainer: Trainer, module: LightningModule, optimizer: Optimizer) -> None:
        assert self._context is not None
        assert self._checkpointer is not None
        state = self._checkpointer.restored_stepper_state
        self._loop = OptimizerLoop(trainer, module, optimizer, self._context, state)
        self._checkpointer.track_stepper(self._loop.stepper)

    def _close_loop(self) -> None:
        if self._loop is not None:
            self._loop.close()
        self._loop = None

    def _restore_trainer(self) -> None:
        """Undo the patches in `_patches`, and release the fit's state. It is idempotent.

        The FSDP2 patches remain, and `strategy.model` does not get its DDP wrapper back.
        """
        if self._context is not None and self._checkpointer is not None:
            self._checkpointer.data_position.freeze()
        self._close_loop()
        self._optimizer = self._phases = self._phase_index = self._context = None
        self._evaluation_padding = None
        self._patches.close()


def add_quasi_newton_callback(module: LightningModule, configured: Any) -> list[Any]:
    """Return the result of `configure_callbacks` as a list, with a `QuasiNewtonCallback` added.

    None is added if `configured` or the module's Trainer already has one.
    """
    configured = configured or []
    callbacks = list(configured) if isinstance(configured, Sequence) else [configured]
    existing = [*callbacks, *internals.get_attached_callbacks(module)]
    if any(isinstance(callback, QuasiNewtonCallback) for callback in existing):
        return callbacks
    return [*callbacks, QuasiNewtonCallback()]


def _find_managed_optimizer(trainer: Trainer) -> ClosureOptimizer | Phases | None:
    for optimizer in trainer.optimizers:
        if managed := get_phase_schedule(optimizer) or get_closure_optimizer(optimizer):
            return managed
    return None


def _discard_early_loaders(trainer: Trainer) -> None:
    """Set up again any loaders that `configure_optimizers` has caused to be set up unpatched."""
    loaders = internals.get_flat_train_loaders(trainer)
    # An iterator would lose the batch that Lightning has prefetched, and has no sampler to patch.
    if loaders and not any(isinstance(loader, Iterator) for loader in loaders):
        internals.discard_train_loaders(trainer)


def _update_schedulers_in_first_phase(
    phases: Phases, update_schedulers: Callable[..., None], *args: Any, **kwargs: Any
) -> None:
    """Step the schedulers from `configure_optimizers`, which apply to the first phase only."""
    if phases.index == 0:
        update_schedulers(*args, **kwargs)


def _step_with_loss(
    precision_step: Callable[..., Any], optimizer: Optimizer, model: Any, closure: Any
) -> Any:
    """Pass the loss to `optimizer.step`, which a `GradScaler` calls without the closure.

    A phase that ends on a plateau needs that loss.
    """
    losses: list[Any] = []

    def run_and_record_closure() -> Any:
        losses.append(closure())
        return losses[0]

    with wrap_methods(optimizer, step=lambda step: step(losses.pop)):
        return precision_step(optimizer, model, run_and_record_closure)
