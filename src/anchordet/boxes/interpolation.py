"""Sample points and bilinear weights for resampling a box of an image or a feature map."""

import torch
from torch import Tensor


def compute_sample_points(boxes: Tensor, count: int) -> Tensor:
    """(..., 2, count): the centres of `count` equal columns and rows of each box."""
    fractions = (torch.arange(count, device=boxes.device) + 0.5) / count
    start, end = boxes[..., :2, None], boxes[..., 2:, None]
    return start + fractions * (end - start)


def compute_bilinear_weights(points: Tensor, cells: int) -> Tensor:
    """(..., cells): each cell's weight for each point along one axis, where cell i is centred at i."""
    return (1 - (points[..., None] - torch.arange(cells, device=points.device)).abs()).relu()
