"""Plain `nn.Module`s that import neither Hydra nor Lightning. Shape symbols are defined in `anchordet.boxes`.

A checkpoint may name the classes in `__all__`. Any other needs the user's `trust`.
"""

from anchordet.models.backbones.mobilenet import MobileBackbone
from anchordet.models.backbones.timm_backbone import TimmBackbone
from anchordet.models.backbones.vgg import Vgg16
from anchordet.models.detectors.base import BackboneFeatures, DetectionNetwork
from anchordet.models.detectors.single_stage import SingleStage
from anchordet.models.detectors.two_stage import TwoStage
from anchordet.models.heads.dense import ConvHead, SharedHead
from anchordet.models.heads.roi import RoiHead
from anchordet.models.losses.box_losses import GIoULoss, OffsetLoss
from anchordet.models.losses.class_losses import HardNegativeLoss, QualityFocalLoss, SampledLoss
from anchordet.models.losses.criterion import Criterion, TaskAlignedCriterion
from anchordet.models.necks.fpn import FeaturePyramid
from anchordet.models.necks.panet import PANet
from anchordet.models.necks.ssd import ExtraLevels

__all__ = [
    "BackboneFeatures",
    "ConvHead",
    "Criterion",
    "DetectionNetwork",
    "ExtraLevels",
    "FeaturePyramid",
    "GIoULoss",
    "HardNegativeLoss",
    "MobileBackbone",
    "OffsetLoss",
    "PANet",
    "QualityFocalLoss",
    "RoiHead",
    "SampledLoss",
    "SharedHead",
    "SingleStage",
    "TaskAlignedCriterion",
    "TimmBackbone",
    "TwoStage",
    "Vgg16",
]
