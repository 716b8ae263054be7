"""Every read, write and patch of Lightning's private and undocumented attributes.

No other module uses the names in the tables below. `check_private_attributes` reports a missing
one before training, and tests/trainer/test_internals.py has a contract test for each. The
functions work on objects from `lightning.pytorch` and from `pytorch_lightning` alike.
"""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum, auto
from functools import partial
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor

from lightning_qn.patching import noop, patch_attributes, wrap_methods

Wrapper = Callable[..., Any]
"""A replacement for a method, which receives the original as its first argument."""

SUPPORTED_LIGHTNING_VERSIONS = ">=2.5,<2.7"

_FIT_LOOP = "trainer.fit_loop"
_EPOCH_LOOP = f"{_FIT_LOOP}.epoch_loop"

REQUIRED_ATTRIBUTES = (
    "module._automatic_optimization",
    "module._on_before_batch_transfer",
    "module._trainer",
    "trainer._accelerator_connector.cluster_environment",
    "trainer._active_loop",
    "trainer._checkpoint_connector._loaded_checkpoint",
    "trainer._checkpoint_connector._parse_ckpt_path",
    "trainer._checkpoint_connector.hpc_save_path",
    "trainer._checkpoint_connector.restore_optimizers_and_schedulers",
    "trainer._checkpoint_connector.restore_training_state",
    "trainer._logger_connector._progress_bar_metrics",
    "trainer._logger_connector.log_metrics",
    "trainer._logger_connector.update_train_step_metrics",
    "trainer._results",
    "trainer._signal_connector._original_handlers",
    "trainer._signal_connector.received_sigterm",
    "trainer.callbacks",
    "trainer.log_every_n_steps",
    "trainer.reload_dataloaders_every_n_epochs",
    "trainer.strategy._model",
    "trainer.strategy.launcher",
    f"{_FIT_LOOP}._combined_loader",
    f"{_FIT_LOOP}._data_fetcher",
    f"{_FIT_LOOP}._last_train_dl_reload_epoch",
    f"{_FIT_LOOP}._skip_backward",
    f"{_FIT_LOOP}.done",
    f"{_FIT_LOOP}.epoch_progress.current",
    f"{_FIT_LOOP}.epoch_progress.total",
    f"{_FIT_LOOP}.max_batches",
    f"{_FIT_LOOP}.on_advance_start",
    f"{_FIT_LOOP}.on_iteration_done",
    f"{_FIT_LOOP}.run",
    f"{_FIT_LOOP}.setup_data",
    f"{_FIT_LOOP}.total_batch_idx",
    f"{_EPOCH_LOOP}._batches_that_stepped",
    f"{_EPOCH_LOOP}._update_learning_rates",
    f"{_EPOCH_LOOP}.advance",
    f"{_EPOCH_LOOP}.automatic_optimization.optim_progress.optimizer.step.total",
    f"{_EPOCH_LOOP}.automatic_optimization.run",
    f"{_EPOCH_LOOP}.batch_idx",
    f"{_EPOCH_LOOP}.batch_progress.current.ready",
    f"{_EPOCH_LOOP}.batch_progress.reset_on_run",
    f"{_EPOCH_LOOP}.batch_progress.total",
    f"{_EPOCH_LOOP}.manual_optimization.optim_step_progress.total",
    f"{_EPOCH_LOOP}.manual_optimization.run",
    f"{_EPOCH_LOOP}.on_iteration_done",
    f"{_EPOCH_LOOP}.update_lr_schedulers",
    f"{_EPOCH_LOOP}.val_loop.on_iteration_done",
    f"{_EPOCH_LOOP}.val_loop.run",
)
"""The attributes that every fit needs, as paths from the Trainer or the module."""

REQUIRED_STRATEGY_ATTRIBUTES = {
    "DDPStrategy": (
        "trainer.strategy._get_process_group_backend",
        "trainer.strategy._start_method",
    ),
    "ModelParallelStrategy": (
        "trainer.strategy._get_process_group_backend",
        "trainer.strategy._optimizers",
        "trainer.strategy._save_distributed_checkpoint",
        "trainer.strategy._tensor_parallel_size",
    ),
}
"""The further attributes that a fit needs, by the name of a base class of its strategy."""

