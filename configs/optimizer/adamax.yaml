# @package _global_

optimizer:
  _target_: lightning_qn.AdaMax
  lr: 4e-2
  betas: [0.9, 0.999]
  eps: 1e-38
  weight_decay: ${task.weight_decay}

task:
  batch_size: 128

trainer:
  max_epochs: 100
