"""Symmetries and the nearest-neighbour search over thumbnails."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from anchordet.data.splits.nearest_neighbours import (
    NEIGHBOUR_COUNT,
    compare_thumbnails,
    find_similar_pairs,
    orient_boxes,
    orient_images,
)


@given(st.integers(0, 7), st.integers(0, 20), st.integers(0, 20))
def test_orient_boxes_matches_orient_images(symmetry, x, y):
    image = np.zeros((32, 32))
    image[y : y + 4, x : x + 9] = 1
    ys, xs = np.nonzero(orient_images(image, symmetry))
    oriented = orient_boxes(np.array([x, y, x + 9, y + 4]) / 32, symmetry) * 32
    assert oriented.tolist() == [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]


def test_search_returns_all_duplicates_with_few_candidate_pairs():
    rng = np.random.default_rng(0)
    originals = rng.integers(9, 240, (3000, 4, 4)).repeat(8, 1).repeat(8, 2)
    duplicates = np.array([orient_images(originals[index], index % 8) for index in range(400)]) + rng.integers(
        -2, 3, (400, 32, 32)
    )
    thumbnails = np.concatenate([originals, duplicates]).astype(np.uint8)
    pairs = find_similar_pairs(thumbnails, np.full((3400, 4), 0.5), 0.3)
    assert len(pairs) <= 2 * NEIGHBOUR_COUNT * 3400
    assert pairs[compare_thumbnails(thumbnails, pairs)[2] < 5].tolist() == [
        [3000 + index, index] for index in range(400)
    ]
