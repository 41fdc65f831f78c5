from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.utilities import move_data_to_device

from anchordet.data.loading.batch_builder import CropBatchBuilder
from anchordet.data.transforms.augmentation import Augmentation
from anchordet.data.transforms.device_renderer import ImageCache, render_cached_crops
from anchordet.data.transforms.resizing import Resize
from tests.helpers import (
    draw_scene,
    read_records,
    write_labelled_image,
)
from tests.mock_gpu import mock_gpus


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    root = tmp_path_factory.mktemp("scenes")
    for seed, size in enumerate([(192, 144), (90, 160), (300, 100), (60, 50)]):
        write_labelled_image(
            root / f"{seed}.png", draw_scene(seed, size), (0, 0.4, 0.5, 0.3, 0.2), (0, 0.7, 0.3, 0.1, 0.2)
        )
    return read_records(root)


@given(st.integers(0, 999), st.sampled_from([0, 0.5, 1]), st.sampled_from([0, 1]))
def test_the_device_renders_the_same_crops_and_boxes_as_the_host(records, seed, mosaic, wide):
    host = CropBatchBuilder(records, {"0": 0}, Resize(100, True), {"crop_size": 96, "mosaic": mosaic, "wide": wide})
    device = replace(host, render_on_device=True)
    chunks = map(device.renderer.load_flat_pixels, [[0], [1, 2, 3]])
    cache = ImageCache.from_chunks(device.renderer.get_cached_sizes(), chunks, torch.device("cpu"), 1)
    expected, actual = (builder.build_training_batch([0, 1, 2, 3], [seed]) for builder in (host, device))
    assert actual.source is None
    torch.testing.assert_close(actual.targets, expected.targets)
    errors = (render_cached_crops(cache, actual.crops) - expected.source).abs().amax(3)
    # The host fills a pixel that an image covers only partly, and it antialiases.
    assert (errors > 6).float().mean((1, 2)).max() < 0.06
    assert errors.median() < 1


def test_rendering_and_augmenting_crops_never_synchronises_with_the_device(records):
    builder = CropBatchBuilder(records, {"0": 0}, Resize(100, True), {"crop_size": 32, "mosaic": 0.5}, True)
    batch = builder.build_training_batch([0, 1, 2, 3], [0])
    chunks = [builder.renderer.load_flat_pixels([0, 1, 2, 3])]
    with mock_gpus() as gpu:
        cache = ImageCache.from_chunks(builder.renderer.get_cached_sizes(), chunks, torch.device("cuda"), 1)
        batch = move_data_to_device(batch, torch.device("cuda"))
        for _ in range(2):  # the first call copies the colour constants
            gpu.waits.clear()
            images, _ = Augmentation()(batch._replace(source=render_cached_crops(cache, batch.crops)), (32, 32))
        assert images.is_cuda
        assert not gpu.waits
