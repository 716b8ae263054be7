"""The output directory of a run, from which a restarted run resumes."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from lightning_qn.cli.hydra_internals import export_hydra_config
from lightning_qn.cli.output_directory import OutputDirectory
from lightning_qn.cli.run_marker import (
    extract_run_identity,
    has_matching_marker,
    is_marker,
    write_marker,
)
from lightning_qn.outputs.files import write_text_atomically
from lightning_qn.outputs.scores import RESULT_FILENAME

_CHECKPOINT = "checkpoints/last.ckpt"
_CURVE = "curve.csv"
_PLOT = "convergence.png"
_MARKER = "unfinished.json"
_CONFIG_DIRECTORY = ".hydra"
_COMMON_OUTPUTS = (_CHECKPOINT, RESULT_FILENAME, _CURVE, _PLOT, _MARKER, _CONFIG_DIRECTORY)
_OUTPUTS_WITHOUT_MANIFEST = (*_COMMON_OUTPUTS, "model.pt", "solution.png")


class RunDirectory(OutputDirectory):
    """A run's output directory, which holds unfinished.json from `start_run` to `finish_run`.

    Args:
        path: The directory, which must exist.
        config: The config of the run.

    Attributes:
        checkpoint_path: Where the run saves its checkpoint.
    """

    def __init__(self, path: Path, config: DictConfig) -> None:
        super().__init__(path, "hydra.run.dir")
        self.checkpoint_path = path / _CHECKPOINT
        self._marker_path = path / _MARKER
        self._config = config
        self._identity = extract_run_identity(config)

    def has_interrupted_run(self) -> bool:
        """Return whether an unfinished run with the same config left a checkpoint here.

        Raises:
            ValueError: If unfinished.json has a newer format version.
        """
        is_same_run = has_matching_marker(self._marker_path, self._identity)
        return is_same_run and self.checkpoint_path.is_file()

    def start_run(self, resume_path: Path | None, exported_files: Sequence[str]) -> None:
        """Archive the outputs of any previous run, save the config and mark the run as unfinished.

        Args:
            resume_path: The checkpoint that the run resumes from. If it is this directory's own,
                it and the curve are not moved.
            exported_files: The names of the task's own output files.

        Raises:
            UsageError: If the run would overwrite a file that no run wrote. Nothing is changed.
        """
        outputs = [*_COMMON_OUTPUTS, *exported_files]
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            outputs.remove(_PLOT)
        previous_outputs = self._find_previous_outputs()
        if HydraConfig.get().output_subdir is not None:  # Hydra has saved the config itself.
            outputs.remove(_CONFIG_DIRECTORY)
            previous_outputs = [name for name in previous_outputs if name != _CONFIG_DIRECTORY]
        is_in_place = False
        if resume_path is not None:
            is_in_place = resume_path.resolve() == self.checkpoint_path.resolve()
        resumed_files = [_CHECKPOINT] if is_in_place else []
        self.check_no_user_files(outputs, previous_outputs + resumed_files)

        if not self.has_interrupted_run():
            self._archive_previous_run(previous_outputs, is_in_place=is_in_place)
        self.write_manifest(outputs)
        if _CONFIG_DIRECTORY in outputs:
            self._save_config()
        write_marker(self._marker_path, self._identity)

    def finish_run(self) -> None:
        """Mark the run as finished."""
        self._marker_path.unlink(missing_ok=True)

    def _find_previous_outputs(self) -> list[str]:
        """Return the existing files that the previous run wrote."""
        names = self.read_manifest()
        if names is not None:
            return self.select_existing(names)
        # Release 0.2.0 wrote no manifest, but its config or its marker identifies its directory.
        config_path = self.path / _CONFIG_DIRECTORY / "config.yaml"
        has_config = config_path.is_file() and b"qn_precondition:" in config_path.read_bytes()
        if has_config or is_marker(self._marker_path):
            return self.select_existing(_OUTPUTS_WITHOUT_MANIFEST)
        return []

    def _archive_previous_run(self, names: list[str], *, is_in_place: bool) -> None:
        continued_files = (_CHECKPOINT, _CURVE) if is_in_place else ()
        moved_files = [name for name in names if name not in continued_files]
        if set(moved_files) <= {_MARKER, _CONFIG_DIRECTORY}:  # There is no result to keep.
            return
        archive_directory = self.archive_files(moved_files)
        if is_in_place and _CURVE in names:
            shutil.copy(self.path / _CURVE, archive_directory)

    def _save_config(self) -> None:
        """Write the files that Hydra would have written before the run was validated."""
        hydra_node = export_hydra_config()
        nodes = {
            "config.yaml": self._config,
            "hydra.yaml": {"hydra": hydra_node},
            "overrides.yaml": hydra_node["overrides"]["task"],
        }
        for name, node in nodes.items():
            write_text_atomically(self.path / _CONFIG_DIRECTORY / name, OmegaConf.to_yaml(node))
