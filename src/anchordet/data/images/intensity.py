"""Map samples of more than 8 bits (thermal, 12-bit, float) to the 0 to 255 range of the network input."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

type Range = tuple[float, float]  # the sample values that become 0 and 255
# per_image: see `choose_range`. bit_depth: always from 0 to a power of two, as in models of formats 1 and 2.
type Intensity = Sequence[float] | Literal["per_image", "bit_depth"]

MIN_CONTRAST = 1 / 8  # of the full scale; with less, an image is stretched to its own range
RANGE_MARGIN = 0.05  # of a fitted range, added at each end
OUTLIER_FRACTION = 0.05  # of the training images may exceed a fitted range at each end
MIN_FITTED_CONTRAST = 1 / 16  # of a fitted range, for the median image
NO_DATA_MAGNITUDE = 1e30  # float rasters mark missing samples with values near the type's limit


def measure_range(samples: NDArray) -> Range:
    """Return the lowest and highest values that fill 3 x 3 pixels, which excludes dead and hot pixels and lines."""
    values = _convert_to_float(samples)
    low, high = (_reduce_patches(values, *pair) for pair in ((np.maximum, np.fmin), (np.minimum, np.fmax)))
    return (0.0, 0.0) if np.isnan(low) else (min(low, high), max(low, high))


def fit_range(ranges: Sequence[Range]) -> Intensity:
    """Return one range for a training set, given the `ranges` of its images from `measure_range`.

    Returns `per_image` if `ranges` is empty, or if one range would leave the median image under `MIN_FITTED_CONTRAST`.
    """
    if not ranges:
        return "per_image"
    lows, highs = np.array(ranges).T
    low = np.quantile(lows, OUTLIER_FRACTION, method="nearest")
    high = np.quantile(highs, 1 - OUTLIER_FRACTION, method="nearest")
    if np.median(highs - lows) <= MIN_FITTED_CONTRAST * (high - low):
        return "per_image"
    return [float(low - RANGE_MARGIN * (high - low)), float(high + RANGE_MARGIN * (high - low))]


def choose_range(samples: NDArray, intensity: Intensity) -> Range:
    """Return the values of (height, width[, 3]) `samples` that `intensity` maps to 0 and 255.

    For `per_image`, that is the full scale of the bits in use, or the measured range if it is under `MIN_CONTRAST`.
    """
    if not isinstance(intensity, str):
        return intensity[0], intensity[1]
    if intensity == "bit_depth" and samples.ndim == 3 and samples.dtype == np.uint16:
        return 127.5, 127.5 + 255 * 256  # the high byte
    low, high = measure_range(samples)
    full_scale = 1 if samples.dtype.kind == "f" and high <= 1 else max(2 ** int(max(high, 0)).bit_length() - 1, 255)
    if intensity == "per_image" and high > low and (low < 0 or high - low < MIN_CONTRAST * full_scale):
        return low, high
    return 0, full_scale


def convert_to_uint8(samples: NDArray, value_range: Range) -> NDArray[np.uint8]:
    """Map `value_range` linearly to 0 to 255. Other `samples` saturate, and missing ones become 0."""
    low, high = value_range
    return (
        np.nan_to_num((_convert_to_float(samples).clip(low, high) - low) * (255 / (high - low)))
        .round()
        .astype(np.uint8)
    )


def _convert_to_float(samples: NDArray) -> NDArray[np.float32]:
    if samples.dtype.kind == "f":
        samples = np.where(np.abs(samples) < np.float32(NO_DATA_MAGNITUDE), samples, np.nan)
    return samples.astype(np.float32, copy=False)


def _reduce_patches(values: NDArray[np.float32], within_patch: np.ufunc, across_patches: np.ufunc) -> float:
    for _ in range(2):
        if len(values) >= 3:
            values = within_patch(within_patch(values[:-2], values[1:-1]), values[2:])
        values = values.swapaxes(0, 1)
    return float(across_patches.reduce(values, axis=None))
