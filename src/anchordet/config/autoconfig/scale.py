"""Choose `image_size` and the crop settings (`windows`) from the sizes of the training boxes."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from anchordet.data.record import Record
from anchordet.data.transforms.resizing import MAX_BATCH_PIXELS, MAX_SIDE

SIZE_MULTIPLE = 32  # sizes are multiples of the coarsest stride
MIN_MEDIAN_BOX_PIXELS = 40  # the target minimum of `BoxSizes.median` in the resized image
MIN_SMALL_BOX_PIXELS = 14  # likewise for `BoxSizes.small`
MAX_ENLARGEMENT = 1.5  # of an image: finer cells find small boxes better, though no detail is added
MIN_IMAGE_SIZE = 224
PRETRAINED_IMAGE_SIZE = 288  # approximately the training size of the pretrained checkpoint
MAX_FAST_IMAGE_SIZE = 1024  # beyond this, only small boxes are worth the slower prediction of an small_box_size image
MIN_CROP_SIZE, MAX_CROP_SIZE = 160, 384
MAX_UNIFORM_LOG_STD = 0.33  # about what a fixed camera gives, at most
CROP_TO_BOX_RATIO = 1.6  # the crop size over `BoxSizes.large`
# A class needs a coarse scale if more than `fraction` of its boxes are longer than `crop_count` crops.
OVERSIZE_LIMITS = ((1.05, 0.5), (1.25, 0.25), (2.0, 0.05), (3.0, 0.0))  # (crop_count, fraction)
TILE_MARGIN = 64  # pixels; a box up to this much longer than a crop lies whole in one tile
COARSE_FILL_FRACTION = 0.7  # at a coarse scale, the longest box over the crop size
MIN_COARSE_PIXELS = 24  # a box that is shorter than this at one coarse scale gets a finer one


class BoxSizes(NamedTuple):
    """Statistics of sqrt(box area / image area). Multiplied by `image_size`, they are in pixels."""

    small: float  # the tenth percentile, or the median of the smallest class
    median: float
    large: float  # the ninetieth percentile of the longer sides
    native_image_size: float  # the median image's side, in pixels
    log_std: float = 0.0  # the standard deviation of the log of a side, within a class


def collect_object_boxes(records: Sequence[Record]) -> torch.Tensor:
    """Return the (box count, 4) boxes of `records` without crowd regions, in fractions of their images."""
    boxes = [record.normalised_boxes[~record.crowd] for record in records]
    return torch.from_numpy(np.concatenate([np.zeros((0, 4), np.float32), *boxes]))


def compute_box_shapes(records: Sequence[Record]) -> NDArray[np.float64]:
    """Return the (box count, 2) widths and heights, divided by sqrt(image area). Crowd regions are excluded."""
    return np.concatenate([(r.boxes[:, 2:] - r.boxes[:, :2])[~r.crowd] / np.sqrt(r.width * r.height) for r in records])


def _get_class_names(records: Sequence[Record]) -> NDArray[np.str_]:
    """Return the class name for each row of `compute_box_shapes`."""
    return np.array([name for r in records for name, crowd in zip(r.names, r.crowd, strict=True) if not crowd])


def measure_box_sizes(records: Sequence[Record]) -> BoxSizes:
    """Return the size statistics of the boxes of `records`."""
    native = np.sqrt([record.width * record.height for record in records])
    if not len(shapes := compute_box_shapes(records)):
        return BoxSizes(1, 1, 1, float(np.median(native)))
    names = _get_class_names(records)
    sides = np.sqrt(shapes.prod(1))
    small = min(np.percentile(sides, 10), *(np.median(sides[names == name]) for name in set(names)))
    logs = np.log(sides.clip(1e-6))
    spread = np.sqrt(sum(logs[names == name].var() * np.mean(names == name) for name in sorted(set(names))))
    large = np.percentile(shapes.max(1), 90)
    return BoxSizes(*map(float, (small, np.median(sides), large, np.median(native), spread)))


def choose_image_size(sizes: BoxSizes) -> int:
    """Return an `image_size` that resolves the boxes. It does not affect the step time until the crops grow."""
    median_box_size = min(max(MIN_MEDIAN_BOX_PIXELS / sizes.median, PRETRAINED_IMAGE_SIZE), sizes.native_image_size)
    max_free_size = min(
        MIN_CROP_SIZE / (CROP_TO_BOX_RATIO * sizes.large), max(sizes.native_image_size, MAX_FAST_IMAGE_SIZE)
    )
    small_box_size = min(
        max(MIN_SMALL_BOX_PIXELS / sizes.small, max_free_size), sizes.native_image_size * MAX_ENLARGEMENT
    )
    return round_size(max(median_box_size, small_box_size), MIN_IMAGE_SIZE, MAX_SIDE)


def choose_crop_size(sizes: BoxSizes, image_size: int) -> int:
    """Return a crop size that holds a large box with a margin."""
    return min(
        round_size(CROP_TO_BOX_RATIO * sizes.large * image_size, MIN_CROP_SIZE, MAX_CROP_SIZE),
        SIZE_MULTIPLE * ceil(image_size / SIZE_MULTIPLE),
    )


def choose_coarse_scales(records: Sequence[Record], image_size: int, crop_size: int) -> list[float]:
    """Return the factors of `image_size`, descending, at which boxes longer than `crop_size` fit a crop.

    Each costs a forward pass for each image, so the list is empty unless a class exceeds `OVERSIZE_LIMITS`.
    """
    sides = compute_box_shapes(records).max(1) * image_size
    names = _get_class_names(records)
    is_oversized = any(
        np.mean(sides[names == name] > crop_count * crop_size) > fraction
        for name in set(names[sides > crop_size])
        for crop_count, fraction in OVERSIZE_LIMITS
    )
    is_cut_by_tiles = image_size**2 > MAX_BATCH_PIXELS and (sides > crop_size + TILE_MARGIN).any()
    scales = []
    remaining = sides[(sides > crop_size) & (is_oversized or is_cut_by_tiles)]
    while len(remaining):
        longest = remaining.max()
        scales.append(float(f"{COARSE_FILL_FRACTION * crop_size / longest:.3g}"))
        remaining = remaining[remaining < min(MIN_COARSE_PIXELS / scales[-1], longest / 2)]
    return scales[::-1]


def measure_image_sides(records: Sequence[Record]) -> list[float]:
    """Return the minimum, median and maximum of sqrt(width * height)."""
    return np.percentile(np.sqrt([record.width * record.height for record in records]), (0, 50, 100)).tolist()


def choose_mosaic_probability(sizes: BoxSizes, image_size: int, crop_size: int) -> float:
    """A mosaic holds more objects than a single crop, unless its tiles are too small for the median box."""
    return 0.5 if sizes.median * image_size <= crop_size / 3 else 0.0


def choose_wide_probability(image_size: int, crop_size: int) -> float:
    """Double-size crops are needed only if most of an image, unlike a crop, is far from its border."""
    return 0.25 if image_size >= 3 * crop_size else 0.0


def choose_settle_fraction(sizes: BoxSizes) -> float:
    """Less zoom at the end improves localisation, but only if the box sizes within each class are uniform."""
    return 0.4 if sizes.log_std <= MAX_UNIFORM_LOG_STD else 0.0


def round_size(pixels: float, minimum: int, maximum: int) -> int:
    """Round `pixels` to a multiple of `SIZE_MULTIPLE`, and clamp it."""
    return min(max(SIZE_MULTIPLE * round(pixels / SIZE_MULTIPLE), minimum), maximum)
