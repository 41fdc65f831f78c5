# @package _global_
# rpn plus a RoIAlign box head, trained jointly.
defaults: [rpn, _self_]

model:
  name: faster_rcnn
  proposals: false
  network:
    _target_: anchordet.models.TwoStage
    # The second stage learns only what the first proposes, so small objects get the paper's fourth
    # scale (for COCO) and more than one positive anchor.
    anchors: {scales: [[0.093, 0.185, 0.37, 0.74]]}
    criterion: {matcher: {top_k: 3}}
    proposer: {_target_: anchordet.boxes.PostProcessor, threshold: 0.0, iou: 0.7, keep: 300, min_size: 0.005}
    roi_head: {_target_: anchordet.models.RoiHead, _partial_: true, bins: 7, channels: 128, hidden: 1024}
    roi_criterion:
      _target_: anchordet.models.Criterion
      matcher: {_target_: anchordet.boxes.Matcher, positive: 0.5, negative: 0.5}
      coder: {_target_: anchordet.boxes.BoxCoder, centre_weight: 10, size_weight: 5}
      class_loss: {_target_: anchordet.models.SampledLoss, samples: 128, positive_share: 0.25}
      box_loss: {_target_: anchordet.models.OffsetLoss, kind: smooth_l1}
    postprocessor: {threshold: 0.01, iou: 0.45, keep: 200, min_size: 0.0}
