# View the runs with: tensorboard --logdir outputs
defaults:
  - csv

tensorboard:
  _target_: lightning.pytorch.loggers.TensorBoardLogger
  name: tensorboard
  default_hp_metric: false
