# @package _global_
defaults: [dinov2, _self_]

backbone:
  name: vit_base_patch14_dinov2.lvd142m
