"""Reading and encoding of the training and validation files of `task=linear`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import issparse

from lightning_qn.data.chunks import Chunk
from lightning_qn.data.encoder import TableEncoder
from lightning_qn.data.encoding import (
    Rows,
    TableEncoding,
    compute_standardization,
    fit_column_encoding,
)
from lightning_qn.data.features import Features
from lightning_qn.data.labels import Labels
from lightning_qn.data.options import ReadOptions
from lightning_qn.data.problems import ProblemReport
from lightning_qn.data.reader import is_table, read_chunks, read_table, release_table_memory
from lightning_qn.data.selection import adapt_options, parse_table_for_model, parse_training_table
from lightning_qn.data.shards import read_shard
from lightning_qn.data.splits import split_rows
from lightning_qn.data.summary import describe_columns, describe_unseen_values
from lightning_qn.replay.sparse import SparseRows
from lightning_qn.tasks.loader import RowShard
from lightning_qn.tasks.targets import Targets, infer_targets

MAX_WEIGHT_COUNT = 10**8


@dataclass
class LoadedData:
    """The encodings fitted to the training rows, and one rank's encoded rows.

    Attributes:
        targets: The model kind and the classes.
        features: The transformation from a file's columns to the inputs.
        target_name: Name of the label column or array, or None for a LIBSVM file.
        train_shard: This rank's training rows.
        val_shard: This rank's validation rows, if there is validation data.
        notes: Lines that tell the user how the columns were read.
        id_column: Name of the column or array that identifies the rows, if any.
    """

    targets: Targets
    features: Features
    target_name: str | None
    train_shard: RowShard
    val_shard: RowShard | None = None
    notes: list[str] = field(default_factory=list)
    id_column: str | None = None


@dataclass(frozen=True)
class FileLoader:
    """A loader of one rank's rows. See `FileDataModule` for the options.

    Every rank derives the encodings and the validation split from the whole file, so all ranks get
    the same ones, and the same errors, without communication.
    """

    options: ReadOptions
    kind: str
    standardize: bool
    match_case: bool | None
    val_fraction: float | None
    seed: int
    rank: int
    world_size: int

    def load_training_file(self, path: Path) -> LoadedData:
        """Fit the encodings to the training rows of `path`, and encode this rank's rows."""
        if is_table(path, self.options):
            return self._load_table(path)
        if self.val_fraction is None:
            data = self._load_matrix(path)
        else:
            data = self._load_and_split_matrix(path)
        data.id_column = self.options.id_column
        return data

    def load_validation_file(self, path: Path, data: LoadedData) -> None:
        """Encode this rank's rows of `path` as `data.val_shard`."""
        options = adapt_options(self.options, data.features)
        if is_table(path, options):
            options = options._replace(target=options.target or data.target_name)
            table, encoding = parse_table_for_model(
                read_table(path, options), data.features, options
            )
            assert table.labels is not None
            encoder = TableEncoder(data.features, encoding, table.columns)
            chunk, raw_labels = encoder.encode_rows(self._get_local_rows()), table.labels
            notes = describe_unseen_values(encoding, table.columns)
            data.notes += [f"{path.name}: {note}" for note in notes]
        else:
            chunk, raw_labels, _ = read_shard(path, options, self.rank, self.world_size)
        raw_labels.check_missing(options)
        labels = data.targets.encode_labels(raw_labels)
        data.val_shard = self._build_shard(data.features, chunk, labels)

    def _load_table(self, path: Path) -> LoadedData:
        report = ProblemReport()
        table = parse_training_table(read_table(path, self.options), self.options, report)
        release_table_memory()  # of the raw cells, before the matrix is allocated
        if table.labels is not None:
            with report.collect_error():
                targets, labels = self._fit_targets(table.labels)
        report.raise_errors()
        assert table.labels is not None
        train_rows, val_rows = self._split_rows(targets, labels)

        match_case = bool(self.match_case)
        missing_values = self.options.missing_values
        encoding = TableEncoding(
            [
                fit_column_encoding(column, train_rows, match_case=match_case)
                for column in table.columns
            ],
            match_case=match_case,
            missing_values=None if missing_values is None else list(missing_values),
        )
        names = encoding.input_names
        features = Features(
            np.arange(len(names), dtype=np.int32), is_sparse=False, names=names, encoding=encoding
        )
        _check_model_size(features, targets)
        # Time has no natural unit, so dates are always standardized.
        if self.standardize or any(column.column_type == "date" for column in table.columns):
            mean, scale = compute_standardization(
                encoding, table.columns, train_rows, dates_only=not self.standardize
            )
            features = features._replace(mean=mean, scale=scale)
        encoder = TableEncoder(features, encoding, table.columns)

        def encode_shard(rows: Rows) -> RowShard:
            chunk = encoder.encode_rows(self._get_local_rows(rows))
            return self._build_shard(features, chunk, labels[rows])

        return LoadedData(
            targets=targets,
            features=features,
            target_name=table.labels.column_name,
            train_shard=encode_shard(train_rows),
            val_shard=None if val_rows is None else encode_shard(val_rows),
            notes=describe_columns(encoding, table.excluded),
            id_column=table.id_column,
        )

    def _load_matrix(self, path: Path) -> LoadedData:
        shard = read_shard(path, self.options, self.rank, self.world_size)
        targets, labels = self._fit_targets(shard.labels)
        features = shard.features
        _check_model_size(features, targets)
        if self.standardize:
            # The statistics need the other ranks' rows too.
            chunks = [shard.chunk] if self.world_size == 1 else read_chunks(path, self.options)
            features = features.fit_standardization(chunks)
        train_shard = self._build_shard(features, shard.chunk, labels)
        return LoadedData(targets, features, shard.labels.column_name, train_shard)

    def _load_and_split_matrix(self, path: Path) -> LoadedData:
        """Load a whole LIBSVM or .npz file, because the split depends on all of its labels."""
        chunk, raw_labels, features = read_shard(path, self.options, rank=0, world_size=1)
        targets, labels = self._fit_targets(raw_labels)
        _check_model_size(features, targets)
        train_rows, val_rows = self._split_rows(targets, labels)
        assert val_rows is not None
        if self.standardize:
            train_chunk = chunk._replace(matrix=chunk.matrix[train_rows])
            features = features.fit_standardization([train_chunk])
        train_shard, val_shard = (
            self._build_shard(
                features,
                chunk._replace(matrix=chunk.matrix[self._get_local_rows(rows)]),
                labels[rows],
            )
            for rows in (train_rows, val_rows)
        )
        return LoadedData(targets, features, raw_labels.column_name, train_shard, val_shard)

    def _fit_targets(self, raw_labels: Labels) -> tuple[Targets, NDArray[Any]]:
        """Return the label encoding and the encoded labels of all rows."""
        report = ProblemReport()
        is_missing = raw_labels.find_missing(self.options)
        with report.collect_error():
            raw_labels.check_missing(self.options)
        if is_missing.any():  # the other labels may have typos to report too
            raw_labels = raw_labels.select_rows(~is_missing)
        if not is_missing.all():
            with report.collect_error():
                targets = infer_targets(self.kind, raw_labels, self.match_case)
                labels = targets.encode_labels(raw_labels)
        report.raise_errors()
        return targets, labels

    def _split_rows(self, targets: Targets, labels: NDArray[Any]) -> tuple[Rows, Rows | None]:
        if self.val_fraction is None:
            return slice(None), None
        strata = labels if targets.classes else np.zeros(len(labels), np.intp)
        return split_rows(strata, self.val_fraction, self.seed)

    def _get_local_rows(self, rows: Rows = slice(None)) -> Rows:
        """Return this rank's share of `rows`, of which a slice means all rows."""
        share = slice(self.rank, None, self.world_size)
        return share if isinstance(rows, slice) else rows[share]

    def _build_shard(self, features: Features, chunk: Chunk, labels: NDArray[Any]) -> RowShard:
        """Combine this rank's `chunk` with its share of the `labels` of all ranks."""
        matrix = features.transform_chunk(chunk)
        inputs = SparseRows(matrix) if issparse(matrix) else torch.from_numpy(matrix)
        local_labels = torch.tensor(labels[self._get_local_rows()])
        return RowShard((inputs, local_labels), len(labels), self.world_size)


def _check_model_size(features: Features, targets: Targets) -> None:
    feature_count = len(features.columns)
    if not feature_count:
        raise ValueError("no row has a feature.")
    weight_count = feature_count * targets.output_count
    if weight_count > MAX_WEIGHT_COUNT:
        raise ValueError(
            f"{feature_count:,} features and {targets.output_count:,} outputs need "
            f"{weight_count:,} weights, and the limit is {MAX_WEIGHT_COUNT:,}."
        )
