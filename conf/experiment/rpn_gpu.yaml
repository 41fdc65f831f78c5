# @package _global_
# As many pixels as the paper's 600 x 800. Not yet run.
defaults:
  - override /data: voc0712
  - override /model: rpn
  - override /trainer: gpu

image_size: 688
epochs: 8
batch_size: 16
frozen: 2
