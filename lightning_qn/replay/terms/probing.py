"""The runs of one batch, whole and in parts, from which the rules are inferred.

All ranks run the same parts of one rank's batch. So they fail at the same operation if the layout
was guessed wrong, and stay in step if the training step runs collectives, as it does under FSDP2.
"""

import io
import math
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.replay.batches import FlatBatch
from lightning_qn.replay.terms.decomposition import find_unknown_leaves
from lightning_qn.replay.terms.graph import LossGraph, get_count_key
from lightning_qn.replay.terms.inference import COUPLED_REASON, Measurement, infer_rules
from lightning_qn.replay.terms.loops import LOOP_REASON, count_repetitions, find_denominator_sites
from lightning_qn.replay.terms.probe_mode import ProbeMode
from lightning_qn.replay.terms.provenance import ProvenanceTable
from lightning_qn.replay.terms.rules import DecompositionError, Rule, Rules
from lightning_qn.replay.terms.samples import (
    BatchProvider,
    PreparedBatch,
    Sample,
    SkippedBatchError,
    record_graph,
)
from lightning_qn.replay.terms.sources import IndexedSource
from lightning_qn.replay.terms.splitting import (
    Layout,
    SizeProfiles,
    SplitBatch,
    get_sizes,
    guess_layouts,
    mix_batches,
    split_batch,
)

UNVERIFIABLE_REASON = "it could not be run on parts of a batch to find how its terms add up"
_MAX_PROBED_BATCHES = 8
_MAX_MIXED_BATCHES = 4


