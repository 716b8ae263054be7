"""The shares and coefficients of one batch's terms, given the totals of the window."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_qn.replay.terms import operations
from lightning_qn.replay.terms.call_sites import Slot
from lightning_qn.replay.terms.decomposition import Decomposition, decompose_graph
from lightning_qn.replay.terms.graph import LossGraph, Node, evaluate_nodes
from lightning_qn.replay.terms.rules import DecompositionError, Kind, Rules, Total
from lightning_qn.replay.terms.samples import Sample
from lightning_qn.replay.terms.substitution import Substitution

_ROUNDING_TOLERANCE = 1e-12


class BatchTerms(NamedTuple):
    """One batch's part in the loss on all rows.

    Attributes:
        terms: The operands that are terms.
        shares: Each term's share, by its key.
        counts: The values on all rows of the operands that derive from counts.
        held_operands: The substitutions that hold the adaptive weights.
        coefficients: Each term's coefficient on all rows, without adaptive weights, by its key.
        ratio: The weight with which the unchanged batch gives its part, or None if there is none.
        has_offset: Whether the loss has a summand that is not a term, such as a penalty.
        parameter_count: The number of operands that are functions of the parameters alone.
    """

    terms: dict[Slot, Node]
    shares: dict[str, float]
    counts: dict[Slot, Tensor]
    held_operands: dict[Slot, Substitution]
    coefficients: dict[str, float]
    ratio: float | None
    has_offset: bool
    parameter_count: int

    @property
    def is_active(self) -> bool:
        """Whether any of its terms counts."""
        return any(share and self.coefficients[key] for key, share in self.shares.items())

    def create_substitutions(
        self, batch_count: int, *, keeps_graph: bool
    ) -> dict[Slot, Substitution]:
        """Return the changes with which the mean of `batch_count` batches is the loss on all rows.

        Unless `keeps_graph` is set, an empty term is cut from the backward pass, where it could
        give NaN.
        """
        changes = {slot: Substitution(value) for slot, value in self.counts.items()}
        for slot, term in self.terms.items():
            share = self.shares[term.key]
            if not (share or keeps_graph) and term.value.isnan():
                changes[slot] = Substitution(torch.zeros_like(term.value))
            else:
                changes[slot] = Substitution(share * batch_count, is_factor=True)
        return changes


class _AffineForm(NamedTuple):
    """The loss as a function of the terms: its value and derivatives where they are 0."""

    coefficients: dict[str, float]
    offset: list[float]  # the value, and then its gradient in the functions of the parameters


def compute_batch_totals(sample: Sample, rules: Rules) -> dict[str, Total]:
    """Return what the batch adds to each accumulating scalar whose rows it does not repeat."""
    if sample.graph is None or not sample.weight:
        return {}
    return {
        key: rule.compute_total(key, sample.graph)
        for key, rule in rules.items()
        if rule.accumulates and not rule.sources & sample.excluded_sources
    }


def find_held_operands(graph: LossGraph, rules: Rules) -> dict[Slot, Substitution]:
    """Return the substitutions that hold the batch's adaptive weights at their recorded values."""
    changes = {slot: Substitution(value) for slot, value in graph.adaptive_operands.items()}
    adaptive_keys = {key for key, rule in rules.items() if rule.kind is Kind.ADAPTIVE}
    for node in graph.nodes if adaptive_keys else ():
        for slot, operand in node.edges:
            if operand.key in adaptive_keys:
                changes[slot] = Substitution(operand.value)
    return changes


def compute_batch_terms(
    sample: Sample, rules: Rules, totals: Mapping[str, Total]
) -> BatchTerms | None:
    """Return the batch's part in the loss on all rows, or None if it has no graph.

    Raises:
        DecompositionError: If the rules do not determine it.
    """
    graph = sample.graph
    if graph is None:
        return None
    decomposition = decompose_graph(graph, rules)
    batch_totals = compute_batch_totals(sample, rules)
    _check_sources(sample, graph, rules, batch_totals, totals)
    shares = {}
    for term in decomposition.terms.values():
        own_total, weight = batch_totals.get(term.key), totals[term.key].weight
        if own_total is None or rules[term.key].kind is Kind.SUM:
            shares[term.key] = float(own_total is not None)
        else:
            shares[term.key] = rules[term.key].get_divisor(term.key, graph) / (weight or 1.0)

    held_operands = find_held_operands(graph, rules)
    try:
        counts = {}
        if decomposition.counts or decomposition.adaptive_numbers or held_operands:
            values = _evaluate_on_all_rows(graph, rules, totals)
            counts = _get_counts(decomposition, values)
            held_operands.update(_find_held_totals(graph, decomposition, rules, values))
        unit_weights = {
            slot: torch.ones_like(operand.value)
            for node in decomposition.nodes
            for slot, operand in node.edges
            if slot in held_operands
        }
        form = own_form = _compute_affine_form(decomposition, unit_weights)
        if counts:
            form = _compute_affine_form(decomposition, {**counts, **unit_weights})
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise DecompositionError("the expression of its loss could not be evaluated") from error
    return BatchTerms(
        terms=decomposition.terms,
        shares=shares,
        counts=counts,
        held_operands=held_operands,
        coefficients=form.coefficients,
        ratio=_find_ratio(decomposition, shares, own_form, form),
        has_offset=bool(decomposition.parameters) or any(form.offset),
        parameter_count=len(decomposition.parameters),
    )


