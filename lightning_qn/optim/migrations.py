"""Translation of whole optimizers that version 0.2.0 pickled, with its private attribute names."""

from types import SimpleNamespace
from typing import Any

from lightning_qn.optim import phase

_ATTRIBUTE_NAMES = {
    "_solver": "_workspace",
    "_saved": "_loaded_run",
    "_consolidated": "_consolidated_run",
    "_shared": "_shared_options",
    "_fresh": "_initial_states",
    "_before": "_previous_status",
    "_loss": "_last_loss",
    "_tally": "_progress",
}

# Such a pickle of `Phases` names this class. Its attributes are the keys of a saved progress.
vars(phase)["Tally"] = SimpleNamespace


def migrate_pickled_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the argument of an optimizer's `__setstate__` with the current names."""
    migrated = {_ATTRIBUTE_NAMES.get(name, name): value for name, value in attributes.items()}
    if "_tally" in attributes:
        migrated["_progress"] = phase.PhaseProgress.from_dict(vars(attributes["_tally"]))
    return migrated
