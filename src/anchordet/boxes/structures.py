"""A network's padded training targets and detections."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Targets(NamedTuple):
    boxes: Tensor  # (N, G, 4)
    labels: Tensor  # (N, G), from 0
    valid: Tensor  # (N, G), true for an object
    crowd: Tensor  # (N, G), true for a crowd region; a row that is neither is padding


class Detections(NamedTuple):
    """In descending score order. Padding has a score of 0."""

    boxes: Tensor  # (N, K, 4)
    scores: Tensor  # (N, K)
    labels: Tensor  # (N, K)


def gather_rows(boxes: Tensor, index: Tensor) -> Tensor:
    """Pick (N, K) rows of (N, any, 4) boxes, or of any other (N, any, values) table."""
    row_offsets = boxes.shape[1] * torch.arange(index.shape[0], device=index.device)[:, None]
    return F.embedding(index + row_offsets, boxes.flatten(0, 1))  # copies whole rows, in half of gather's time
