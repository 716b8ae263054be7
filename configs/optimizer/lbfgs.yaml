_target_: lightning_qn.LBFGS
lr: 1.0
max_iter: ${task.max_iter}    # iterations per epoch
max_eval: null
tolerance_grad: null          # null uses a scale-free rule, and 0 disables the test
tolerance_change: null
history_size: null            # null is 100 pairs, or as many as fit in 2 GiB
line_search_fn: strong_wolfe  # or backtracking, null for fixed steps, or {name: ..., c1: ...}
weight_decay: ${task.weight_decay}
l1: 0
bounds: null                  # [low, high]; either may be null
stop:                         # additional stopping rules; null disables a rule
  grad_rms: null
  step_max: null
  step_rms: null
  loss_change: null
  relative_decrease: null     # as a fraction of the first objective value
  min_iterations: null        # before relative_decrease applies
  max_iterations: null        # over all epochs
shard_history: null           # null shards a history of 32 MiB or more
