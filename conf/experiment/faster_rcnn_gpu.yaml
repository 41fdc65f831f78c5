# @package _global_
# As many pixels as the paper's 600 x 800. Not yet run.
defaults:
  - override /data: voc0712
  - override /model: faster_rcnn
  - override /trainer: gpu

image_size: 688
epochs: 12
batch_size: 16
frozen: 2
augment: {full_at_epochs: 24}
model:
  network:
    roi_head: {channels: 256}
