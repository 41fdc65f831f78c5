# @package _global_
# Faster R-CNN's region proposal network.

model:
  name: rpn
  image_size: 320
  proposals: true  # all classes are one, and it is scored by recall
  features: {strides: [16], dilated_top: false}
  network:
    _target_: anchordet.models.SingleStage
    neck: null
    head: {_target_: anchordet.models.ConvHead, _partial_: true, kernel: 1, init_std: 0.01, hidden: 512}
    # The paper's 128, 256 and 512 pixels, over the side of a square as large as its 600 x 800 images.
    anchors: {_target_: anchordet.boxes.AnchorGenerator, scales: [[0.185, 0.37, 0.74]], ratios: [[1, 2, 0.5]]}
    criterion:
      _target_: anchordet.models.Criterion
      break_ties: true
      matcher: {_target_: anchordet.boxes.Matcher, positive: 0.7, negative: 0.3}
      coder: {_target_: anchordet.boxes.BoxCoder, centre_weight: 1, size_weight: 1}
      class_loss: {_target_: anchordet.models.SampledLoss, samples: 256, positive_share: 0.5}
      box_loss: {_target_: anchordet.models.OffsetLoss, kind: smooth_l1, beta: 0.111}  # or l1, squared
    postprocessor: {_target_: anchordet.boxes.PostProcessor, threshold: 0.0, iou: 0.7, keep: 300, min_size: 0.005}
