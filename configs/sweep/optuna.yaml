# @package _global_
# Optimizes the metric over the ranges on the command line. Requires the "sweeps" extra.
# python train.py sweep=optuna metric=val/loss 'task.weight_decay=tag(log,interval(1e-6,1))'
# hydra.sweeper.sampler.seed=0 makes the search reproducible.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    direction: ${direction}
    n_trials: 20
    n_jobs: 1  # the number of trials per batch, for a launcher that runs them in parallel
