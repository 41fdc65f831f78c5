# @package _global_
# fpn's middle level alone: a fifth of the head's work, and quicker to learn.
defaults: [fpn, _self_]

few_images_size: 448

model:
  name: fpn_lite
  image_size: 308
  features: {strides: [16]}
  network:
    anchors: {scales: [[0.18]], ratios: [[1]]}
