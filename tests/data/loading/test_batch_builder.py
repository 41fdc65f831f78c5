import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from anchordet.data.loading.batch_builder import BatchBuilder, CropBatchBuilder, sample_batch_indices
from anchordet.data.transforms import host_renderer
from anchordet.data.transforms.device_renderer import ImageCache, render_cached_crops
from anchordet.data.transforms.resizing import Resize
from tests.helpers import (
    make_voc_xml,
    read_records,
    write_file,
    write_image,
)

RED, BLUE = (255, 0, 0), (0, 0, 255)


@pytest.fixture
def records():
    """Black images with a red box and a blue one."""
    for index, size in enumerate([(400, 300), (200, 500), (150, 130)]):
        image = Image.new("RGB", size)
        image.paste(RED, (10, 20, 50, 50))
        image.paste(BLUE, (90, 70, 120, 120))
        image.save(write_file(f"JPEGImages/{index}.png", b""))
        write_file(
            f"Annotations/{index}.xml", make_voc_xml(("red", 11, 21, 50, 50), ("blue", 91, 71, 120, 120), size=size)
        )
    return read_records()


def create_crop_builder(records, image_size=256, **options):
    return CropBatchBuilder(records, {"red": 0, "blue": 1}, Resize(image_size, True), {"crop_size": 128, **options})


@pytest.mark.parametrize(
    ("image_size", "mosaic", "wide"), [(96, 0, 0), (256, 0, 0), (256, 1, 0), (400, 0.5, 0), (400, 1, 1)]
)
def test_crop_boxes_lie_exactly_on_their_objects(records, image_size, mosaic, wide):
    batch = create_crop_builder(records, image_size, mosaic=mosaic, wide=wide).build_training_batch([0, 1, 2] * 12, [0])
    side = 256 if wide else 128
    assert batch.source.shape == (9 if wide else 36, side, side, 3)
    assert batch.targets.valid.sum() >= 25
    assert batch.targets.valid.shape[1] == batch.targets.valid.sum(1).max()
    for crop_index, box_index in batch.targets.valid.nonzero():
        is_object = batch.source[crop_index, :, :, 2 * batch.targets.labels[crop_index, box_index]] > 200
        x1, y1, x2, y2 = (batch.targets.boxes[crop_index, box_index] * side).round().int().tolist()
        assert is_object[y1 + 2 : y2 - 2, x1 + 2 : x2 - 2].all()
        if not mosaic:
            is_object[max(0, y1 - 1) : y2 + 1, max(0, x1 - 1) : x2 + 1] = False
            assert not is_object.any()


def test_a_crop_batch_depends_only_on_its_seed(records):
    builder = create_crop_builder(records, mosaic=0.5)
    expected = builder.build_training_batch([0, 1], [1, 2]).source
    assert torch.equal(pickle.loads(pickle.dumps(builder)).build_training_batch([0, 1], [1, 2]).source, expected)
    assert not torch.equal(builder.build_training_batch([0, 1], [1, 3]).source, expected)


def test_images_too_large_to_cache_are_decoded_once_for_a_batch(records, monkeypatch):
    monkeypatch.setattr(host_renderer, "MAX_CACHE_BYTES", 1)
    monkeypatch.setattr(host_renderer, "MAX_BATCH_PIXELS", 1)
    builder = create_crop_builder(records, mosaic=1)
    assert builder.build_training_batch([1, 0, 2], [0]).indices == [1, 1, 1]
    assert builder.renderer.load_cached_image.cache_info().misses == 1


@pytest.fixture
def pyramid_builder():
    """An image at scale 1, with a red object that needs pyramid level 1, and two small blue ones."""
    objects = [("red", 100, 100, 700), ("blue", 1000, 200, 25), ("blue", 1100, 800, 25)]
    image = Image.new("RGB", (1280, 980))
    for name, x, y, side in objects:
        image.paste(name, (x, y, x + side, y + side))
    image.save(write_file("JPEGImages/a.png", b""))
    boxes = [(name, x + 1, y + 1, x + side, y + side) for name, x, y, side in objects]
    write_file("Annotations/a.xml", make_voc_xml(*boxes, size=image.size))
    return create_crop_builder(read_records(), 1120, crop_size=160, coarse_scales=[0.16])


def test_each_object_is_sampled_at_the_level_that_fits_it(pyramid_builder):
    batch = pyramid_builder.build_training_batch([0] * 60, [0])
    uncut_counts = [0, 0]
    for crop_index, box_index in batch.targets.valid.nonzero().tolist():
        label = batch.targets.labels[crop_index, box_index]
        x1, y1, x2, y2 = (batch.targets.boxes[crop_index, box_index] * 160).round().int().tolist()
        assert (batch.source[crop_index, y1 + 2 : y2 - 2, x1 + 2 : x2 - 2, 2 * label] > 200).all()
        assert label == 1 or batch.crops.levels[crop_index, 0] == 1
        uncut_counts[label] += min(x1, y1) > 0 and max(x2, y2) < 160 and x2 - x1 > 15
    assert min(uncut_counts) >= 10


def test_the_device_renders_coarse_tiles_as_the_host_does(pyramid_builder):
    batch = pyramid_builder.build_training_batch([0] * 12, [0])
    assert set(batch.crops.levels[:, 0].tolist()) == {0, 1}
    sizes = pyramid_builder.renderer.get_cached_sizes()
    assert sizes == [(1280, 980), (205, 157)]
    cache = ImageCache.from_chunks(sizes, [pyramid_builder.renderer.load_flat_pixels([0, 1])], torch.device("cpu"), 2)
    assert (render_cached_crops(cache, batch.crops) - batch.source).abs().mean((1, 2, 3)).max() < 3


def test_only_a_crowded_images_own_batch_is_padded_for_it():
    for name, count in (("crowded", 3000), ("plain", 1)):
        write_file(f"{name}.xml", make_voc_xml(*[("cell", 1, 1, 9, 9)] * count))
        write_image(f"{name}.jpg")
    builder = BatchBuilder(read_records(), {"cell": 0}, Resize(32))
    assert [builder.build_training_batch(indices).targets.boxes.shape[1] for indices in ([0, 1], [1, 1])] == [3000, 2]


def test_a_50_megapixel_image_is_downscaled_while_decoding():
    Image.new("RGB", (8660, 5780)).save("big.jpg")
    write_file("big.xml", make_voc_xml(("thing", 4331, 1, 8660, 2890), size=(8660, 5780)))
    batch = BatchBuilder(read_records(Path()), {"thing": 0}, Resize(224)).build_training_batch([0])
    assert 224 <= batch.source.sizes.min() <= batch.source.sizes.max() <= 2.5 * 224
    assert batch.targets.boxes[0, 0].tolist() == [0.5, 0, 1, 0.5]


def test_each_epoch_contains_every_image_once_in_a_new_order():
    first, second = np.reshape(
        [sample_batch_indices(12, 8, 0, batch_index) for batch_index in range(3)], (2, 12)
    ).tolist()
    assert sorted(first) == sorted(second) == list(range(12))
    assert first != second
