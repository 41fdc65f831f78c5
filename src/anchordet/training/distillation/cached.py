"""Distillation from a teacher checkpoint, whose features are compressed and cached before training."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from anchordet.boxes import Level
from anchordet.training.distillation.head import DistillationHead

TARGET_CHANNELS = 128  # the number of principal components


class CachedDistillation(DistillationHead):
    HIDDEN_CHANNELS = 256
    LOSS_WEIGHT = 2.0

    def __init__(self, levels: Sequence[Level]) -> None:
        super().__init__(levels, self.HIDDEN_CHANNELS, TARGET_CHANNELS)

    def forward(self, images: Tensor, maps: list[Tensor], teacher_features: Tensor) -> dict[str, Tensor]:
        """Return the mean cosine distance to (N, TARGET_CHANNELS, rows, columns) `teacher_features`.

        Cells in which `teacher_features` is zero are padding, and are excluded.
        """
        is_valid = teacher_features.any(1)
        distances = 1 - F.cosine_similarity(self.predict_features(maps), teacher_features)
        return {"teacher_loss": self.LOSS_WEIGHT * ((distances * is_valid).sum() / is_valid.sum().clamp(min=1))}


class PcaProjection:
    """Maps (channels, rows, columns) features to (rows, columns, TARGET_CHANNELS) float16. It is fitted to `maps`."""

    MAX_SAMPLED_CELLS = 25_000

    def __init__(self, maps: Sequence[Tensor]) -> None:
        # The mean at each image position is subtracted, since a student cannot infer that position from a crop.
        self.positional_mean = torch.as_tensor(sum(resize_features(x, (16, 16)) for x in maps)) / len(maps)
        step = 1 + sum(x[0].numel() for x in maps) // self.MAX_SAMPLED_CELLS
        sample = torch.cat([self._centre_features(x).flatten(0, 1)[::step].clone() for x in maps])
        variances, axes = torch.linalg.eigh(sample.T @ sample / len(sample))
        # Partial whitening keeps the strongest components from dominating the loss.
        axes = (axes * variances.clamp(min=1e-6) ** -0.25)[:, -TARGET_CHANNELS:]
        self.axes = F.pad(axes, (0, TARGET_CHANNELS - axes.shape[1]))

    def __call__(self, features: Tensor) -> Tensor:
        return (self._centre_features(features) @ self.axes).half()

    def _centre_features(self, features: Tensor) -> Tensor:
        return (features - resize_features(self.positional_mean, features.shape[1:])).permute(1, 2, 0)


def resize_features(features: Tensor, shape: Sequence[int]) -> Tensor:
    """Resample (channels, rows, columns) `features` to `shape`, in float32 with antialiasing."""
    return F.interpolate(features[None].float(), tuple(shape), mode="bilinear", antialias=True)[0]
