"""The conversion of torchvision-style batches."""

import pytest
import torch

from anchordet import UserError
from anchordet.data.loading.detection_batch import TorchvisionAdapter
from anchordet.data.transforms.resizing import Resize

CPU = torch.device("cpu")
ADAPTER = TorchvisionAdapter(["cat", "dog"], Resize(64, keep_aspect=True, stride=4), proposals=False)


def make_sample(width=80, height=60, boxes=((10, 20, 40, 50),), labels=(1,), value=1.0):
    image = torch.zeros(3, height, width)
    image[:, 20:50, 10:40] = value
    return image, {"boxes": torch.tensor(boxes), "labels": torch.tensor(labels)}


def test_boxes_follow_their_pixels_through_resizing_and_padding():
    samples = make_sample(160, 60), make_sample(50, 120), make_sample(boxes=(), labels=())
    batch = ADAPTER.convert_training_batch(tuple(zip(*samples, strict=True)), CPU)
    assert batch.targets.valid.sum(1).tolist() == [1, 1, 0]
    assert batch.targets.labels[batch.targets.valid].tolist() == [1, 1]
    height, width = batch.images.shape[2:]
    for image, box in zip(batch.images[:2], batch.targets.boxes[:2, 0], strict=True):
        ys, xs = (image[0] > 128).nonzero().T
        expected = torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])
        assert (box * torch.tensor([width, height] * 2) - expected).abs().max() <= 1


def test_evaluation_groups_images_by_shape_and_keeps_boxes_in_pixels():
    samples = make_sample(), make_sample(), make_sample(50, 120)
    batch = ADAPTER.convert_evaluation_batch(tuple(zip(*samples, strict=True)), CPU, first_index=1, step=2)
    assert ([len(group) for group in batch.images], batch.indices) == ([2, 1], [1, 3, 5])
    assert (batch.records[2].boxes.tolist(), batch.records[2].names) == ([[10, 20, 40, 50]], ("dog",))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [2]}, r"labels \[2\] are not indices"),
        ({"labels": [0, 1]}, "2 labels and boxes of shape"),
        ({"boxes": [[30, 20, 10, 50]]}, "no area"),
        ({"boxes": [[torch.nan, 20, 40, 50]]}, "no area"),
        ({"value": 2.6}, "normalises its input"),
    ],
)
def test_an_invalid_sample_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        ADAPTER.convert_training_batch(tuple(zip(make_sample(**options))), CPU)


def test_the_default_collate_function_is_refused_with_a_remedy():
    with pytest.raises(UserError, match="collate_fn"):
        ADAPTER.convert_training_batch(torch.utils.data.default_collate([make_sample()]), CPU)
