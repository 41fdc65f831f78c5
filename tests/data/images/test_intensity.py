"""Thermal, 12-bit and float images keep their contrast, from files and from arrays."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Callback

from anchordet import Detector, UserError, run
from anchordet.data.images.decoding import load_upright_image, measure_intensity, read_extra_pages, read_image_metadata
from anchordet.data.images.intensity import fit_range, measure_range
from tests.helpers import QUICK, write_file

OBJECT, BACKGROUND = (30, 20), (5, 5)  # a row and a column in each


def draw_samples(background, foreground, dtype, bands=0, seed=0):
    samples = np.random.default_rng(seed).uniform(0, (foreground - background) / 50, (48, 64)) + background
    samples[20:40, 10 + seed % 5 : 30] = foreground
    return (np.stack([samples] * bands, 2) if bands else samples).astype(dtype)


def measure_contrast(image):
    pixels = np.asarray(image, int)
    return (pixels[OBJECT] - pixels[BACKGROUND]).min()


@pytest.mark.parametrize(
    ("samples", "options"),
    [
        (draw_samples(29300, 30700, np.uint16), {}),
        (draw_samples(500, 3500, np.uint16, 3), {"compression": "lzw"}),
        (draw_samples(500, 3500, np.uint16, 4), {"photometric": "rgb"}),
        (draw_samples(20, 220, np.uint8, 6), {"photometric": "minisblack", "planarconfig": "contig"}),
        (np.moveaxis(draw_samples(100, 900, np.uint16, 3), 2, 0), {"photometric": "rgb", "planarconfig": "separate"}),
        (draw_samples(-25, -5, np.float32), {}),
        (draw_samples(293, 310, np.float64), {}),
        (draw_samples(0.02, 0.08, np.float32, 3), {"photometric": "rgb"}),
        (draw_samples(-1000, 400, np.int16), {}),
    ],
)
def test_a_tiff_keeps_its_contrast_without_a_model(samples, options):
    tifffile.imwrite("a.tif", samples, **options)
    assert measure_contrast(load_upright_image("a.tif")) > 170
    assert read_image_metadata("a.tif").size == (64, 48)


def test_a_12_bit_colour_png_keeps_its_low_byte():
    write_file("a.png", imagecodecs.png_encode(draw_samples(100, 900, np.uint16, 3)))
    assert measure_contrast(load_upright_image("a.png")) > 170


@pytest.mark.parametrize(("missing", "tags"), [(np.nan, []), (-3.4e38, []), (-9999, [(42113, "s", 0, "-9999")])])
def test_missing_samples_do_not_widen_the_range(missing, tags):
    samples = draw_samples(20, 35, np.float32)
    samples[:, 50:] = missing
    tifffile.imwrite("a.tif", samples, extratags=tags)
    assert measure_intensity("a.tif") == pytest.approx((20, 35), abs=0.3)
    assert np.asarray(load_upright_image("a.tif", intensity=[20, 35]))[0, 55, 0] == 0


@pytest.mark.parametrize("bands", [0, 3])
def test_every_page_is_upright_and_has_the_models_range(bands):
    pages = np.stack([draw_samples(1000, value, np.uint16, bands) for value in (2000, 1500)])
    tifffile.imwrite("a.tif", pages, photometric="rgb" if bands else "minisblack", extratags=[(274, "H", 1, 6)])
    images = [load_upright_image("a.tif", intensity=[1000, 2000]), *read_extra_pages("a.tif", [1000, 2000])]
    assert [np.rot90(np.asarray(image))[OBJECT][0] for image in images] == [255, 128]
    assert read_image_metadata("a.tif").size == (48, 64)


def test_images_that_differ_only_below_zero_have_different_digests():
    for seed in (0, 1):
        tifffile.imwrite(f"{seed}.tif", draw_samples(-25, -5, np.float32, seed=seed))
    assert read_image_metadata("0.tif").digest != read_image_metadata("1.tif").digest


def test_older_models_keep_the_scaling_that_they_trained_with():
    tifffile.imwrite("grey.tif", draw_samples(29300, 30700, np.uint16))
    tifffile.imwrite("rgb.tif", rgb := np.random.default_rng(0).integers(0, 65536, (48, 64, 3), np.uint16))
    assert np.asarray(load_upright_image("grey.tif", intensity="bit_depth"))[OBJECT][0] == round(30700 * 255 / 32767)
    assert np.array_equal(load_upright_image("rgb.tif", intensity="bit_depth"), rgb >> 8)


@given(st.integers(-30000, 30000), st.integers(100, 2000))
def test_a_fitted_range_holds_the_data_and_ignores_one_outlier(offset, span):
    ranges = [measure_range(draw_samples(offset, offset + span, np.float32, seed=seed)) for seed in range(30)]
    low, high = fit_range([*ranges, (offset, 65535)])
    assert offset - span / 10 < low < offset < offset + span < high < offset + 1.1 * span


def test_frames_with_unrelated_offsets_are_scaled_one_by_one():
    assert fit_range([(offset, offset + 100) for offset in range(0, 30000, 1000)]) == "per_image"


class RecordContrast(Callback):
    spans = []  # noqa: RUF012

    def on_train_batch_start(self, trainer, module, batch, batch_index):
        self.spans.append(int(batch.images.max()) - int(batch.images.min()))


@pytest.mark.parametrize("model", ["nano", "fpn_lite"])
@pytest.mark.slow
def test_a_model_stores_its_range_and_applies_it_to_files_bytes_and_arrays(model):
    for seed in range(10):
        split = "train" if seed < 8 else "val"
        write_file(f"data/{split}/{seed}.txt", "0 0.33 0.62 0.3 0.4")
        tifffile.imwrite(f"data/{split}/{seed}.tif", draw_samples(31000, 32700, np.uint16, seed=seed))
    RecordContrast.spans.clear()
    keys = (
        "data.root=data",
        f"model={model}",
        "epochs=1",
        "augment.colour=false",
        "+callbacks.record._target_=tests.data.images.test_intensity.RecordContrast",
    )
    checkpoint = run("train", *QUICK, *keys)["ckpt"]
    assert min(RecordContrast.spans) > 200

    # This frame passes 2 ** 15, which must not change the brightness of anything else in it.
    warmer = draw_samples(31000, 32700, np.uint16)
    warmer[:4, 40:] = 33000
    tifffile.imwrite("warmer.tif", warmer)
    paths = [checkpoint]
    if model == "fpn_lite":
        run("export", ckpt=checkpoint, output_dir="exported")
        paths.append("exported/model.onnx")
    for detector in (Detector.load(path, "cpu") for path in paths):
        pixels = detector.engine.resize.load_image("warmer.tif", (48, 64))[0]
        assert pixels[BACKGROUND][0] == pytest.approx(14, abs=4)
        assert pixels[OBJECT][0] == pytest.approx(243, abs=2)
        expected, *others = detector.predict(["warmer.tif", Path("warmer.tif").read_bytes(), warmer], 0)
        for result in others:
            np.testing.assert_allclose(result.scores, expected.scores, atol=1e-5)
            assert result.plot().size == (64, 48)


def test_a_model_of_8_bit_images_reads_12_bit_arrays(detector, photo):
    pixels = np.asarray(load_upright_image(photo))
    expected, actual = detector.predict([pixels, np.round(pixels * (4095 / 255)).astype(np.uint16)], 0)
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=1e-3)
    with pytest.raises(UserError, match="not normalised"):
        detector.predict(pixels / 58 - 2)