class Prober:
    """Finds the rules of one window. The constructor and all methods are collectives.

    Args:
        provider: This rank's batches.
        samples: Their records.
        communicator: The ranks.
        device: The device that the model runs on.
        frozen_ids: As for `ProvenanceTable`.

    Attributes:
        varying_keys: The keys of the values that differ between the window's batches.
    """

    def __init__(
        self,
        provider: BatchProvider,
        samples: Sequence[Sample],
        communicator: Communicator,
        device: torch.device,
        frozen_ids: Collection[int],
    ) -> None:
        self._provider = provider
        self._graphs = {i: s.graph for i, s in enumerate(samples) if s.weight and s.graph}
        self._has_single_row_batches = all(sample.weight <= 1 for sample in samples)
        self._communicator = communicator
        self._device = device
        self._frozen_ids = frozen_ids
        self._layout_index = 0  # of the candidate that the last probe has verified
        self.varying_keys = self._find_varying_keys()

    def complete_rules(self, known_rules: Rules) -> Rules:
        """Return `known_rules`, and rules for all the scalars that they do not cover.

        Raises:
            DecompositionError: On all ranks, if there are no such rules.
        """
        rules = known_rules
        for _ in range(_MAX_PROBED_BATCHES):
            scores = {i: _score_graph(graph, rules) for i, graph in self._graphs.items()}
            index = max(scores, key=scores.__getitem__, default=0)
            best_scores = self._communicator.all_gather_objects(scores.get(index, 0.0))
            if not max(best_scores):
                if rules is not known_rules:
                    if self._has_searched_rules(rules):
                        self._confirm_rules(rules)
                    self._check_loops(rules)
                    self._confirm_on_distinct_rows(rules)
                return rules
            rules = self._probe_batch(best_scores.index(max(best_scores)), index, rules)
        raise DecompositionError("its batches compute different terms")

    def _has_searched_rules(self, rules: Rules) -> bool:
        """Return whether a term's rule is tentative, or more than the mean that it computes."""
        is_searched = any(
            rule.is_tentative or rule.weight_key != get_count_key(node.key)
            for graph in self._graphs.values()
            for node in graph.nodes
            if node.has_gradient and (rule := rules.get(node.key)) is not None
        )
        return any(self._communicator.all_gather_objects(is_searched))

    def _confirm_rules(self, rules: Rules) -> None:
        """Test `rules` on further batches, since a batch with little to count fits many rules."""
        indices_by_rank = self._communicator.all_gather_objects(list(self._graphs))
        batches = [(rank, i) for rank, indices in enumerate(indices_by_rank) for i in indices]
        for owner, index in sorted({batches[len(batches) // 3], batches[2 * len(batches) // 3]}):
            try:
                self._probe_batch(owner, index, rules)
            except DecompositionError as error:
                if str(error) != UNVERIFIABLE_REASON:
                    raise

    def _confirm_on_distinct_rows(self, rules: Rules) -> None:
        """Test `rules` on rows of two batches, if a batch has only one row.

        The probe of such a batch repeats its row, which hides any coupling between rows.
        """
        gather = self._communicator.all_gather_objects
        if not all(gather(self._has_single_row_batches)):
            return
        batches = [(r, i) for r, indices in enumerate(gather(list(self._graphs))) for i in indices]
        stride = max(1, len(batches) // _MAX_MIXED_BATCHES)
        first, *others = (self._split_verified_layout(*batch) for batch in batches[::stride])
        if first is None or len(first.sources) > 1:
            return
        for other in filter(None, others):
            try:
                mixed, _ = mix_batches(first, other)
            except (RuntimeError, ValueError, IndexError):
                continue
            split = first._replace(batches=[mixed, first.batches[1], other.batches[2]])
            mode, is_contradicted = ProbeMode(), False
            measurement = self._measure(split, mode)
            # Rows that take different branches are left to `_check_loops`.
            if measurement is not None and all(
                part.branch_checksum == measurement.whole.branch_checksum
                and part.values.keys() == measurement.whole.values.keys()
                for part in measurement.parts
            ):
                try:
                    infer_rules(measurement, rules, self.varying_keys)
                except DecompositionError:
                    is_contradicted = not mode.has_random_result
            if any(gather(is_contradicted)):
                raise DecompositionError(COUPLED_REASON)

    def _split_verified_layout(self, owner: int, index: int) -> SplitBatch | None:
        """Split the batch at `index` on the rank `owner` as the last probe did."""
        prepared, candidates = self._load_batch(owner, index)
        if self._layout_index < len(candidates):
            return self._share_split(owner, prepared, candidates[self._layout_index])
        return self._share_split(owner, None, [])

    def _check_loops(self, rules: Rules) -> None:
        """Check that no denominator is repeated more often on more diverse rows.

        Batches of one row or of one class hide such a loop, so this mixes the rows of batches that
        took different branches.
        """
        gather = self._communicator.all_gather_objects
        sites = set().union(*gather(find_denominator_sites(self._graphs.values(), rules)))
        local_indices = {graph.branch_checksum: i for i, graph in self._graphs.items()}
        batch_by_checksum = {
            checksum: (rank, index)
            for rank, indices in enumerate(gather(local_indices))
            for checksum, index in indices.items()
        }
        if not sites or len(batch_by_checksum) == 1:
            return
        local_pairs = {
            p for g in self._graphs.values() for p in count_repetitions(g, sites).items()
        }
        pairs = set().union(*gather(local_pairs))
        repetitions = Counter(dict(pairs))
        if len(pairs) > len(repetitions):
            raise DecompositionError(LOOP_REASON)
        batches = islice(batch_by_checksum.values(), _MAX_MIXED_BATCHES)
        graphs = self._record_mixed_batches(list(batches))
        if any(gather(any(count_repetitions(graph, sites) - repetitions for graph in graphs))):
            raise DecompositionError(LOOP_REASON)

    def _record_mixed_batches(self, batches: list[tuple[int, int]]) -> list[LossGraph]:
        """Mix the first of `batches`, given by rank and index, with each other one, if possible."""
        first, graphs = None, []
        for owner, index in batches:
            split = self._split_verified_layout(owner, index)
            if first is None:
                first = split
            elif split is not None:
                try:
                    mixed = mix_batches(first, split)
                except (RuntimeError, ValueError, IndexError):
                    continue
                graphs += self._record_batches(mixed, first.sources, ProbeMode()) or []
        return graphs

    def _find_varying_keys(self) -> set[str]:
        ranges: dict[str, tuple[float, float]] = {}

        def extend_range(key: str, low: float, high: float) -> None:
            old_low, old_high = ranges.get(key, (low, high))
            ranges[key] = (min(low, old_low), max(high, old_high))

        for graph in self._graphs.values():
            for key, value in graph.values.items():
                if not math.isnan(value):
                    extend_range(key, value, value)
        for rank_ranges in self._communicator.all_gather_objects(dict(ranges)):
            for key, (low, high) in rank_ranges.items():
                extend_range(key, low, high)
        return {key for key, bounds in ranges.items() if not math.isclose(*bounds, rel_tol=1e-12)}

    def _gather_size_profiles(self) -> SizeProfiles:
        local_sizes = [
            {key: size for key, size in graph.values.items() if key.startswith("size:")}
            for graph in self._graphs.values()
        ]
        profiles: dict[str, list[float]] = {}
        for rank_sizes in self._communicator.all_gather_objects(local_sizes):
            for sizes in rank_sizes:
                for key, size in sizes.items():
                    profiles.setdefault(key, []).append(size)
        return {key: tuple(profile) for key, profile in profiles.items()}

    def _load_batch(
        self, owner: int, index: int
    ) -> tuple[PreparedBatch | None, list[list[Layout]]]:
        """Return the batch at `index` and its candidate layouts, on the rank `owner` only."""
        profiles = self._gather_size_profiles()
        prepared = None
        if self._communicator.rank == owner:
            prepared = next(islice(self._provider.iter_prepared_batches(), index, None), None)
        if prepared is None:
            return None, []
        return prepared, guess_layouts(prepared.batch, prepared.sources, profiles)

    def _probe_batch(self, owner: int, index: int, rules: Rules) -> Rules:
        """Extend `rules` from the batch at `index` on the rank `owner`, trying each layout."""
        is_owner = self._communicator.rank == owner
        prepared, candidates = self._load_batch(owner, index)
        reason = UNVERIFIABLE_REASON
        for rank in range(self._communicator.all_gather_objects(len(candidates))[owner]):
            split = self._share_split(owner, prepared, candidates[rank] if is_owner else [])
            mode = ProbeMode()
            measurement = None if split is None else self._measure(split, mode)
            outcome: dict[str, Rule] | str = UNVERIFIABLE_REASON
            # A layout that splits only unused tensors must not overrule a contradiction.
            if measurement and reason != UNVERIFIABLE_REASON and measurement.has_unchanged_loss:
                measurement = None
            if is_owner and measurement is not None:
                try:
                    outcome = infer_rules(measurement, rules, self.varying_keys)
                except DecompositionError as error:
                    outcome = UNVERIFIABLE_REASON if mode.has_random_result else str(error)
            outcomes: list[dict[str, Rule] | str] = self._communicator.all_gather_objects(outcome)
            outcome = outcomes[owner]
            if not isinstance(outcome, str):
                self._layout_index = rank
                return outcome
            if reason == UNVERIFIABLE_REASON:
                reason = outcome
        raise DecompositionError(reason)

    def _share_split(
        self, owner: int, prepared: PreparedBatch | None, layouts: list[Layout]
    ) -> SplitBatch | None:
        """Split the owner's batch, and return the parts on all ranks, or None if that fails."""
        is_distributed = self._communicator.world_size > 1
        split, serialized = None, io.BytesIO()
        if prepared is not None:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    split = split_batch(prepared.batch, prepared.sources, layouts)
                if is_distributed:
                    torch.save(split, serialized)
            except Exception:  # a tensor that cannot be indexed, or an object that cannot be sent
                split = None
        if not is_distributed:
            return split
        message = None if split is None else serialized.getvalue()
        message = self._communicator.all_gather_objects(message)[owner]
        if message is None or split is not None:
            return split
        received: SplitBatch = torch.load(
            io.BytesIO(message), map_location=self._map_storage, weights_only=False
        )
        return received

    def _map_storage(self, storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=self._device)

    def _measure(self, split: SplitBatch, mode: ProbeMode) -> Measurement | None:
        graphs = self._record_batches(split.batches, split.sources, mode)
        if graphs is None:
            return None
        whole, first_part, second_part, *by_source = graphs
        return Measurement(whole, [first_part, second_part], by_source, split.size_keys)

    def _record_batches(
        self, batches: Sequence[FlatBatch], sources: Sequence[IndexedSource], mode: ProbeMode
    ) -> list[LossGraph] | None:
        graphs: list[LossGraph] = []
        for batch in batches:
            first = next(self._provider.iter_prepared_batches(), None)  # which resets the state
            if first is None:
                return None
            prepared = first._replace(batch=batch, sources=sources)
            # A dispatch mode breaks the constructors of tensor subclasses.
            has_subclass = any(type(tensor) is not torch.Tensor for tensor in batch.tensors)
            try:
                with warnings.catch_warnings(), nullcontext() if has_subclass else mode:
                    warnings.simplefilter("ignore")
                    graph = record_graph(prepared, ProvenanceTable(self._frozen_ids))
            except SkippedBatchError:  # a part with nothing to count
                graph = LossGraph(values=get_sizes(batch, sources)) if graphs else None
            except Exception:  # the layout is wrong, or the step needs batches of its own size
                return None
            if graph is None:
                return None
            graphs.append(graph)
        return graphs


def _score_graph(graph: LossGraph, rules: Rules) -> float:
    """Return how much a probe of this batch would show. Zero means that it needs no new rule."""
    values = [graph.values[leaf.key] for leaf in find_unknown_leaves(graph, rules)]
    if not values:
        return 0.0
    informative_count = sum(1 for value in values if value and math.isfinite(value))
    largest_size = max((v for k, v in graph.values.items() if k.startswith("size:")), default=0)
    return 1 + informative_count + largest_size / (1 + largest_size)
