"""Add an auxiliary backbone's features to the levels of a neck."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F


class AuxiliaryFusion(nn.Module):
    """Turns the features into terms that a three-level pyramid adds to its inputs and its outputs.

    They start at zero, so weights that were trained without an auxiliary backbone give the same output.
    """

    HIDDEN_CHANNELS = 192
    DROPOUT = 0.3  # of whole channels: cached features never vary, so they overfit easily

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.hidden = nn.Sequential(
            nn.Dropout2d(self.DROPOUT),
            nn.Conv2d(channels, self.HIDDEN_CHANNELS, 1),
            nn.BatchNorm2d(self.HIDDEN_CHANNELS),
            nn.ReLU(),
        )
        self.inputs = nn.ModuleList(self._create_zero_conv(width) for width in widths[1:])
        self.outputs = nn.ModuleList(self._create_zero_conv(width) for width in widths)

    def _create_zero_conv(self, width: int) -> nn.Conv2d:
        layer = nn.Conv2d(self.HIDDEN_CHANNELS, width, 1)
        for tensor in layer.parameters():
            nn.init.zeros_(tensor)
        return layer

    def forward(self, features: Tensor, maps: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Terms for the inputs of all levels but the finest, and for the outputs of all, in the shapes of `maps`."""
        hidden = self.hidden(_resize_like(features, maps[1]))
        inputs = [_resize_like(layer(hidden), x) for layer, x in zip(self.inputs, maps[1:], strict=True)]
        return inputs, [_resize_like(layer(hidden), x) for layer, x in zip(self.outputs, maps, strict=True)]


def _resize_like(x: Tensor, reference: Tensor) -> Tensor:
    return F.interpolate(x, reference.shape[2:], mode="bilinear")
