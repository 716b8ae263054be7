"""Inference of the rules from one batch that has run whole and in two parts."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from lightning_qn.replay.terms.call_sites import get_site
from lightning_qn.replay.terms.decomposition import NONLINEAR, NONLINEAR_REASON, compute_degree
from lightning_qn.replay.terms.graph import LossGraph, Node, get_count_key
from lightning_qn.replay.terms.rules import DecompositionError, Kind, Rule, Rules, add_totals

COUPLED_REASON = "the loss of a row depends on the other rows in its batch"
_MIN_TOLERANCE = 1e-8
_MIN_ROW_LOOP_LENGTH = 4
_MAX_OFFSET = 1e-3  # of a count, against a division by zero


class Measurement(NamedTuple):
    """The graphs of one batch and of its parts.

    Attributes:
        whole: That of the batch.
        parts: Those of two parts, which together have each of its rows once.
        by_source: With several loaders, those of the batch with only one loader's rows reduced.
        size_keys: The keys of the sizes that were split, with the index of their loader.
    """

    whole: LossGraph
    parts: Sequence[LossGraph]
    by_source: Sequence[LossGraph]
    size_keys: dict[str, int]

    @property
    def has_unchanged_loss(self) -> bool:
        """Whether each part has the loss of the whole, so that the split shows nothing."""
        return all(part.nodes and part.loss == self.whole.loss for part in self.parts)


def infer_rules(
    measurement: Measurement, known_rules: Rules, varying_keys: Collection[str]
) -> dict[str, Rule]:
    """Return `known_rules`, and rules for the other scalars from which the loss derives.

    If a leaf follows no rule, a node above it may: a norm does not add up, but its square does.

    Args:
        measurement: The values that the rules must reproduce.
        known_rules: The rules that stay. The measurement must not contradict them.
        varying_keys: The keys of the values that differ between the window's batches.

    Raises:
        DecompositionError: If no rules determine the loss.
    """
    graph = measurement.whole
    loss = graph.nodes[-1]
    fitter = _RuleFitter(measurement, varying_keys)
    if not all(
        fitter.confirms_rule(known_rules[n.key], n) for n in graph.nodes if n.key in known_rules
    ):
        raise DecompositionError(COUPLED_REASON)
    rules = dict(known_rules)
    degrees: dict[Node, int] = {}  # of the nodes that rules determine
    for node in graph.nodes:
        operands = [operand for _, operand in node.edges]
        is_derived = bool(operands) and all(operand in degrees for operand in operands)
        is_nonlinear = any(degrees.get(operand) == NONLINEAR for operand in operands)
        if not (node.key in rules or is_derived or is_nonlinear or node.is_parameter):
            rule = None if node is loss else fitter.find_rule(node)
            if rule is not None:
                rules[node.key] = rule
        if is_derived or node.key in rules or node.is_parameter or node.is_adaptive:
            degrees[node] = compute_degree(node, rules, degrees)
        elif is_nonlinear:
            degrees[node] = NONLINEAR
    if loss not in degrees:
        raise DecompositionError(COUPLED_REASON)
    if degrees[loss] == NONLINEAR:
        raise DecompositionError(NONLINEAR_REASON)
    used_nodes = graph.find_ancestors([loss], lambda node: node.key in rules)
    return {**known_rules, **{n.key: rules[n.key] for n in used_nodes if n.key in rules}}


def _find_row_loop_sites(measurement: Measurement) -> set[str]:
    """Return the call sites that run once for each row, and whose nodes depend on the rows."""
    whole, *parts = (
        Counter(get_site(node.key) for node in graph.nodes if node.sources)
        for graph in (measurement.whole, *measurement.parts)
    )
    return {
        site
        for site, count in whole.items()
        if count >= _MIN_ROW_LOOP_LENGTH and all(0 < part[site] < count for part in parts)
        if sum(part[site] for part in parts) in (count - 1, count)  # `a + b` runs once less
    }


class _RuleFitter:
    """Tests candidate rules against a `Measurement`."""

    def __init__(self, measurement: Measurement, varying_keys: Collection[str]) -> None:
        self._whole, self._parts, self._by_source, self._size_keys = measurement
        self._varying_keys = varying_keys
        # A rule that the operation itself suggests needs less evidence than one that is searched.
        self._loose_tolerance = max(math.sqrt(self._whole.eps), _MIN_TOLERANCE)
        self._tight_tolerance = max(self._whole.eps ** (2 / 3), _MIN_TOLERANCE)
        self._row_loop_sites = _find_row_loop_sites(measurement)

    def find_rule(self, node: Node) -> Rule | None:
        """Return the first candidate that predicts the value of `node`, or None."""
        if get_site(node.key) in self._row_loop_sites:
            return None  # its key names another row in each part, so any match is a coincidence
        for rule, tolerance in self._iter_candidates(node):
            if self._predicts(rule, node.key, tolerance):
                is_degenerate = bool(node.sources) and self._is_unchanged(node.key, self._parts)
                count_key = rule.weight_key or node.key
                is_count = rule.kind is Kind.MEAN or not node.sources
                return rule._replace(
                    sources=self._find_sources(node),
                    counts_all_rows=(
                        is_count and not node.is_selection and self._is_row_multiple(count_key)
                    ),
                    is_tentative=is_degenerate,
                )
        return None

    def confirms_rule(self, rule: Rule, node: Node) -> bool:
        """Return whether `rule`, if it is that of a term, predicts the value of `node`."""
        is_term = node.has_gradient and rule.accumulates
        return not is_term or self._predicts(rule, node.key, self._loose_tolerance)

    def _iter_candidates(self, node: Node) -> Iterator[tuple[Rule, float]]:
        loose, tight = self._loose_tolerance, self._tight_tolerance
        count_key = get_count_key(node.key)
        is_scalar = node.value.ndim == 0
        for key in node.weight_keys if is_scalar else ():
            if self._is_additive(key):
                yield Rule(Kind.MEAN, key), tight
        if is_scalar and self._is_additive(count_key):
            yield Rule(Kind.MEAN, count_key), loose
        if is_scalar and node.is_sum:
            yield Rule(Kind.SUM), loose
        if node.key not in self._varying_keys:
            yield Rule(Kind.CONSTANT), tight
        # Without a gradient, a value that the split did not change was not measured at all.
        if not is_scalar or (not node.has_gradient and self._is_unchanged(node.key, self._parts)):
            return
        if not node.sources and not node.has_gradient:
            part_sum = sum(part.values.get(node.key, 0.0) for part in self._parts)
            offset = part_sum - self._whole.values[node.key]
            if 0 < offset <= _MAX_OFFSET and self._whole.values[node.key] >= 1:
                yield Rule(Kind.SUM, offset=offset), tight
        yield Rule(Kind.SUM), tight
        if not node.has_gradient:
            yield Rule(Kind.RECIPROCAL), tight
        if all(self._is_unchanged(key, self._parts) for key in (node.key, count_key)):
            return  # its rows have not been split
        size_keys = [key for key, source in self._size_keys.items() if source in node.sources]
        for key in (*size_keys, *self._whole.count_keys):
            if self._is_additive(key):
                yield Rule(Kind.MEAN, key), tight

    def _predicts(self, rule: Rule, key: str, tolerance: float) -> bool:
        if rule.kind is Kind.CONSTANT:
            return self._is_unchanged(key, [part for part in self._parts if key in part.values])
        total = add_totals(rule.compute_total(key, part) for part in self._parts)
        expected = self._whole.values[key]
        if rule.kind is Kind.MEAN and not total.weight:
            return True  # there was nothing to count
        values = [expected, *(part.values.get(key, 0.0) for part in self._parts)]
        scale = max((abs(value) for value in values if math.isfinite(value)), default=0.0)
        return abs(rule.compute_value(total) - expected) <= tolerance * scale

    def _is_additive(self, key: str) -> bool:
        if key not in self._whole.values:
            return False
        return self._predicts(Rule(Kind.SUM), key, self._tight_tolerance)

    def _is_unchanged(self, key: str, graphs: Sequence[LossGraph]) -> bool:
        expected = self._whole.values.get(key)
        if expected is None:
            return False
        values = [graph.values.get(key, math.nan) for graph in graphs]
        return all(
            math.isclose(value, expected, rel_tol=self._tight_tolerance)
            or (math.isnan(value) and math.isnan(expected))
            for value in values
        )

    def _is_row_multiple(self, key: str) -> bool:
        whole, part = self._whole.values, self._parts[0].values
        return bool(part.get(key)) and any(
            math.isclose(whole[key] * part[size_key], part[key] * whole[size_key])
            for size_key in self._size_keys
        )

    def _find_sources(self, node: Node) -> frozenset[int]:
        """Return the loaders on which `node` measurably depends, or else those it derives from."""
        measured = frozenset(
            source
            for source, graph in enumerate(self._by_source)
            if not self._is_unchanged(node.key, [graph])
        )
        return measured or node.sources
