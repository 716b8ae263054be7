"""The objective at a run's final weights, computed in the same way for every optimizer."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from lightning.fabric.utilities.data import has_len
from lightning.pytorch import Trainer

from lightning_qn.optim.dispatch import get_penalized_groups
from lightning_qn.optim.penalties import compute_penalty
from lightning_qn.patching import noop, patch_attributes
from lightning_qn.replay.module_snapshot import preserve_module_state
from lightning_qn.replay.padding import is_padding_batch, remove_padding
from lightning_qn.replay.terms.evaluation import DatasetBatch, compute_dataset_loss
from lightning_qn.trainer import internals
from lightning_qn.trainer.batch_sources import SourceTracker, overrides_batch_weight
from lightning_qn.trainer.communication import create_communicator
from lightning_qn.trainer.compatibility import MAX_STREAM_BATCHES


def compute_final_loss(trainer: Trainer, module: Any) -> float:
    """Return the loss on the training set, as a fit defines it, plus the penalties.

    All ranks must call it. The module's state is restored afterward, and nothing is logged.

    Raises:
        ValueError: If no batch has both a loss and a nonzero weight.
    """
    module.to(trainer.strategy.root_device)  # Lightning moves it to the CPU at the end of a fit.
    combined_loader = internals.get_train_loaders(trainer)
    loaders = [remove_padding(loader) for loader in combined_loader.flattened]
    batches = internals.copy_combined_loader(combined_loader, loaders)
    takes_batch_index = internals.takes_batch_index(module)

    def iter_batches() -> Iterator[DatasetBatch]:
        tracker = SourceTracker()
        for raw_batch, index, _ in islice(batches, _get_batch_limit(trainer, loaders)):
            batch = internals.prepare_batch(trainer, module, raw_batch)
            is_padding = all(is_padding_batch(loader, index) for loader in loaders)
            yield DatasetBatch(
                data=batch,
                args=(index,) if takes_batch_index else (),
                weight=0.0 if is_padding else module.batch_weight(batch),
                sources=tracker.describe_sources(batches, batch, index, window_index=index),
            )

    def run_training_step(batch: Any, *args: Any) -> Any:
        with trainer.precision_plugin.train_step_context():
            return module.training_step(batch, *args)

    with preserve_module_state(module), patch_attributes(module, log=noop, is_replaying=True):
        loss = compute_dataset_loss(
            iter_batches,
            run_training_step,
            create_communicator(trainer),
            trainer.strategy.root_device,
            keeps_weights=overrides_batch_weight(module),
        )
    if loss is None:
        raise ValueError(
            "training_step must return a loss for at least one batch with a nonzero batch_weight, "
            "got none at the final weights."
        )
    if trainer.optimizers[0].param_groups[0].get("maximize"):
        loss = -loss
    return loss + compute_penalty(get_penalized_groups(trainer.optimizers[0]))


def _get_batch_limit(trainer: Trainer, loaders: list[Any]) -> int | None:
    """Return how many batches to read from a stream, which may be infinite, or None for all."""
    if all(map(has_len, loaders)):
        return None
    return int(min(trainer.num_training_batches, MAX_STREAM_BATCHES))
