"""The base class of backbones, which turn 0-255 RGB images into feature maps."""

from collections.abc import Sequence
from math import log
from typing import Any

import torch
from torch import Tensor, nn

from anchordet.boxes import Level

BLOCK_COUNT = 5  # `frozen` counts these


class Backbone(nn.Module):
    """Returns the maps nearest to the requested strides. A subclass sets `levels` and implements `maps`."""

    levels: list[Level]
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        image_size: int,
        mean: Sequence[float] = (0.485, 0.456, 0.406),
        std: Sequence[float] = (0.229, 0.224, 0.225),
    ) -> None:
        super().__init__()
        self.image_size = image_size
        self.train_batch_norm = False
        self.context: Any = None  # an optional `AuxiliaryBackbone`
        self.register_buffer("mean", 255 * torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std).view(3, 1, 1))

    def forward(self, images: Tensor, context: Tensor | None = None) -> list[Tensor]:
        """Return a map for each level, then the auxiliary backbone's, which `context` may supply precomputed."""
        maps = self.maps(((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last))
        return maps if self.context is None else [*maps, self.context(images) if context is None else context]

    def maps(self, normalised: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def freeze_blocks(self, block_count: int) -> None:
        """Freeze the first `block_count` of five blocks. By default, a block is a fifth of the parameter tensors."""
        weights = [weight for name, weight in self.eval().named_parameters() if not name.startswith("context.")]
        for weight in weights[: len(weights) * block_count // BLOCK_COUNT]:
            weight.requires_grad_(False)
        if trained := [weight for weight in weights if weight.requires_grad]:
            # DDP waits for a gradient from every trained weight, so freeze those that no map uses.
            total = torch.stack([x.sum() for x in self.maps(torch.zeros(1, 3, self.image_size, self.image_size))]).sum()
            for weight, grad in zip(trained, torch.autograd.grad(total, trained, allow_unused=True), strict=True):
                weight.requires_grad_(grad is not None)

    def train(self, mode: bool = True) -> "Backbone":
        """Pretrained batch-norm statistics are kept, since detection's small batches would estimate worse ones."""
        super().train(False)
        for layer in self.modules() if mode and self.train_batch_norm else ():
            if isinstance(layer, nn.BatchNorm2d | nn.SyncBatchNorm):
                layer.training = layer.weight is None or layer.weight.requires_grad
        return self


def find_nearest_stride(strides: Sequence[float], target_stride: float) -> int:
    """Return the index of the first stride with the least log ratio to `target_stride`."""
    return min(range(len(strides)), key=lambda index: abs(log(strides[index] / target_stride)))


def find_nearest_level(levels: Sequence[Level], target_stride: float) -> int:
    return find_nearest_stride([level.stride for level in levels], target_stride)
