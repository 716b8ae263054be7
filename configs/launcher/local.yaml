# @package _global_
# Runs all jobs of a sweep in parallel on this machine, with submitit. Requires the "sweeps" extra.
defaults:
  - override /hydra/launcher: submitit_local

hydra:
  mode: MULTIRUN
  launcher:
    timeout_min: 1440
