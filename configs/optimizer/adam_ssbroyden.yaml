# A warm-up with Adam, then ssbroyden.yaml. For example: optimizer.phases.adam.epochs=50
defaults:
  - _self_
  - ssbroyden@phases.ssbroyden.optimizer

_target_: lightning_qn.Phases
weight_decay: ${task.weight_decay}  # applies to both phases, and overrides their own
phases:
  adam:
    _target_: lightning_qn.Phase
    optimizer:
      _target_: lightning_qn.Adam
      _partial_: true
      lr: ${task.warm_up.lr}
    epochs: ${task.warm_up.epochs}
    steps: null
    patience: null
  ssbroyden:
    _target_: lightning_qn.Phase
    optimizer:
      _partial_: true
