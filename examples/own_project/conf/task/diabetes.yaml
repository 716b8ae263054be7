# @package _global_
# lightning-qn --config-dir examples/own_project/conf task=diabetes

model:
  _target_: regression.Regression
  features: 10

data:
  _target_: regression.Diabetes
  batch_size: 64

trainer:
  precision: 64-true
