defaults:
  - _self_
  - trainer: default  # the devices, the precision and the training limits
  - task: digits      # the model and its data
  - optimizer: lbfgs  # after trainer and task, so that it can override their defaults
  - logger: csv       # or tensorboard
  - experiment: null  # a named set of overrides for the groups above
  - sweep: null       # optuna, for a hyperparameter search
  - launcher: null    # slurm or local, to run a sweep's jobs through submitit
  - override hydra/job_logging: none  # Lightning prints its own messages

seed: 0
ckpt_path: null         # a checkpoint to resume from
checkpoint_seconds: null  # between checkpoints; null is 30, or more if saving is slow
qn_compile: null        # true replays a compiled trace of the step; null uses the module's value
qn_precondition: null   # false disables the L-BFGS preconditioner for linear models
metric: loss            # the value that a sweep ranks by: loss, val/accuracy, seconds, ...
direction: ${direction_of:${metric}}  # minimize or maximize; a sweep asks if it is unknown

task:  # defaults that a task may override, and that every optimizer config reads
  weight_decay: 0
  weight_decay_with_l1: 0
  max_iter: 20
  batch_size: null  # adam and adamax set it to 128
  warm_up:  # the Adam phase of adam_lbfgs and adam_ssbroyden
    lr: 2e-2
    epochs: 20

hydra:
  output_subdir: null  # the run writes .hydra/ itself, once it has locked the directory
  run:
    dir: outputs/${run_name:}  # the date and time, or the job ID under SLURM or torchrun
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  callbacks:
    sweep_directory:
      _target_: lightning_qn.cli.sweep.SweepDirectoryCallback