UNCHECKED_ATTRIBUTES = (
    "combined_loader._iterator._consumed",
    "combined_loader._iterator._idx",
    "combined_loader._mode",
    "data_fetcher.done",
    "result_metric.cumulated_batch_size",
    "trainer.val_check_batch",
    f"{_EPOCH_LOOP}._broadcast_sigterm_tensor",  # absent from Lightning 2.5.0, and only disabled
)
"""The attributes that need not exist before training, which only the contract tests cover."""


def check_private_attributes(trainer: Trainer, module: LightningModule) -> None:
    """Check that the installed Lightning has every attribute that this module needs for a fit.

    Raises:
        RuntimeError: If one is missing.
    """
    paths = list(REQUIRED_ATTRIBUTES)
    for strategy_class in type(trainer.strategy).__mro__:
        paths += REQUIRED_STRATEGY_ATTRIBUTES.get(strategy_class.__name__, ())
    roots = {"trainer": trainer, "module": module}
    missing = [path for path in paths if not _has_attribute_path(roots, path)]
    if missing:
        raise RuntimeError(
            f"lightning_qn needs {', '.join(missing)}, which the installed "
            f"{_describe_installed_version(trainer)} does not have. Install a supported version: "
            f"lightning{SUPPORTED_LIGHTNING_VERSIONS}."
        )


def _has_attribute_path(roots: Mapping[str, object], path: str) -> bool:
    root, *owner_names, name = path.split(".")
    owner = roots[root]
    for owner_name in owner_names:
        owner = getattr(owner, owner_name, None)
    # Look in the class first, since evaluating a property can have side effects.
    return hasattr(type(owner), name) or name in getattr(owner, "__dict__", ())


def _describe_installed_version(trainer: Trainer) -> str:
    packages = {cls.__module__.partition(".")[0] for cls in type(trainer).__mro__}
    package = "pytorch_lightning" if "pytorch_lightning" in packages else "lightning"
    return f"{package} {sys.modules[package].__version__}"


# Methods with several wrappers


class WrapperLayer(IntEnum):
    """The nesting order of the wrappers of one method, from innermost to outermost.

    It does not depend on the order in which the wrappers are installed or removed.

    Attributes:
        FSDP_FORMAT: On `load_checkpoint`. Converts an FSDP2 checkpoint to the common format.
        CHECKPOINT_VALIDATION: On `load_checkpoint`. Checks the converted checkpoint.
        DATA_POSITION: On `run` and `advance`. Skips the batches that a resumed fit has used.
        UNEVEN_INPUTS: On `advance`. Replaces the data fetcher, so that the ranks also stay in
            step while they skip batches.
        APPLICATION: On `run`. Sees every exception of the fit.
    """

    FSDP_FORMAT = auto()
    CHECKPOINT_VALIDATION = auto()
    DATA_POSITION = auto()
    UNEVEN_INPUTS = auto()
    APPLICATION = auto()


class _LayeredMethod:
    """A method of one object, inside wrappers that are nested by `WrapperLayer`."""

    def __init__(self, target: object, name: str) -> None:
        self._namespace = vars(target)
        self._name = name
        self._original = getattr(target, name)
        self._was_instance_attribute = name in self._namespace
        self._wrappers: list[tuple[WrapperLayer, Wrapper]] = []
        self._outermost = self._original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._outermost(*args, **kwargs)

    def add(self, wrapper: Wrapper, layer: WrapperLayer) -> None:
        self._wrappers.append((layer, wrapper))
        self._nest_wrappers()
        self._namespace[self._name] = self

    def remove(self, wrapper: Wrapper, layer: WrapperLayer) -> None:
        self._wrappers.remove((layer, wrapper))
        self._nest_wrappers()
        if self._wrappers:
            return
        if self._was_instance_attribute:
            self._namespace[self._name] = self._original
        else:
            self._namespace.pop(self._name, None)

    def _nest_wrappers(self) -> None:
        self._outermost = self._original
        for _, wrapper in sorted(self._wrappers, key=lambda entry: entry[0]):
            self._outermost = partial(wrapper, self._outermost)


