"""Box losses. Each gives one loss for each anchor."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor
from torch.nn import functional as F

from anchordet.boxes import BoxCoder
from anchordet.boxes.geometry import compute_giou
from anchordet.system.errors import make_choice_error


class BoxLoss(Protocol):
    def __call__(self, offsets: Tensor, boxes: Tensor, anchors: Tensor, coder: BoxCoder) -> Tensor: ...


@dataclass
class OffsetLoss:
    """`squared`, with SGD's weight decay, is R-CNN's ridge regression."""

    kind: str = "smooth_l1"
    beta: float = 1.0  # where smooth L1 turns from a parabola into a line

    def __post_init__(self) -> None:
        if self.kind not in (kinds := ("smooth_l1", "l1", "squared")):
            raise make_choice_error("box loss", self.kind, kinds)

    def __call__(self, offsets: Tensor, boxes: Tensor, anchors: Tensor, coder: BoxCoder) -> Tensor:
        target_offsets = coder.encode(boxes, anchors)
        if self.kind == "squared":
            losses = (offsets - target_offsets).square()
        else:
            losses = F.smooth_l1_loss(
                offsets, target_offsets, reduction="none", beta=0 if self.kind == "l1" else self.beta
            )
        return losses.sum(-1)


@dataclass
class GIoULoss:
    weight: float = 2.0

    def __call__(self, offsets: Tensor, boxes: Tensor, anchors: Tensor, coder: BoxCoder) -> Tensor:
        return self.weight * (1 - compute_giou(coder.decode(offsets, anchors), boxes))
