"""The UCI optical handwritten digits dataset (Alpaydin and Kaynak), from scikit-learn."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from typing_extensions import override

from lightning_qn import validation
from lightning_qn.tasks.base import TaskDataModule
from lightning_qn.tasks.loader import RowShard, ShardLoader, check_batch_size


class DigitsDataModule(TaskDataModule):
    """A stratified split of the digits that ignores the seed, so all runs have the same objective.

    Args:
        batch_size: Rows per batch on each rank, or None for a single batch.
        val_fraction: Fraction of the rows used for validation.

    Attributes:
        train_rows: Pixels in [0, 1] of shape (rows, 64), and class indices of shape (rows,).
        val_rows: The same for the validation split.
    """

    def __init__(self, batch_size: int | None = None, val_fraction: float = 0.2) -> None:
        super().__init__()
        self.batch_size = check_batch_size(batch_size)
        pixels, labels = load_digits(return_X_y=True)
        train_inputs, val_inputs, train_labels, val_labels = train_test_split(
            (pixels / 16).astype("float32"),  # multiples of 1/16 are exact in float32
            labels.astype("int64"),
            test_size=validation.check_fraction("val_fraction", val_fraction),
            stratify=labels,
            random_state=0,
        )
        self.train_rows = (torch.from_numpy(train_inputs), torch.from_numpy(train_labels))
        self.val_rows = (torch.from_numpy(val_inputs), torch.from_numpy(val_labels))

    @override
    def train_dataloader(self) -> ShardLoader:
        assert self.trainer is not None
        shard = RowShard(self.train_rows, global_row_count=len(self.train_rows[0]))
        return ShardLoader(shard, self.trainer, batch_size=self.batch_size, shuffle=True)

    @override
    def val_dataloader(self) -> ShardLoader:
        assert self.trainer is not None
        shard = RowShard(self.val_rows, global_row_count=len(self.val_rows[0]))
        return ShardLoader(shard, self.trainer, batch_size=None, shuffle=False)