def _get_layered_method(target: object, name: str) -> _LayeredMethod:
    method = vars(target).get(name)
    return method if isinstance(method, _LayeredMethod) else _LayeredMethod(target, name)


@contextmanager
def _wrap_in_layer(
    target: object, name: str, wrapper: Wrapper, layer: WrapperLayer
) -> Iterator[None]:
    method = _get_layered_method(target, name)
    method.add(wrapper, layer)
    try:
        yield
    finally:
        method.remove(wrapper, layer)


def wrap_fit_loop_run(
    trainer: Trainer, wrapper: Wrapper, layer: WrapperLayer = WrapperLayer.APPLICATION
) -> AbstractContextManager[None]:
    """Call `wrapper(run)` in place of the method that runs all epochs."""
    return _wrap_in_layer(trainer.fit_loop, "run", wrapper, layer)


def wrap_advance(
    trainer: Trainer, wrapper: Wrapper, layer: WrapperLayer
) -> AbstractContextManager[None]:
    """Call `wrapper(advance, data_fetcher)` in place of the method that runs one batch.

    `advance` raises StopIteration to end the epoch.
    """
    return _wrap_in_layer(trainer.fit_loop.epoch_loop, "advance", wrapper, layer)


def wrap_load_checkpoint(
    trainer: Trainer, wrapper: Wrapper, layer: WrapperLayer
) -> AbstractContextManager[None]:
    """Call `wrapper(load, path, ...)` in place of the strategy's `load_checkpoint`."""
    return _wrap_in_layer(trainer.strategy, "load_checkpoint", wrapper, layer)


# Methods with one wrapper


def wrap_epoch_start(trainer: Trainer, wrapper: Wrapper) -> AbstractContextManager[None]:
    """Call `wrapper(start)` in place of the method that reloads the data and starts an epoch."""
    return wrap_methods(trainer.fit_loop, on_advance_start=wrapper)


def wrap_validation(trainer: Trainer, wrapper: Wrapper) -> AbstractContextManager[None]:
    """Call `wrapper(run)` in place of each validation of the fit, and of the sanity check."""
    return wrap_methods(trainer.fit_loop.epoch_loop.val_loop, run=wrapper)


def wrap_data_setup(trainer: Trainer, wrapper: Wrapper) -> AbstractContextManager[None]:
    """Call `wrapper(setup)` in place of the method that creates the data fetcher, when due."""
    return wrap_methods(trainer.fit_loop, setup_data=wrapper)


def wrap_process_dataloader(trainer: Trainer, wrapper: Wrapper) -> AbstractContextManager[None]:
    """Call `wrapper(process, loader)` for each loader, after its sampler has been injected."""
    return wrap_methods(trainer.strategy, process_dataloader=wrapper)


def wrap_scheduler_update(trainer: Trainer, wrapper: Wrapper) -> AbstractContextManager[None]:
    """Call `wrapper(update, ...)` in place of the method that steps the schedulers."""
    return wrap_methods(trainer.fit_loop.epoch_loop, _update_learning_rates=wrapper)


def wrap_precision_step(trainer: Trainer, wrapper: Wrapper) -> AbstractContextManager[None]:
    """Call `wrapper(step, optimizer, model, closure)` in place of the precision plugin's step."""
    return wrap_methods(trainer.precision_plugin, optimizer_step=wrapper)


def wrap_batch_logging(trainer: Trainer, wrapper: Wrapper) -> AbstractContextManager[None]:
    """Call `wrapper(log)` in place of the method that logs a batch, after all of its hooks."""
    return wrap_methods(trainer._logger_connector, update_train_step_metrics=wrapper)


