# @package _global_
# Pretrains the default network from ImageNet weights on the `train` list of VOC2007:
# anchordet train experiment=voc_pretrain data.root=VOCdevkit/VOC2007
defaults:
  - override /model: auto

data: {train_split: train, val_split: val}
epochs: 86  # 18,000 steps on 2,501 images
batch_size: 12
image_size: 288
frozen: 2
context: null
windows: {size: 224, mosaic: 0.5, wide: 0, settle: 0, zoom: 0.45, coarse_scales: []}
augment: {flip: true}
distillation: {backbone: vit_small_patch14_dinov2.lvd142m, fraction: 0.25}
optimiser: {lr: 2.0e-3, backbone_lr: 1.5e-4, warmup: 0.006, fixed_norms: 0}
model: {starter: null}
trainer: {val_check_interval: 3000, check_val_every_n_epoch: null}
