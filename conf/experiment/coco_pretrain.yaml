# @package _global_
# Pretrains the small network on COCO: anchordet train experiment=coco_pretrain data.root=COCO (docs/pretraining.md).
defaults:
  - override /model: auto

epochs: 60
batch_size: 512
image_size: 288
frozen: 0
train_batch_norm: true
context: null
windows: {size: 256, mosaic: 0.3, wide: 0, settle: 0, zoom: 0.5, coarse_scales: []}
augment: {flip: true}
distillation: {backbone: vit_small_patch14_dinov2.lvd142m, fraction: 0.125}
optimiser: {lr: 3.0e-3, backbone_lr: 2.0e-3, muon_backbone: true, warmup: 0.03, fixed_norms: 0}
model: {starter: voc}
trainer: {val_check_interval: 4000, check_val_every_n_epoch: null}
callbacks:
  last: {every_seconds: 120}
