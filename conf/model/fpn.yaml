# @package _global_
# A feature pyramid and shared head, with task-aligned matching, quality focal loss and GIoU.
keep_aspect: true

optimiser:
  name: muon
  lr: 4.0e-3

model:
  name: fpn
  image_size: 320
  proposals: false
  features: {strides: [8, 16, 32], dilated_top: false}
  network:
    _target_: anchordet.models.SingleStage
    neck:
      _target_: anchordet.models.FeaturePyramid
      _partial_: true
      strides: ${model.features.strides}
      width: 128
    head: {_target_: anchordet.models.SharedHead, _partial_: true, dilations: [1, 3, 1]}
    anchors: {_target_: anchordet.boxes.AnchorGenerator, scales: [[0.09], [0.18], [0.4]], ratios: [[1], [1], [1]]}
    criterion:
      _target_: anchordet.models.TaskAlignedCriterion
      matcher: {_target_: anchordet.boxes.Matcher, top_k: 10}
      coder: {_target_: anchordet.boxes.BoxCoder, centre_weight: 2, size_weight: 1}
      class_loss: {_target_: anchordet.models.QualityFocalLoss}
      box_loss: {_target_: anchordet.models.GIoULoss, weight: 2.0}
    postprocessor: {_target_: anchordet.boxes.PostProcessor, threshold: 0.01, iou: 0.5, keep: 200, refine: true}
