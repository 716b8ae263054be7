"""Resolution of paths given on the command line."""

import os
from pathlib import Path

from hydra.utils import to_absolute_path


def resolve_user_path(path: object) -> Path:
    """Expand `~` and resolve `path` against the directory in which the command was started."""
    return Path(to_absolute_path(os.path.expanduser(str(path))))
