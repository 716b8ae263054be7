"""The interface between the training command and the data module of a built-in task."""

from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule


class TaskDataModule(LightningDataModule):
    """A data module that can determine the model's size and export the trained model.

    Attributes:
        has_validation: Whether `val_dataloader` has any data.
        exported_files: The names of the files that `export` writes.
    """

    has_validation = True
    exported_files: tuple[str, ...] = ()

    def load(self, rank: int, world_size: int) -> dict[str, Any]:
        """Load one rank's shard of the data.

        The command calls this before it launches other ranks, so invalid data fails only once.

        Returns:
            The model's constructor arguments that depend on the data.
        """
        return {}

    def export(self, model: LightningModule, output_directory: Path) -> None:
        """Write the task's output files for the trained `model` to `output_directory`."""
