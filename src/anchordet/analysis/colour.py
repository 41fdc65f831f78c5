"""Whether a dataset's images are in colour."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from anchordet.data.images.decoding import load_upright_image
from anchordet.data.record import FileReadError, Record

SAMPLE_IMAGE_COUNT = 12
MAX_GREY_SPREAD = 2  # the mean difference between the channels of a greyscale image is below this


def has_colour_images(records: Sequence[Record]) -> bool:
    """Return whether most of `SAMPLE_IMAGE_COUNT` evenly spaced images are in colour."""
    spreads = []
    for record in records[:: -(-len(records) // SAMPLE_IMAGE_COUNT)]:
        with suppress(FileReadError):  # the dataset index reports unreadable images
            pixels = np.asarray(load_upright_image(str(record.image), 32).resize((32, 32)))
            spreads.append(float(np.ptp(pixels, axis=2).mean()))
    return sum(spread >= MAX_GREY_SPREAD for spread in spreads) > len(spreads) / 2
