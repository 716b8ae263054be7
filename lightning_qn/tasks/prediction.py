"""Inference for linear models, shared by validation and the predict command.

This module does not import Lightning, which would dominate the command's startup time.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import softmax
from torch import Tensor

from lightning_qn.data.chunks import CELLS_PER_CHUNK, Chunk
from lightning_qn.data.encoder import TableEncoder
from lightning_qn.data.options import ReadOptions
from lightning_qn.data.reader import is_table, read_chunks, read_table, release_table_memory
from lightning_qn.data.selection import adapt_options, parse_table_for_model
from lightning_qn.data.summary import describe_unseen_values
from lightning_qn.tasks.saved_model import SavedModel

MAX_SCORES_PER_BATCH = 2**20  # rows times outputs, which bounds the memory


class Predictions(NamedTuple):
    """Predictions for a batch of rows.

    Attributes:
        targets: Class indices or regression values, of shape (rows,).
        probabilities: Class probabilities of shape (rows, classes), or None for least squares.
        identifiers: Text of each row's identifier, or None if the file has none.
    """

    targets: Tensor
    probabilities: NDArray[np.float64] | None
    identifiers: Sequence[str] | None


def predict_targets(kind: str, scores: Tensor) -> Tensor:
    """Convert scores to predictions. Of tied classes, the first is predicted.

    Args:
        kind: "logistic", "softmax" or "least_squares".
        scores: Model outputs of shape (rows, outputs).

    Returns:
        Class indices, or regression values for "least_squares", of shape (rows,).
    """
    if kind == "softmax":
        return scores.argmax(dim=1)
    if kind == "logistic":
        return (scores[:, 0] > 0).long()
    return scores[:, 0]


def read_input_chunks(
    model: SavedModel, path: Path, options: ReadOptions, notify: Callable[[str], None]
) -> Iterator[Chunk]:
    """Yield the rows of any data file as chunks for `iter_predictions`.

    Args:
        model: The model, which determines the columns to read and their encoding.
        path: The data file. It does not need to have labels.
        options: The options that describe the file's format.
        notify: A function that receives a line about each column with unseen values.
    """
    options = adapt_options(options, model.features)._replace(
        target=model.target_name, id_column=model.id_column, read_labels=False
    )
    if not is_table(path, options):
        yield from read_chunks(path, options)
        return
    table, encoding = parse_table_for_model(read_table(path, options), model.features, options)
    release_table_memory()
    for line in describe_unseen_values(encoding, table.columns):
        notify(line)
    encoder = TableEncoder(model.features, encoding, table.columns)
    rows_per_chunk = max(1, CELLS_PER_CHUNK // encoder.entries_per_row)
    for start in range(0, len(table.columns[0].values), rows_per_chunk):
        rows = slice(start, start + rows_per_chunk)
        identifiers = None if table.identifiers is None else table.identifiers[rows]
        yield encoder.encode_rows(rows)._replace(identifiers=identifiers)


def iter_predictions(model: SavedModel, chunks: Iterable[Chunk]) -> Iterator[Predictions]:
    """Apply a saved model to raw `chunks` in float64, and yield the predictions in batches.

    Raises:
        ValueError: If the features of a chunk do not match those of the training file.
    """
    kind = model.targets.kind
    transposed_weight = np.ascontiguousarray(model.weight.T, dtype=np.float64)
    batch_size = max(1, MAX_SCORES_PER_BATCH // model.targets.output_count)
    for chunk in chunks:
        inputs = model.features.transform_chunk(chunk)
        for start in range(0, inputs.shape[0], batch_size):
            rows = slice(start, start + batch_size)
            scores = inputs[rows] @ transposed_weight + model.bias
            yield Predictions(
                targets=predict_targets(kind, torch.from_numpy(scores)),
                probabilities=_compute_probabilities(kind, scores),
                identifiers=None if chunk.identifiers is None else chunk.identifiers[rows],
            )


def _compute_probabilities(kind: str, scores: NDArray[Any]) -> NDArray[np.float64] | None:
    if kind == "least_squares":
        return None
    if kind == "logistic":  # the score is the logit of the second class relative to the first
        scores = np.hstack([np.zeros_like(scores), scores])
    probabilities: NDArray[np.float64] = softmax(scores, axis=1)
    return probabilities
