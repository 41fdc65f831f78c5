import numpy as np
import pytest

from anchordet.data.transforms.resizing import MAX_BATCH_PIXELS
from anchordet.inference.tiling import detect_in_tiles


def detect_marked_squares(pixels):
    """A mock network. Each value above 0 is an object, whose box has an error that differs between tiles."""
    image_count, height, width, _ = pixels.shape
    assert image_count * height * width <= 1.3 * MAX_BATCH_PIXELS
    boxes, scores = np.zeros((1, 255, 4), np.float32), np.zeros((1, 255), np.float32)
    ys, xs = pixels[0, :, :, 0].nonzero()
    values, error = pixels[0, ys, xs, 0], np.random.default_rng([height, width, len(xs)]).uniform(-1, 1)
    for index, value in enumerate(np.unique(values)):
        x, y = xs[values == value], ys[values == value]
        boxes[0, index] = (np.array([x.min(), y.min(), x.max() + 1, y.max() + 1]) + error) / ([width, height] * 2)
        scores[0, index] = value / 255
    return boxes, scores, np.zeros((1, 255), np.int64)


@pytest.mark.parametrize("side", [15, 100])
def test_tiles_neither_duplicate_nor_truncate_a_box(side):
    images, expected = np.zeros((2, 2048, 2048, 1), np.uint8), {}
    # Their centres step across the seams at 1024, and one sits on the corner of four tiles.
    centres = [(1024, 1024)]
    for position, offset in zip((100, 250, 400, 550, 700, 1300, 1450), (-40, -9, -1, 0, 1, 9, 40), strict=True):
        centres += [(1024 + offset, position), (position, 1024 + offset)]
    for value, (x, y) in enumerate(centres, 1):
        x, y = x - side // 2, y - side // 2
        images[0, y : y + side, x : x + side], expected[value] = value, [x, y, x + side, y + side]

    boxes, scores, _ = detect_in_tiles(detect_marked_squares, images, 128)
    assert (scores > 0).sum(1).tolist() == [len(centres), 0]
    for box, score in zip(boxes[0, : len(centres)], scores[0], strict=False):
        assert box * 2048 == pytest.approx(expected.pop(round(score * 255)), abs=1.01)
