"""NumPy versions of `boxes.geometry`, for code that runs without torch. Boxes are (..., 4) and broadcast."""

import numpy as np
from numpy.typing import NDArray


def compute_area(boxes: NDArray) -> NDArray:
    """Return the (...) areas of `boxes`."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_intersection(a: NDArray, b: NDArray) -> NDArray:
    """Return the (...) intersection areas of the boxes `a` and `b`."""
    return (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(-1)


def compute_iou(a: NDArray, b: NDArray, margin: float = 0.0) -> NDArray:
    """Return the (...) IoUs of the boxes `a` and `b`.

    `margin` is a tolerance for rounded coordinates. Each side is padded by `margin` for the intersection, and by
    `margin / 2` for the areas.
    """
    padding = margin * np.array([-1, -1, 1, 1])
    intersection = compute_intersection(a + padding, b + padding)
    union = compute_area(a + padding / 2) + compute_area(b + padding / 2) - intersection
    return intersection / np.maximum(union, 1e-12)
