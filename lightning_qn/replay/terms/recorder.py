"""The mode that records how a training step computes its loss.

A tensor that derives from the batch holds *rows* until a call reduces it to a scalar. That scalar
is a leaf of the graph, and calls on such scalars are its other nodes.
"""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_qn.replay.terms import operations
from lightning_qn.replay.terms.builder import GraphBuilder, Invocation, Operand
from lightning_qn.replay.terms.call_sites import CallSiteMode
from lightning_qn.replay.terms.graph import Call, LossGraph
from lightning_qn.replay.terms.provenance import Provenance, ProvenanceTable, merge_provenances

_MAX_NODE_ENTRIES = 1024
_METADATA = frozenset(
    {"shape", "size", "dim", "ndim", "len", "numel", "dtype", "device", "is_floating_point"}
)


class LossRecorder(CallSiteMode):
    """Records one run of the training step, without changing its result.

    Args:
        table: The provenance of the batch's tensors, and of the weights that earlier batches have
            adapted.
        perturbs_reads: Whether to falsify the numbers that the step reads from functions of the
            parameters. That shows which Python coefficients are adaptive.
    """

    def __init__(self, table: ProvenanceTable, *, perturbs_reads: bool = False) -> None:
        super().__init__()
        self._table = table
        self._perturbs_reads = perturbs_reads
        self._builder = GraphBuilder()
        self._read_count = 0
        self._dtypes: set[torch.dtype] = set()
        self._has_failed = False

    def record(self, compute_loss: Callable[[], Tensor]) -> LossGraph | None:
        """Run `compute_loss`, and return its graph, or None if a call could not be recorded."""
        loss = self._table.look_up(self.run(compute_loss))[1]
        if loss is None or self._has_failed:
            return None
        graph = self._builder.finish(loss)
        graph.eps = max((torch.finfo(dtype).eps for dtype in self._dtypes), default=0.0)
        graph.reads_parameters = self._read_count > 0
        return graph

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name, is_in_place = operations.describe_function(func)
        if name in _METADATA or self._has_failed:
            return func(*args, **kwargs)
        if name in operations.VALUE_READS:
            return self._record_read(args[0], func(*args, **kwargs))
        # An error of the recorder must not end the run: other ranks may wait in its collectives.
        try:
            call = self._describe_call(name, func, args, kwargs)
            if func is Tensor.__bool__:
                self._builder.branches.record_test(call.tensors[0].provenance.sources)
            captured = self._builder.capture_call(call) if _combines_nodes(call) else None
            if torch.is_grad_enabled() and any(o.tensor.requires_grad for o in call.tensors):
                self._record_adaptive_operands(call)
        except Exception:
            self._has_failed = True
        result = func(*args, **kwargs)
        try:
            if not self._has_failed:
                self._record_result(call, captured, result, is_in_place=is_in_place)
                if call.tensors and (isinstance(result, bool) or name == "unique"):
                    self._record_branch(call.tensors[0].provenance, result)
        except Exception:
            self._has_failed = True
        return result

    def _describe_call(
        self, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Invocation:
        operands = operations.flatten_operands(args, kwargs)
        tensors = [
            Operand(position, operand, *self._table.look_up(operand))
            for position, operand in enumerate(operations.get_value_operands(name, operands))
            if isinstance(operand, Tensor)
        ]
        if operations.uses_batch_statistics(name, kwargs) and tensors[0].provenance.sources:
            self._builder.graph.uses_batch_statistics = True
        if name in operations.DIFFERENTIATIONS:
            self._builder.graph.uses_gradients = True
        key = self._register_call(name)
        return Invocation(key, name, function, args, kwargs, operands, tensors)

    def _record_read(self, tensor: Tensor, value: Any) -> Any:
        is_empty_mask = tensor.dtype == torch.bool and not np.any(value)
        if is_empty_mask or (isinstance(value, int | float) and value == 0):
            self._builder.has_seen_zero_count = True
        provenance = self._table.look_up(tensor)[0]
        self._record_branch(provenance, value)
        if not (provenance.uses_parameters or provenance.detachments) or isinstance(value, int):
            return value
        self._read_count += 1
        if not self._perturbs_reads:
            return value
        factor = 1 + 0.1 / self._read_count  # distinct factors also change ratios
        if isinstance(value, list):
            return [v * factor ** (i + 1) if type(v) is float else v for i, v in enumerate(value)]
        return value * factor

    def _record_branch(self, provenance: Provenance, value: Any) -> None:
        if provenance.sources and not provenance.uses_parameters:
            graph = self._builder.graph
            value = value[0] if isinstance(value, tuple) else value
            text = repr(value.tolist() if isinstance(value, Tensor) else value)
            graph.branch_checksum = zlib.crc32(text.encode(), graph.branch_checksum)

    def _record_adaptive_operands(self, call: Invocation) -> None:
        if call.name not in operations.DIFFERENTIATIONS:
            for operand in call.tensors:
                if operand.is_adaptive and _is_readable(operand.tensor):
                    self._builder.add_adaptive_operand(call, operand)

    def _record_result(
        self, call: Invocation, captured: Call | None, result: Any, *, is_in_place: bool
    ) -> None:
        inherited = merge_provenances(operand.provenance for operand in call.tensors)
        if operations.selects_rows(call.name, call.operands):
            inherited = inherited._replace(is_selection=True)
        first_operand = call.operands[0] if call.operands else None
        if is_in_place and isinstance(first_operand, Tensor):
            result = first_operand
        is_sequence = isinstance(result, tuple | list)
        for index, output in enumerate(result if is_sequence else [result]):
            if not isinstance(output, Tensor) or (output is first_operand and not is_in_place):
                continue
            if output.is_floating_point() and inherited.sources:
                self._dtypes.add(output.dtype)
            provenance, node = _derive_provenance(call, inherited, output), None
            if captured is not None and _fits_node(output):
                output_call = captured._replace(output_index=index if is_sequence else None)
                node = self._builder.add_operation(output_call, output, provenance)
            elif index == 0 and inherited.sources and _reduces_rows(call, output):
                node = self._builder.add_reduction(call, output, provenance)
                if not output.requires_grad:
                    count_keys = frozenset(self._builder.graph.count_keys[-1:])
                    provenance = provenance._replace(count_keys=count_keys)
            if is_in_place:
                self._table.store_in_place(output, provenance, node)
            else:
                base = first_operand if call.name in operations.VIEWS else None
                self._table.store(output, provenance, node, base)


def _derive_provenance(call: Invocation, inherited: Provenance, output: Tensor) -> Provenance:
    """Return the provenance of `output`, given the merged provenance of the operands."""
    if not (inherited.uses_parameters or inherited.detachments):
        return inherited
    if call.name in operations.PIECEWISE_CONSTANT or not _is_continuous(output):
        return inherited._replace(uses_parameters=False, detachments=frozenset())
    if output.requires_grad:
        return inherited._replace(detachments=frozenset()) if inherited.detachments else inherited
    if any(o.provenance.uses_parameters and o.tensor.requires_grad for o in call.tensors):
        return inherited._replace(detachments=inherited.detachments | {object()})
    return inherited


def _combines_nodes(call: Invocation) -> bool:
    """Return whether the result of `call` is an inner node of the graph."""
    tensors = call.tensors
    if call.name in operations.DIFFERENTIATIONS or not tensors:
        return False
    row_operands = [o for o in tensors if o.provenance.sources and o.node is None]
    if any(o.node is not None and o.provenance.sources for o in tensors):
        is_combination = all(operand.tensor.ndim == 0 for operand in row_operands)
    else:  # scalars that derive from no rows, as in `len(x) * log_sigma`
        is_combination = (
            not row_operands
            and all(operand.tensor.numel() == 1 for operand in tensors)
            and (call.name in ("sum", "clone") or any(o.tensor.requires_grad for o in tensors))
        )
    return is_combination and all(_fits_node(operand.tensor) for operand in tensors)


def _reduces_rows(call: Invocation, output: Tensor) -> bool:
    if output.ndim or not _fits_node(output):
        return False
    if call.name in operations.VIEWS or call.name in operations.DIFFERENTIATIONS:
        return False  # such as `squeeze` on a batch of one row
    has_rows = any(o.provenance.sources and o.tensor.ndim for o in call.tensors)
    return has_rows or call.name in operations.REDUCTIONS


def _fits_node(tensor: Tensor) -> bool:
    is_small = tensor.numel() <= _MAX_NODE_ENTRIES
    return is_small and not tensor.is_complex() and _is_readable(tensor)


def _is_readable(tensor: Tensor) -> bool:
    """Return whether the value of `tensor` can be copied here, and without a collective."""
    is_wrapper = type(tensor) not in (Tensor, nn.Parameter) and hasattr(
        tensor, "__tensor_flatten__"
    )
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    return is_dense and not is_wrapper and not torch._C._are_functorch_transforms_active()


def _is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
