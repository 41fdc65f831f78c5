# @package _global_
# 441 priors on pool5's 7 x 7 grid.

model:
  name: ssd7x7
  image_size: 224
  proposals: false
  features: {strides: [32], dilated_top: false}
  network:
    _target_: anchordet.models.SingleStage
    neck: null
    head: {_target_: anchordet.models.ConvHead, _partial_: true, kernel: 3, init_std: 0.002, hidden: 0}
    anchors: {_target_: anchordet.boxes.AnchorGenerator, scales: [[0.2, 0.4, 0.6]], ratios: [[1, 2, 0.5]], clamp: true}
    criterion:
      _target_: anchordet.models.Criterion
      matcher: {_target_: anchordet.boxes.Matcher, positive: 0.5, negative: 0.5}
      coder: {_target_: anchordet.boxes.BoxCoder, centre_weight: 10, size_weight: 5}
      class_loss: {_target_: anchordet.models.HardNegativeLoss, negatives_per_positive: 3, background_logit: 3.0}
      box_loss: {_target_: anchordet.models.OffsetLoss, kind: smooth_l1}
    postprocessor: {_target_: anchordet.boxes.PostProcessor, threshold: 0.01, iou: 0.45, keep: 200}
