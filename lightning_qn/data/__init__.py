"""File readers, which depend on neither Lightning nor Hydra.

`reader` selects the reader for a file's format. `libsvm` and `npz` yield numeric `Chunk` objects,
from which `shards` collects one rank's rows. `delimited`, `excel` and `parquet` return a `Table` of
raw cells: `column_types` infers the type of each column, `parsing` converts its cells, and
`encoder` applies an `encoding` to the result. `features.Features` describes the model inputs.
"""
