"""A cheap summary of a live loss, which tells whether a window needs to be analyzed again."""

import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lightning_qn.replay.terms.sources import IndexedSource

_MAX_NODES = 256
_MAX_TERM_COUNT = 16  # a longer vector is taken to hold rows, not terms


class Fingerprint(NamedTuple):
    """Checksums of the top of a loss's autograd graph.

    Attributes:
        structure: Covers the scalar operations and their coefficients.
        denominators: Also covers the divisors, and the sizes of the reduced tensors per row.
    """

    structure: int = 0
    denominators: int = 0


def compute_fingerprint(
    loss: Tensor, weight: float, sources: Sequence[IndexedSource]
) -> Fingerprint:
    """Summarize `loss`, before its backward pass. `weight` is the batch's, and must be positive."""
    try:
        return _summarize_graph(loss, weight, sources)
    except RuntimeError:  # the step has freed the graph, or a nested tensor has no shape
        return Fingerprint()


def _summarize_graph(loss: Tensor, weight: float, sources: Sequence[IndexedSource]) -> Fingerprint:
    structure: list[object] = []
    denominators: list[object] = [source.is_repeat for source in sources]
    pending: list[Any] = [] if loss.grad_fn is None else [loss.grad_fn]
    while pending and len(structure) < _MAX_NODES:
        node = pending.pop()
        name = node.name()
        structure.append(name)
        if name.startswith("Mul"):
            structure += [_read_constant(node, "self"), _read_constant(node, "other")]
        elif name.startswith("Div"):
            denominators.append(_read_constant(node, "other"))
        elif name.startswith("NllLoss"):
            denominators.append(float(node._saved_total_weight) / weight)
        for child, output_index in node.next_functions:
            if child is None or hasattr(child, "variable"):  # no gradient, or a parameter
                continue
            size = math.prod(child._input_metadata[output_index].shape)
            if size == 1 or (size <= _MAX_TERM_COUNT and _combines_terms(child)):
                pending.append(child)
            if size != 1:
                denominators.append(size / weight)
    checksum = zlib.crc32(repr(structure).encode())
    return Fingerprint(checksum, zlib.crc32(repr(denominators).encode(), checksum))


def _combines_terms(node: Any) -> bool:
    """Return whether `node` stacks scalars, or multiplies such a stack by weights."""
    nodes = [node, *(child for child, _ in node.next_functions if child is not None)]
    return any(candidate.name().startswith("Stack") for candidate in nodes)


def _read_constant(node: Any, name: str) -> object:
    """Return the value of a saved operand that has no gradient, or None."""
    operand = getattr(node, f"_saved_{name}", None)
    if not isinstance(operand, Tensor):
        return operand
    is_plain = type(operand) is Tensor and not operand.requires_grad
    return operand.tolist() if is_plain and operand.numel() <= _MAX_TERM_COUNT else None
