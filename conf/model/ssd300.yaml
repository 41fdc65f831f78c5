# @package _global_
# The SSD paper's network: 8,732 priors on six levels, at its scales for VOC.
defaults: [ssd7x7, _self_]

model:
  name: ssd300
  image_size: 300
  features: {strides: [8, 16], dilated_top: true}
  network:
    neck: {_target_: anchordet.models.ExtraLevels, _partial_: true, count: 6}
    criterion: {break_ties: true}
    anchors:
      scales: [[0.1], [0.2], [0.37], [0.54], [0.71], [0.88]]
      top_scale: 1.05
      ratios:
        - [1, 2, 0.5]
        - [1, 2, 0.5, 3, 0.3333333]
        - [1, 2, 0.5, 3, 0.3333333]
        - [1, 2, 0.5, 3, 0.3333333]
        - [1, 2, 0.5]
        - [1, 2, 0.5]
