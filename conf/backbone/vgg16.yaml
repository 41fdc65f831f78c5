# @package _global_
backbone:
  _target_: anchordet.models.Vgg16
  pretrained: true

optimiser:
  backbone_lr: 2.0e-4
