"""The recorded batches of a window, and the interface through which the analysis runs them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from torch import Tensor

from lightning_qn.replay.batches import FlatBatch
from lightning_qn.replay.terms.graph import LossGraph
from lightning_qn.replay.terms.provenance import ProvenanceTable
from lightning_qn.replay.terms.recorder import LossRecorder
from lightning_qn.replay.terms.sources import IndexedSource
from lightning_qn.replay.terms.splitting import get_sizes


class SkippedBatchError(RuntimeError):
    """The training step has returned None."""


class PreparedBatch(NamedTuple):
    """A batch that is ready to run.

    Attributes:
        batch: Its tensors, which the training step may modify.
        weight: Its weight in the weighted mean of the batches' losses. Zero marks padding.
        sources: The loaders that it comes from.
        compute_loss: Runs the training step on it, or on a part of it.
    """

    batch: FlatBatch
    weight: float
    sources: Sequence[IndexedSource]
    compute_loss: Callable[[FlatBatch], Tensor]


class BatchProvider(Protocol):
    """This rank's batches."""

    def iter_prepared_batches(self) -> Iterator[PreparedBatch]:
        """Yield the same batches in each call, each with the state in which it first ran."""


class Sample(NamedTuple):
    """A recorded batch.

    Attributes:
        graph: Its graph, or None if that could not be recorded.
        weight: As in `PreparedBatch`.
        excluded_sources: The loaders whose rows it repeats or lacks.
    """

    graph: LossGraph | None
    weight: float
    excluded_sources: frozenset[int]


def record_graph(
    prepared: PreparedBatch, table: ProvenanceTable, *, perturbs_reads: bool = False
) -> LossGraph | None:
    """Run a batch, and return its graph, or None if that could not be recorded."""
    batch, _, sources, compute_loss = prepared
    sizes = get_sizes(batch, sources)
    table.start_batch([[batch.tensors[i] for i in source.tensor_indices] for source in sources])
    graph = LossRecorder(table, perturbs_reads=perturbs_reads).record(partial(compute_loss, batch))
    if graph is not None:
        graph.values.update(sizes)
    return graph


def record_sample(prepared: PreparedBatch, table: ProvenanceTable) -> Sample:
    """Run a batch, and return its record."""
    excluded_sources = frozenset(
        index
        for index, source in enumerate(prepared.sources)
        if source.is_repeat or not source.tensor_indices
    )
    try:
        return Sample(record_graph(prepared, table), prepared.weight, excluded_sources)
    except SkippedBatchError:
        return Sample(None, 0.0, excluded_sources)