def wrap_restore_training_state(trainer: Trainer, wrapper: Wrapper) -> AbstractContextManager[None]:
    """Call `wrapper(restore)` in place of the method that restores loops and optimizers."""
    return wrap_methods(trainer._checkpoint_connector, restore_training_state=wrapper)


# Callbacks and strategies


def get_callbacks(trainer: Any) -> list[Any]:
    """Return the Trainer's callbacks, in the order in which it calls them."""
    callbacks: list[Any] = trainer.callbacks
    return callbacks


def get_attached_callbacks(module: Any) -> list[Any]:
    """Return the callbacks of the module's Trainer, or an empty list if it has no Trainer."""
    return getattr(getattr(module, "_trainer", None), "callbacks", [])


def remove_callback(trainer: Any, callback: object) -> None:
    """Remove a callback. This is safe while the Trainer iterates over its callbacks."""
    trainer.callbacks = [other for other in trainer.callbacks if other is not callback]


def get_process_group_backend(trainer: Any) -> str:
    """Return the `torch.distributed` backend that the Trainer's parallel strategy will use."""
    return str(trainer.strategy._get_process_group_backend())


def uses_spawn_launcher(trainer: Trainer) -> bool:
    """Return whether the user's process only starts the ranks, as under `ddp_spawn`."""
    return getattr(trainer.strategy, "_start_method", "popen") != "popen"


def get_tensor_parallel_size(strategy: Any) -> int | str:
    """Return the `tensor_parallel_size` of a `ModelParallelStrategy`, which may be "auto"."""
    size: int | str = strategy._tensor_parallel_size
    return size


def takes_batch_index(module: LightningModule) -> bool:
    """Return whether Lightning passes `batch_idx` to the module's `training_step`."""
    return is_param_in_hook_signature(module.training_step, "batch_idx", min_args=2)


def takes_dataloader_iter(module: LightningModule) -> bool:
    """Return whether Lightning passes `training_step` an iterator in place of a batch."""
    return is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True)


def signal_other_ranks(trainer: Trainer, signal_number: int) -> None:
    """Send a signal to the processes that the strategy's launcher has started, if any."""
    if launcher := trainer.strategy.launcher:
        launcher.kill(signal_number)


# Signals


def create_sigterm_exception(exit_code: int) -> SystemExit:
    """Return the exception with which Lightning ends a fit after SIGTERM."""
    return SIGTERMException(exit_code)


def get_requeue_signal(trainer: Trainer) -> int | None:
    """Return the signal on which SLURM's environment requeues the job, or None."""
    environment: Any = trainer._accelerator_connector.cluster_environment
    return environment.requeue_signal if getattr(environment, "auto_requeue", False) else None


def get_original_signal_handler(trainer: Trainer, signal_number: int) -> object:
    """Return the handler that a signal had before Lightning installed its own."""
    return trainer._signal_connector._original_handlers.get(signal_number)


def mark_sigterm_received(trainer: Trainer) -> None:
    """Set `trainer.received_sigterm`."""
    trainer._signal_connector.received_sigterm = True


def disable_sigterm_broadcast(trainer: Trainer) -> AbstractContextManager[None]:
    """Skip the collective with which Lightning shares SIGTERM before each batch."""
    return patch_attributes(trainer.fit_loop.epoch_loop, _broadcast_sigterm_tensor=noop)


# Training data


def get_train_loaders(trainer: Trainer) -> Any:
    """Return the `CombinedLoader` of the training data. Set it up if no epoch has done so."""
    if trainer.fit_loop._combined_loader is None:
        trainer.fit_loop.setup_data()
    return trainer.fit_loop._combined_loader


def get_flat_train_loaders(trainer: Trainer) -> list[Any]:
    """Return the individual training loaders, or an empty list before they are set up."""
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def get_current_evaluation_loaders(trainer: Any, loader_index: int) -> list[Any]:
    """Return the loaders that make up the batch of a running validation or test."""
    combined = trainer._active_loop._combined_loader
    loaders: list[Any] = combined.flattened
    return [loaders[loader_index]] if combined._mode == "sequential" else loaders


