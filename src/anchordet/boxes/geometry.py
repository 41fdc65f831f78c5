"""Areas and overlaps. Arguments broadcast, so one function serves pairs and whole matrices."""

import torch
from torch import Tensor

EPSILON = 1e-12


def convert_to_centre_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]


def convert_to_corners(centre: Tensor, size: Tensor) -> Tensor:
    return torch.cat([centre - size / 2, centre + size / 2], -1)


def compute_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_intersection(a: Tensor, b: Tensor) -> Tensor:
    # Contiguous coordinates let the broadcast run on vector instructions.
    ax1, ay1, ax2, ay2 = a.movedim(-1, 0).contiguous()
    bx1, by1, bx2, by2 = b.movedim(-1, 0).contiguous()
    width = torch.minimum(ax2, bx2).sub_(torch.maximum(ax1, bx1)).relu_()
    height = torch.minimum(ay2, by2).sub_(torch.maximum(ay1, by1)).relu_()
    return width * height


def compute_iou(a: Tensor, b: Tensor) -> Tensor:
    intersection = compute_intersection(a, b)
    return intersection / (compute_area(a) + EPSILON + compute_area(b)).sub_(intersection)


def compute_giou(a: Tensor, b: Tensor) -> Tensor:
    intersection = compute_intersection(a, b)
    union = compute_area(a) + compute_area(b) - intersection + EPSILON
    hull = compute_area(torch.cat([a[..., :2].minimum(b[..., :2]), a[..., 2:].maximum(b[..., 2:])], -1)) + EPSILON
    return intersection / union - (hull - union) / hull
