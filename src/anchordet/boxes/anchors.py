"""The anchor generator that every model shares."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from typing import NamedTuple

import torch
from torch import Tensor

from anchordet.boxes.geometry import compute_iou, convert_to_corners

Shape = tuple[int, int]  # height, width


class Level(NamedTuple):
    """A feature map. Its height and width are those that a square of the model's `image_size` gives."""

    channels: int
    stride: float  # input pixels from one cell's centre to the next
    height: int
    width: int


@dataclass
class AnchorGenerator:
    """For each level, for each cell row by row, for each scale, for each ratio: one anchor."""

    scales: Sequence[Sequence[float]]  # by level; an anchor's side is its scale times `image_size` pixels
    ratios: Sequence[Sequence[float]]  # by level; width over height
    clamp: bool = False  # no side is longer than `image_size`
    top_scale: float | None = None  # gives each level SSD's extra square, between its scale and the next

    def compute_sizes(self) -> list[Tensor]:
        """Each level's (anchors in a cell, 2) widths and heights, in units of `image_size`."""
        by_level = [
            [(s * sqrt(r), s / sqrt(r)) for s in scales for r in ratios]
            for scales, ratios in zip(self.scales, self.ratios, strict=True)
        ]
        if self.top_scale is not None:
            sides = [*(scales[0] for scales in self.scales), self.top_scale]
            for sizes, side, next_side in zip(by_level, sides, sides[1:], strict=False):
                sizes.insert(1, (sqrt(side * next_side),) * 2)
        return [torch.tensor(sizes).clamp(max=1 if self.clamp else torch.inf) for sizes in by_level]

    def compute_best_iou(self, levels: Sequence[Level], image_size: int, boxes: Tensor) -> Tensor:
        """Each of (G, 4) boxes' IoU with its best anchor in a square input. That anchor sits in the nearest cell."""
        box_centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        best = boxes.new_zeros(len(boxes))
        for level, sizes in zip(levels, self.compute_sizes(), strict=True):
            step = level.stride / image_size
            centres = ((box_centres / step).floor().clamp(0, level.width - 1) + 0.5) * step
            best = best.maximum(compute_iou(boxes[:, None], convert_to_corners(centres[:, None], sizes)).amax(1))
        return best


def generate_anchor_grid(sizes: Tensor, stride: float, cells: Sequence[int], image_size: int, shape: Shape) -> Tensor:
    """The (A, 4) anchors of a map of `cells` rows and columns, in fractions of an input of `shape`."""
    (rows, columns), (height, width) = cells, shape
    xs = (torch.arange(columns, device=sizes.device) + 0.5) * (stride / width)
    ys = (torch.arange(rows, device=sizes.device) + 0.5) * (stride / height)
    centres = torch.stack([xs.expand(rows, columns), ys[:, None].expand(rows, columns)], 2)
    sizes = torch.stack([sizes[:, 0] * (image_size / width), sizes[:, 1] * (image_size / height)], 1)
    return convert_to_corners(centres[:, :, None], sizes).flatten(0, 2)
