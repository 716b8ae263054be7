"""Reader for LIBSVM files."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from sklearn.datasets import load_svmlight_file

from lightning_qn.data.chunks import Chunk
from lightning_qn.data.compression import open_text
from lightning_qn.data.labels import Labels
from lightning_qn.data.options import ReadOptions

MAX_FEATURE_INDEX = 2**31 - 2
CHARACTERS_PER_CHUNK = 2**22
_SAMPLE_CHARACTERS = 2**16
_LIBSVM_LINE_PATTERN = re.compile(r"^[ \t]*([^\s,;]+[ \t]+)?(qid|\d+):[-+.\d]", re.MULTILINE)
_SEPARATED_CELLS_PATTERN = re.compile(r"\S[ \t,;|]+\S")


def resembles_libsvm(path: Path, encoding: str) -> bool:
    """Return whether the start of a file has a LIBSVM line, or no line with several cells."""
    with open_text(path, encoding) as file:
        sample = re.sub("#.*", "", file.read(_SAMPLE_CHARACTERS))
    return bool(_LIBSVM_LINE_PATTERN.search(sample)) or not _SEPARATED_CELLS_PATTERN.search(sample)


def read_libsvm(path: Path, options: ReadOptions) -> Iterator[Chunk]:
    """Yield sparse chunks. A line may omit its label if `options.read_labels` is False."""
    if options.id_column is not None and options.feature_count is None:
        raise ValueError(
            f"data.id_column requires named columns, got {options.id_column!r} for a LIBSVM file."
        )
    line_number = 1
    row_number = 1  # excludes comments and blank lines
    with open_text(path, options.encoding) as file:
        while lines := file.readlines(CHARACTERS_PER_CHUNK):
            matrix, label_values = _parse_lines(lines, line_number, options.read_labels)
            row_count = len(label_values)
            if row_count:
                row_numbers = np.arange(row_number, row_number + row_count)
                labels = Labels(label_values, row_numbers) if options.read_labels else None
                yield Chunk(matrix, labels, is_libsvm=True)
            line_number += len(lines)
            row_number += row_count


def _parse_lines(
    lines: list[str], first_line_number: int, read_labels: bool
) -> tuple[csr_array, Any]:
    """Return the feature matrix and the labels, or raise ValueError for the first invalid line."""
    try:
        matrix, label_values = load_svmlight_file(
            io.BytesIO("".join(lines).encode()),
            n_features=MAX_FEATURE_INDEX + 1,
            zero_based=True,
            multilabel=not read_labels,  # accepts lines without a label
        )
        has_valid_labels = not read_labels or np.isfinite(label_values).all()
        if not has_valid_labels or not np.isfinite(matrix.data).all():
            raise ValueError("a number is NaN or infinite")
    except (ValueError, OverflowError) as error:
        if len(lines) > 1:  # scikit-learn does not report the line number, so bisect
            middle = len(lines) // 2
            _parse_lines(lines[:middle], first_line_number, read_labels)
            _parse_lines(lines[middle:], first_line_number + middle, read_labels)
        raise ValueError(
            f"line {first_line_number}: cannot read {lines[0].strip()[:60]!r} ({error}). A LIBSVM "
            "line is 'label index:value index:value ...', with ascending indices up to "
            f"{MAX_FEATURE_INDEX:,} and a point as the decimal mark."
        ) from None
    indices = matrix.indices.astype(np.int32)
    indptr = matrix.indptr.astype(np.int32)
    return csr_array((matrix.data, indices, indptr), shape=matrix.shape), label_values
