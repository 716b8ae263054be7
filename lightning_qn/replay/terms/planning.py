"""The weights and substitutions with which a window's batches add up to the loss on all rows."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.replay.terms.call_sites import Slot, get_site
from lightning_qn.replay.terms.coefficients import (
    BatchTerms,
    compute_batch_terms,
    compute_batch_totals,
    find_held_operands,
)
from lightning_qn.replay.terms.graph import LossGraph, evaluate_nodes
from lightning_qn.replay.terms.loops import LOOP_REASON
from lightning_qn.replay.terms.operations import DIVISIONS
from lightning_qn.replay.terms.rules import DecompositionError, Kind, Rules, Total, add_totals
from lightning_qn.replay.terms.samples import Sample
from lightning_qn.replay.terms.substitution import NO_SUBSTITUTIONS, Substitution, Substitutions

_ROUNDING_TOLERANCE = 1e-12
_COEFFICIENT_TOLERANCE = 1e-6


class BatchPlan(NamedTuple):
    """How one batch enters the objective."""

    weight: float
    substitutions: Substitutions


class WindowPlan(NamedTuple):
    """The objective is `scale` times the weighted mean of the batches' losses on all ranks.

    If `keeps_live_pass` is set, that mean is the one that the live pass has computed.
    """

    batches: list[BatchPlan]
    scale: float = 1.0
    keeps_live_pass: bool = False


class _Summary(NamedTuple):
    """What the other ranks need to know about a batch that counts."""

    weight: float
    ratio: float | None
    has_offset: bool
    is_active: bool
    coefficients: dict[str, float]
    parameter_count: int
    mean_counts: dict[str, int]  # by call site, including the means that a condition skips
    averaged_keys: dict[str, set[str]]  # the conditional terms that are divided by their number


def plan_weighted_mean(samples: Sequence[Sample], rules: Rules) -> WindowPlan:
    """Return the plan that only holds adaptive weights and drops batches with nothing to count."""
    batches = []
    for graph, weight, _ in samples:
        changes = {} if graph is None else find_held_operands(graph, rules)
        if graph is not None and math.isnan(graph.loss) and graph.has_empty_term:
            weight = 0.0
            for node in graph.nodes:
                for slot, operand in node.edges if node.has_gradient else ():
                    if not (operand.has_gradient or operand.value.any()):
                        changes[slot] = Substitution(torch.ones_like(operand.value))
        batches.append(_create_batch_plan(weight, changes, graph))
    return WindowPlan(batches)


def plan_terms(
    samples: Sequence[Sample], rules: Rules, communicator: Communicator, *, is_sharded: bool
) -> WindowPlan:
    """Return the plan that gives the loss on all rows. This is a collective.

    Raises:
        DecompositionError: On all ranks, if there is none.
    """
    totals = _gather_totals(samples, rules, communicator)
    terms: list[BatchTerms | None] = []
    local_summaries: list[_Summary] | str
    try:
        terms = [compute_batch_terms(sample, rules, totals) for sample in samples]
        local_summaries = [
            _summarize_batch(sample, batch, rules)
            for sample, batch in zip(samples, terms, strict=True)
            if batch is not None and sample.weight
        ]
    except DecompositionError as error:
        local_summaries = str(error)
    summaries: list[_Summary] = []
    for rank_summaries in communicator.all_gather_objects(local_summaries):
        if isinstance(rank_summaries, str):
            raise DecompositionError(rank_summaries)
        summaries += rank_summaries
    _check_consistency([summary for summary in summaries if summary.is_active])

    active_count = sum(summary.is_active for summary in summaries)
    ratio_sum = _sum_ratios(summaries) if active_count else None
    keeps_weights = ratio_sum is not None and _is_weighted_mean(summaries, ratio_sum)
    batches = []
    for sample, batch in zip(samples, terms, strict=True):
        if batch is None:
            batches.append(BatchPlan(0.0, NO_SUBSTITUTIONS))
            continue
        if not sample.weight:
            weight = 0.0
        elif ratio_sum is None:
            weight = float(batch.is_active or not active_count)
        elif keeps_weights:
            weight = sample.weight
        else:
            weight = (batch.ratio or 0.0) * active_count / ratio_sum
        changes = dict(batch.held_operands)
        # FSDP2 also reduces the gradient of a batch of weight 0, which must not be NaN.
        has_nan = sample.graph is not None and math.isnan(sample.graph.loss)
        if (ratio_sum is None and weight) or (is_sharded and has_nan):
            keeps_graph = is_sharded or not active_count
            changes.update(batch.create_substitutions(active_count, keeps_graph=keeps_graph))
        batches.append(_create_batch_plan(weight, changes, sample.graph))
    if ratio_sum is None or math.isclose(ratio_sum, 1, rel_tol=_ROUNDING_TOLERANCE):
        return WindowPlan(batches)
    return WindowPlan(batches, ratio_sum)


def predict_loss(graph: LossGraph, substitutions: Substitutions) -> float:
    """Return the loss that the batch has under `substitutions`, at the recorded weights."""
    slot_values: dict[Slot, Tensor] = {}
    for node in graph.nodes if substitutions else ():
        for slot, operand in node.edges:
            if slot in substitutions.by_slot:
                slot_values[slot] = substitutions.by_slot[slot].apply(operand.value)
    loss = graph.nodes[-1]
    return float(evaluate_nodes(graph.nodes, {}, slot_values).get(loss, loss.value))


def _create_batch_plan(
    weight: float, changes: Mapping[Slot, Substitution], graph: LossGraph | None
) -> BatchPlan:
    uses_gradients = graph is not None and graph.uses_gradients
    return BatchPlan(weight, Substitutions(changes, uses_gradients=uses_gradients))


def _summarize_batch(sample: Sample, terms: BatchTerms, rules: Rules) -> _Summary:
    mean_counts = Counter(get_site(key) for key in terms.shares if rules[key].kind is Kind.MEAN)
    guard_counts = {} if sample.graph is None else sample.graph.guard_counts
    return _Summary(
        weight=sample.weight,
        ratio=terms.ratio,
        has_offset=terms.has_offset,
        is_active=terms.is_active,
        coefficients=terms.coefficients,
        parameter_count=terms.parameter_count,
        mean_counts={site: max(n, guard_counts.get(site, 0)) for site, n in mean_counts.items()},
        averaged_keys={} if sample.graph is None else _find_averaged_keys(sample.graph, terms),
    )


def _find_averaged_keys(graph: LossGraph, terms: BatchTerms) -> dict[str, set[str]]:
    """Return, by call site, the conditional terms whose number is also a divisor in the loss."""
    divisors = set()
    for node in graph.nodes if graph.guard_counts else ():
        for slot, operand in node.edges:
            if slot.function_name == "mean":
                divisors.add(float(operand.value.numel()))
            elif slot.function_name in DIVISIONS and slot.position == 1 and not operand.sources:
                divisors.add(graph.values[operand.key])
    keys_by_site = {
        site: {key for key in terms.shares if get_site(key) == site} for site in graph.guard_counts
    }
    return {site: keys for site, keys in keys_by_site.items() if keys and len(keys) in divisors}


def _gather_totals(
    samples: Sequence[Sample], rules: Rules, communicator: Communicator
) -> Mapping[str, Total]:
    by_batch = [compute_batch_totals(sample, rules) for sample in samples]
    keys = [key for key, rule in rules.items() if rule.accumulates]
    local = {key: add_totals(totals.get(key, Total()) for totals in by_batch) for key in keys}
    by_rank = communicator.all_gather_objects(local)
    return {key: add_totals(totals[key] for totals in by_rank) for key in keys}


def _check_consistency(summaries: Sequence[_Summary]) -> None:
    """Check that all batches agree on the expression for all rows."""
    expected: dict[str, float] = {}
    for summary in summaries:
        for key, value in summary.coefficients.items():
            if not math.isclose(
                value, expected.setdefault(key, value), rel_tol=_COEFFICIENT_TOLERANCE
            ):
                raise DecompositionError("the coefficient of a term differs between batches")
    repetitions = {pair for summary in summaries for pair in summary.mean_counts.items()}
    if len(repetitions) > len({site for site, _ in repetitions}):
        raise DecompositionError(LOOP_REASON)
    for site in summaries[0].averaged_keys if summaries else ():
        key_sets = {frozenset(summary.averaged_keys.get(site, ())) for summary in summaries}
        if len(key_sets) > 1 and all(key_sets):
            raise DecompositionError("it averages over the terms that are present in each batch")
    if len({summary.parameter_count for summary in summaries}) > 1:
        raise DecompositionError("only some of its batches add a function of the parameters")


def _sum_ratios(summaries: Sequence[_Summary]) -> float | None:
    """Return the sum of the batches' weights, or None if weights alone do not give the loss."""
    ratios = [summary.ratio for summary in summaries if summary.ratio is not None]
    if len(ratios) < len(summaries) or min(ratios) < 0 or not any(ratios):
        return None
    ratio_sum = math.fsum(ratios)
    has_offset = any(summary.has_offset and summary.ratio for summary in summaries)
    if has_offset and not math.isclose(ratio_sum, 1, rel_tol=_ROUNDING_TOLERANCE):
        return None
    return ratio_sum


def _is_weighted_mean(summaries: Sequence[_Summary], scale: float) -> bool:
    """Return whether the loss on all rows is `scale` times the weighted mean of the batches."""
    factor = scale / math.fsum(summary.weight for summary in summaries)
    return all(
        math.isclose(summary.ratio or 0, summary.weight * factor, rel_tol=_ROUNDING_TOLERANCE)
        for summary in summaries
    )
