# @package _global_
# A linear model trained on a data file.
# Usage: python train.py task=linear data.path=<file> data.target=<column>

task:  # the intercept is not penalized
  weight_decay: 1e-4

model:
  _target_: lightning_qn.tasks.linear.LinearModel
  kind: auto  # logistic, softmax, least_squares, or auto to infer it from the labels

data:
  _target_: lightning_qn.tasks.file_data.FileDataModule
  path: null            # CSV, TSV, .xlsx, Parquet (a file or a directory), .npz or LIBSVM
  val_path: null        # optional validation file with the same features
  val_fraction: null    # or the fraction of data.path to validate on, stratified by class
  seed: ${seed}         # of that split
  target: null          # label column or array; null searches for label, target, class or y
  id_column: null       # a column that is no feature, and that predict.py copies to its output
  ignore: []            # columns or arrays to exclude from the features
  categorical: []       # columns to read as categories, such as numeric codes
  numeric: []           # columns to read as numbers, even if they resemble row identifiers
  missing_values: null  # text of missing cells, besides empty ones; null is NA, null, ? and the like
  standardize: false    # scale numeric features to mean 0 and variance 1
  decimal: null         # point or comma; null detects the decimal mark from the file
  date_order: null      # day_first or month_first; null detects it from the file
  encoding: utf-8-sig
  sheet: null           # worksheet of an .xlsx file; null detects it
  match_case: null      # whether "Yes" and "yes" differ; null rejects such labels and merges categories
  kind: ${model.kind}
  batch_size: ${task.batch_size}  # rows per batch on each rank; null is up to 2^24 / outputs

trainer:
  precision: 64-true
