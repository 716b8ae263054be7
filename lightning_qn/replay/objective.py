"""The loss and gradient of a complete window, as a function of the current weights."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_qn.replay.batches import FlatBatch
from lightning_qn.replay.reduction import LossReducer, extract_loss
from lightning_qn.replay.snapshots import MetricSnapshot, RandomSnapshot
from lightning_qn.replay.terms.analyzer import AnalyzerState, RunGuarded, TermAnalyzer
from lightning_qn.replay.terms.planning import WindowPlan
from lightning_qn.replay.terms.samples import PreparedBatch, SkippedBatchError
from lightning_qn.replay.tracing import TraceOutputs
from lightning_qn.replay.window import BatchRecord, LivePass, Window
from lightning_qn.torch_settings import FORCE_EAGER

TraceFunction = Callable[[list[Tensor]], TraceOutputs]
"""A function from a batch's tensors to its loss and gradients."""

_NOT_REPEATABLE_MESSAGE = (
    "training_step is not repeatable: it returned {} in the live pass and {} in a replay. The line "
    "search runs it again on the same batches, and needs the same loss from the same weights. "
    "Keep counters on the module, or guard them with `if not self.is_replaying:`, and draw random "
    "numbers from the global generators or in the data loader."
)


class InterruptionError(Exception):
    """A request to abandon the current evaluation, which no fallback may catch."""


class BatchExample(NamedTuple):
    """One batch from which to trace the training step.

    Attributes:
        read: Returns the batch from the cache.
        evaluate: Runs a batch eagerly, and returns its loss and gradients.
    """

    read: Callable[[], FlatBatch]
    evaluate: Callable[[FlatBatch], TraceOutputs]


