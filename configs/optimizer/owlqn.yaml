# L-BFGS with an L1 penalty, which sets weights to exactly zero.
defaults:
  - lbfgs

l1: 1e-3
weight_decay: ${task.weight_decay_with_l1}
