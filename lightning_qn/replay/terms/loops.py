"""Detection of loops whose iterations depend on the rows, as over the classes in a batch.

The first iteration then is one class in one batch and another class in the next, so equal keys no
longer mean equal terms. That is harmless for sums, but not for denominators.
"""

import re
from collections import Counter
from collections.abc import Iterable

from lightning_qn.replay.terms.graph import LossGraph
from lightning_qn.replay.terms.rules import Kind, Rules

LOOP_REASON = "a loop computes a different number of means for different rows"
_REPETITION = re.compile(r"#\d+")


def find_denominator_sites(graphs: Iterable[LossGraph], rules: Rules) -> set[str]:
    """Return the sites of the means and the counts."""
    return {
        _strip_repetitions(node.key)
        for graph in graphs
        for node in graph.nodes
        if (rule := rules.get(node.key)) and rule.accumulates
        if rule.kind is Kind.MEAN or not (node.has_gradient or node.is_adaptive)
    }


def count_repetitions(graph: LossGraph, sites: set[str]) -> Counter[str]:
    """Return how often the step has computed, or skipped, a scalar at each of `sites`."""
    counts = Counter(site for site in map(_strip_repetitions, graph.values) if site in sites)
    return counts | Counter({site: graph.guard_counts.get(site, 0) for site in counts})


def _strip_repetitions(key: str) -> str:
    return _REPETITION.sub("", key)
