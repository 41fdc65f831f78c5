# `backbone=NAME` uses this file for any NAME that has no file of its own.
_target_: anchordet.models.TimmBackbone
name: resnet50.a1_in1k
pretrained: true
