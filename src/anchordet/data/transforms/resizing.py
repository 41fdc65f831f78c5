"""The input shape of a network for an image, and decoding at that shape."""

from collections.abc import Sequence
from math import ceil, sqrt
from statistics import median_low
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from anchordet.data.images.decoding import ImageSource, decode_image, load_upright_image
from anchordet.data.images.intensity import Intensity

MIN_SIDE, MAX_SIDE = 32, 4096  # pixels; the minimum is the backbones' coarsest stride
MAX_DOWNSCALE = 2.5  # in the device renderer's bilinear resampling, which does not antialias
MAX_UPSCALE = 1.1  # of a JPEG that was decoded at a smaller size, which is much faster
MAX_BATCH_PIXELS = 1 << 21  # in a batch of resized images; a larger image is split into tiles
Shape = tuple[int, int]  # height, width


class Resize(NamedTuple):
    image_size: int
    keep_aspect: bool = False
    stride: float = 1.0  # with `keep_aspect`, both sides are multiples of this
    fast_decode: bool = False  # decode a JPEG at the minimum sufficient size, which moves the boxes slightly
    intensity: Intensity = "per_image"  # for samples of more than 8 bits

    def get_shape(self, width: float, height: float) -> Shape:
        """Return a square of `image_size`, or with `keep_aspect` the image's aspect ratio at about that area."""
        if not self.keep_aspect:
            return self.image_size, self.image_size
        cells_per_pixel = self.get_scale(width, height) / self.stride
        rows, columns = (max(MIN_SIDE, round(round(side * cells_per_pixel) * self.stride)) for side in (height, width))
        return rows, columns

    def get_scale(self, width: float, height: float) -> float:
        """Return the factor by which `keep_aspect` resizes an image of `width` and `height`."""
        return self.image_size / sqrt(width * height)

    def get_median_shape(self, sizes: Sequence[tuple[int, int]]) -> Shape:
        """Return the shape for the median aspect ratio of (width, height) `sizes`, which training batches use."""
        return self.get_shape(median_low(width / height for width, height in sizes), 1)

    def load_image(self, source: ImageSource, shape: Shape | None = None) -> tuple[NDArray[np.uint8], tuple[int, int]]:
        """Return the (height, width, 3) input, by default at `get_shape`, and the upright original's width and height.

        This is the only pre-processing in validation, prediction and export.
        """
        image, extent, size = decode_image(
            source, self._get_min_decode_size if self.fast_decode else 2 * self.image_size, self.intensity
        )
        height, width = shape or self.get_shape(*size)
        return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR, (0, 0, *extent))), size

    def load_training_image(self, path: str, shape: Shape) -> NDArray[np.uint8]:
        """Return (height, width, 3) pixels, reduced by integer factors to at most `MAX_DOWNSCALE` times `shape`."""
        image = load_upright_image(path, min(shape), self.intensity)
        factors = ceil(image.width / (MAX_DOWNSCALE * shape[1])), ceil(image.height / (MAX_DOWNSCALE * shape[0]))
        return np.asarray(image.reduce(factors) if max(factors) > 1 else image)

    def _get_min_decode_size(self, width: int, height: int) -> tuple[int, int]:
        rows, columns = self.get_shape(width, height)
        return ceil(columns / MAX_UPSCALE), ceil(rows / MAX_UPSCALE)
