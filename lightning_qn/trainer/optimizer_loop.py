"""The adapter between Lightning's training loop and a `WindowStepper`."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_qn import validation
from lightning_qn.distributed.communicator import Communicator, is_raised_on_all_ranks
from lightning_qn.optim.base import ClosureOptimizer
from lightning_qn.optim.dispatch import get_closure_optimizer
from lightning_qn.optim.vectors.parameters import get_parameters
from lightning_qn.patching import noop, patch_attributes, wrap_methods
from lightning_qn.replay.compilation import ReplayCompiler, warn_eager_fallback
from lightning_qn.replay.evaluator import StepHooks
from lightning_qn.replay.gradient_masks import GradientMasks
from lightning_qn.replay.loss_scaling import LossScaler
from lightning_qn.replay.padding import is_padding_batch
from lightning_qn.replay.step_state import StepperState
from lightning_qn.replay.stepper import WindowStepper
from lightning_qn.replay.terms.analyzer import TermAnalyzer
from lightning_qn.replay.window import Window
from lightning_qn.trainer import compatibility, internals, reporting
from lightning_qn.trainer.batch_sources import SourceTracker, overrides_batch_weight
from lightning_qn.trainer.evaluation_padding import exclude_from_logs
from lightning_qn.trainer.fsdp import is_fsdp2_strategy
from lightning_qn.trainer.signals import SignalCoordinator
from lightning_qn.trainer.uneven_inputs import BatchSynchronizer
from lightning_qn.trainer.user_hooks import UserHooks

# These attributes of the module are no state of its training step.
_FRAMEWORK_ATTRIBUTES = frozenset({*vars(LightningModule()), "log", "log_dict", "is_replaying"})


class DistributedContext(NamedTuple):
    """The objects that keep the ranks of one fit synchronized."""

    communicator: Communicator
    signals: SignalCoordinator
    synchronizer: BatchSynchronizer


class OptimizerLoop:
    """Passes Lightning's batches to a `WindowStepper`, from its construction until `close`.

    It decides where windows end, and runs the hooks, logging and schedulers around each step. It
    replaces the strategy's `training_step`, not the module's. That leaves the module unchanged, and
    keeps the line search outside autocast and `torch.compile`.

    Args:
        trainer: The Trainer of the fit.
        module: A `LightningModule` with `QuasiNewtonMixin`.
        optimizer: A `ClosureOptimizer`, or a `Phases` whose running phase is one.
        context: The fit's communicator, signal handling and batch synchronization.
        state: The stepper's initial state.

    Attributes:
        stepper: Collects the windows and takes the steps.
        should_stop: Whether the optimizer has finished, reached a limit or been told to stop.
    """

    def __init__(
        self,
        trainer: Trainer,
        module: Any,
        optimizer: Any,
        context: DistributedContext,
        state: StepperState,
    ) -> None:
        active_optimizer = get_closure_optimizer(optimizer)
        assert active_optimizer is not None
        self._trainer = trainer
        self._module = module
        self._optimizer = optimizer
        self._communicator, self._signals, self._synchronizer = context
        self._is_sharded = is_fsdp2_strategy(trainer.strategy)
        model = trainer.strategy.model
        self._broadcasts_buffers = (
            isinstance(model, DistributedDataParallel) and model.broadcast_buffers
        )
        self._forward = trainer.strategy.training_step
        self._user_hooks = UserHooks(trainer, module, optimizer, self._communicator)
        self._batch_indices: list[int] = []  # the index in the epoch of each batch of the window
        self._window_start_time = 0.0
        self._is_window_unlogged = False  # from a step until the end of its batch
        self._has_started = False
        self._is_partial_epoch = False  # whether the loop started in the middle of this epoch
        self._has_logged_disk_use = False
        self._source_tracker = SourceTracker()
        self.should_stop = False
        self.stepper = self._create_stepper(active_optimizer, state)

        active_optimizer.distributed = active_optimizer.distributed and optimizer.distributed
        footprint = active_optimizer.prepare()
        reporting.log_optimizer_start(trainer, type(active_optimizer).__name__, footprint)
        internals.set_global_step(trainer, trainer.global_step)
        # The optimizer's all-reduce replaces that of DDP, which has broadcast the weights by now.
        if active_optimizer is optimizer:
            trainer.strategy.model = module  # frees DDP's buckets, which no later phase needs
        self._patches = ExitStack()
        self._patches.enter_context(
            internals.take_over_optimization(trainer, module, self._run_training_step)
        )
        self._patches.enter_context(internals.wrap_batch_logging(trainer, self._end_batch))
        self._patches.enter_context(
            wrap_methods(trainer.strategy, lightning_module_state_dict=self._get_module_state)
        )

    def start_epoch(self) -> None:
        """Free the last window, which is kept to evaluate weights that a callback replaces."""
        if not internals.is_forward_only_epoch(self._trainer):
            self.stepper.discard_window()

    def skip_batch(self) -> None:
        """Handle a batch that is None, for which Lightning runs no training step."""
        if self._trainer.is_last_batch:
            if self.stepper.window is not None:
                self._end_window(ends_epoch=True)
            self._step_schedulers("epoch", on_plateau=False)

    def end_epoch(self) -> None:
        """Step on a window that the epoch has left open, and step the plateau schedulers."""
        window = self.stepper.window
        if window is not None and not self._trainer.should_stop:
            # No batch was marked as last: a loader overstated its length, or a hook returned -1.
            internals.sync_epoch_metrics(self._trainer)
            self._end_window(ends_epoch=True)
            self._step_schedulers("epoch", on_plateau=False)
        if self.stepper.window is None:
            self.stepper.clear_step_start()
        else:
            self.stepper.discard_window()
        self._step_schedulers("epoch", on_plateau=True)
        self._is_partial_epoch = self._is_window_unlogged = False

    def evaluate_current_weights(self) -> bool:
        """Make the status and metrics describe replaced weights, and return whether it could."""
        hooks = self._create_step_hooks()
        with self._signals.stop_on_signal(), _enter_replay_mode(self._trainer, self._module):
            is_evaluated = self.stepper.evaluator.evaluate_current_weights(hooks)
        if is_evaluated:
            reporting.log_status_metrics(self._trainer, self._optimizer.status)
        return is_evaluated

    def close(self) -> None:
        """Free the open window, and return control of the optimization to Lightning."""
        self.stepper.discard_window()
        self._patches.close()

    def _create_stepper(self, optimizer: ClosureOptimizer, state: StepperState) -> WindowStepper:
        module = self._module
        closure_eps = compatibility.get_autocast_eps(self._trainer)
        grad_scaler = compatibility.get_grad_scaler(self._trainer)
        loss_scaler = None
        if grad_scaler is not None and grad_scaler.is_enabled():
            get_params = partial(get_parameters, optimizer)
            loss_scaler = LossScaler(grad_scaler, self._communicator, get_params)
        compiler = None
        if module.qn_compile:
            if self._is_sharded:
                warn_eager_fallback("FSDP2 shards its parameters")
            elif loss_scaler is not None:
                warn_eager_fallback("its loss is scaled. Use precision='bf16-mixed'")
            else:
                params = get_parameters(optimizer)
                compiler = ReplayCompiler(
                    module, module.device, params, closure_eps, log_info=rank_zero_info
                )
        return WindowStepper(
            module,
            self._optimizer,
            forward=self._forward,
            backward=self._run_backward,
            device=module.device,
            communicator=self._communicator,
            is_sharded=self._is_sharded,
            closure_eps=closure_eps,
            loss_scaler=loss_scaler,
            compiler=compiler,
            analyzer=TermAnalyzer(
                self._communicator,
                module.device,
                keeps_weights=overrides_batch_weight(module),
                is_sharded=self._is_sharded,
                log_info=rank_zero_info,
            ),
            state=state,
            ignored_attributes=_FRAMEWORK_ATTRIBUTES,
        )

    def _run_training_step(self, batch: Any, *args: Any) -> Any:
        if internals.is_forward_only_epoch(self._trainer):
            return self._forward(batch, *args)
        try:
            return self._process_batch(batch, args)
        except StopIteration as error:  # Lightning would take it for the end of the epoch
            raise RuntimeError("training_step raised StopIteration.") from error

    def _run_backward(self, loss: Tensor) -> None:
        self._user_hooks.run_backward(loss)

    def _process_batch(self, batch: Any, args: tuple[Any, ...]) -> Any:
        """Run a batch live, and take a step if it completes the window."""
        trainer, module = self._trainer, self._module
        batch_index = internals.get_batch_index(trainer)
        window = self.stepper.window or self._open_window(batch_index)
        self._batch_indices.append(batch_index)
        ends_epoch = trainer.is_last_batch
        ends_window = ends_epoch or window.batch_count + 1 == module.qn_window
        if self._is_padding(batch_index):
            with exclude_from_logs(module):
                output = self.stepper.add_padding_batch(batch, *args, is_last=ends_window)
        else:
            weight = module.batch_weight(batch)
            weight = validation.check_non_negative("batch_weight(batch)", weight)
            loaders = internals.get_train_loaders(trainer)
            sources = self._source_tracker.describe_sources(
                loaders, batch, batch_index, window.batch_count
            )
            output = self.stepper.add_batch(
                batch, *args, weight=weight, is_last=ends_window, sources=sources
            )
        if window.cache.uses_disk and not self._has_logged_disk_use:
            self._has_logged_disk_use = True
            reporting.log_disk_use(module.qn_cache)
        if ends_window:
            self._end_window(ends_epoch=ends_epoch)
        else:
            compatibility.check_stream_length(trainer, module, window.batch_count)
        if ends_epoch:
            self._step_schedulers("epoch", on_plateau=False)
        return output

    def _is_padding(self, batch_index: int) -> bool:
        """Return whether the batch only exists to give all ranks equally many batches."""
        if self._synchronizer.is_repeating:
            return True
        loaders = internals.get_flat_train_loaders(self._trainer)
        return all(is_padding_batch(loader, batch_index) for loader in loaders)

    def _open_window(self, batch_index: int) -> Window:
        if not self._has_started:
            self._has_started = True
            is_first_batch = batch_index == self._synchronizer.skipped_batch_count
            self._is_partial_epoch = not is_first_batch and self._module.qn_window == "epoch"
        self._batch_indices = []
        self._window_start_time = time.monotonic()
        self._user_hooks = UserHooks(
            self._trainer, self._module, self._optimizer, self._communicator
        )
        window = self.stepper.open_window(self._module.qn_cache)
        self._user_hooks.run_zero_grad_hooks()
        return window

    def _end_window(self, *, ends_epoch: bool) -> None:
        if self._is_partial_epoch:  # the window should hold the epoch, and holds only its end
            self.stepper.discard_window()
            return
        batch_count = internals.get_epoch_batch_count(self._trainer)
        batch_count -= self._synchronizer.skipped_batch_count
        self._take_step(covers_dataset=ends_epoch and len(self._batch_indices) == batch_count)

    def _take_step(self, *, covers_dataset: bool) -> None:
        trainer = self._trainer
        self._signals.record_live_pass(time.monotonic() - self._window_start_time)
        hooks = self._create_step_hooks()
        loss = None
        if self._user_hooks.reads_gradient:
            window = self.stepper.window
            assert window is not None
            with self._signals.stop_on_signal(), _enter_replay_mode(trainer, self._module):
                loss = self.stepper.evaluator.load_mean_gradient(
                    window, covers_dataset=covers_dataset, hooks=hooks
                )
        self._user_hooks.run_step(partial(self._run_optimizer, hooks, covers_dataset), loss)
        if self.stepper.window is not None:  # optimizer_step has skipped the step
            self.stepper.discard_window()
            self.stepper.clear_step_start()

        self._is_window_unlogged = True
        self._broadcast_buffers()
        internals.set_global_step(trainer, trainer.global_step + 1)
        reporting.log_status_metrics(trainer, self._optimizer.status)
        self._step_schedulers("step", on_plateau=False)
        self._step_schedulers("step", on_plateau=True)

    def _run_optimizer(self, hooks: StepHooks, covers_dataset: bool, masks: GradientMasks) -> None:
        module = self._module
        stop_on_signal = self._signals.stop_on_signal(before_stop=self._update_statistics)
        with stop_on_signal, _enter_replay_mode(self._trainer, module):
            try:
                self.should_stop = self.stepper.step(
                    covers_dataset=covers_dataset,
                    allow_damping=module.qn_damping,
                    allow_preconditioning=module.qn_precondition,
                    hooks=hooks,
                    masks=masks,
                )
            except ValueError as error:
                if "not finite" in str(error) and not is_raised_on_all_ranks(error):
                    self._add_batch_indices(error)
                raise

    def _add_batch_indices(self, error: ValueError) -> None:
        """Name the batches that made the objective non-finite, as all ranks have found it to be."""
        rank, world_size = self._communicator.rank, self._communicator.world_size
        local_batches = [
            (rank, self._batch_indices[batch.window_index], batch.in_loss, batch.in_data)
            for batch in self.stepper.evaluator.find_non_finite_batches()
        ]
        batches = list(chain(*self._communicator.all_gather_objects(local_batches)))
        if description := reporting.describe_non_finite_batches(batches, world_size):
            error.args = (f"{error} {description}",)

    def _update_statistics(self) -> None:
        with _enter_replay_mode(self._trainer, self._module):
            self.stepper.evaluator.update_statistics()

    def _get_module_state(self, get_state: Callable[[], Any]) -> Any:
        if self._module.is_replaying:  # a checkpoint between two iterations
            self._update_statistics()
        return get_state()

    def _end_batch(self, log_batch: Callable[[], None]) -> None:
        """Log a batch. After a step, also check that its hooks have left the weights alone."""
        if not self._is_window_unlogged:
            log_batch()
            return
        self._is_window_unlogged = False
        self.stepper.weight_guard.check_unmodified()
        if internals.get_log_interval(self._trainer):
            internals.log_batch_metrics(self._trainer)

    def _create_step_hooks(self) -> StepHooks:
        callbacks = internals.get_callbacks(self._trainer)
        observers = [callback for callback in callbacks if hasattr(callback, "on_qn_iteration")]

        def notify_observers() -> None:
            for observer in observers:
                observer.on_qn_iteration(self._trainer, self._module)

        return StepHooks(
            before_batch=self._signals.start_replayed_batch,
            run_evaluation=self._signals.run_with_watchdog,
            on_iteration=notify_observers if observers else None,
        )

    def _broadcast_buffers(self) -> None:
        """Copy rank 0's buffers to all ranks, as DDP does."""
        if self._broadcasts_buffers:
            ignored = set(getattr(self._module, "_ddp_params_and_buffers_to_ignore", ()))
            for name, buffer in self._module.named_buffers():
                if name not in ignored:
                    self._communicator.broadcast(buffer)

    def _step_schedulers(self, interval: str, *, on_plateau: bool) -> None:
        if self._trainer.lr_scheduler_configs and not self._is_partial_epoch:
            internals.step_schedulers(self._trainer, self._module, interval, on_plateau=on_plateau)


@contextmanager
def _enter_replay_mode(trainer: Trainer, module: Any) -> Iterator[None]:
    """Set `module.is_replaying`, and disable every `log` method that reaches the Trainer."""
    lightning_modules = [child for child in module.modules() if hasattr(child, "log_dict")]
    with ExitStack() as stack:
        for owner in (*lightning_modules, *internals.get_callbacks(trainer)):
            stack.enter_context(patch_attributes(owner, log=noop, log_dict=noop))
        stack.enter_context(patch_attributes(module, is_replaying=True))
        yield
