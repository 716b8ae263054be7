# @package _global_
# Targets the error of 7.6e-8 that Kiyani et al. (arXiv 2501.16371) report after 50,000 iterations.
defaults:
  - override /task: burgers
  - override /optimizer: adam_ssbroyden

task:
  max_iter: 500

model:
  width: 20

data:
  points: 10000
  batch_size: 2500

trainer:
  max_epochs: 120
  max_time: "00:00:29:00"  # checked between epochs, each of which samples new points
