"""The image pyramid of a crop model. Level 0 is the resized image; level `n` is that times `coarse_scales[n - 1]`."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from anchordet.data.transforms.resizing import MIN_SIDE

REDUCING_GAP = 3.0  # Pillow box-filters first if it shrinks by twice this factor or more, which is several times faster


def downscale_images(pixels: NDArray[np.uint8], scale: float, stride: float) -> NDArray[np.uint8]:
    """Resize (N, height, width, 3) `pixels` by `scale`, rounding each side to a multiple of `stride`."""
    height, width = (max(MIN_SIDE, round(round(side * scale / stride) * stride)) for side in pixels.shape[1:3])
    images = (Image.fromarray(x).resize((width, height), Image.Resampling.BILINEAR, None, REDUCING_GAP) for x in pixels)
    return np.stack([np.asarray(image) for image in images])