def discard_train_loaders(trainer: Trainer) -> None:
    """Make the fit set up its training data again, as if it had not done so yet."""
    if trainer.fit_loop._data_fetcher is not None:
        trainer.fit_loop._data_fetcher.teardown()
    trainer.fit_loop._combined_loader = trainer.fit_loop._data_fetcher = None


def get_cycling_progress(combined: Any) -> tuple[int, list[bool]]:
    """Return how many batches `combined` has fetched in this epoch, and which loaders have ended.

    The list is empty unless `combined` cycles its shorter loaders.
    """
    if combined._mode != "max_size_cycle" or combined._iterator is None:
        return 0, []
    return combined._iterator._idx, combined._iterator._consumed


def copy_combined_loader(combined: Any, loaders: Sequence[Any]) -> Any:
    """Return a `CombinedLoader` with the structure and mode of `combined`, over `loaders`."""
    copy = type(combined)(combined.iterables, combined._mode)
    copy.flattened = list(loaders)
    return copy


def prepare_batch(trainer: Trainer, module: LightningModule, batch: Any) -> Any:
    """Convert a loader's batch and move it to the device, as the training loop does."""
    batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
    return trainer.strategy.batch_to_device(batch)


def get_loader_reload_interval(trainer: Any) -> int:
    """Return the Trainer's `reload_dataloaders_every_n_epochs` argument."""
    return int(trainer.reload_dataloaders_every_n_epochs)


def force_loader_reload(trainer: Trainer) -> None:
    """Make the next epoch call `train_dataloader` again."""
    trainer.fit_loop._last_train_dl_reload_epoch = -math.inf


def get_data_fetcher(trainer: Trainer) -> object:
    """Return the iterator over the training batches, which each reload replaces, or None."""
    return trainer.fit_loop._data_fetcher


def is_fetcher_exhausted(data_fetcher: Any) -> bool:
    """Return whether the batch that `data_fetcher` returned last is known to end the epoch."""
    is_exhausted: bool = data_fetcher.done
    return is_exhausted


class DataFetcherAdapter:
    """A substitute for the data fetcher that `advance` receives.

    Args:
        fetch: Returns the next item and whether it is the epoch's last, or raises StopIteration.
    """

    def __init__(self, fetch: Callable[[], tuple[Any, bool]]) -> None:
        self._fetch = fetch
        self.done = False

    def __next__(self) -> Any:
        item, self.done = self._fetch()
        return item


class EpochLimits(NamedTuple):
    """The number of batches in an epoch and between validations. Either may be infinite."""

    batch_count: float
    validation_interval: Any  # None if it is given as a time, or if the loader is empty


def get_epoch_limits(trainer: Trainer) -> EpochLimits:
    """Return the limits that Lightning has derived from this rank's loaders."""
    return EpochLimits(trainer.fit_loop.max_batches, getattr(trainer, "val_check_batch", None))


def set_epoch_limits(trainer: Trainer, limits: EpochLimits) -> None:
    """Replace the limits that Lightning has derived from this rank's loaders."""
    trainer.fit_loop.max_batches = limits.batch_count
    trainer.val_check_batch = limits.validation_interval


# Progress counters


def get_batch_index(trainer: Trainer) -> int:
    """Return the index of the current batch in its epoch."""
    return trainer.fit_loop.epoch_loop.batch_idx


def get_epoch_batch_count(trainer: Trainer) -> int:
    """Return the number of training batches that have started in the current epoch."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def get_total_batch_count(trainer: Trainer) -> int:
    """Return the number of training batches that have started, over all epochs."""
    return trainer.fit_loop.total_batch_idx + 1


def get_logger_step(trainer: Trainer) -> int:
    """Return the step under which `self.log` passes values to the loggers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def is_fit_done(trainer: Trainer) -> bool:
    """Return whether the fit has reached a limit, so that no further epoch will run."""
    return trainer.fit_loop.done


