"""The projection head that both kinds of distillation train. It is not part of the network, nor of an export."""

from collections.abc import Sequence

from torch import Tensor, nn

from anchordet.boxes import Level
from anchordet.models.backbones.auxiliary import FEATURE_STRIDE
from anchordet.models.backbones.base import find_nearest_level


class DistillationHead(nn.Module):
    """Predicts a teacher's features from the neck's level nearest to `FEATURE_STRIDE`.

    A subclass's `forward(images, maps, teacher_features)` returns the loss terms for `DetectionNetwork.compute_loss`.
    """

    def __init__(self, levels: Sequence[Level], hidden_channels: int, target_channels: int) -> None:
        super().__init__()
        self.level_index = find_nearest_level(levels, FEATURE_STRIDE)
        self.layers = nn.Sequential(
            nn.Conv2d(levels[self.level_index].channels, hidden_channels, 1),
            nn.ReLU(inplace=True),
            nn.Conv2d(hidden_channels, target_channels, 1),
        )

    def predict_features(self, maps: list[Tensor], image_count: int | None = None) -> Tensor:
        """Return (image_count, target_channels, rows, columns) float32 for the first images of the neck's `maps`."""
        return self.layers(maps[self.level_index][:image_count]).float()
