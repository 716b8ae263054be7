"""Tracing of a function's tensor operations, and their compilation into one call."""

import threading
import warnings
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_qn.replay.batches import FlatBatch

TraceOutputs = Sequence[Tensor | None]
"""A batch's loss, followed by each parameter's gradient."""

_VALUE_READS = {
    "item",
    "tolist",
    "numpy",
    "__array__",
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
}
# Tracing and compiling save and restore process-wide settings, such as CUDA's sync debug mode. If
# two threads interleaved, one would save the other's temporary value and restore it last.
_GLOBAL_SETTINGS_LOCK = threading.RLock()


class _ForbidValueReads(TorchFunctionMode):
    """A mode that rejects reading a tensor's value, which would become a constant of the trace."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _VALUE_READS:
            raise ValueError(f"it reads a tensor's value in Python, by {name.strip('_')}")
        return func(*args, **(kwargs or {}))


class Trace:
    """The graph of the tensor operations in one call of `function(batch)`.

    Args:
        function: The function to trace. The constructor calls it once.
        state: The tensors that are inputs of the graph beside the batch's, such as parameters.
        batch: The argument of `function`.

    Raises:
        ValueError: If `function` reads a tensor's value in Python, or runs a collective.
    """

    def __init__(
        self, function: Callable[[FlatBatch], TraceOutputs], state: list[Tensor], batch: FlatBatch
    ) -> None:
        from torch.fx.experimental.proxy_tensor import make_fx

        # make_fx recognizes its inputs by identity, so `function` need not receive them.
        def run_function(*inputs: Tensor) -> TraceOutputs:
            with _ForbidValueReads():
                return function(batch)

        with _GLOBAL_SETTINGS_LOCK:
            self.graph = make_fx(run_function)(*state, *batch.tensors)
        if any("c10d" in str(node.target) for node in self.graph.graph.nodes):
            raise ValueError("it communicates between ranks")
        self._batch_objects = batch.objects  # kept alive, since their ids are in the signature
        self._constants = [value.clone() for value in self.graph.state_dict().values()]

    def is_equivalent(self, other: "Trace") -> bool:
        """Return whether `other` has the same operations and constants."""
        if self.graph.code != other.graph.code:
            return False
        pairs = zip(self._constants, other._constants, strict=True)
        return all(torch.equal(first, second) for first, second in pairs)


class CompiledTrace:
    """A trace compiled by Inductor. On a GPU it runs as a CUDA graph, unless it synchronizes.

    Args:
        trace: The trace to compile.
        state: Example values of its state inputs.
        batch_tensors: Example values of its batch inputs.
    """

    def __init__(self, trace: Trace, state: list[Tensor], batch_tensors: list[Tensor]) -> None:
        from torch import _inductor

        self.trace = trace
        inputs: list[Any] = [tensor.detach() for tensor in (*state, *batch_tensors)]
        options = {"fallback_random": True}  # draw the same random numbers as the eager step
        with _GLOBAL_SETTINGS_LOCK, torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._function: Any = _inductor.compile(deepcopy(trace.graph), inputs, options)
            self._function(*inputs)
            self._is_capturable = inputs[0].is_cuda and _runs_without_sync(self._function, inputs)
        self._cuda_graph: _CudaGraph | None = None

    @torch.no_grad()
    def __call__(self, state: list[Tensor], batch_tensors: list[Tensor]) -> TraceOutputs:
        """Run the trace. The next call may overwrite the outputs."""
        if not self._is_capturable:
            outputs: TraceOutputs = self._function(*state, *batch_tensors)
            return outputs
        if self._cuda_graph is None or not self._cuda_graph.try_bind_state(state):
            self._cuda_graph = _CudaGraph(self._function, state, batch_tensors)
        return self._cuda_graph(batch_tensors)


def _runs_without_sync(function: Callable[..., TraceOutputs], inputs: list[Tensor]) -> bool:
    """Call `function`, and return whether it avoided synchronization, as a CUDA graph must."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        function(*inputs)
    except RuntimeError:
        return False
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
    return True


class _CudaGraph:
    """A captured call that reads `state` in place, and the batch from static copies."""

    def __init__(
        self,
        function: Callable[..., TraceOutputs],
        state: list[Tensor],
        batch_tensors: list[Tensor],
    ) -> None:
        self._state = state
        self._static_batch = [tensor.detach().clone() for tensor in batch_tensors]
        self._graph = torch.cuda.CUDAGraph()
        # A data loader's thread may pin memory during the capture.
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            self._outputs = function(*state, *self._static_batch)

    def try_bind_state(self, state: list[Tensor]) -> bool:
        """Bind `state` if it has the captured memory addresses, and return whether it does."""
        if state is not self._state:
            pairs = zip(state, self._state, strict=True)
            if any(new.data_ptr() != captured.data_ptr() for new, captured in pairs):
                return False
            self._state = state
        return True

    def __call__(self, batch_tensors: list[Tensor]) -> TraceOutputs:
        if batch_tensors:
            torch._foreach_copy_(self._static_batch, batch_tensors)
        self._graph.replay()
        return self._outputs