def set_global_step(trainer: Trainer, step: int) -> None:
    """Set `trainer.global_step`, which has one counter for each mode of optimization."""
    epoch_loop = trainer.fit_loop.epoch_loop
    manual = epoch_loop.manual_optimization.optim_step_progress.total
    automatic = epoch_loop.automatic_optimization.optim_progress.optimizer.step.total
    manual.ready = manual.completed = automatic.ready = automatic.completed = step


def set_epoch_batch_count(trainer: Trainer, batch_count: int) -> None:
    """Record that `batch_count` batches of the current epoch are complete."""
    _set_all_counters(trainer.fit_loop.epoch_loop.batch_progress.current, batch_count)


def rewind_to_epoch_start(
    trainer: Trainer, *, epoch: int, total_batch_count: int, logger_step: int
) -> None:
    """Set the progress counters to the start of `epoch`, with the given totals."""
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    _set_all_counters(fit_loop.epoch_progress.total, epoch)
    _set_all_counters(fit_loop.epoch_progress.current, epoch)
    _set_all_counters(epoch_loop.batch_progress.total, total_batch_count)
    epoch_loop.batch_progress.reset_on_run()
    epoch_loop._batches_that_stepped = logger_step


def clear_restart_flags(trainer: Trainer) -> None:
    """Make the loops run as in a new fit, without Lightning's own handling of a restart."""
    epoch_loop = trainer.fit_loop.epoch_loop
    for loop in (trainer.fit_loop, epoch_loop, epoch_loop.val_loop):
        loop.on_iteration_done()


def _set_all_counters(tracker: object, value: int) -> None:
    """Set all stages of a progress tracker: ready, started, processed and completed."""
    vars(tracker).update(dict.fromkeys(vars(tracker), value))


# Optimization


@contextmanager
def take_over_optimization(
    trainer: Trainer, module: LightningModule, training_step: Callable[..., Any]
) -> Iterator[None]:
    """Make Lightning call `training_step` for each batch, and run no backward, step or scheduler.

    Each batch runs under manual optimization. Between batches the module stays automatic, which
    callbacks such as `ModelCheckpoint` need. The strategy calls `module` without its DDP wrapper.
    """
    epoch_loop = trainer.fit_loop.epoch_loop

    def run_manually(optimizer: object, batch_idx: int, kwargs: Any) -> Any:
        with patch_attributes(module, _automatic_optimization=False):
            return epoch_loop.manual_optimization.run(kwargs)

    with (
        patch_attributes(epoch_loop.automatic_optimization, run=run_manually),
        patch_attributes(epoch_loop, update_lr_schedulers=noop),
        patch_attributes(trainer.strategy, training_step=training_step, _model=module),
    ):
        yield


def is_forward_only_epoch(trainer: Trainer) -> bool:
    """Return whether this is the extra epoch in which SWA updates the BatchNorm statistics."""
    return trainer.fit_loop._skip_backward


def step_schedulers(
    trainer: Trainer, module: LightningModule, interval: str, *, on_plateau: bool
) -> None:
    """Step the schedulers of an interval, "step" or "epoch", as under automatic optimization.

    `on_plateau` selects the `ReduceLROnPlateau` schedulers, or else all the others.
    """
    with patch_attributes(module, _automatic_optimization=True):
        trainer.fit_loop.epoch_loop._update_learning_rates(interval, on_plateau)


# Logging


def get_local_progress_bar_metrics(trainer: Trainer) -> Mapping[str, Any]:
    """Return the progress bar's metrics. Unlike the Trainer's property, it runs no collective."""
    return trainer._logger_connector._progress_bar_metrics


def publish_metrics(
    trainer: Trainer, values: Mapping[str, float], tensors: Mapping[str, Tensor]
) -> None:
    """Show `values` in the progress bar, and give callbacks the same metrics as `tensors`."""
    trainer.progress_bar_metrics.update(values)
    trainer.callback_metrics.update(tensors)
    trainer.logged_metrics.update(tensors)


