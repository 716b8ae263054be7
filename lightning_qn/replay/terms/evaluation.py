"""The objective's value on a stream of batches that is not cached, as after a fit."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.replay.batches import FlatBatch, flatten_batch
from lightning_qn.replay.reduction import extract_loss
from lightning_qn.replay.snapshots import RandomSnapshot
from lightning_qn.replay.terms.analyzer import AnalyzerState, TermAnalyzer
from lightning_qn.replay.terms.planning import plan_weighted_mean, predict_loss
from lightning_qn.replay.terms.samples import PreparedBatch, SkippedBatchError
from lightning_qn.replay.terms.sources import BatchSource, index_sources


class DatasetBatch(NamedTuple):
    """A batch of the training set.

    Attributes:
        data: The batch, on the device.
        args: The training step's further arguments.
        weight: Its `batch_weight`, or 0 if it is padding.
        sources: The loaders that it comes from.
    """

    data: Any
    args: tuple[Any, ...]
    weight: float
    sources: Sequence[BatchSource] = ()


def compute_dataset_loss(
    iter_batches: Callable[[], Iterable[DatasetBatch]],
    forward: Callable[..., Any],
    communicator: Communicator,
    device: torch.device,
    *,
    keeps_weights: bool = False,
) -> float | None:
    """Return the loss that a window of these batches has in a fit. This is a collective.

    The caller must undo the side effects of `forward` on the module.

    Args:
        iter_batches: Starts a pass over this rank's batches. Only the first pass is complete.
        forward: Takes a batch and its `args`, and returns the training step's output.
        communicator: The ranks that share the objective.
        device: The device that the model runs on.
        keeps_weights: Whether the user's batch weights decide.

    Returns:
        The loss over all ranks, without the optimizer's penalties, or None if no batch counts.
    """
    stream = _BatchStream(iter_batches, forward, device)
    analyzer = TermAnalyzer(communicator, device, keeps_weights=keeps_weights)
    plan, _, samples = analyzer.analyze(stream, AnalyzerState())
    batches, scale, _ = plan or plan_weighted_mean(samples, {})
    weighted_sum, total_weight = 0.0, 0.0
    for index, (sample, (weight, substitutions)) in enumerate(zip(samples, batches, strict=True)):
        if weight:
            graph = sample.graph
            loss = stream.losses[index] if graph is None else predict_loss(graph, substitutions)
            weighted_sum += weight * loss
            total_weight += weight
    weighted_sum = sum(communicator.all_gather_objects(weighted_sum))
    total_weight = sum(communicator.all_gather_objects(total_weight))
    return scale * weighted_sum / total_weight if total_weight else None


class _BatchStream:
    """A `BatchProvider` that keeps only the first batch, which the analysis runs repeatedly.

    Attributes:
        losses: The loss of each batch's first run, by its index.
    """

    def __init__(
        self,
        iter_batches: Callable[[], Iterable[DatasetBatch]],
        forward: Callable[..., Any],
        device: torch.device,
    ) -> None:
        self._iter_batches = iter_batches
        self._forward = forward
        self._device = device
        self._first: tuple[PreparedBatch, RandomSnapshot] | None = None
        self.losses: dict[int, float] = {}

    def iter_prepared_batches(self) -> Iterator[PreparedBatch]:
        """Yield the first batch as it first ran, and then the others from a new pass."""
        start = 0
        if self._first is not None:
            prepared, random_state = self._first
            random_state.restore()
            yield _copy_batch(prepared)
            start = 1
        for index, item in islice(enumerate(self._iter_batches()), start, None):
            batch = flatten_batch(item.data)
            compute_loss = partial(self._compute_loss, index, item.args)
            sources = index_sources(batch, item.sources)
            prepared = PreparedBatch(batch, item.weight, sources, compute_loss)
            if index == 0:
                self._first = prepared, RandomSnapshot(self._device)
                prepared = _copy_batch(prepared)
            yield prepared

    def _compute_loss(self, index: int, args: tuple[Any, ...], batch: FlatBatch) -> Tensor:
        loss = extract_loss(self._forward(batch.unflatten(), *args))
        if loss is None:
            raise SkippedBatchError
        with torch._C.DisableTorchFunction():  # the recorder must not take it for the step's read
            self.losses.setdefault(index, loss.item())
        return loss


def _copy_batch(prepared: PreparedBatch) -> PreparedBatch:
    tensors = [t.detach().clone().requires_grad_(t.requires_grad) for t in prepared.batch.tensors]
    return prepared._replace(batch=prepared.batch._replace(tensors=tensors))
