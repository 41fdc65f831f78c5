import numpy as np
import pytest

from anchordet.data.record import Record
from anchordet.data.transforms.crop_sampler import CropSampler
from anchordet.data.transforms.resizing import Resize


def create_sampler(**options):
    boxes = np.array([[10, 20, 50, 50], [90, 70, 120, 120]], np.float32)
    record = Record("a", "a", None, b"", 400, 300, ("red", "blue"), boxes, np.zeros(2, np.uint8))
    return CropSampler([record], Resize(256, True).get_scale, 128, **options)


@pytest.mark.parametrize(("fraction_done", "is_settled"), [(0.0, False), (0.69, False), (0.71, True)])
def test_settle_reduces_most_zooms_but_keeps_their_range(fraction_done, is_settled):
    crops = create_sampler(mosaic=0.5, settle=0.3).sample_crops([0] * 100, [0], fraction_done)
    resized_size = np.array([400, 300]) * Resize(256, True).get_scale(400, 300)
    boxes = crops.source_boxes[~crops.is_used[:, 1], 0].numpy()
    zooms = 128 / ((boxes[:, 2:] - boxes[:, :2]) * resized_size)
    assert (len(zooms) == 100) == is_settled
    assert (np.isclose(zooms, 1, atol=0.07).mean() > 0.6) == is_settled
    assert zooms.min() < 0.8 and zooms.max() > 1.25


@pytest.mark.parametrize("flip", [False, True])
def test_tiles_are_flipped_only_with_the_flip_option(flip):
    assert create_sampler(flip=flip, mosaic=1).sample_crops([0] * 9, [0]).flips.any() == flip
