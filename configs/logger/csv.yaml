# Each entry is a Lightning logger, whose save_dir is the run's output directory.
csv:
  _target_: lightning.pytorch.loggers.CSVLogger
  name: csv
