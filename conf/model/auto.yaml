# @package _global_
# A small detector that starts from pretrained weights, trains on crops, and takes its scale from the boxes.
defaults:
  - override /backbone: default_mobile
  - _self_

keep_aspect: true

windows:
  size: null    # pixels along a side; null: from the boxes
  mosaic: null  # the probability that a crop is a mosaic of four tiles; null: from the boxes
  wide: null    # the probability of a batch with fewer crops, of twice the side; null: from the images
  settle: 0     # the final fraction of the run, in which most crops have little zoom; null: from the boxes
  zoom: 0.3     # the log of a tile's scale changes by up to this
  coarse_scales: null  # factors of image_size at which objects larger than a crop are detected; null: from the boxes

context:            # the auxiliary backbone, a frozen transformer; context=null: never
  backbone: null    # a timm model; null: DINOv2 or none, by the images and the budget
  image_size: null  # its input size for a whole image; null: from the boxes and the budget
  cached: null      # compute its features once, not for every crop; null: on a CPU, if they fit in memory

optimiser:
  name: muon
  lr: 3.0e-3
  backbone_lr: 1.5e-4  # at 1e-3 the backbone, whose norms are fixed, stops working
  warmup: 0.02
  decay: linear
  fixed_norms: 0.3  # the weights settle on the statistics that prediction uses

model:
  name: auto
  starter: voc
  monitor: val/ap50_95
  proposals: false
  # Anchors are scaled by this image_size, so they keep their 32, 64 and 128 pixels whatever the run's is.
  features: {strides: [4, 8, 16, 32], image_size: 320}
  network:
    _target_: anchordet.models.SingleStage
    neck:
      _target_: anchordet.models.PANet
      _partial_: true
      widths: [64, 96, 128]
      down: [2, 2, 1]
      up: [1, 2, 2]
    head: {_target_: anchordet.models.ConvHead, _partial_: true, kernel: 1, init_std: 0.001}
    anchors: {_target_: anchordet.boxes.AnchorGenerator, scales: [[0.1], [0.2], [0.4]], ratios: [[1], [1], [1]]}
    criterion:
      _target_: anchordet.models.TaskAlignedCriterion
      matcher: {_target_: anchordet.boxes.Matcher, top_k: 8}
      coder: {_target_: anchordet.boxes.BoxCoder, centre_weight: 2, size_weight: 1}
      class_loss: {_target_: anchordet.models.QualityFocalLoss}
      box_loss: {_target_: anchordet.models.GIoULoss, weight: 2.0}
    postprocessor: {_target_: anchordet.boxes.PostProcessor, threshold: 0.01, iou: 0.6, keep: 100, refine: true}
