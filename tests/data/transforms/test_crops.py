import pytest
import torch

from anchordet.data.batches import Crops
from anchordet.data.transforms.crops import create_crops, is_centre_inside, is_visible, transform_targets
from tests.helpers import make_targets


@pytest.mark.parametrize(
    ("keep", "expected_valid", "expected_crowd"),
    [(is_centre_inside, [True, False, False], [True, True]), (is_visible, [True, True, False], [True, False])],
)
def test_the_keep_rule_selects_the_boxes(keep, expected_valid, expected_crowd):
    # The crop shows 100%, 40% and 10% of the objects, and 10% and 0% of the crowd regions.
    x_ranges = [(0.1, 0.3), (0.3, 0.8), (0.45, 0.95), (0.45, 0.95), (0.6, 0.9)]
    boxes = torch.tensor([[[x1, 0.2, x2, 0.4] for x1, x2 in x_ranges]])
    crowd = torch.tensor([[False, False, False, True, True]])
    crops = create_crops(torch.tensor([[0, 0, 0.5, 1]]), (64, 64))
    targets = transform_targets(make_targets(boxes, valid=~crowd, crowd=crowd), crops, keep)
    assert targets.valid[0].tolist() == [*expected_valid, False, False]
    assert targets.crowd[0].tolist() == [False, False, False, *expected_crowd]
    torch.testing.assert_close(targets.boxes[0, :2], torch.tensor([[0.2, 0.2, 0.6, 0.4], [0.6, 0.2, 1, 0.4]]))


def test_each_tile_maps_its_boxes_to_its_destination_and_padding_has_none():
    destinations = torch.tensor([[[0, 0, 0.5, 1], [0.5, 0, 1, 1], [1, 1, 1, 1], [1, 1, 1, 1]]])
    sources = torch.tensor([0.0, 0, 1, 1]).expand(1, 4, 4)
    indices = torch.arange(4)[None]
    crops = Crops(indices, sources, destinations, indices == 1, torch.zeros_like(indices), (64, 64))
    targets = transform_targets(make_targets(torch.tensor([0.2, 0.1, 0.4, 0.3]).expand(4, 1, 4), indices.T), crops)
    assert targets.valid.tolist() == [[True, True, False, False]]
    assert targets.labels.tolist() == [[0, 1, 2, 3]]
    torch.testing.assert_close(targets.boxes[0, :2], torch.tensor([[0.1, 0.1, 0.2, 0.3], [0.8, 0.1, 0.9, 0.3]]))
