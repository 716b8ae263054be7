"""Construction of a `LossGraph`, node by node."""

import numbers
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_qn.replay.terms import operations
from lightning_qn.replay.terms.branches import Branch, BranchCounter
from lightning_qn.replay.terms.call_sites import Slot, get_site
from lightning_qn.replay.terms.graph import Call, LossGraph, Node, get_count_key
from lightning_qn.replay.terms.provenance import Provenance

_MAX_DEVICE_ENTRIES = 2**12  # larger adaptive weights are kept on the host


class Operand(NamedTuple):
    """A tensor that a call reads."""

    position: int
    tensor: Tensor
    provenance: Provenance
    node: Node | None

    @property
    def is_adaptive(self) -> bool:
        """Whether it varies with the parameters, but has no gradient."""
        return bool(self.provenance.detachments) and not self.tensor.requires_grad


class Invocation(NamedTuple):
    """A call that the training step is making."""

    key: str
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: list[Any]
    tensors: list[Operand]


class GraphBuilder:
    """Collects the nodes and the adaptive weights of one run of the training step.

    Attributes:
        graph: The graph, which is complete after `finish`.
        has_seen_zero_count: Whether the step has counted nothing, or reduced an empty tensor.
        branches: Counts the step's branches on the batch's values.
    """

    def __init__(self) -> None:
        self.graph = LossGraph()
        self.has_seen_zero_count = False
        self.branches = BranchCounter()
        self._guards: dict[str, Branch] = {}  # by the site of a leaf
        self._key_counts: Counter[str] = Counter()
        self._adaptive_operands: dict[Slot, Operand] = {}
        self._weight_detachments: set[object] = set()

    def add_reduction(self, call: Invocation, result: Tensor, provenance: Provenance) -> Node:
        """Add a leaf for a scalar that `call` has computed from rows."""
        guard = self.branches.find_guard(provenance.sources)
        iteration = 0 if guard is None else self.branches.counts[guard]
        qualifiers = (sorted(provenance.sources), "term" if result.requires_grad else "count")
        node = self._add_node(
            self._create_key(call, *qualifiers, min_index=iteration), result, provenance
        )
        if guard is not None:
            self._guards[get_site(node.key)] = guard
        node.is_sum = operations.is_sum(call.name, call.kwargs)
        node.is_selection = provenance.is_selection
        node.weight_keys = tuple(sorted(provenance.count_keys))
        if any(operand.tensor.numel() == 0 for operand in call.tensors):
            self.has_seen_zero_count = True
        values = self.graph.values
        denominator = operations.compute_denominator(call.name, call.args, call.kwargs)
        if denominator is not None:
            values[get_count_key(node.key)] = float(denominator)
        if not result.requires_grad:
            # As a weight, a mean such as `mask.mean()` stands for its numerator.
            key = f"{node.key}:total"
            values[key] = values[node.key] * (1 if denominator is None else denominator)
            self.graph.count_keys.append(key)
        return node

    def capture_call(self, call: Invocation) -> Call:
        """Return `call` with nodes for operands. Use it before an in-place call changes them."""
        operands = list(call.operands)
        term_key = next((o.node.first_term_key for o in call.tensors if o.node), "")
        for position, tensor, provenance, node in call.tensors:
            if node is None:
                node = self._add_node(
                    self._create_key(call, position, term_key), tensor, provenance
                )
            operands[position] = node
        for position, operand in enumerate(operands):
            if isinstance(operand, Tensor):  # it only provides a shape or a dtype
                operands[position] = torch.empty(()).expand(operand.shape)
            elif call.name in operations.ARITHMETIC and _is_number(operand):
                value = torch.tensor(float(operand), dtype=torch.float64, device="cpu")
                operands[position] = self._add_node(
                    self._create_key(call, position, term_key), value
                )
        if call.name in operations.DIVISIONS and self.has_seen_zero_count:
            numerator, divisor = operands[:2]
            if _is_number(call.operands[1]) and divisor.value <= 1 and not numerator.value.any():
                self.graph.guard_keys.add(divisor.key)
        args, kwargs = operations.unflatten_operands(operands, call.args, call.kwargs)
        return Call(call.key, call.function, args, kwargs)

    def add_operation(self, call: Call, result: Tensor, provenance: Provenance) -> Node:
        """Add a node for a result that `call` has computed from other nodes."""
        key = call.key if call.output_index is None else f"{call.key}.{call.output_index}"
        node = self._add_node(key, result, provenance)
        node.set_call(call)
        term_keys = (operand.first_term_key for _, operand in node.edges)
        node.first_term_key = next(filter(None, term_keys), "")
        return node

    def add_adaptive_operand(self, call: Invocation, operand: Operand) -> None:
        """Record an adaptive operand of a call whose result has a gradient."""
        factor_names = operations.PRODUCTS | operations.DIVISIONS
        is_weight = (
            call.name in factor_names
            or (call.name in operations.INNER_PRODUCTS and any(o.node for o in call.tensors))
            or (call.name in operations.REDUCTIONS and operand.tensor is call.kwargs.get("weight"))
        )
        operand = operand._replace(tensor=operand.tensor.as_subclass(Tensor))
        if is_weight:
            self._weight_detachments |= operand.provenance.detachments
            operand = operand._replace(tensor=operand.tensor.clone())
        self._adaptive_operands[Slot(call.key, operand.position)] = operand

    def finish(self, loss: Node) -> LossGraph:
        """Return the graph of `loss`.

        Only loss weights are held, so that a straight-through estimator still follows the
        parameters. Whatever else derives from the same detached value is held with them, so that
        an identity such as `exp(x - shift) * exp(shift)` stays one.
        """
        graph = self.graph
        graph.nodes = graph.find_ancestors([loss], is_final=lambda node: False)
        graph.guard_counts = {
            site: self.branches.counts[guard] for site, guard in self._guards.items()
        }
        for slot, operand in self._adaptive_operands.items():
            if operand.provenance.detachments & self._weight_detachments:
                tensor = operand.tensor
                is_large = tensor.numel() > _MAX_DEVICE_ENTRIES
                graph.adaptive_operands[slot] = tensor.cpu() if is_large else tensor.clone()
        return graph

    def _create_key(self, call: Invocation, *qualifiers: object, min_index: int = 0) -> str:
        """Return the key of a leaf.

        The qualifiers name the loader or the term that the call acts on, since in a loop, the
        repetitions of one line shift if a batch skips a term.
        """
        stem = "|".join([get_site(call.key), *map(str, qualifiers)])
        self._key_counts[stem] = max(self._key_counts[stem] + 1, min_index)
        return f"{stem}#{self._key_counts[stem]}"

    def _add_node(self, key: str, tensor: Tensor, provenance: Provenance | None = None) -> Node:
        value = tensor.detach()
        if type(value) is not Tensor:
            value = value.as_subclass(Tensor)
        if not value.is_cpu:
            value = value.cpu()  # first, since a device may lack float64
        value = value.to(torch.float64 if value.is_floating_point() else value.dtype, copy=True)
        node = Node(key, value, has_gradient=tensor.requires_grad, dtype=tensor.dtype)
        node.first_term_key = key if tensor.requires_grad else ""
        if provenance is not None:
            node.sources = provenance.sources
            node.is_adaptive = bool(provenance.detachments) and not tensor.requires_grad
        self.graph.nodes.append(node)
        entries = value.flatten().tolist() if value.ndim else [value.item()]
        self.graph.values[key] = sum(entry * rank for rank, entry in enumerate(entries, start=1))
        return node


def _is_number(operand: Any) -> bool:
    return isinstance(operand, numbers.Real) and not isinstance(operand, bool)
