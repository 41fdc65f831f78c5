"""Distinguish cxcywh from xywh boxes by image contrast, when their geometry is valid in both formats."""

from collections.abc import Iterable
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageStat

from anchordet.data.images.decoding import load_upright_image

MAX_IMAGES = 32
MAX_BOXES_PER_IMAGE = 8
MIN_CONTRAST_RATIO = 1.5  # a box votes for the box format whose contrast is this many times the other's
MIN_Z_SCORE = 3.4  # of a sign test on the votes; 12 unanimous votes reach it
_DECODE_SIDE = 480
_POSITION_CELLS = 32  # per axis. Boxes in one cell vote once, since a fixed camera repeats their surround.


def is_alternative_better_aligned(samples: Iterable[tuple[str, NDArray, NDArray]]) -> bool:
    """Whether the alternative boxes enclose objects and the current ones do not.

    Each sample is an image's path, and its current and its alternative (N, 4) corners, in fractions of the image.
    """
    contrasts: dict[tuple[int, ...], list[float]] = {}
    for path, *interpretations in islice(samples, MAX_IMAGES):
        image = load_upright_image(path, _DECODE_SIDE)
        for boxes in islice(zip(*interpretations, strict=True), MAX_BOXES_PER_IMAGE):
            cell = tuple((boxes[0][:2] * _POSITION_CELLS).astype(int))
            contrasts[cell] = [_measure_contrast(image, box) for box in boxes]
    current, alternative = np.array(list(contrasts.values())).reshape(-1, 2).T
    votes = int((alternative > MIN_CONTRAST_RATIO * current).sum())
    opposing_votes = int((current > MIN_CONTRAST_RATIO * alternative).sum())
    is_significant = votes - opposing_votes > MIN_Z_SCORE * (votes + opposing_votes) ** 0.5
    return is_significant and votes >= max(len(contrasts) / 2, 3 * opposing_votes)


def _measure_contrast(image: Image.Image, box: NDArray) -> float:
    """Return the distance between the mean colours of `box` and its surround, plus 1 to damp the ratios of noise."""
    corners = box * (image.size * 2)
    margin = np.maximum(corners[2:] - corners[:2], 1) / 2
    surround = np.concatenate([corners[:2] - margin, corners[2:] + margin]).clip(0, image.size * 2)
    outer, inner = (
        image.crop(tuple(region.round().tolist())) for region in (surround, corners.clip(0, image.size * 2))
    )
    outer_area, inner_area = outer.width * outer.height, inner.width * inner.height
    if not 0 < inner_area < outer_area:
        return 1.0
    outer_sum, inner_sum = (np.array(ImageStat.Stat(region).sum) for region in (outer, inner))
    return 1 + float(np.linalg.norm(inner_sum / inner_area - (outer_sum - inner_sum) / (outer_area - inner_area)))
