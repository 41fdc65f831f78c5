"""Select the scale for an image whose size is unlike that of the training images.

Such an image has either the same field of view at another resolution, or the same pixel scale on another canvas
(a crop, a panorama). The *view scale* resizes it to `image_size`; the *pixel scale* resizes it by the factor that the
training images were resized by. Both are run, and the one with the more confident detections is kept.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from math import sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anchordet.data.transforms.resizing import MAX_SIDE, Resize

SIZE_TOLERANCE = 1.15  # a side within this factor of the training images' range needs only the view scale
MAX_PIXEL_SCALE_SIDE = 2 * MAX_SIDE  # bounds the memory of the resized image
WEIGHT_EXPONENT = 3
VIEW_PREFERENCE = 1.03  # the factor by which the pixel scale's confidence must exceed the view scale's
MIN_INTERVAL, MAX_INTERVAL = 8, 256  # video frames from one comparison to the next


def get_pixel_scale_resize(resize: Resize, config: Mapping[str, Any], size: tuple[int, int]) -> Resize | None:
    """Return the `Resize` for the pixel scale; None if `size` is in the training range, or that is unknown."""
    if not (sides := (config.get("windows") or {}).get("image_sides")):
        return None
    min_side, median_side, max_side = sides
    side = sqrt(size[0] * size[1])
    if min_side / SIZE_TOLERANCE <= side <= max_side * SIZE_TOLERANCE:
        return None
    return resize._replace(image_size=max(1, min(round(resize.image_size * side / median_side), MAX_PIXEL_SCALE_SIDE)))


def disable_pixel_scale(config: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `config` that uses only the view scale, for an explicit `image_size`."""
    return config | {"windows": config["windows"] | {"image_sides": None}} if config.get("windows") else config


def compare_confidence(view_scores: NDArray, pixel_scores: NDArray) -> float:
    """Return a number that is positive if the (K,) `pixel_scores` are more confident than the `view_scores`."""
    return _compute_confidence(pixel_scores) - VIEW_PREFERENCE * _compute_confidence(view_scores)


def _compute_confidence(scores: NDArray) -> float:
    """Return the mean score, weighted towards the high ones.

    A wrong scale gives many medium scores. A sum or a maximum would favour the larger input for its false positives.
    """
    return float(np.average(scores, weights=scores.astype(float) ** WEIGHT_EXPONENT)) if len(scores) else 0.0


@dataclass
class ScaleSchedule:
    """Keeps a video's scale between comparisons. Their interval doubles while they select the same scale."""

    key: Hashable = None  # identifies the video and its frame size
    advantage: float = 0.0  # the sum of `compare_confidence` over the frames that had a detection
    interval: int = MIN_INTERVAL
    countdown: int = 0  # frames before the next comparison

    def advance_frame(self) -> bool:
        """Return whether this frame is run at both scales."""
        self.countdown -= 1
        return self.countdown <= 0

    def record_comparison(self, advantage: float, has_detection: bool) -> None:
        """Record the `compare_confidence` of one frame, which counts only if `has_detection`."""
        is_confirmed = has_detection and advantage * self.advantage > 0
        self.interval = self.countdown = min(2 * self.interval, MAX_INTERVAL) if is_confirmed else MIN_INTERVAL
        self.advantage += advantage * has_detection
