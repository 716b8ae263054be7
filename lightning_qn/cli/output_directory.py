"""Exclusive use of an output directory, and the record of which files in it are outputs."""

import json
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from lightning_qn.errors import UsageError
from lightning_qn.outputs.files import WriteError, write_text_atomically

_LOCK_FILENAME = ".lightning_qn.lock"
_MANIFEST_FILENAME = ".lightning_qn.json"


class OutputDirectory:
    """A directory with a lock, and a manifest of the files that the latest command wrote.

    Args:
        path: The directory.
        config_key: The config key that selects it, for error messages.
    """

    def __init__(self, path: Path, config_key: str) -> None:
        self.path = path
        self._config_key = config_key
        self._manifest_path = path / _MANIFEST_FILENAME

    def acquire_lock(self) -> BaseFileLock:
        """Return the acquired lock. The operating system releases it if the process is killed.

        Raises:
            UsageError: If another process holds the lock, or the directory is not writable.
        """
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / _LOCK_FILENAME)
            lock.acquire(timeout=0)
        except Timeout:
            raise UsageError(
                f"{self.path} is in use by another run. "
                f"Wait for it to end, or set another {self._config_key}."
            ) from None
        except OSError as error:
            raise WriteError(f"Could not lock {self.path}: {error.strerror}.") from error
        return lock

    def read_manifest(self) -> list[str] | None:
        """Return the relative paths in the manifest, or None if there is no valid manifest."""
        try:
            return list(json.loads(self._manifest_path.read_text())["files"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    def write_manifest(self, names: Iterable[str]) -> None:
        """Record the relative paths that this command writes."""
        write_text_atomically(self._manifest_path, json.dumps({"files": sorted(set(names))}))

    def select_existing(self, names: Iterable[str]) -> list[str]:
        """Return those of the relative paths that exist."""
        return [name for name in names if (self.path / name).exists()]

    def check_no_user_files(self, names: Iterable[str], previous_outputs: list[str]) -> None:
        """Raise `UsageError` if any of `names` exists and is not in `previous_outputs`."""
        user_files = [name for name in self.select_existing(names) if name not in previous_outputs]
        if user_files:
            raise UsageError(
                f"This run would overwrite {', '.join(user_files)} in {self.path}, which no "
                f"previous run wrote. Move the files, or set another {self._config_key}."
            )

    def archive_files(self, names: list[str]) -> Path:
        """Move the files to a new subdirectory earlier-<n>, print a message, and return it."""
        candidates = (self.path / f"earlier-{index}" for index in count(1))
        archive_directory = next(path for path in candidates if not path.exists())
        archive_directory.mkdir()
        for name in names:
            (self.path / name).rename(archive_directory / Path(name).name)
        print(f"Moved the previous run's {', '.join(names)} to {archive_directory}.", flush=True)
        return archive_directory
