"""A frozen vision transformer whose low-resolution semantic features supplement the main backbone's."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from anchordet.models.backbones.timm_backbone import TimmBackbone
from anchordet.system.errors import UserError

FEATURE_STRIDE = 16  # of the pyramid's level that the features are resampled to


class AuxiliaryBackbone(nn.Module):
    """Resizes its input by `image_size / frame_size`, so that objects have one scale in crops and whole images."""

    def __init__(self, name: str, image_size: int, frame_size: int, pretrained: bool) -> None:
        super().__init__()
        self.transformer = TimmBackbone(name, [FEATURE_STRIDE], image_size, pretrained).requires_grad_(False)
        if not self.transformer.is_plain_transformer or self.transformer.square_only:
            raise UserError(f"context.backbone must be a plain vision transformer, such as DINOv2, and {name} is not.")
        self.channels = self.transformer.levels[0].channels
        self.patches_per_side = self.transformer.levels[0].width
        self.transformer.image_size = self.transformer.side  # `forward` already resizes to whole patches
        self.frame_size = frame_size

    def forward(self, images: Tensor) -> Tensor:
        """(N, channels, rows, columns), a cell for each patch."""
        cells = [(side * self.patches_per_side + self.frame_size // 2) // self.frame_size for side in images.shape[2:]]
        shape: list[Any] = [torch.sym_max(1, count) * self.transformer.patch_size for count in cells]
        return self.transformer(F.interpolate(images.to(self.transformer.mean.dtype), shape, mode="bilinear"))[0]
