# @package _global_
# The real-time model: auto without an auxiliary backbone, at the lowest scale that resolves the boxes (docs/nano.md).
defaults:
  - auto
  - _self_

context: null
windows: {settle: null}

model:
  name: nano
  size: null  # full or slim, which supplies the null values below; null: slim where the boxes are small
  fast_decode: true  # decode JPEG files at a reduced size
  features: {strides: null}
  network:
    neck: {widths: null, down: null, up: null}
    anchors: {scales: null, ratios: null}
    postprocessor: {shortlist: 4}
  sizes:
    full:
      features: {strides: [4, 8, 16, 32]}
      network:
        neck: {widths: [64, 96, 128], down: [2, 2, 1], up: [1, 2, 2]}
        anchors: {scales: [[0.1], [0.2], [0.4]], ratios: [[1], [1], [1]]}
    slim:  # under half the time per pixel: small objects need more pixels, and no stride-32 level
      slice_weights: true  # initialise the neck and head from the leading channels of the pretrained ones
      max_crop_size: 192   # without stride 32, a longer box needs a coarse scale
      features: {strides: [4, 8, 16]}
      network:
        neck: {widths: [32, 64], down: [1, 2], up: [1, 1]}
        anchors: {scales: [[0.1], [0.2]], ratios: [[1], [1]]}
