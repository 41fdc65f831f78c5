"""Network inputs that are not square."""

import pytest
import torch

from anchordet import UserError
from anchordet.boxes.geometry import convert_to_centre_size
from tests.helpers import build_test_network


@pytest.mark.parametrize("model", ["fpn", "fpn_lite", "rpn", "faster_rcnn"])
@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit", pytest.param("vgg16", marks=pytest.mark.slow)])
def test_anchors_keep_their_pixels_and_their_cells_at_any_shape(model, backbone):
    network = build_test_network(f"model={model}", f"backbone={backbone}", "image_size=96").eval()
    square = (convert_to_centre_size(network.anchors[0])[1] * 96).round(decimals=2).unique(dim=0)
    for height, width in ((64, 200), (177, 45)):
        images = torch.zeros(1, 3, height, width)
        anchors = network.compute_outputs(network.backbone(images), (height, width))[2][0] * torch.tensor(
            [width, height] * 2
        )
        centres, sizes = convert_to_centre_size(anchors)
        assert (sizes[:, None] - square).abs().amax(2).amin(1).max() < 0.02
        stride = network.levels[0].stride
        assert centres.amin(0).tolist() == pytest.approx([stride / 2] * 2)
        assert (torch.tensor([width, height]) - centres.amax(0)).abs().max() <= network.levels[-1].stride / 2 + 1e-3
        assert network(images).boxes.isfinite().all()


@pytest.mark.slow
def test_a_fixed_size_backbone_accepts_any_shape():
    network = build_test_network("model=fpn_lite", "backbone=swin_tiny_patch4_window7_224", "image_size=224").eval()
    assert network.backbone(torch.zeros(1, 3, 96, 320))[0].shape[2:] == (6, 20)


def test_ssds_extra_levels_reject_another_shape():
    with pytest.raises(UserError, match="only the square"):
        build_test_network("model=ssd300", "backbone=test_resnet", "image_size=96")(torch.zeros(1, 3, 96, 200))
