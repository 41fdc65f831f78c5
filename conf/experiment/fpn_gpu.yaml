# @package _global_
# The accuracy comes largely from DINOv2's pretraining. Not yet run.
defaults:
  - override /data: voc0712
  - override /backbone: dinov2_base
  - override /model: fpn
  - override /trainer: gpu

image_size: 518
epochs: 24
batch_size: 32
frozen: 1
augment: {full_at_epochs: 24}
optimiser: {lr: 1.0e-3, backbone_lr: 1.0e-5}
model:
  network:
    neck: {width: 256}
    head: {dilations: [1, 2, 4, 1]}
