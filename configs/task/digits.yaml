# @package _global_
# Softmax regression on scikit-learn's 8 x 8 handwritten digits, with pixels scaled to [0, 1].

task:  # the intercept is not penalized
  weight_decay: 1e-3
  weight_decay_with_l1: ${task.weight_decay}

model:
  _target_: lightning_qn.tasks.linear.LinearModel
  kind: softmax
  features: 64
  outputs: 10

data:
  _target_: lightning_qn.tasks.digits.DigitsDataModule
  batch_size: ${task.batch_size}  # rows per batch on each rank; null is a single batch
  val_fraction: 0.2

trainer:
  precision: 64-true  # float64 has negligible cost at this size
