# @package _global_
# A physics-informed neural network for the Burgers equation.
# Usage: python train.py task=burgers optimizer=adam_ssbroyden

task:
  max_iter: 300  # iterations on each sample of collocation points
  batch_size: 3000
  warm_up:
    lr: 5e-3
    epochs: 20

model:
  _target_: lightning_qn.tasks.burgers.BurgersPINN
  width: 16  # units per hidden layer
  depth: 6   # hidden layers

data:
  _target_: lightning_qn.tasks.collocation.CollocationDataModule
  points: 6000  # collocation points on all ranks together
  floor: 1.0    # added to the sampling density; higher values make it more uniform
  batch_size: ${task.batch_size}  # points per batch on each rank; null is a single batch

trainer:
  precision: 64-true
  max_epochs: 40
  reload_dataloaders_every_n_epochs: 1  # resamples the collocation points
