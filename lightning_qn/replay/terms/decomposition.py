"""The split of a graph into terms, coefficients and functions of the parameters alone."""

from collections.abc import Mapping
from typing import NamedTuple

from lightning_qn.replay.terms import operations
from lightning_qn.replay.terms.call_sites import Slot
from lightning_qn.replay.terms.graph import LossGraph, Node
from lightning_qn.replay.terms.rules import DecompositionError, Kind, Rules

NONLINEAR_REASON = "its loss is a nonlinear function of a sum or a mean over the rows"
NONLINEAR = 2  # the degree of any node that is not affine in the terms


class Decomposition(NamedTuple):
    """The operands of the calls through which the loss gets its gradient.

    Attributes:
        nodes: The nodes from the loss down to those with a rule, each after its operands.
        terms: The operands with a gradient that accumulate over batches.
        parameters: The other operands with a gradient that have a rule or are leaves.
        counts: The operands without a gradient that derive from an accumulating scalar.
        adaptive_numbers: The operands that derive from an adaptive Python number.
    """

    nodes: list[Node]
    terms: dict[Slot, Node]
    parameters: dict[Slot, Node]
    counts: dict[Slot, Node]
    adaptive_numbers: dict[Slot, Node]


def find_used_nodes(graph: LossGraph, rules: Rules) -> list[Node]:
    """Return the nodes from the loss down to those that have a rule or are adaptive."""
    return graph.find_ancestors(graph.nodes[-1:], lambda n: n.key in rules or n.is_adaptive)


def find_unknown_leaves(graph: LossGraph, rules: Rules) -> list[Node]:
    """Return the leaves that need a rule and have none."""
    return [
        node
        for node in find_used_nodes(graph, rules)
        if node.call is None and not (node.key in rules or node.is_parameter or node.is_adaptive)
    ]


def compute_degree(node: Node, rules: Rules, degrees: Mapping[Node, int]) -> int:
    """Return the degree of `node` as a polynomial in the terms, given those of its operands."""
    if node.key in rules:
        return int(node.has_gradient and rules[node.key].accumulates)
    if node.call is None or node.is_adaptive:
        return 0
    name, _ = operations.describe_function(node.call.function)
    by_position = {slot.position: degrees[operand] for slot, operand in node.edges}
    if not any(by_position.values()) or name in operations.NAN_TESTS:
        return 0
    if name in operations.LINEAR:
        return max(by_position.values())
    is_quotient = name in operations.DIVISIONS and not by_position.get(1)
    if is_quotient or name in operations.PRODUCTS or name in operations.INNER_PRODUCTS:
        return min(sum(by_position.values()), NONLINEAR)
    return NONLINEAR


def decompose_graph(graph: LossGraph, rules: Rules) -> Decomposition:
    """Classify the operands in `graph`. A leaf without a rule is taken to be constant.

    Raises:
        DecompositionError: If the loss is not affine in the terms.
    """
    result = Decomposition(find_used_nodes(graph, rules), {}, {}, {}, {})
    degrees: dict[Node, int] = {}
    counted: set[Node] = set()
    adapted: set[Node] = set()
    for node in result.nodes:
        degrees[node] = compute_degree(node, rules, degrees)
        if degrees[node] == NONLINEAR:
            raise DecompositionError(NONLINEAR_REASON)
        if node.is_adaptive:
            continue
        if rule := rules.get(node.key):
            if rule.accumulates:
                counted.add(node)
            elif rule.kind is Kind.ADAPTIVE:
                adapted.add(node)
            continue
        for slot, operand in node.edges:
            if not node.has_gradient:
                counted.update([node] if operand in counted else [])
                adapted.update([node] if operand in adapted else [])
            elif operand.has_gradient:
                if operand in counted:
                    result.terms[slot] = operand
                elif operand.call is None or operand.key in rules:
                    result.parameters[slot] = operand
            elif operand in adapted:
                result.adaptive_numbers[slot] = operand
            elif operand in counted:
                result.counts[slot] = operand
    return result