def sync_epoch_metrics(trainer: Trainer) -> None:
    """Reduce the epoch's `sync_dist` metrics on all ranks.

    Call it before any other collective at the end of an epoch. The progress bar starts this
    reduction on rank 0 alone, so the ranks' collectives would otherwise be mismatched.
    """
    _ = trainer.callback_metrics


def get_log_interval(trainer: Any) -> int:
    """Return the Trainer's `log_every_n_steps` argument."""
    return int(trainer.log_every_n_steps)


def log_batch_metrics(trainer: Trainer) -> None:
    """Pass the current batch's metrics to the loggers, whatever `log_every_n_steps` is."""
    connector = trainer._logger_connector
    connector.log_metrics(connector.metrics["log"])


def disable_log_interval_warning(trainer: Trainer) -> AbstractContextManager[None]:
    """Keep `setup_data` from warning that an epoch is shorter than the logging interval."""
    return patch_attributes(trainer, log_every_n_steps=1)


def convert_logged_batch_sizes_to_float(trainer: Trainer) -> None:
    """Keep `sync_dist` means exact: Lightning would truncate the ranks' mean row count."""
    for metric in (trainer._results or {}).values():
        if hasattr(metric, "cumulated_batch_size"):
            metric.cumulated_batch_size = metric.cumulated_batch_size.to(metric.value.dtype)


# Checkpoints


def get_loaded_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """Return the checkpoint that the fit is resuming from, or an empty dict."""
    return trainer._checkpoint_connector._loaded_checkpoint


def skip_optimizer_restore(trainer: Trainer) -> AbstractContextManager[None]:
    """Make `restore_training_state` leave the optimizers and schedulers unchanged."""
    return patch_attributes(trainer._checkpoint_connector, restore_optimizers_and_schedulers=noop)


def replace_hpc_checkpoints(trainer: Trainer, path: str) -> None:
    """Save to `path` on SLURM's requeue signal, and load no checkpoint without a `ckpt_path`.

    Under SLURM, Lightning otherwise loads the newest hpc_ckpt_<n>.ckpt in `fit` and in `validate`.
    The change is permanent, and can be pickled for `ddp_spawn`.
    """
    vars(trainer._checkpoint_connector).update(
        hpc_save_path=partial(_get_fixed_path, path), _parse_ckpt_path=_get_explicit_path
    )


def _get_fixed_path(path: str, directory: object) -> str:
    return path


def _get_explicit_path(trainer_function: object, ckpt_path: Any, **options: bool) -> Any:
    return ckpt_path


def has_loader_state(checkpoint: Mapping[str, Any]) -> bool:
    """Return whether the checkpoint holds the state of a stateful training loader."""
    return "combined_loader" in checkpoint["loops"]["fit_loop"]["state_dict"]


def saves_distributed_checkpoint(strategy: Any) -> bool:
    """Return whether a `ModelParallelStrategy` saves a directory of shards instead of one file."""
    return bool(strategy._save_distributed_checkpoint)


def hide_optimizers(strategy: Any) -> AbstractContextManager[None]:
    """Make the `load_checkpoint` of a `ModelParallelStrategy` load no optimizer state."""
    return patch_attributes(strategy, _optimizers=[])


def replace_checkpoint_methods(
    strategy: Any, *, optimizer_state: Callable[..., Any], save: Wrapper, load: Wrapper
) -> None:
    """Replace how the strategy saves and loads, permanently. A second call changes nothing.

    Args:
        strategy: The strategy to patch.
        optimizer_state: Replaces its `optimizer_state`.
        save: Wraps its `save_checkpoint`, which may be called after the fit has ended.
        load: Wraps its `load_checkpoint`, in the layer `FSDP_FORMAT`.
    """
    if "optimizer_state" not in vars(strategy):
        strategy.optimizer_state = optimizer_state
        strategy.save_checkpoint = partial(save, strategy.save_checkpoint)
        _get_layered_method(strategy, "load_checkpoint").add(load, WrapperLayer.FSDP_FORMAT)
