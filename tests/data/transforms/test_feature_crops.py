import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from anchordet.data.transforms.crops import create_crops
from anchordet.data.transforms.feature_crops import crop_feature_maps


@given(st.floats(-0.4, 0.6), st.floats(-0.4, 0.6), st.floats(0.45, 1.5), st.integers(20, 44), st.booleans())
def test_a_cell_gets_the_features_of_its_source_point(left, top, side, offset, flip):
    centres = (torch.arange(40) + 0.5) / 40
    features = torch.cartesian_prod(centres, centres).flip(1).view(40, 40, 2) + 1  # each cell's x and y, plus 1
    crops = create_crops(torch.tensor([[left, top, left + side, top + side]]), (64, 64), torch.tensor([[flip]]))
    crops = crops._replace(destination_boxes=torch.tensor([[[offset / 64, 0, 1, 1]]]))
    (actual,) = crop_feature_maps(lambda *_: features, crops, 8)
    for row, column in np.ndindex(8, 8):
        x = (8 * column + 4 - offset) / (64 - offset)
        point = np.array([left + side * (1 - x if flip else x), top + side * (row + 0.5) / 8])
        if x < 0 or abs(point - 0.5).max() > 0.501:
            assert not actual[:, row, column].any()
        elif abs(point - 0.5).max() < 0.48:
            assert actual[:, row, column].numpy() == pytest.approx(point + 1, abs=1e-4)


@pytest.mark.parametrize("level", [0, 1])
def test_a_tile_reads_the_features_of_its_pyramid_level(level):
    maps = [torch.zeros(8, 8, 1), torch.ones(2, 2, 1)]
    crops = create_crops(torch.tensor([[0.0, 0, 1, 1]]), (64, 64))._replace(levels=torch.tensor([[level]]))
    assert crop_feature_maps(lambda _, map_level: maps[map_level], crops, 16).numpy() == pytest.approx(level)
