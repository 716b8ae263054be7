"""Atomic writing of output files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lightning_qn.errors import UsageError


class WriteError(UsageError):
    """A failure to write an output file, for example on a full disk."""


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` on success, and is deleted on failure.

    Raises:
        WriteError: If the operating system reports an error. `path` is then unchanged.
    """
    temporary_path = Path(f"{path}.partial")
    try:
        temporary_path.parent.mkdir(parents=True, exist_ok=True)
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except BaseException as error:
        with suppress(OSError):
            temporary_path.unlink()
        os_error = find_os_error(error)
        if os_error is None or not isinstance(error, Exception):
            raise
        raise WriteError(f"Could not write {path}: {os_error.strerror or os_error}.") from error


def write_text_atomically(path: Path, text: str) -> None:
    """Replace `path` by `text` in UTF-8, or raise `WriteError` and leave it unchanged."""
    with open_atomically(path) as file:
        file.write(text.encode())


def find_os_error(error: BaseException | None) -> OSError | None:
    """Return the OSError in the context chain of `error`. `torch.save` raises a RuntimeError."""
    while error is not None and not isinstance(error, OSError):
        error = error.__context__
    return error
