"""The format of unfinished.json, which identifies the unfinished run in an output directory.

The file holds the run's config, and the format version under `lightning_qn.version`. Version 1 has
no such key, and names the built-in tasks by the module paths in `VERSION_1_TARGETS`.
"""

import json
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from lightning_qn import serialization
from lightning_qn.outputs.files import write_text_atomically

FORMAT_VERSION = 2

_IGNORED_KEYS = ("checkpoint_seconds", "logger", "metric", "direction")
_OPTIONAL_DATA_DEFAULTS: dict[str, Any] = {
    "id_column": None,
    "val_fraction": None,
    "categorical": [],
    "numeric": [],
    "missing_values": None,
    "date_order": None,
    "sheet": None,
}
VERSION_1_TARGETS = {
    "lightning_qn.app.burgers.Burgers": "lightning_qn.tasks.burgers.BurgersPINN",
    "lightning_qn.app.collocation.Collocation": (
        "lightning_qn.tasks.collocation.CollocationDataModule"
    ),
    "lightning_qn.app.digits.Digits": "lightning_qn.tasks.digits.DigitsDataModule",
    "lightning_qn.app.files.Files": "lightning_qn.tasks.file_data.FileDataModule",
    "lightning_qn.app.linear.LinearModel": "lightning_qn.tasks.linear.LinearModel",
}


def extract_run_identity(config: DictConfig) -> dict[str, Any]:
    """Return the part of `config` that must be unchanged for a run to resume, as JSON values.

    It omits `_IGNORED_KEYS`. Of the Trainer's options it keeps only the precision.
    """
    resolved: Any = OmegaConf.to_container(config, resolve=True)
    identity = {key: value for key, value in resolved.items() if key not in _IGNORED_KEYS}
    identity["trainer"] = identity["trainer"]["precision"]
    return dict(json.loads(json.dumps(identity, default=str)))


def write_marker(path: Path, identity: dict[str, Any]) -> None:
    """Write the marker of the run with this `identity` atomically."""
    marker = {**identity, "lightning_qn": {"version": FORMAT_VERSION}}
    write_text_atomically(path, _serialize_json(marker))


def is_marker(path: Path) -> bool:
    """Return whether `path` is the marker of any run."""
    return "qn_precondition" in (_read_identity(path) or {})


def has_matching_marker(path: Path, identity: dict[str, Any]) -> bool:
    """Return whether `path` is the marker of a run with this `identity`.

    Raises:
        ValueError: If the marker has a newer format version.
    """
    stored = _read_identity(path)
    if stored is not None:
        _add_missing_data_options(stored, identity)
    # Text is compared, because NaN differs from itself as a value.
    return _serialize_json(stored) == _serialize_json(identity)


def _add_missing_data_options(stored: dict[str, Any], identity: dict[str, Any]) -> None:
    """Add to `stored` the `data` options that its release lacked, if they have their defaults."""
    stored_data, data = stored.get("data"), identity.get("data")
    if isinstance(stored_data, dict) and isinstance(data, dict):
        for name, default in {**_OPTIONAL_DATA_DEFAULTS, "seed": data.get("seed")}.items():
            if name in data:
                stored_data.setdefault(name, default)


def _read_identity(path: Path) -> Any:
    """Return the stored identity in the current format, or None if `path` is not a marker."""
    if not path.is_file():
        return None
    try:
        marker = json.loads(path.read_text())
    except ValueError:
        return None
    if not isinstance(marker, dict):
        return None
    version = marker.pop("lightning_qn", {"version": 1})["version"]
    serialization.check_version(str(path), version, FORMAT_VERSION)
    return _migrate_targets(marker) if version == 1 else marker


def _migrate_targets(node: Any) -> Any:
    """Return a copy of a version 1 config `node` with the current `_target_` paths."""
    if isinstance(node, list):
        return [_migrate_targets(item) for item in node]
    if not isinstance(node, dict):
        return node
    migrated = {key: _migrate_targets(value) for key, value in node.items()}
    target = migrated.get("_target_")
    if isinstance(target, str):
        migrated["_target_"] = VERSION_1_TARGETS.get(target, target)
    return migrated


def _serialize_json(value: Any) -> str:
    return json.dumps(value, indent=2, sort_keys=True)
