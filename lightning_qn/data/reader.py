"""Selection of the reader for a data file's format.

Error messages omit the path, so read inside `prefix_errors_with_path`.
"""

import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import BadZipFile

import pyarrow as pa

from lightning_qn.data.chunks import Chunk
from lightning_qn.data.compression import is_compressed
from lightning_qn.data.delimited import read_delimited
from lightning_qn.data.libsvm import read_libsvm, resembles_libsvm
from lightning_qn.data.npz import read_npz
from lightning_qn.data.options import ReadOptions
from lightning_qn.data.parquet import has_parquet_signature, read_parquet
from lightning_qn.data.table import Table

_FORMAT_BY_SUFFIX = {
    ".csv": "delimited",
    ".tsv": "delimited",
    ".xlsx": "excel",
    ".xlsm": "excel",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".npz": "npz",
    ".svm": "libsvm",
    ".libsvm": "libsvm",
}
_UNSUPPORTED_SUFFIXES = frozenset(
    {".xls", ".xlsb", ".ods", ".npy", ".pt", ".pkl", ".json", ".zip", ".zst", ".feather"}
)
_EMPTY_MESSAGE = "it is empty: it has no rows of data."


def is_table(path: Path, options: ReadOptions) -> bool:
    """Return whether `read_table` applies to a file. Otherwise `read_chunks` does."""
    return _detect_format(path, options) not in ("libsvm", "npz")


def read_table(path: Path, options: ReadOptions) -> Table:
    """Read a delimited text file, a workbook, a Parquet file or a directory of Parquet parts.

    Raises:
        ValueError: If the file is missing, empty or malformed.
    """
    file_format = _detect_format(path, options)
    if file_format == "excel":
        from lightning_qn.data.excel import read_excel  # openpyxl is slow to import

        table = read_excel(path, options)
    elif file_format == "parquet":
        table = read_parquet(path, options)
    else:
        table = read_delimited(path, options)
    if not len(table.row_numbers):
        raise ValueError(_EMPTY_MESSAGE)
    return table


def release_table_memory() -> None:
    """Return the memory of freed tables from pyarrow's pool to the operating system."""
    pa.default_memory_pool().release_unused()


def read_chunks(path: Path, options: ReadOptions) -> Iterator[Chunk]:
    """Yield the rows of a LIBSVM or .npz file in one or more chunks.

    Raises:
        ValueError: If the file is missing, empty or malformed.
    """
    read_file = read_npz if _detect_format(path, options) == "npz" else read_libsvm
    is_empty = True
    for chunk in read_file(path, options):
        is_empty = False
        yield chunk
    if is_empty:
        raise ValueError(_EMPTY_MESSAGE)


@contextmanager
def prefix_errors_with_path(path: Path) -> Iterator[None]:
    """Re-raise parsing, I/O and decompression errors as ValueErrors that start with `path`."""
    try:
        yield
    except ValueError as error:
        message = str(error).replace(
            "Object arrays cannot be loaded when allow_pickle=False",
            "it holds Python objects, which are unsafe to load. Save text with .astype(str).",
        )
        separator = "," if message.startswith(("row ", "line ")) else ":"
        raise ValueError(f"{path}{separator} {message}") from None
    except (OSError, EOFError, BadZipFile, lzma.LZMAError, zlib.error) as error:
        raise ValueError(f"{path} cannot be read: {error}") from None


def _detect_format(path: Path, options: ReadOptions) -> str:
    """Return the format that the suffix denotes, or for an unknown suffix, the content."""
    if path.is_dir():
        return "parquet"
    if not path.is_file():
        raise ValueError("there is no file of that name.")
    if not path.stat().st_size:
        raise ValueError(_EMPTY_MESSAGE)
    if has_parquet_signature(path):
        return "parquet"
    suffix = (Path(path.stem) if is_compressed(path) else path).suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise ValueError(
            f"{suffix} is not supported. Save the data as CSV, TSV, .xlsx, Parquet, .npz or LIBSVM."
        )
    if suffix in _FORMAT_BY_SUFFIX:
        return _FORMAT_BY_SUFFIX[suffix]
    return "libsvm" if resembles_libsvm(path, options.encoding) else "delimited"
