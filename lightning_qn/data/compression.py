"""Transparent decompression of files."""

import bz2
import gzip
import lzma
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

_OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def is_compressed(path: Path) -> bool:
    """Return whether the suffix of `path` denotes a supported compression."""
    return path.suffix.lower() in _OPENERS


def open_binary(path: Path) -> IO[bytes]:
    """Open a file, decompressing it according to its suffix."""
    file: IO[bytes] = _OPENERS.get(path.suffix.lower(), open)(path, "rb")
    return file


def open_text(path: Path, encoding: str) -> IO[str]:
    """Open a text file, decompressing it according to its suffix.

    Undecodable bytes become U+FFFD, so they cause an error only in cells that are used.
    """
    open_file = _OPENERS.get(path.suffix.lower(), open)
    file: IO[str] = open_file(path, "rt", encoding=encoding, errors="replace")
    return file
