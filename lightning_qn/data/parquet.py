"""Reader for Parquet files and directories of Parquet parts, based on pyarrow."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset
from pyarrow.parquet import ParquetFile

from lightning_qn.data.compression import open_binary
from lightning_qn.data.options import ReadOptions
from lightning_qn.data.table import Column, Table
from lightning_qn.data.text import normalize_text


def has_parquet_signature(path: Path) -> bool:
    """Return whether a file is Parquet, even if its suffix names the compression of its pages."""
    with path.open("rb") as file:
        if file.read(4) != b"PAR1":
            return False
        file.seek(-4, 2)
        return file.read() == b"PAR1"


def read_parquet(path: Path, options: ReadOptions) -> Table:
    """Read a file, or all parts in a directory. Directories named key=value add a column."""
    if path.is_dir():
        arrow_table = _read_directory(path)
    else:
        with path.open("rb") if has_parquet_signature(path) else open_binary(path) as file:
            arrow_table = ParquetFile(file).read()
    index_names = (arrow_table.schema.pandas_metadata or {}).get("index_columns", [])
    row_numbers = np.arange(1, arrow_table.num_rows + 1)
    names, cell_arrays = arrow_table.column_names, arrow_table.columns
    del arrow_table  # so that each column is freed as soon as it has been converted
    columns = [
        Column(
            normalize_text(name), _convert_cells(cell_arrays.pop(0)), is_index=name in index_names
        )
        for name in names
    ]
    for index in index_names:
        if isinstance(index, dict) and index["name"] is not None:  # a RangeIndex has no column
            values = np.arange(index["start"], index["stop"], index["step"])
            if len(values) == len(row_numbers) and index["name"] not in names:
                columns.append(
                    Column(normalize_text(index["name"]), pa.array(values), is_index=True)
                )
    return Table(columns, row_numbers)


def _read_directory(path: Path) -> pa.Table:
    try:
        dataset = pyarrow.dataset.dataset(path, format="parquet", partitioning="hive")
        schemas = {part.path: part.physical_schema for part in dataset.get_fragments()}
    except pa.ArrowInvalid as error:
        raise ValueError(f"a directory must contain only Parquet files. {error}") from None
    if not schemas:
        raise ValueError("the directory contains no Parquet file.")
    first_path, first_schema = next(iter(schemas.items()))
    for part_path, schema in schemas.items():
        if different_names := set(schema.names) ^ set(first_schema.names):
            raise ValueError(
                f"all parts must have the same columns, but only one of {first_path} and "
                f"{part_path} has {min(different_names)!r}."
            )
    try:  # the first part alone may have a narrower type, such as integers or only nulls
        schema = pa.unify_schemas([dataset.schema, *schemas.values()], promote_options="permissive")
    except pa.ArrowTypeError as error:
        raise ValueError(f"all parts must have the same column types. {error}") from None
    return pyarrow.dataset.dataset(path, schema, format="parquet", partitioning="hive").to_table()


def _convert_cells(cells: pa.ChunkedArray) -> pa.Array:
    """Return one array, with categories decoded and durations in seconds."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    if pa.types.is_string(cells.type):
        cells = cells.cast(pa.large_string())
    if pa.types.is_duration(cells.type):
        return pa.array(cells.to_numpy() / np.timedelta64(1, "s"))
    return cells.combine_chunks()
