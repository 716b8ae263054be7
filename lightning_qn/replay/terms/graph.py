"""The expression that combines a batch's scalars into its loss."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_qn.replay.terms import operations
from lightning_qn.replay.terms.call_sites import Slot


class Call(NamedTuple):
    """A recorded call, which can be repeated on other values.

    Attributes:
        key: The call's key.
        function: The torch function.
        args: Its positional arguments, with a `Node` in place of each value.
        kwargs: Its keyword arguments, likewise.
        output_index: The index of the node's value in the result, if that is a tuple.
    """

    key: str
    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    output_index: int | None = None


@dataclass(eq=False)
class Node:
    """A scalar or a short vector in the expression.

    Attributes:
        key: Identifies the node across batches.
        value: Its value on the CPU, in float64 if it is a floating-point tensor or a number.
        has_gradient: Whether it requires a gradient.
        sources: The indices of the loaders from whose tensors it derives.
        call: The call that computed it from other nodes, or None for a leaf.
        edges: The nodes among the operands of `call`, with their slots.
        is_adaptive: Whether it derives from the parameters, but has no gradient.
        is_sum: Whether it is the result of a sum.
        is_selection: Whether the rows that it reduces may be selected by their values.
        weight_keys: The keys in `LossGraph.values` that are likely its weight, if it is a mean.
        dtype: The dtype that it has in the training step.
        first_term_key: The key of the first leaf with a gradient from which it derives, if any.
    """

    key: str
    value: Tensor
    has_gradient: bool = False
    sources: frozenset[int] = frozenset()
    call: Call | None = None
    edges: list[tuple[Slot, "Node"]] = field(default_factory=list)
    is_adaptive: bool = False
    is_sum: bool = False
    is_selection: bool = False
    weight_keys: tuple[str, ...] = ()
    dtype: torch.dtype = torch.float64
    first_term_key: str = ""

    @property
    def is_parameter(self) -> bool:
        """Whether it is a leaf that is a function of the parameters alone, such as a penalty."""
        return self.call is None and self.has_gradient and not self.sources

    def set_call(self, call: Call) -> None:
        """Make this the node that `call` computes."""
        self.call = call
        operands = operations.flatten_operands(call.args, call.kwargs)
        self.edges = [
            (Slot(call.key, position), operand)
            for position, operand in enumerate(operands)
            if isinstance(operand, Node)
        ]


@dataclass
class LossGraph:
    """The record of one run of the training step.

    Attributes:
        nodes: The nodes from which the loss derives, each after its operands. The last is the loss.
        values: The value of every scalar node, each mean's denominator under `get_count_key`, and
            the batch's sizes under `get_size_key`. A vector node has a checksum.
        count_keys: The keys in `values` of the reductions that have no gradient.
        guard_keys: The keys of the divisors that stand in for a count of 0, as `max(n, 1)` does.
        guard_counts: For the site of each conditional leaf, how often its condition has run.
        adaptive_operands: The values of the adaptive loss weights, by their slots.
        branch_checksum: Covers the values of its rows by which the step may branch or loop.
        eps: The largest machine epsilon of the step's tensors.
        reads_parameters: Whether the step converts a function of the parameters to a number.
        uses_gradients: Whether it computes or reads gradients.
        uses_batch_statistics: Whether it runs BatchNorm in training mode.
    """

    nodes: list[Node] = field(default_factory=list)
    values: dict[str, float] = field(default_factory=dict)
    count_keys: list[str] = field(default_factory=list)
    guard_keys: set[str] = field(default_factory=set)
    guard_counts: dict[str, int] = field(default_factory=dict)
    adaptive_operands: dict[Slot, Tensor] = field(default_factory=dict)
    branch_checksum: int = 0
    eps: float = 0.0
    reads_parameters: bool = False
    uses_gradients: bool = False
    uses_batch_statistics: bool = False

    @property
    def loss(self) -> float:
        """The batch's loss."""
        return float(self.nodes[-1].value)

    @property
    def has_empty_term(self) -> bool:
        """Whether a count or the denominator of a mean is 0."""
        keys = [*self.count_keys, *(get_count_key(node.key) for node in self.nodes)]
        return any(self.values.get(key) == 0 for key in keys)

    def find_ancestors(self, roots: Iterable[Node], is_final: Callable[[Node], bool]) -> list[Node]:
        """Return `roots` and what they derive from, in order. Skip the operands of final nodes."""
        found = set(roots)
        for node in reversed(self.nodes):
            if node in found and not is_final(node):
                found.update(operand for _, operand in node.edges)
        return [node for node in self.nodes if node in found]


def get_count_key(key: str) -> str:
    """Return the key of the denominator of the mean with `key`."""
    return f"{key}:count"


def get_size_key(source: int, position: int, dim: int) -> str:
    """Return the key of the size along `dim` of the tensor at `position` in a loader's batch."""
    return f"size:{source}:{position}:{dim}"


def evaluate_nodes(
    nodes: Iterable[Node],
    node_values: Mapping[Node, Tensor],
    slot_values: Mapping[Slot, Tensor],
) -> dict[Node, Tensor]:
    """Repeat the calls of `nodes`, in order, with other values for some nodes and slots.

    Returns:
        The value of each node that was given or has changed.
    """
    values = dict(node_values)
    for node in nodes:
        if node.call is None or node in values:
            continue
        edges = node.edges
        if any(slot in slot_values or operand in values for slot, operand in edges):
            operands = operations.flatten_operands(node.call.args, node.call.kwargs)
            for slot, operand in edges:
                operands[slot.position] = slot_values.get(slot, values.get(operand, operand.value))
            values[node] = _repeat_call(node.call, operands, node.value.dtype)
            if node.dtype == torch.float32 and not node.has_gradient:
                values[node] = values[node].float().double()  # as `count + 1e-8` rounds on all rows
    return values


def _repeat_call(call: Call, operands: list[Any], dtype: torch.dtype) -> Tensor:
    name, is_in_place = operations.describe_function(call.function)
    first_operand: Tensor = operands[0]
    if name in operations.CASTS:
        return first_operand.to(dtype)
    if is_in_place:
        operands[0] = first_operand = first_operand.clone()
    args, kwargs = operations.unflatten_operands(operands, call.args, call.kwargs)
    kwargs.pop("dtype", None)
    result = call.function(*args, **kwargs)
    if is_in_place:
        return first_operand
    output: Tensor = result if call.output_index is None else result[call.output_index]
    return output
