"""Serialization of model.pt, a linear model that is usable without a Trainer or training file."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_qn.data.encoding import ColumnEncoding, TableEncoding
from lightning_qn.data.features import Features
from lightning_qn.outputs.files import open_atomically
from lightning_qn.serialization import check_version
from lightning_qn.tasks.targets import Targets

FORMAT_VERSION = 3
# Values of the keys that format 1 lacks. It is always from an unstandardized LIBSVM file.
_FORMAT_1_DEFAULTS = {"sparse": True, "names": None, "mean": None, "scale": None, "target": None}
_FORMAT_2_DEFAULTS = {"encoding": None, "id_column": None, "array": None}


class SavedModel(NamedTuple):
    """A trained linear model with its label encoding and input transformation.

    Attributes:
        targets: The model kind and the classes.
        features: The transformation from a file's columns to the inputs.
        weight: Weights of shape (outputs, features).
        bias: Intercepts of shape (outputs,).
        target_name: Name of the label column or array, or None for a LIBSVM file.
        id_column: Name of the column that the predict command copies to its output, if any.
    """

    targets: Targets
    features: Features
    weight: NDArray[Any]
    bias: NDArray[Any]
    target_name: str | None
    id_column: str | None = None


def save_model(model: SavedModel, path: Path) -> None:
    """Write `model` as a dict that `torch.load(path, weights_only=True)` can read."""
    state = {
        "linear_model": FORMAT_VERSION,
        "kind": model.targets.kind,
        "classes": model.targets.classes,
        "columns": torch.from_numpy(model.features.columns),
        "sparse": model.features.is_sparse,
        "names": model.features.names,
        "mean": _to_optional_tensor(model.features.mean),
        "scale": _to_optional_tensor(model.features.scale),
        "weight": torch.from_numpy(model.weight),
        "bias": torch.from_numpy(model.bias),
        "target": model.target_name,
        "encoding": _serialize_encoding(model.features.encoding),
        "id_column": model.id_column,
        "array": model.features.array_name,
    }
    with open_atomically(path) as file:
        torch.save(state, file)


def load_model(path: Path) -> SavedModel:
    """Read a model.pt of any format up to `FORMAT_VERSION`.

    Raises:
        ValueError: If the file is missing, corrupt, not a linear model or of a newer format.
    """
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        version = state["linear_model"]
    except Exception as error:  # the exception type depends on how the file is corrupted
        raise ValueError(f"{path} is not a valid model.pt from a run of task=linear.") from error
    check_version(str(path), version, FORMAT_VERSION)
    arrays = {key: value.numpy() for key, value in state.items() if torch.is_tensor(value)}
    state = {**_FORMAT_1_DEFAULTS, **_FORMAT_2_DEFAULTS, **state, **arrays}
    return SavedModel(
        targets=Targets(kind=state["kind"], classes=state["classes"]),
        features=Features(
            columns=state["columns"],
            is_sparse=state["sparse"],
            names=state["names"],
            mean=state["mean"],
            scale=state["scale"],
            encoding=_deserialize_encoding(state["encoding"]),
            array_name=state["array"],
        ),
        weight=state["weight"],
        bias=state["bias"],
        target_name=state["target"],
        id_column=state["id_column"],
    )


def _serialize_encoding(encoding: TableEncoding | None) -> dict[str, Any] | None:
    if encoding is None:
        return None
    return {
        "columns": [
            {
                "name": column.name,
                "type": column.column_type,
                "fill": column.fill_values,
                "missing_indicator": column.has_missing,
                "categories": column.categories,
                "calendar": column.calendar,
                "date_order": column.date_order,
            }
            for column in encoding.columns
        ],
        "match_case": encoding.match_case,
        "missing_values": encoding.missing_values,
    }


def _deserialize_encoding(state: dict[str, Any] | None) -> TableEncoding | None:
    if state is None:
        return None
    return TableEncoding(
        columns=[
            ColumnEncoding(
                name=column["name"],
                column_type=column["type"],
                fill_values=column["fill"],
                has_missing=column["missing_indicator"],
                categories=column["categories"],
                calendar=column["calendar"],
                date_order=column["date_order"],
            )
            for column in state["columns"]
        ],
        match_case=state["match_case"],
        missing_values=state["missing_values"],
    )


def _to_optional_tensor(array: NDArray[np.float64] | None) -> Tensor | None:
    return None if array is None else torch.from_numpy(array)
