# @package _global_
# A quarter of the paper's 120,000 steps of 32. Not yet run.
defaults:
  - override /data: voc0712
  - override /model: ssd300
  - override /trainer: gpu

epochs: 57
batch_size: 32
frozen: 2
optimiser: {lr: 5.0e-4, backbone_lr: 1.5e-4}
