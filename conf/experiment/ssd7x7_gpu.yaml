# @package _global_
# A quarter of the tutorial's 230 epochs. Not yet run.
defaults:
  - override /data: voc0712
  - override /model: ssd7x7
  - override /trainer: gpu

epochs: 57
batch_size: 64
frozen: 2
optimiser: {lr: 1.0e-3}
