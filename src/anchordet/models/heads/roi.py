"""RoIAlign, and the box head of Faster R-CNN's second stage."""

import torch
from torch import Tensor, nn

from anchordet.boxes import Level
from anchordet.boxes.anchors import Shape
from anchordet.boxes.interpolation import compute_bilinear_weights, compute_sample_points

REGION_CHUNK_SIZE = 300  # for each image; crowded data keeps more proposals, but only when predicting


def apply_roi_align(x: Tensor, boxes: Tensor, stride: float, shape: Shape, bins: int) -> Tensor:
    """RoIAlign (aligned, 2 x 2 samples a bin) of (N, R, 4) boxes, as (N, R, bins, bins, channels).

    Bilinear sampling separates into a matrix product along each axis. That runs on all cores, has a
    deterministic gradient and needs no special operator in ONNX.
    """

    def compute_weights(points: Tensor, pixels: int, cells: int) -> Tensor:  # (N, R, bins, cells)
        coordinates = (points / (stride / pixels) - 0.5).clamp(0, cells - 1)
        return compute_bilinear_weights(coordinates, cells).unflatten(2, (bins, 2)).mean(3)

    _, channels, height, width = x.shape
    xs, ys = compute_sample_points(boxes, 2 * bins).unbind(2)
    x_weights, y_weights = compute_weights(xs, shape[1], width), compute_weights(ys, shape[0], height)
    rows = y_weights.flatten(1, 2) @ x.permute(0, 2, 3, 1).flatten(2)
    return x_weights[:, :, None] @ rows.unflatten(1, (-1, bins)).unflatten(3, (width, channels))


class RoiHead(nn.Module):
    """Two hidden layers on each pooled region. One set of offsets serves all classes."""

    def __init__(self, level: Level, prior: Tensor, bins: int, channels: int, hidden: int) -> None:
        super().__init__()
        self.stride = level.stride
        self.bins = bins
        # Narrowing the map once costs far less than carrying its full width through every region.
        self.narrow = nn.Sequential(nn.Conv2d(level.channels, channels, 1), nn.GroupNorm(8, channels), nn.ReLU())
        self.hidden = nn.Sequential(
            nn.Linear(bins * bins * channels, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
        )
        self.scores, self.offsets = nn.Linear(hidden, len(prior)), nn.Linear(hidden, 4)
        nn.init.normal_(self.scores.weight, std=0.01)
        nn.init.normal_(self.offsets.weight, std=0.001)
        self.scores.bias, self.offsets.bias = nn.Parameter(prior), nn.Parameter(torch.zeros(4))

    def forward(self, x: Tensor, regions: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
        """Return (N, R, outputs) logits and (N, R, 4) offsets for (N, R, 4) `regions` of the map `x`."""
        x = self.narrow(x.float())
        chunks = regions.split(REGION_CHUNK_SIZE, 1)
        pooled = (apply_roi_align(x, chunk, self.stride, shape, self.bins).flatten(2) for chunk in chunks)
        hidden = torch.cat([self.hidden(chunk) for chunk in pooled], 1)
        return self.scores(hidden).float(), self.offsets(hidden).float()
