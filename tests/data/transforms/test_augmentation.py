import itertools

import pytest
import torch
from PIL import Image

from anchordet.data.batches import FeatureMaps, SourceBatch
from anchordet.data.images.decoding import FILL_COLOUR
from anchordet.data.loading.batch_builder import BatchBuilder
from anchordet.data.transforms.augmentation import Augmentation
from anchordet.data.transforms.crops import create_crops, transform_targets
from anchordet.data.transforms.resizing import Resize
from tests.helpers import (
    make_targets,
    make_voc_xml,
    read_records,
    write_file,
)


@pytest.fixture
def batch():
    """White boxes on black images of several sizes."""
    for name, size, (x1, y1, x2, y2) in [("a", (120, 80), (10, 20, 60, 60)), ("b", (70, 150), (30, 80, 65, 140))]:
        image = Image.new("RGB", size)
        image.paste("white", (x1, y1, x2, y2))
        image.save(f"{name}.png")
        write_file(f"{name}.xml", make_voc_xml(("box", x1 + 1, y1 + 1, x2, y2), size=size))
    return BatchBuilder(read_records(), {"box": 0}, Resize(96)).build_training_batch([0, 1] * 20)


@pytest.mark.parametrize("options", list(itertools.product([False, True], repeat=4)))
def test_boxes_stay_on_their_objects(batch, options):
    images, targets = Augmentation(*options)(batch, (96, 96))
    assert targets.valid[:, 0].all()  # a crop must contain a box's centre
    for image, box in zip(images.mean(1), targets.boxes[:, 0] * 96, strict=True):
        ys, xs = (image > 0.85 * image.max()).nonzero().T
        assert (torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]) - box).abs().max() <= 3


def test_each_option_applies_only_its_own_augmentation(batch):
    def augment_with(options):
        return Augmentation(**dict.fromkeys(("flip", "colour", "zoom_out", "crop"), False) | options)(batch, (96, 96))

    def get_widths(targets):
        return targets.boxes[:, 0, 2] - targets.boxes[:, 0, 0]

    plain, plain_targets = augment_with({})
    torch.testing.assert_close(plain_targets.boxes, batch.targets.boxes)
    for image, original in zip(augment_with({"flip": True})[0], plain, strict=True):
        assert min((image - original).abs().max(), (image - original.flip(2)).abs().max()) < 0.1
    assert not torch.allclose(augment_with({"flip": True})[0], plain, atol=1)
    assert not torch.allclose(augment_with({"colour": True})[0], plain, atol=1)
    zoomed, zoomed_targets = augment_with({"zoom_out": True})
    assert (get_widths(zoomed_targets) < 0.5 * get_widths(plain_targets)).any()
    assert (zoomed[:, :, 0, 0] == torch.tensor(FILL_COLOUR)).all(1).any()
    assert (get_widths(augment_with({"crop": True})[1]) > 1.2 * get_widths(plain_targets)).any()


def test_a_short_run_distorts_fewer_images(batch):
    augmentation = Augmentation(flip=False, full_at_epochs=50)
    assert (
        augmentation.get_distortion_probability(5),
        augmentation.get_distortion_probability(80),
        Augmentation().get_distortion_probability(1),
    ) == (0.1, 1, 1)
    torch.testing.assert_close(augmentation(batch, (96, 96), probability=0)[1].boxes, batch.targets.boxes)


def test_flipped_features_keep_their_boxes():
    maps = torch.zeros(16, 8, 8, 1)
    maps[:, 2:4, 1:3] = 1
    targets = make_targets(torch.tensor([1, 2, 3, 4]).repeat(16, 1, 1) / 8)
    (outputs,), targets = Augmentation()(
        SourceBatch(FeatureMaps([maps], [(1.0, 1.0)]), targets, list(range(16))), (64, 64)
    )
    assert len(targets.boxes.unique(dim=0)) == 2
    for x, (x1, y1, x2, y2) in zip(outputs, (targets.boxes[:, 0] * 8).round().int(), strict=True):
        assert x[0, y1:y2, x1:x2].sum() == 4


@pytest.mark.parametrize(("zoom", "image_cell_count"), [(0.3, 40), (0.3, 36), (0, 36)])
def test_zoomed_or_padded_features_keep_their_boxes(zoom, image_cell_count):
    maps = torch.zeros(16, 40, 40, 1)
    maps[:, 14:20, 16:26] = 1
    targets = make_targets(torch.tensor([16, 14, 26, 20]).repeat(16, 1, 1) / image_cell_count)
    batch = SourceBatch(FeatureMaps([maps], [(40 / image_cell_count,) * 2]), targets, list(range(16)))
    (outputs,), targets = Augmentation(feature_zoom=zoom)(batch, (64, 64))
    assert len(targets.boxes.unique(dim=0)) == (16 if zoom else 2)
    for x, box in zip(outputs, targets.boxes[:, 0] * image_cell_count, strict=True):
        rows, columns = (x[0] > 0.5).nonzero().T
        assert (torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) - box).abs().max() < 0.6


def test_rendered_crops_change_colour_only_with_the_colour_option():
    pixels = torch.randint(256, (16, 8, 8, 3), dtype=torch.uint8)
    batch = SourceBatch(pixels, make_targets(torch.zeros(16, 2, 4)), list(range(16)))
    assert torch.equal(Augmentation(colour=False)(batch, (8, 8))[0], pixels.permute(0, 3, 1, 2).float())
    jittered, targets = Augmentation()(batch, (8, 8))
    assert targets is batch.targets
    assert jittered.is_contiguous(memory_format=torch.channels_last)
    assert 1 < (jittered - pixels.permute(0, 3, 1, 2)).abs().mean() < 40
    assert 0 <= jittered.min() <= jittered.max() <= 255


@pytest.mark.parametrize("flip", [False, True])
def test_a_view_returns_the_crops_that_it_shows(batch, flip):
    images, crops = Augmentation(colour=False).render_view(batch, (96, 96), flip)
    assert (crops.flips == flip).all()
    for image, box in zip(images.mean(1), transform_targets(batch.targets, crops).boxes[:, 0] * 96, strict=True):
        ys, xs = (image > 190).nonzero().T
        assert (torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]) - box).abs().max() <= 2


def test_squares_stay_square_in_training_for_any_aspect_ratio():
    for name, size in (("a", (400, 100)), ("b", (400, 100)), ("c", (100, 200))):
        image = Image.new("RGB", size)
        image.paste("white", (30, 30, 70, 70))
        image.save(f"{name}.png")
        write_file(f"{name}.xml", make_voc_xml(("box", 31, 31, 70, 70), size=size))
    builder = BatchBuilder(read_records(), {"box": 0}, Resize(128, True, 2))
    assert builder.training_shape == (64, 256)
    augmentation = Augmentation(colour=False, crop=False, keep_aspect=True)
    plain = builder.build_resized_batch([0, 2], (64, 256))
    for images, targets in (
        augmentation(builder.build_training_batch([0, 2] * 8), (64, 256)),
        (
            plain.pixels.permute(0, 3, 1, 2).float(),
            transform_targets(builder.build_targets([0, 2]), create_crops(plain.source_boxes, (64, 256))),
        ),
    ):
        for image, box in zip(images.mean(1), targets.boxes[:, 0] * torch.tensor([256, 64] * 2), strict=True):
            ys, xs = (image > 190).nonzero().T
            assert (torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]) - box).abs().max() <= 1.5
            assert float((box[2] - box[0]) / (box[3] - box[1])) == pytest.approx(1, rel=0.03)
