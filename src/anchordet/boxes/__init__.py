"""Tensor maths on boxes. Imports nothing else of anchordet's.

A box is float32 (x1, y1, x2, y2), zero-based, right edge exclusive. Inside a network, boxes are
fractions of the input's width and height, so (0, 0, 1, 1) is the whole input, whatever its shape.

Shapes, here and in `models`:
    N images    G boxes in an image (padded)    A anchors    C classes    K detections kept
"""

from anchordet.boxes.anchors import AnchorGenerator, Level
from anchordet.boxes.coding import BoxCoder
from anchordet.boxes.matching import Match, Matcher
from anchordet.boxes.nms import PostProcessor
from anchordet.boxes.structures import Detections, Targets

__all__ = [
    "AnchorGenerator",
    "BoxCoder",
    "Detections",
    "Level",
    "Match",
    "Matcher",
    "PostProcessor",
    "Targets",
]