class WindowObjective:
    """Evaluates a window. Use it inside `isolate_replays`, which undoes the side effects.

    Each evaluation returns this rank's loss and leaves its gradient in `.grad`.

    Args:
        window: A window whose batches have all run live.
        combine_weights: Maps this rank's total weight to the one that the reducer normalizes by.
        before_batch: Called before each replayed batch. It may raise `InterruptionError`.

    Attributes:
        total_weight: The weight that the reducer normalizes by.
    """

    def __init__(
        self,
        window: Window,
        combine_weights: Callable[[float], float],
        before_batch: Callable[[], object],
    ) -> None:
        live_pass = window.pop_live_pass()
        self.total_weight = combine_weights(live_pass.reducer.total_weight)
        self._combine_weights = combine_weights
        self._live_reducer = live_pass.reducer
        self._scale = 1.0  # of the weighted mean of the batches' losses
        self._window = window
        self._runner = window.runner
        self._metrics = MetricSnapshot(window.module)
        self._before_batch = before_batch
        self._unused_live_pass: LivePass | None = live_pass
        self._last_live_loss = live_pass.last_loss
        self._traces: Mapping[Hashable, TraceFunction] = {}
        self._trace_inputs: dict[int, list[Tensor]] = {}  # the substituted values, by batch index
        self._compilation_override: AbstractContextManager[None] = nullcontext()

    def apply_analysis(
        self, analyzer: TermAnalyzer, state: AnalyzerState, run_guarded: RunGuarded
    ) -> AnalyzerState:
        """Make this the loss on all rows, and return the analyzer's new state. A collective.

        The parameters must have the values of the live pass.
        """
        is_finite = math.isfinite(self._live_reducer.reduce(self.total_weight).loss)
        fingerprints = self._window.fingerprints if is_finite else None
        frozen_ids = set()
        if self._unused_live_pass is not None and self._unused_live_pass.gradients is not None:
            frozen_ids = self._runner.find_unused_ids(self._unused_live_pass.gradients)
        plan, state, _ = analyzer.analyze(self, state, fingerprints, frozen_ids, run_guarded)
        if plan is not None:
            self._apply_plan(plan)
        return state

    def iter_prepared_batches(self) -> Iterator[PreparedBatch]:
        """Yield the batches for the analysis of their loss terms."""
        for record, batch in self._iter_batches():
            self._runner.clear_gradients()  # a step may call backward to weight its terms
            # The recorder cannot see through the replacements of sparse tensors.
            compute_loss = partial(self._run_step, record._replace(sparse_matrices={}))
            yield PreparedBatch(batch, record.weight, record.sources, compute_loss)

    def evaluate(self) -> Tensor | float:
        """Evaluate the window: the first evaluation reuses the live pass, and later ones replay."""
        live_pass, self._unused_live_pass = self._unused_live_pass, None
        if live_pass is None:
            return self.replay()
        live_pass.load_gradients(self._runner)
        return self._reduce(live_pass.reducer)

    def replay(self) -> Tensor | float:
        """Evaluate the window by running all its batches again."""
        self._unused_live_pass = None
        self._runner.clear_gradients()
        reducer = self._window.make_reducer()
        with self._compilation_override:
            for record, batch in self._iter_batches():
                if trace := self._traces.get(record.signature):
                    inputs = batch.tensors + self._trace_inputs.get(record.index, [])
                    self._accumulate_trace_outputs(trace(inputs), record.weight, reducer)
                else:
                    loss = self._compute_loss(record, batch)
                    self._runner.run_backward(loss, reducer.add(loss, record.weight))
        return self._reduce(reducer)

    def discard_live_pass(self) -> None:
        """Make the first evaluation a replay, since the live pass saw another objective."""
        self._unused_live_pass = None

    def iter_losses(
        self, create_observer: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> Iterator[tuple[BatchRecord, FlatBatch, Tensor]]:
        """Replay the forward passes only, and those that count inside `create_observer()`."""
        for record, batch in self._iter_batches():
            with create_observer() if record.weight else nullcontext():
                loss = self._compute_loss(record, batch).detach()
            yield record, batch, loss

    def check_repeatable(
        self, live_loss: Tensor | float, observer: AbstractContextManager[Any] | None = None
    ) -> None:
        """Replay the forward passes, and check that they reproduce `live_loss`.

        Args:
            live_loss: The window's loss in the live pass, at the current weights.
            observer: A context in which each batch with a positive weight runs once, outside
                `torch.compile`.

        Raises:
            RuntimeError: If the losses differ by more than rounding explains.
        """
        if observer is not None:
            with FORCE_EAGER:
                if self._is_close(live_loss, self._replay_forward(observer)):
                    return
            # Compiled code may draw other random numbers, so compare again with it enabled.
        replayed_loss = self._replay_forward(nullcontext())
        if not self._is_close(live_loss, replayed_loss):
            raise RuntimeError(_NOT_REPEATABLE_MESSAGE.format(float(live_loss), replayed_loss))

    def get_examples(self) -> dict[Hashable, BatchExample]:
        """Return one batch for each signature."""
        records = {record.signature: record for record in self._window.records if record.signature}
        return {
            signature: BatchExample(
                read=partial(self._read_trace_inputs, record),
                evaluate=partial(self._evaluate_batch, record),
            )
            for signature, record in records.items()
        }

    def set_traces(self, traces: Mapping[Hashable, TraceFunction]) -> None:
        """Set the functions, by batch signature, that replace the training step in replays."""
        self._traces = traces

    def _apply_plan(self, plan: WindowPlan) -> None:
        records = self._window.records
        for position, (weight, substitutions) in enumerate(plan.batches):
            record, signature = records[position], None
            if weight and record.signature:
                signature = record.signature
            if signature and substitutions:
                signature = (signature, substitutions.compute_signature())
                self._trace_inputs[record.index] = substitutions.create_tensors(self._window.device)
            records[position] = record._replace(
                weight=weight, signature=signature, substitutions=substitutions
            )
        if any(record.substitutions for record in records):
            self._compilation_override = FORCE_EAGER  # once per replay, not per batch
        self._scale = plan.scale
        self.total_weight = self._combine_weights(sum(record.weight for record in records))
        if not plan.keeps_live_pass:
            self.discard_live_pass()

    def _read_trace_inputs(self, record: BatchRecord) -> FlatBatch:
        batch = self._window.cache.read(record.entry, copy=record.is_modified)
        return batch._replace(tensors=batch.tensors + self._trace_inputs.get(record.index, []))

    def _iter_batches(self) -> Iterator[tuple[BatchRecord, FlatBatch]]:
        self._metrics.use_temporary_state()
        return self._window.iter_batches(self._before_batch)

    def _compute_loss(self, record: BatchRecord, batch: FlatBatch) -> Tensor:
        if not record.substitutions:
            return self._run_step(record, batch)
        run_step = partial(self._run_step, record, batch)
        if not record.substitutions.uses_gradients:
            return record.substitutions.run(run_step)
        gradients = self._runner.get_gradients()
        self._runner.clear_gradients()
        loss = record.substitutions.run(run_step)
        self._runner.set_gradients(gradients)
        return loss

    def _run_step(self, record: BatchRecord, batch: FlatBatch) -> Tensor:
        output = self._runner.run_forward(
            batch.unflatten(), record.args, batch.tensors, record.sparse_matrices
        )
        loss = extract_loss(output)
        if loss is None:
            raise SkippedBatchError(_NOT_REPEATABLE_MESSAGE.format("a loss", None))
        return loss

    def _evaluate_batch(self, record: BatchRecord, batch: FlatBatch) -> TraceOutputs:
        if record.substitutions:
            values = batch.tensors[len(record.entry.placements) :]
            record = record._replace(substitutions=record.substitutions.with_values(values))
        self._runner.clear_gradients()
        loss = self._compute_loss(record, batch)
        self._runner.run_backward(loss)
        return [loss.detach().reshape(()), *self._runner.get_gradients()]

    def _accumulate_trace_outputs(
        self, outputs: TraceOutputs, weight: float, reducer: LossReducer
    ) -> None:
        """Add the outputs of a trace, which may alias each other and last until its next call."""
        loss, *gradients = outputs
        assert loss is not None
        factor = reducer.add(loss.clone(), weight)
        is_only_batch = len(self._window.records) == 1
        if (
            is_only_batch
            and factor == self._scale == 1
            and reducer.reduce(self.total_weight).gradient_divisor == 1
        ):
            self._runner.set_gradients(gradients)  # nothing will write to them, so skip the copy
        else:
            self._runner.add_gradients(gradients, factor)

    def _reduce(self, reducer: LossReducer) -> Tensor | float:
        loss, gradient_divisor = reducer.reduce(self.total_weight)
        self._runner.divide_gradients(gradient_divisor / self._scale)
        return loss if self._scale == 1 else loss * self._scale

    def _replay_forward(self, observer: AbstractContextManager[Any]) -> float:
        reducer = self._window.make_reducer()
        for record, _, loss in self.iter_losses(lambda: observer):
            reducer.add(loss, record.weight)
        return self._scale * float(reducer.reduce(self.total_weight).loss)

    def _is_close(self, live_loss: Tensor | float, replayed_loss: float) -> bool:
        batch_loss = self._last_live_loss
        if batch_loss is None or not math.isfinite(live_loss):
            return True
        scale = max(abs(float(live_loss)), abs(float(batch_loss)))
        tolerance = math.sqrt(torch.finfo(batch_loss.dtype).eps) * scale
        return abs(replayed_loss - float(live_loss)) <= tolerance


@contextmanager
def isolate_replays(window: Window) -> Iterator[None]:
    """Undo on exit the side effects of replays of `window`, whose live pass must be complete."""
    window.state.end_live_pass()
    with ExitStack() as stack:
        stack.callback(RandomSnapshot(window.device).restore)
        stack.enter_context(window.state.preserve())
        stack.callback(MetricSnapshot(window.module).restore)
        yield
