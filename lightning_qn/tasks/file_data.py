"""The data module of `task=linear`, which reads the user's files."""

import codecs
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from typing_extensions import override

from lightning_qn import validation
from lightning_qn.data.options import DATE_ORDERS, DECIMAL_MARKS, DEFAULT_ENCODING, ReadOptions
from lightning_qn.data.reader import prefix_errors_with_path, release_table_memory
from lightning_qn.data.text import format_list
from lightning_qn.tasks.base import TaskDataModule
from lightning_qn.tasks.file_loader import FileLoader, LoadedData
from lightning_qn.tasks.loader import RowShard, ShardLoader, check_batch_size
from lightning_qn.tasks.paths import resolve_user_path
from lightning_qn.tasks.saved_model import SavedModel, save_model

MAX_SCORES_PER_BATCH = 2**24  # rows times outputs, which determines the default batch size


class FileDataModule(TaskDataModule):
    """A training file and an optional validation file. Call `load` before fitting.

    The model has weights only for the columns that occur in the training file.

    Args:
        path: The training file, in CSV, TSV, .xlsx, Parquet, .npz or LIBSVM format, or a directory
            of Parquet parts.
        val_path: The validation file, with the same features and no new classes.
        kind: "logistic", "softmax", "least_squares", or "auto" to infer it from the labels.
        batch_size: Rows per batch on each rank. None is limited only by `MAX_SCORES_PER_BATCH`.
        target: Name of the label column or array. None searches for a default name.
        ignore: Names of the columns or arrays to exclude from the features.
        standardize: Whether to scale the numeric features to mean 0 and variance 1.
        decimal: "point" or "comma". None detects the decimal mark from the file.
        encoding: Encoding of text files.
        match_case: Whether labels such as "Yes" and "yes" are distinct classes or categories. With
            None, such labels are an error, and such categories are merged.
        id_column: Name of a column that is no feature, and that the predict command copies.
        val_fraction: The fraction of the rows of `path` to use for validation, instead of
            `val_path`. The split is stratified by class.
        seed: The seed of that split.
        categorical: Names of the columns to read as categories, whatever they contain.
        numeric: Names of the columns to read as numbers, even if they resemble row identifiers.
        missing_values: Text of the missing cells, besides empty ones. None means NA and the like.
        date_order: "day_first" or "month_first". None detects it from the file.
        sheet: Name of the worksheet in an .xlsx file. None detects it.
    """

    exported_files = ("model.pt",)

    def __init__(
        self,
        path: str | None,
        val_path: str | None = None,
        kind: str = "auto",
        batch_size: int | None = None,
        target: str | None = None,
        ignore: Sequence[str] | str = (),
        standardize: bool = False,
        decimal: str | None = None,
        encoding: str = DEFAULT_ENCODING,
        match_case: bool | None = None,
        *,
        id_column: str | None = None,
        val_fraction: float | None = None,
        seed: int = 0,
        categorical: Sequence[str] | str = (),
        numeric: Sequence[str] | str = (),
        missing_values: Sequence[str] | str | None = None,
        date_order: str | None = None,
        sheet: str | None = None,
    ) -> None:
        super().__init__()
        if path is None:
            raise ValueError("task=linear requires a training file. Set data.path=<file>.")
        self._path = resolve_user_path(path)
        self._val_path = None if val_path is None else resolve_user_path(val_path)
        self._kind = kind
        self._batch_size = check_batch_size(batch_size)
        self._standardize = validation.check_choice("standardize", standardize, (True, False))
        self._match_case = validation.check_choice("match_case", match_case, (None, True, False))
        validation.check_choice("decimal", decimal, (None, *DECIMAL_MARKS))
        if val_fraction is not None:
            val_fraction = validation.check_fraction("val_fraction", val_fraction)
            if val_path is not None:
                raise ValueError("Set either data.val_path or data.val_fraction, not both.")
        self._val_fraction = val_fraction
        self._seed = seed
        self._read_options = ReadOptions(
            target=_convert_to_name(target),
            ignore=_convert_to_names(ignore),
            id_column=_convert_to_name(id_column),
            categorical=_convert_to_names(categorical),
            numeric=_convert_to_names(numeric),
            missing_values=None if missing_values is None else _convert_to_names(missing_values),
            decimal_mark=DECIMAL_MARKS.get(decimal),
            date_order=validation.check_choice("date_order", date_order, (None, *DATE_ORDERS)),
            encoding=codecs.lookup(encoding).name,
            sheet=_convert_to_name(sheet),
        )
        self.has_validation = val_path is not None or val_fraction is not None
        self._data: LoadedData | None = None

    @override
    def load(self, rank: int, world_size: int) -> dict[str, Any]:
        """Read and encode this rank's rows, and return the arguments of `LinearModel`.

        Raises:
            ValueError: If a file cannot be used. The message starts with its path.
        """
        loader = FileLoader(
            options=self._read_options,
            kind=self._kind,
            standardize=self._standardize,
            match_case=self._match_case,
            val_fraction=self._val_fraction,
            seed=self._seed,
            rank=rank,
            world_size=world_size,
        )
        with prefix_errors_with_path(self._path):
            data = loader.load_training_file(self._path)
        if self._val_path is not None:
            with prefix_errors_with_path(self._val_path):
                loader.load_validation_file(self._val_path, data)
        release_table_memory()
        self._data = data
        rank_zero_info(_describe_data(data))
        return {
            "kind": data.targets.kind,
            "features": len(data.features.columns),
            "outputs": data.targets.output_count,
        }

    @override
    def setup(self, stage: str) -> None:
        assert self.trainer is not None
        data = self._get_data()
        data.train_shard = _prepare_shard(data.train_shard, self.trainer)
        if data.val_shard is not None:
            data.val_shard = _prepare_shard(data.val_shard, self.trainer)

    @override
    def train_dataloader(self) -> ShardLoader:
        shard = self._get_data().train_shard
        return self._create_loader(shard, batch_size=self._batch_size, shuffle=True)

    @override
    def val_dataloader(self) -> ShardLoader:
        shard = self._get_data().val_shard
        assert shard is not None
        return self._create_loader(shard, batch_size=None, shuffle=False)

    @override
    def export(self, model: Any, output_directory: Path) -> None:
        """Save the weights of a `LinearModel` and the encodings to model.pt."""
        data = self._get_data()
        saved_model = SavedModel(
            targets=data.targets,
            features=data.features,
            weight=model.linear.weight.numpy(force=True),
            bias=model.linear.bias.numpy(force=True),
            target_name=data.target_name,
            id_column=data.id_column,
        )
        save_model(saved_model, output_directory / "model.pt")

    def _get_data(self) -> LoadedData:
        if self._data is None:
            raise RuntimeError("FileDataModule.load must be called before the data is used.")
        return self._data

    def _create_loader(
        self, shard: RowShard, *, batch_size: int | None, shuffle: bool
    ) -> ShardLoader:
        assert self.trainer is not None
        if batch_size is None:
            batch_size = max(1, MAX_SCORES_PER_BATCH // self._get_data().targets.output_count)
        return ShardLoader(shard, self.trainer, batch_size=batch_size, shuffle=shuffle)


def _convert_to_name(value: object) -> str | None:
    """Return `value` as text, because Hydra parses a name such as 4 as an integer."""
    return None if value is None else str(value)


def _convert_to_names(values: object) -> list[str]:
    if values is None:
        return []
    items = values if isinstance(values, list | tuple) else [values]
    return ["null" if item is None else str(item) for item in items]


def _prepare_shard(shard: RowShard, trainer: Trainer) -> RowShard:
    """Return this rank's rows, with dense inputs cast to the Trainer's precision."""
    shard = shard.get_local_shard(trainer)  # under ddp_spawn, each process receives all rows
    inputs, labels = shard.tensors
    if isinstance(inputs, torch.Tensor) and trainer.precision != "64-true":
        inputs = inputs.float()
    return shard._replace(tensors=(inputs, labels))


def _describe_data(data: LoadedData) -> str:
    row_count = data.train_shard.global_row_count
    description = f"Read {row_count:,} rows with {len(data.features.columns):,} features"
    if data.targets.classes:
        description += f" and {len(data.targets.classes):,} classes"
    if data.targets.has_text_classes:
        description += f" ({format_list(data.targets.classes, max_items=6)})"
    if data.val_shard is not None:
        description += f", and {data.val_shard.global_row_count:,} validation rows"
    description += "."
    if data.target_name is not None:
        description += f" The target is {data.target_name!r}."
    return "\n".join([f"{description} The model is {data.targets.kind}.", *data.notes])
