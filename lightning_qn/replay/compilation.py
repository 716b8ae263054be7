"""The implementation of `qn_compile`: compiled traces for replays, checked against eager results.

A trace holds Python values as constants. So every window compares its first compiled evaluation
with an eager one, and is traced again if they differ by more than the rounding error seen so far.
"""

import math
import time
import warnings
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_qn.patching import noop, patch_attributes
from lightning_qn.replay.batches import describe_layouts
from lightning_qn.replay.objective import (
    BatchExample,
    InterruptionError,
    TraceFunction,
    WindowObjective,
)
from lightning_qn.replay.snapshots import find_metrics
from lightning_qn.replay.tracing import CompiledTrace, Trace
from lightning_qn.torch_settings import FORCE_EAGER

MAX_COMPILATIONS = 6


def warn_eager_fallback(cause: str) -> None:
    """Warn that `qn_compile` has no effect. `cause` is a clause about `training_step`."""
    warnings.warn(f"qn_compile: training_step runs eagerly, since {cause}.", stacklevel=2)


class _Comparison(NamedTuple):
    """A compiled evaluation, compared with an eager one."""

    relative_loss_error: float
    is_within_tolerance: bool  # whether rounding can explain the loss and gradient errors


class ReplayCompiler:
    """Compiles and caches the traces of one fit.

    Args:
        module: The model.
        device: The device that it runs on.
        params: The optimizer's parameters.
        closure_eps: The machine epsilon of the step's arithmetic, if larger than the weights'.
        log_info: Receives a message for each compilation.
    """

    def __init__(
        self,
        module: nn.Module,
        device: torch.device,
        params: list[Tensor],
        closure_eps: float,
        log_info: Callable[[str], object],
    ) -> None:
        self._module = module
        self._device = device
        self._params = params
        self._log_info = log_info
        weight_eps = max(torch.finfo(param.dtype).eps for param in params if param.requires_grad)
        self._eps = max(closure_eps, weight_eps)
        self._retrace_threshold = 64 * weight_eps  # on the relative error of the loss
        self._max_loss = 0.0
        self._max_gradient = 0.0
        # By the layouts of the module's tensors, and then by batch signature.
        self._traces: dict[Hashable, dict[Hashable, CompiledTrace]] = {}
        self._compilation_count = 0
        self._is_enabled = True

    def install_traces(
        self, objective: WindowObjective, eager_loss: Tensor | float
    ) -> Tensor | float:
        """Give `objective` its traces. On any failure, warn and stay eager for the rest of the fit.

        Args:
            objective: The objective of a new window.
            eager_loss: Its eager evaluation at the current weights, with the gradient in `.grad`.

        Returns:
            The loss at those weights as replays will compute it, with its gradient in `.grad`.
        """
        if not self._is_enabled:
            return eager_loss
        expected_loss = float(eager_loss)
        if not math.isfinite(expected_loss):
            return eager_loss
        eager_gradients = [param.grad for param in self._params]
        try:
            return self._install_and_verify(objective, expected_loss, eager_gradients)
        except InterruptionError:
            raise
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0].rstrip(".")
            warn_eager_fallback(first_line or type(error).__name__)
        self._is_enabled = False
        self._traces = {}
        objective.set_traces({})
        for param, gradient in zip(self._params, eager_gradients, strict=True):
            param.grad = gradient
        return eager_loss

    def _install_and_verify(
        self,
        objective: WindowObjective,
        expected_loss: float,
        expected_gradients: list[Tensor | None],
    ) -> Tensor | float:
        is_first_window = self._compilation_count == 0
        for retrace in (False, True):
            objective.set_traces(self._prepare_traces(objective, retrace=retrace))
            loss = objective.replay()
            comparison = self._record_comparison(expected_loss, float(loss), expected_gradients)
            error = comparison.relative_loss_error
            is_up_to_date = retrace or is_first_window or error <= self._retrace_threshold
            if comparison.is_within_tolerance and is_up_to_date:
                self._retrace_threshold = max(self._retrace_threshold, 4 * error)
                return loss
        raise ValueError("its trace gives a different loss or gradient. Does it use batch_idx?")

    def _prepare_traces(
        self, objective: WindowObjective, *, retrace: bool
    ) -> dict[Hashable, TraceFunction]:
        """Return a function for each batch signature, compiling those that are new or changed."""
        module_tensors = self._find_module_tensors()
        examples = objective.get_examples()
        state = [tensor.detach() for tensor in module_tensors]
        compiled = self._traces.setdefault(describe_layouts(module_tensors), {})
        self._check_compilation_limit(len(examples.keys() - compiled.keys()))
        for signature, example in examples.items():
            if retrace or signature not in compiled:
                trace = self._trace_example(example, module_tensors)
                if signature not in compiled or not trace.is_equivalent(compiled[signature].trace):
                    compiled[signature] = self._compile_trace(trace, state, example)
        return {signature: partial(compiled[signature], state) for signature in examples}

    def _find_module_tensors(self) -> list[Tensor]:
        """Return the parameters, buffers and leaf tensor attributes, except metric states."""
        metric_ids = set(map(id, find_metrics(self._module)))
        attributes = [
            value
            for owner in self._module.modules()
            if id(owner) not in metric_ids
            for value in vars(owner).values()
            if isinstance(value, Tensor) and value.is_leaf and value.device == self._device
        ]
        tensors = [*self._module.parameters(), *self._module.buffers(), *attributes]
        return list(dict.fromkeys(tensors))

    def _trace_example(self, example: BatchExample, module_tensors: list[Tensor]) -> Trace:
        with ExitStack() as stack:
            stack.enter_context(FORCE_EAGER)
            for metric in find_metrics(self._module):
                stack.enter_context(patch_attributes(metric, update=noop, forward=noop))
            return Trace(example.evaluate, module_tensors, example.read())

    def _check_compilation_limit(self, new_compilation_count: int) -> None:
        if self._compilation_count + new_compilation_count > MAX_COMPILATIONS:
            raise ValueError(
                f"it needs more than {MAX_COMPILATIONS} compilations. Give all batches the same "
                "shape, and keep values that change in buffers"
            )

    def _compile_trace(
        self, trace: Trace, state: list[Tensor], example: BatchExample
    ) -> CompiledTrace:
        self._check_compilation_limit(1)
        self._compilation_count += 1
        start_time = time.perf_counter()
        compiled = CompiledTrace(trace, state, example.read().tensors)
        self._log_info(f"Compiled training_step in {time.perf_counter() - start_time:.1f} s.")
        return compiled

    def _record_comparison(
        self, expected_loss: float, actual_loss: float, expected_gradients: list[Tensor | None]
    ) -> _Comparison:
        """Compare `actual_loss` and `.grad` with the eager results, and update the error scales."""
        expected_parts, actual_parts = [], []
        for gradient, param in zip(expected_gradients, self._params, strict=True):
            if gradient is not None:
                if param.grad is None:
                    raise ValueError("its trace gives no gradient for a parameter that has one")
                expected_parts.append(gradient.flatten())
                actual_parts.append(param.grad.flatten())
        expected, actual = torch.cat(expected_parts), torch.cat(actual_parts)
        norms = torch.stack([expected.abs().max(), (actual - expected).abs().max()])
        gradient_norm, gradient_error = norms.tolist()
        self._max_loss = max(self._max_loss, abs(expected_loss))
        self._max_gradient = max(self._max_gradient, gradient_norm)

        loss_error = abs(actual_loss - expected_loss)
        relative_tolerance = math.sqrt(self._eps)
        loss_tolerance = relative_tolerance * abs(expected_loss) + self._eps * self._max_loss
        gradient_tolerance = relative_tolerance * self._max_gradient
        return _Comparison(
            relative_loss_error=loss_error / (abs(expected_loss) or 1),
            is_within_tolerance=(
                loss_error <= loss_tolerance and gradient_error <= gradient_tolerance
            ),
        )