def _check_sources(
    sample: Sample,
    graph: LossGraph,
    rules: Rules,
    batch_totals: Mapping[str, Total],
    totals: Mapping[str, Total],
) -> None:
    for key, rule in rules.items() if sample.weight else ():
        if key in batch_totals:
            is_counted = (rule.weight_key or key) in graph.values
            if rule.counts_all_rows and not is_counted and totals[key] != Total():
                raise DecompositionError("some of its batches skip a mean over all rows")
        elif rule.accumulates and key in graph.values and rule.sources - sample.excluded_sources:
            raise DecompositionError("a term mixes the rows of loaders of unequal length")


def _evaluate_on_all_rows(
    graph: LossGraph, rules: Rules, totals: Mapping[str, Total]
) -> dict[Node, Tensor]:
    node_values = {}
    for node in graph.nodes:
        if node.key in totals:
            value = rules[node.key].compute_value(totals[node.key])
            exact_value = value if node.value.is_floating_point() else round(value)
            node_values[node] = torch.full_like(node.value, exact_value)
    return evaluate_nodes(graph.nodes, node_values, {})


def _get_counts(decomposition: Decomposition, values: Mapping[Node, Tensor]) -> dict[Slot, Tensor]:
    counts = {}
    for slot, node in decomposition.counts.items():
        value = values[node]
        if slot.function_name in operations.DIVISIONS and slot.position == 1:
            value = value.masked_fill(value == 0, 1)  # no batch has anything to count
        counts[slot] = value
    return counts


def _find_held_totals(
    graph: LossGraph, decomposition: Decomposition, rules: Rules, values: Mapping[Node, Tensor]
) -> dict[Slot, Substitution]:
    """Return the values on all rows of the adaptive weights that the rules determine."""
    changes = {
        slot: Substitution(values.get(node, node.value))
        for slot, node in decomposition.adaptive_numbers.items()
    }
    for node in decomposition.nodes:
        for slot, operand in node.edges:
            if slot in graph.adaptive_operands and operand in values:
                ancestors = graph.find_ancestors([operand], lambda n: n.key in rules)
                if all(n.call or n.key in rules or n.is_parameter for n in ancestors):
                    changes[slot] = Substitution(values[operand])
    return changes


@torch.enable_grad()
def _compute_affine_form(
    decomposition: Decomposition, slot_values: Mapping[Slot, Tensor]
) -> _AffineForm:
    terms = {node: torch.zeros_like(node.value) for node in decomposition.terms.values()}
    parameters = {node: node.value.clone() for node in decomposition.parameters.values()}
    variables = {node: value.requires_grad_() for node, value in (terms | parameters).items()}
    loss = decomposition.nodes[-1]
    value = evaluate_nodes(decomposition.nodes, variables, slot_values).get(loss, loss.value)
    if not value.requires_grad:
        return _AffineForm({node.key: 0.0 for node in terms}, [float(value)])
    gradients = torch.autograd.grad(value, list(variables.values()), materialize_grads=True)
    by_node = dict(zip(variables, gradients, strict=True))
    offset = [value.item()]
    for node in parameters:
        offset += by_node[node].flatten().tolist()
    return _AffineForm({node.key: float(by_node[node]) for node in terms}, offset)


def _find_ratio(
    decomposition: Decomposition,
    shares: Mapping[str, float],
    own_form: _AffineForm,
    form: _AffineForm,
) -> float | None:
    """Return the factor that turns each of the batch's coefficients into the one on all rows."""
    ratios = []
    for term in decomposition.terms.values():
        share, own_coefficient = shares[term.key], own_form.coefficients[term.key]
        coefficient = form.coefficients[term.key]
        if own_coefficient == 0 and coefficient == 0:
            if decomposition.parameters:  # it may be 0 only at these weights
                ratios.append(share)
        elif share == 0 or (math.isinf(own_coefficient) and term.value == 0):
            ratios.append(0.0)
        elif own_coefficient and math.isfinite(own_coefficient):
            ratios.append(share * coefficient / own_coefficient)
        else:
            return None
    ratio = ratios[0] if ratios else 0.0
    pairs = [(ratio, other) for other in ratios]
    if ratio:
        pairs += zip(own_form.offset, form.offset, strict=True)
    is_uniform = all(math.isclose(*pair, rel_tol=_ROUNDING_TOLERANCE) for pair in pairs)
    return ratio if is_uniform else None
