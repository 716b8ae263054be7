"""The rules by which a scalar's value on all rows follows from its values on the batches."""

import math
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any, NamedTuple

from lightning_qn.replay.terms.graph import LossGraph, get_count_key


class DecompositionError(Exception):
    """The loss on all rows cannot be computed from the batches. The message is a clause on why."""


class Kind(Enum):
    """The forms of a `Rule`. The values are stored in checkpoints."""

    CONSTANT = "constant"
    SUM = "sum"
    RECIPROCAL = "reciprocal"  # of a sum, such as 1 / len(x)
    MEAN = "mean"
    ADAPTIVE = "adaptive"  # a Python number that derives from the parameters


class Total(NamedTuple):
    """The sums over some batches from which a `Rule` computes a value."""

    numerator: float = 0.0
    weight: float = 0.0


def add_totals(totals: Iterable[Total]) -> Total:
    """Return the sum of `totals`."""
    numerator, weight = 0.0, 0.0
    for total in totals:
        numerator += total.numerator
        weight += total.weight
    return Total(numerator, weight)


class Rule(NamedTuple):
    """How one scalar combines over batches.

    Attributes:
        kind: The form of the rule.
        weight_key: The key in `LossGraph.values` of a mean's weight.
        offset: The part of a sum that does not add up, as in `count + 1e-8`.
        sources: The indices of the loaders whose rows it counts.
        counts_all_rows: Whether it is, or is divided by, a multiple of the number of rows.
        is_tentative: Whether the measurement was degenerate, as at weights of zero.
    """

    kind: Kind
    weight_key: str = ""
    offset: float = 0.0
    sources: frozenset[int] = frozenset()
    counts_all_rows: bool = False
    is_tentative: bool = False

    @property
    def accumulates(self) -> bool:
        """Whether the value on all rows may differ from that on a batch."""
        return self.kind not in (Kind.CONSTANT, Kind.ADAPTIVE)

    def compute_total(self, key: str, graph: LossGraph) -> Total:
        """Return what one batch adds to the scalar with `key`. A skipped term adds nothing."""
        value = graph.values.get(key)
        if self.kind is Kind.MEAN:
            weight = graph.values.get(self.weight_key, 0.0)
            divisor = self.get_divisor(key, graph)
            return Total(divisor * value if divisor and value else 0.0, weight)
        if not value or key in graph.guard_keys:
            return Total()
        return Total(1 / value if self.kind is Kind.RECIPROCAL else value - self.offset)

    def get_divisor(self, key: str, graph: LossGraph) -> float:
        """Return the number by which one batch has divided the mean with `key`.

        A nonzero result from a count of 0, as in `(losses / count.clamp(min=1)).sum()`, implies 1.
        """
        weight, value = graph.values.get(self.weight_key, 0.0), graph.values.get(key, 0.0)
        if weight or self.weight_key == get_count_key(key):
            return weight
        return 1.0 if value and math.isfinite(value) else 0.0

    def compute_value(self, total: Total) -> float:
        """Return the scalar's value on the rows of the batches in `total`."""
        if self.kind is Kind.MEAN:
            return total.numerator / (total.weight or 1.0)
        if self.kind is Kind.RECIPROCAL:
            return 1 / total.numerator if total.numerator else 0.0
        return total.numerator + self.offset

    def state_dict(self) -> dict[str, Any]:
        """Return the rule as values that load with `weights_only=True`."""
        return {
            "kind": self.kind.value,
            "weight_key": self.weight_key,
            "offset": self.offset,
            "sources": sorted(self.sources),
            "counts_all_rows": self.counts_all_rows,
            "is_tentative": self.is_tentative,
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "Rule":
        """Return the rule that `state_dict` described."""
        return cls(
            kind=Kind(state["kind"]),
            weight_key=state["weight_key"],
            offset=state["offset"],
            sources=frozenset(state["sources"]),
            counts_all_rows=state["counts_all_rows"],
            is_tentative=state["is_tentative"],
        )


Rules = Mapping[str, Rule]
"""The rules by the keys of their nodes."""
