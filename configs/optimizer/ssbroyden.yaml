# The self-scaled Broyden method. lbfgs.yaml documents the shared options.
_target_: lightning_qn.SSBroyden
lr: 1.0
max_iter: ${task.max_iter}
max_eval: null
tolerance_grad: null
tolerance_change: null
history_size: null  # null keeps the full inverse Hessian estimate if it fits in 128 MiB
line_search_fn: strong_wolfe
weight_decay: ${task.weight_decay}
update: ssbroyden   # or ssbfgs, bfgs
stop:
  grad_rms: null
  step_max: null
  step_rms: null
  loss_change: null
  relative_decrease: null
  min_iterations: null
  max_iterations: null
shard_history: null
