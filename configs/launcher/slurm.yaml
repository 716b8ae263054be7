# @package _global_
# Runs each job of a sweep on one SLURM node, with submitit. Requires the "sweeps" extra.
# python train.py launcher=slurm hydra.launcher.gpus_per_node=2 trainer.devices=2 seed=0,1,2
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  mode: MULTIRUN
  launcher:
    tasks_per_node: 1   # the job launches its own ranks
    cpus_per_task: 4
    timeout_min: 60
    max_num_timeout: 3  # a job that times out is requeued, and resumes
