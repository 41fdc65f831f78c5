"""Distillation from a frozen vision transformer that runs on the same training crops.

Without it, a small network that is pretrained on one dataset loses the features that other classes need.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from anchordet.boxes import Level
from anchordet.models.backbones.auxiliary import FEATURE_STRIDE, AuxiliaryBackbone
from anchordet.models.kernels.layer_replacement import optimise_layers
from anchordet.training.distillation.head import DistillationHead


class FeatureDistillation(DistillationHead):
    HIDDEN_CHANNELS = 512
    PATCH_SIZE = 14  # DINOv2's; the teacher's input is resized to one patch for each cell

    def __init__(self, levels: Sequence[Level], backbone: str, fraction: float, pretrained: bool = True) -> None:
        """`backbone` is the teacher's timm name. It runs on the first `fraction` of each batch."""
        teacher = AuxiliaryBackbone(backbone, 16 * self.PATCH_SIZE, 16 * FEATURE_STRIDE, pretrained)
        super().__init__(levels, self.HIDDEN_CHANNELS, teacher.channels)
        self.teacher = optimise_layers(teacher)
        self.fraction = fraction

    def forward(self, images: Tensor, maps: list[Tensor], teacher_features: None = None) -> dict[str, Tensor]:
        """Return the mean cosine distance to the teacher's features of (N, 3, height, width) `images`."""
        image_count = max(2, round(len(images) * self.fraction))
        predicted = self.predict_features(maps, image_count)
        with torch.no_grad():
            features = self.teacher(images[:image_count]).float()
            if features.shape[2:] != predicted.shape[2:]:
                features = F.interpolate(features, predicted.shape[2:], mode="bilinear")
            features = features - features.mean(0, keepdim=True)  # removes what depends only on the position
            features = features * (features.square().mean((0, 2, 3), keepdim=True) + 1e-6).rsqrt()
        return {"distillation_loss": 1 - F.cosine_similarity(predicted, features).mean()}
