"""Reader for .npz archives that contain a feature matrix and a label array."""

import math
from collections.abc import Iterator
from pathlib import Path
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy_format

from lightning_qn.data.chunks import CELLS_PER_CHUNK, Chunk
from lightning_qn.data.columns import NameIndex, find_id_index
from lightning_qn.data.labels import Labels
from lightning_qn.data.options import ReadOptions
from lightning_qn.data.text import format_list, normalize_text

MAX_ARRAY_SIZE = 2**32  # an array is loaded into memory at once

_Shapes = dict[str, tuple[int, ...]]


def read_npz(path: Path, options: ReadOptions) -> Iterator[Chunk]:
    """Yield dense chunks of the archive's only feature matrix."""
    shapes = _read_shapes(path)
    matrix_name, target_name = _select_arrays(shapes, options)
    id_name = _select_id_array(shapes, matrix_name, options)
    with np.load(path) as archive:
        matrix = archive[matrix_name]
        label_values = None if target_name is None else archive[target_name].ravel()
        id_values = None if id_name is None else archive[id_name].ravel()
    if matrix.dtype.kind not in "biuf" or not matrix.shape[1]:
        raise ValueError(
            f"the array {matrix_name!r} must have at least one column of real numbers, got dtype "
            f"{matrix.dtype} and shape {matrix.shape}."
        )
    row_numbers = np.arange(1, len(matrix) + 1)

    rows_per_chunk = max(1, CELLS_PER_CHUNK // matrix.shape[1])
    for start in range(0, len(matrix), rows_per_chunk):
        rows = slice(start, start + rows_per_chunk)
        block = matrix[rows].astype(np.float64, order="C")
        if not np.isfinite(block).all():
            row_offset, column = np.argwhere(~np.isfinite(block))[0]
            row = start + row_offset
            raise ValueError(
                f"{matrix_name}[{row}, {column}] is {matrix[row, column]}, but features must be "
                "finite."
            )
        chunk = Chunk(block, labels=None, array_name=matrix_name)
        if label_values is not None:
            labels = Labels(label_values[rows], row_numbers[rows], target_name)
            chunk = chunk._replace(labels=labels)
        if id_values is not None:
            chunk = chunk._replace(identifiers=[normalize_text(item) for item in id_values[rows]])
        yield chunk


def _read_shapes(path: Path) -> _Shapes:
    """Read each array's shape from its header, so that unused arrays are never loaded."""
    shapes = {}
    with ZipFile(path) as archive:
        for member in archive.namelist():
            with archive.open(member) as file:
                if npy_format.read_magic(file) > (1, 0):
                    shape, _, _ = npy_format.read_array_header_2_0(file)
                else:
                    shape, _, _ = npy_format.read_array_header_1_0(file)
            name = member.removesuffix(".npy")
            size = math.prod(shape)
            if size > MAX_ARRAY_SIZE:
                raise ValueError(
                    f"{name!r} has {size:,} values, and the limit is {MAX_ARRAY_SIZE:,}."
                )
            shapes[name] = shape
    return shapes


def _select_arrays(all_shapes: _Shapes, options: ReadOptions) -> tuple[str, str | None]:
    """Return the names of the feature matrix and of the label array, if labels are read."""
    names = list(all_shapes)
    name_index = NameIndex(names, kind="array")
    excluded = {
        names[index]
        for name in [*options.ignore, options.id_column]
        if name is not None
        for index in name_index.find_matches(name)
    }
    shapes = {name: shape for name, shape in all_shapes.items() if name not in excluded}
    # Arrays with one value per row, such as shape (rows,) or (rows, 1).
    vector_names = [name for name, shape in shapes.items() if shape and math.prod(shape[1:]) == 1]
    matrix_names = [name for name, shape in shapes.items() if len(shape) == 2]

    target_name = None
    if options.read_labels:
        if options.target is None and len(vector_names) == 1:
            target_name = vector_names[0]
        else:
            target_name = names[name_index.find_target_index(options.target)]
        if target_name not in vector_names:
            raise ValueError(
                f"the array {target_name!r} must have one label per row and must not be in "
                f"data.ignore. Its shape is {all_shapes[target_name]}."
            )
        row_count = shapes[target_name][0]
        matrix_names = [
            name for name in matrix_names if name != target_name and shapes[name][0] == row_count
        ]

    if options.feature_count is not None:
        matrix_names = _match_training_matrix(matrix_names, shapes, options)
    multi_column_names = [name for name in matrix_names if name not in vector_names]
    candidates = multi_column_names or matrix_names
    if len(candidates) != 1:
        raise ValueError(
            "it must hold one matrix of shape (rows, features), with one row per label. Its "
            f"arrays are {format_list(shapes.items())}. Exclude one with data.ignore=[<array>]."
        )
    return candidates[0], target_name


def _match_training_matrix(names: list[str], shapes: _Shapes, options: ReadOptions) -> list[str]:
    """Narrow `names` to the matrices that best match the training file's, if any does."""
    label_shape = shapes.get(options.target or "", ())
    for matches in (
        {name for name in names if name == options.array_name},
        {name for name in names if shapes[name][1] == options.feature_count},
        {name for name in names if shapes[name][:1] == label_shape[:1]},
    ):
        names = [name for name in names if name in matches] or names
    return names


def _select_id_array(shapes: _Shapes, matrix_name: str, options: ReadOptions) -> str | None:
    """Return the name of the array of row identifiers, if there is one to read."""
    names = list(shapes)
    index = find_id_index(NameIndex(names, kind="array"), options)
    if index is None:
        return None
    row_count = shapes[matrix_name][0]
    if shapes[names[index]] not in ((row_count,), (row_count, 1)):
        raise ValueError(
            f"data.id_column must have one value for each of the {row_count:,} rows, got shape "
            f"{shapes[names[index]]}."
        )
    return None if options.read_labels else names[index]
