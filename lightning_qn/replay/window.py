"""A window: the batches that make up one objective on this rank.

Each batch first runs live, which is the only pass whose side effects count. The window records
what is needed to run the batch again under the same conditions.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_qn.replay.batches import FlatBatch, flatten_batch
from lightning_qn.replay.cache import BatchCache, CacheEntry
from lightning_qn.replay.matmul import LazySparseRows, is_supported_sparse_matrix
from lightning_qn.replay.module_snapshot import preserve_module_state
from lightning_qn.replay.reduction import LossReducer, extract_loss
from lightning_qn.replay.runner import BatchRunner
from lightning_qn.replay.snapshots import RandomSnapshot
from lightning_qn.replay.state_slots import get_version
from lightning_qn.replay.terms.fingerprint import Fingerprint, compute_fingerprint
from lightning_qn.replay.terms.sources import BatchSource, IndexedSource, index_sources
from lightning_qn.replay.terms.substitution import NO_SUBSTITUTIONS, Substitutions
from lightning_qn.replay.window_state import WindowState


class BatchRecord(NamedTuple):
    """What a replay needs to know about one batch.

    Attributes:
        index: The batch's index in the window.
        entry: The batch in the cache.
        args: The training step's further arguments.
        weight: The batch's weight, which is 0 for a padding batch.
        random_state: The state before the live pass of each generator that the step used.
        is_modified: Whether the step modifies the batch's tensors in place.
        signature: The key of the batch's compiled trace, or None if it always runs eagerly.
        sparse_matrices: The replacements of its sparse tensors, by index in `FlatBatch.tensors`.
        sources: The loaders that its tensors come from.
        substitutions: The changes that replays make to its terms, counts and adaptive weights.
    """

    index: int  # type: ignore[assignment]
    entry: CacheEntry
    args: tuple[Any, ...]
    weight: float
    random_state: RandomSnapshot
    is_modified: bool
    signature: Hashable
    sparse_matrices: dict[int, LazySparseRows]
    sources: Sequence[IndexedSource]
    substitutions: Substitutions = NO_SUBSTITUTIONS


@dataclass
class LivePass:
    """The sums over the batches that have run live.

    Attributes:
        reducer: Holds their losses.
        gradients: Their accumulated gradient, or None before the first batch. It is referenced
            here because validation and hooks may clear `.grad` between batches.
        last_loss: The loss of the last batch with a positive weight.
    """

    reducer: LossReducer
    gradients: list[Tensor | None] | None = None
    last_loss: Tensor | None = None

    def load_gradients(self, runner: BatchRunner) -> None:
        """Put the accumulated gradient into `.grad`."""
        if self.gradients is None:
            runner.clear_gradients()
        else:
            runner.set_gradients(self.gradients)


class Window:
    """Runs batches live, and records them for replay.

    Args:
        module: The model.
        device: The device that it runs on.
        runner: Runs the forward and backward passes.
        cache: Stores the batches.
        make_reducer: Creates the reducer of one pass.
        state: Holds the module's buffers and attributes before the first batch.
        records_signatures: Whether to compute the signatures that compilation needs.

    Attributes:
        records: The batches for which the training step returned a loss.
        batch_count: The number of batches run, including those that the step skipped.
        fingerprints: Those of the live losses of the batches with a positive weight.
    """

    def __init__(
        self,
        module: nn.Module,
        device: torch.device,
        runner: BatchRunner,
        cache: BatchCache,
        make_reducer: Callable[[], LossReducer],
        *,
        state: WindowState,
        records_signatures: bool,
    ) -> None:
        self.module = module
        self.device = device
        self.runner = runner
        self.cache = cache
        self.make_reducer = make_reducer
        self.records: list[BatchRecord] = []
        self.batch_count = 0
        self.fingerprints: list[Fingerprint] = []
        self.state = state
        self._records_signatures = records_signatures
        self._live_pass = LivePass(make_reducer())

    def run_live(
        self,
        batch: Any,
        args: tuple[Any, ...],
        weight: float,
        *,
        is_last: bool,
        sources: Sequence[BatchSource] = (),
    ) -> Any:
        """Run and record a batch, and return the training step's output."""
        self.batch_count += 1
        flat_batch = flatten_batch(batch)
        entry = self.cache.add(flat_batch, is_last=is_last)
        old_versions = _get_versions(flat_batch.tensors)
        sparse_matrices = {
            index: LazySparseRows(cached_tensor)
            for index, cached_tensor in enumerate(entry.batch.tensors)
            if is_supported_sparse_matrix(flat_batch.tensors[index])
        }
        signature = None
        if weight and self._records_signatures:
            signature = self.cache.read(entry, copy=False).compute_signature()
        indexed_sources = index_sources(flat_batch, sources)
        random_state = RandomSnapshot(self.device)
        # cuDNN's RNN dropout reseeds whenever the generator's state is set, as it is in a replay.
        random_state.restore()

        output = self.runner.run_forward(batch, args, flat_batch.tensors, sparse_matrices)
        loss = extract_loss(output)
        if loss is None:
            return output

        new_versions = _get_versions(flat_batch.tensors)
        modified = [old != new for old, new in zip(old_versions, new_versions, strict=True)]
        if is_last:
            self.cache.record_modifications(flat_batch, modified)
        is_modified = any(modified)
        self.records.append(
            BatchRecord(
                self.batch_count - 1,
                entry,
                args,
                weight,
                random_state,
                is_modified,
                signature,
                sparse_matrices,
                indexed_sources,
            )
        )
        if weight:
            self.fingerprints.append(compute_fingerprint(loss, weight, indexed_sources))
        self._accumulate(loss, weight)
        random_state.drop_unchanged()
        return output

    def run_padding(self, batch: Any, args: tuple[Any, ...], *, is_last: bool) -> Any:
        """Run a batch of duplicate rows at weight 0, so that this rank joins its collectives."""
        with preserve_module_state(self.module):
            return self.run_live(batch, args, weight=0.0, is_last=is_last)

    def pop_live_pass(self) -> LivePass:
        """Return the live sums and replace them by empty ones, so that the caller can free them."""
        live_pass, self._live_pass = self._live_pass, LivePass(self.make_reducer())
        return live_pass

    def iter_batches(
        self, before_batch: Callable[[], object]
    ) -> Iterator[tuple[BatchRecord, FlatBatch]]:
        """Yield each recorded batch, with the module and random state of its live pass."""
        self.state.prepare_replay()
        for record in self.records:
            before_batch()
            record.random_state.restore()
            yield record, self.cache.read(record.entry, copy=record.is_modified)

    def _accumulate(self, loss: Tensor, weight: float) -> None:
        live_pass = self._live_pass
        live_pass.load_gradients(self.runner)
        self.runner.run_backward(loss, live_pass.reducer.add(loss, weight))
        live_pass.gradients = self.runner.get_gradients()
        if weight:
            live_pass.last_loss = loss.detach()


def _get_versions(tensors: list[Tensor]) -> list[int]:
    """Return each tensor's version counter, which every in-place operation increments."""
    return list(map(get_version, tensors))
