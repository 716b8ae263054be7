"""The analysis of each window on all ranks, and what it remembers between windows."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.patching import noop
from lightning_qn.replay.terms.decomposition import find_used_nodes
from lightning_qn.replay.terms.fingerprint import Fingerprint
from lightning_qn.replay.terms.graph import LossGraph, get_count_key
from lightning_qn.replay.terms.planning import (
    WindowPlan,
    plan_terms,
    plan_weighted_mean,
    predict_loss,
)
from lightning_qn.replay.terms.probing import UNVERIFIABLE_REASON, Prober
from lightning_qn.replay.terms.provenance import ProvenanceTable
from lightning_qn.replay.terms.ratios import HeldRatios, hold_ratios
from lightning_qn.replay.terms.rules import DecompositionError, Kind, Rule, Rules
from lightning_qn.replay.terms.samples import (
    BatchProvider,
    Sample,
    SkippedBatchError,
    record_graph,
    record_sample,
)
from lightning_qn.torch_settings import FORCE_EAGER

_MAX_FINGERPRINTS = 1024
_FALLBACK_MESSAGE = (
    "The objective is the weighted mean of the batches' losses, and depends on the batch size. "
    "training_step cannot be evaluated as on one batch of all rows, since {}."
)

RunGuarded = Callable[[Callable[[], float]], Any]
"""Calls a function that runs batches, and that may leave other ranks waiting if it raises."""


class AnalyzerState(NamedTuple):
    """What the analysis has learned in a fit.

    Attributes:
        rules: The verified rules.
        fingerprints: The checksums of the batches of the last window, if it needed no plan.
        uses_fallback: Whether the loss has been found not to decompose.
        ratios: The weights that are functions of the terms. The next window keeps them.
    """

    rules: Rules = {}  # noqa: RUF012
    fingerprints: frozenset[int] = frozenset()
    uses_fallback: bool = False
    ratios: HeldRatios = HeldRatios()

    def without_ratios(self) -> "AnalyzerState":
        """Return the state with which the next window computes all its weights anew."""
        return self._replace(ratios=HeldRatios())

    def state_dict(self) -> dict[str, Any]:
        """Return the state as values that load with `weights_only=True`."""
        return {
            "rules": {key: rule.state_dict() for key, rule in self.rules.items()},
            "fingerprints": sorted(self.fingerprints),
            "uses_fallback": self.uses_fallback,
            "ratios": self.ratios.state_dict(),
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any] | None) -> "AnalyzerState":
        """Return the state that `state_dict` described, or for None the initial state."""
        if state is None:
            return cls()
        rules = {key: Rule.from_state_dict(rule) for key, rule in state["rules"].items()}
        ratios = HeldRatios.from_state_dict(state.get("ratios"))
        return cls(rules, frozenset(state["fingerprints"]), state["uses_fallback"], ratios)


class Analysis(NamedTuple):
    """The result of analyzing a window.

    Attributes:
        plan: The plan, or None on all ranks if the objective is the plain weighted mean.
        state: The state for the next window.
        samples: The recorded batches, if any had to be recorded.
    """

    plan: WindowPlan | None
    state: AnalyzerState
    samples: Sequence[Sample] = ()


class TermAnalyzer:
    """Finds how the batches of a window combine into the loss on all rows.

    Args:
        communicator: The ranks that share the objective.
        device: The device that the model runs on.
        keeps_weights: Whether the user's batch weights decide. Adaptive weights are still held.
        is_sharded: Whether each backward pass averages the gradient over ranks, as under FSDP2.
        log_info: Receives the message that the loss does not decompose.
    """

    def __init__(
        self,
        communicator: Communicator,
        device: torch.device,
        *,
        keeps_weights: bool = False,
        is_sharded: bool = False,
        log_info: Callable[[str], object] = noop,
    ) -> None:
        self._communicator = communicator
        self._device = device
        self._keeps_weights = keeps_weights
        self._is_sharded = is_sharded
        self._log_info = log_info

    def analyze(
        self,
        provider: BatchProvider,
        state: AnalyzerState,
        fingerprints: Sequence[Fingerprint] | None = None,
        frozen_ids: Collection[int] = (),
        run_guarded: RunGuarded = lambda function: function(),
    ) -> Analysis:
        """Analyze a window at the current weights, by forward passes. This is a collective.

        The caller must undo the side effects of those passes.

        Args:
            provider: This rank's batches.
            state: The result for the previous window.
            fingerprints: Those of the batches with a positive weight, or None to skip nothing.
            frozen_ids: The ids of the parameters that get no gradient.
            run_guarded: Wraps the pass over all batches.
        """
        summary = None if fingerprints is None else (len(fingerprints), set(fingerprints))
        summaries = self._communicator.all_gather_objects(summary)
        is_comparable = state.fingerprints and None not in summaries
        if is_comparable and self._select_checksums(summaries, state) <= state.fingerprints:
            return Analysis(None, state)

        samples: list[Sample] = []

        def record_samples() -> float:
            table = ProvenanceTable(frozen_ids)
            samples.extend(record_sample(b, table) for b in provider.iter_prepared_batches())
            return 0.0

        with FORCE_EAGER, torch.enable_grad():
            self._communicator.call_and_gather(
                "training_step", partial(run_guarded, record_samples)
            )
            state = self._find_adaptive_numbers(provider, samples, state, frozen_ids)
            plan, state = self._create_plan(provider, samples, state, frozen_ids)
        plan, ratios = hold_ratios(samples, plan, state.ratios, self._communicator)
        state = state._replace(ratios=ratios)

        pairs = zip(plan.batches, samples, strict=True)
        has_changes = any(b.substitutions or b.weight != sample.weight for b, sample in pairs)
        plan = plan._replace(keeps_live_pass=not self._is_true_on_any_rank(has_changes))
        if not plan.keeps_live_pass or plan.scale != 1:
            return Analysis(plan, state._replace(fingerprints=frozenset()), samples)
        checksums = frozenset() if None in summaries else self._select_checksums(summaries, state)
        if len(checksums) > _MAX_FINGERPRINTS or any(r.is_tentative for r in state.rules.values()):
            checksums = frozenset()
        return Analysis(None, state._replace(fingerprints=checksums), samples)

    def _select_checksums(self, summaries: list[Any], state: AnalyzerState) -> frozenset[int]:
        """Return the checksums that must be known for the window to need no plan."""
        batch_count = sum(count for count, _ in summaries)
        fingerprints = set().union(*(fingerprints for _, fingerprints in summaries))
        if self._keeps_weights or state.uses_fallback or batch_count == 1:
            return frozenset(fingerprint.structure for fingerprint in fingerprints)
        return frozenset(fingerprint.denominators for fingerprint in fingerprints)

    def _find_adaptive_numbers(
        self,
        provider: BatchProvider,
        samples: Sequence[Sample],
        state: AnalyzerState,
        frozen_ids: Collection[int],
    ) -> AnalyzerState:
        """Add rules for the constants that change if the numbers that the step reads are false."""
        graph = samples[0].graph if samples else None
        leaves = [] if graph is None else [n for n in graph.nodes if n.call is None]
        keys = [n.key for n in leaves if not (n.has_gradient or n.sources or n.is_adaptive)]
        if not self._is_true_on_any_rank(bool(graph and graph.reads_parameters and keys)):
            return state
        changed_keys = []
        if samples:
            first_batch = next(provider.iter_prepared_batches())
            try:
                perturbed = record_graph(
                    first_batch, ProvenanceTable(frozen_ids), perturbs_reads=True
                )
            except Exception:  # the step checks the numbers that it reads
                perturbed = None
            if graph is not None and perturbed is not None:
                values = graph.values
                changed_keys = [k for k in keys if perturbed.values.get(k, values[k]) != values[k]]
        rules = dict(state.rules)
        for rank_keys in self._communicator.all_gather_objects(changed_keys):
            rules.update(dict.fromkeys(rank_keys, Rule(Kind.ADAPTIVE)))
        return state._replace(rules=rules)

    def _create_plan(
        self,
        provider: BatchProvider,
        samples: Sequence[Sample],
        state: AnalyzerState,
        frozen_ids: Collection[int],
    ) -> tuple[WindowPlan, AnalyzerState]:
        adaptive_rules = {k: rule for k, rule in state.rules.items() if rule.kind is Kind.ADAPTIVE}
        if self._keeps_weights or state.uses_fallback or not self._has_terms_to_combine(samples):
            return plan_weighted_mean(samples, state.rules), state
        try:
            rules = self._find_rules(provider, samples, state.rules, frozen_ids)
            plan = plan_terms(samples, rules, self._communicator, is_sharded=self._is_sharded)
            if rules.keys() != state.rules.keys():
                self._check_substitutions(provider, samples, plan)
        except DecompositionError as error:
            if str(error) != UNVERIFIABLE_REASON or not self._has_only_plain_means(samples):
                self._log_info(_FALLBACK_MESSAGE.format(error))
            state = AnalyzerState(adaptive_rules, uses_fallback=True)
            return plan_weighted_mean(samples, adaptive_rules), state
        return plan, state._replace(rules=rules)

    def _has_terms_to_combine(self, samples: Sequence[Sample]) -> bool:
        """Return whether there are rows, no invalid loss, and several batches or an empty term."""
        counted = [sample.graph for sample in samples if sample.weight]
        non_finite = [graph for graph in counted if graph and not math.isfinite(graph.loss)]
        if self._is_true_on_any_rank(any(not graph.has_empty_term for graph in non_finite)):
            return False
        if not self._is_true_on_any_rank(any(g is None or g.nodes[-1].sources for g in counted)):
            return False
        return sum(self._communicator.all_gather_objects(len(counted) + len(non_finite))) > 1

    def _find_rules(
        self,
        provider: BatchProvider,
        samples: Sequence[Sample],
        old_rules: Rules,
        frozen_ids: Collection[int],
    ) -> Rules:
        graphs = [sample.graph for sample in samples if sample.weight]
        if self._is_true_on_any_rank(any(graph is None for graph in graphs)):
            raise DecompositionError("its operations could not be recorded")
        if self._is_true_on_any_rank(any(g and g.uses_batch_statistics for g in graphs)):
            raise DecompositionError("BatchNorm normalizes each row by the other rows in its batch")
        prober = Prober(provider, samples, self._communicator, self._device, frozen_ids)
        valid_rules = {
            key: rule
            for key, rule in old_rules.items()
            if not (
                rule.is_tentative or (rule.kind is Kind.CONSTANT and key in prober.varying_keys)
            )
        }
        # A second degenerate measurement is final.
        return {
            key: rule._replace(is_tentative=False) if key in old_rules else rule
            for key, rule in prober.complete_rules(valid_rules).items()
        }

    def _check_substitutions(
        self, provider: BatchProvider, samples: Sequence[Sample], plan: WindowPlan
    ) -> None:
        """Check that the first batch has the loss that its graph predicts under the plan."""
        if not self._is_true_on_any_rank(any(batch.substitutions for batch in plan.batches)):
            return
        is_mismatch = False
        if samples:
            first = next(provider.iter_prepared_batches())
            graph, (weight, substitutions) = samples[0].graph, plan.batches[0]
            actual = math.nan
            with suppress(SkippedBatchError):
                actual = substitutions.run(partial(first.compute_loss, first.batch)).item()
            if graph is not None and weight:
                expected = predict_loss(graph, substitutions)
                scale = max(abs(expected), abs(actual), _get_largest_term(graph))
                is_mismatch = abs(actual - expected) > math.sqrt(graph.eps) * scale
        if self._is_true_on_any_rank(is_mismatch):
            raise DecompositionError("its terms could not be reweighted")

    def _has_only_plain_means(self, samples: Sequence[Sample]) -> bool:
        """Return whether each term is a mean over a fixed multiple of its batch's weight."""
        local_ratios = {
            (node.key, graph.values.get(get_count_key(node.key), math.inf) / weight)
            for graph, weight, _ in samples
            if graph is not None and weight
            for node in find_used_nodes(graph, {})
            if node.call is None and node.has_gradient and node.sources
        }
        ratios = set().union(*self._communicator.all_gather_objects(local_ratios))
        are_means = all(math.isfinite(ratio) for _, ratio in ratios)
        return are_means and len(ratios) == len({key for key, _ in ratios})

    def _is_true_on_any_rank(self, condition: bool) -> bool:
        return any(self._communicator.all_gather_objects(bool(condition)))


def _get_largest_term(graph: LossGraph) -> float:
    values = [abs(graph.values[node.key]) for node in graph.nodes if node.has_gradient]
    return max(filter(math.isfinite, values), default=0.0)
