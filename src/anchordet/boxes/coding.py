"""Boxes as offsets from anchors, and back."""

from dataclasses import dataclass
from math import log

import torch
from torch import Tensor

from anchordet.boxes.geometry import convert_to_centre_size, convert_to_corners

MAX_LOG_SCALE = log(1000 / 16)  # keeps the exponential finite
MIN_SIZE = 1e-6  # keeps the logarithm finite on padding


@dataclass
class BoxCoder:
    centre_weight: float = 1.0
    size_weight: float = 1.0

    def encode(self, boxes: Tensor, anchors: Tensor) -> Tensor:
        """Return weighted (dx, dy, dw, dh) offsets. `boxes` and `anchors` are (..., 4), and broadcast."""
        centre, size = convert_to_centre_size(boxes)
        anchor_centre, anchor_size = convert_to_centre_size(anchors)
        anchor_size = anchor_size.clamp(min=MIN_SIZE)
        shift = (centre - anchor_centre) / anchor_size
        log_scale = (size.clamp(min=MIN_SIZE) / anchor_size).log()
        return torch.cat([shift * self.centre_weight, log_scale * self.size_weight], -1)

    def decode(self, offsets: Tensor, anchors: Tensor) -> Tensor:
        """Invert `encode`, with dw and dh capped at `MAX_LOG_SCALE`."""
        anchor_centre, anchor_size = convert_to_centre_size(anchors)
        shift = offsets[..., :2] / self.centre_weight
        log_scale = (offsets[..., 2:] / self.size_weight).clamp(max=MAX_LOG_SCALE)
        return convert_to_corners(anchor_centre + shift * anchor_size, log_scale.exp() * anchor_size)
