import sys
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from anchordet.data.discovery.dataset_index import DatasetIndex
from anchordet.data.images import decoding
from anchordet.data.images.decoding import load_upright_image
from anchordet.data.transforms.resizing import Resize
from tests.helpers import DOG, collect_problems, make_voc_xml, read_records, write_file, write_image

GREY = Image.new("L", (64, 48), 200)
IMAGES_BY_NAME = {
    "a.JPG": GREY.convert("RGB"),
    "grey.jpeg": GREY,
    "cmyk.jpg": GREY.convert("CMYK"),
    "v1.2.final.png": GREY.convert("P"),
    "alpha.png": GREY.convert("RGBA"),
    "deep.png": Image.fromarray(np.full((48, 64), 200 * 257, np.uint16)),
    "twelve_bits.tif": Image.fromarray(np.full((48, 64), 3212, np.uint16)),
    "a.bmp": GREY,
    "a.webp": GREY,
}


@pytest.mark.parametrize("name", IMAGES_BY_NAME)
def test_every_format_decodes_to_the_same_pixels(name):
    IMAGES_BY_NAME[name].save(name)
    write_file(name.rpartition(".")[0] + ".xml", make_voc_xml(DOG))
    pixels, size = Resize(32).load_image(read_records()[0].image)
    assert (pixels.shape, size) == ((32, 32, 3), (64, 48))
    assert np.abs(pixels.astype(int) - 200).max() <= 2


def test_transparent_pixels_are_white():
    assert load_upright_image(Image.new("RGBA", (4, 4))).getpixel((0, 0)) == (255, 255, 255)


def write_oriented_image(name, orientation):
    """A white box at (10, 20, 30, 40) of the stored pixels."""
    stored, exif = Image.new("RGB", (64, 48)), Image.Exif()
    stored.paste("white", (10, 20, 30, 40))
    exif[0x0112] = orientation
    stored.save(name, exif=exif)


def find_white_box(path):
    return list(load_upright_image(path).convert("L").point(lambda v: 255 * (v > 128)).getbbox())


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_annotation_size_determines_box_orientation(orientation, suffix):
    write_oriented_image(path := f"a.{suffix}", orientation)
    x1, y1, x2, y2 = upright = find_white_box(path)
    assert Resize(8).load_image(path)[1] == (48, 64)
    for content in (make_voc_xml(DOG, size=(64, 48)), make_voc_xml(("dog", x1 + 1, y1 + 1, x2, y2), size=(48, 64))):
        write_file("a.xml", content)
        (record,) = read_records()
        assert (record.width, record.height, record.boxes.tolist()) == (48, 64, [upright])


@pytest.mark.parametrize(("orientation", "size"), [(6, None), (3, (64, 48))])
def test_ambiguous_size_assumes_upright_boxes_with_a_warning(orientation, size, tmp_path):
    write_oriented_image("a.jpg", orientation)
    write_file("a.xml", make_voc_xml(DOG, size=size))
    dataset = DatasetIndex(tmp_path)
    assert dataset.read_records("all")[0].boxes.tolist() == [[10, 20, 30, 40]]
    assert "EXIF" in dataset.notes[0].cause


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "webp", "tif"])
def test_a_truncated_image_is_a_problem(suffix, tmp_path):
    path = write_image(f"a.{suffix}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    write_file("a.xml", make_voc_xml(DOG))
    dataset = DatasetIndex(tmp_path)
    assert dataset.read_records("all") == []
    assert dataset.problems[0].file == str(tmp_path / path)


def test_too_many_pixels_are_refused(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 1000)
    with pytest.raises(decoding.FileReadError, match="megapixels"):
        decoding.read_image_metadata(write_image("a.png"))


@pytest.mark.parametrize("suffix", ["avif", "heic"])
def test_avif_and_heic_are_upright_without_registering_a_plugin(suffix):
    stored, exif = Image.new("RGB", (64, 48)), Image.Exif()
    stored.paste("white", (10, 20, 30, 40))
    exif[0x0112] = 6
    if suffix == "heic":
        pillow_heif.from_bytes("RGB", stored.size, stored.tobytes()).save("a.heic", exif=exif.tobytes())
    else:
        stored.save("a.avif", exif=exif)
    write_file("a.xml", make_voc_xml(("dog", 9, 11, 28, 30), size=(48, 64)))
    assert find_white_box(f"a.{suffix}") == read_records()[0].boxes[0].tolist() == [8, 10, 28, 30]
    assert "HEIF" not in Image.OPEN
    write_file(f"a.{suffix}", Path(f"a.{suffix}").read_bytes()[:-40])
    assert len(collect_problems()) == 1


@pytest.mark.parametrize("hot_region", [np.s_[5, 5], np.s_[0, 0], np.s_[:, 9], np.s_[3:5, 3:5]])
def test_hot_pixels_do_not_darken_a_high_bit_depth_image(hot_region):
    values = np.tile(np.linspace(0, 4095, 64).astype(np.uint16), (48, 1))
    expected = np.array(load_upright_image(Image.fromarray(values)))
    values[hot_region], expected[hot_region] = 65535, 255
    assert np.array_equal(load_upright_image(Image.fromarray(values)), expected)


def test_heic_without_the_extra_names_it(monkeypatch):
    pillow_heif.from_bytes("RGB", (64, 48), bytes(64 * 48 * 3)).save("a.heic")
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(decoding.FileReadError, match=r"a\.heic.*pip install '\.\[heic\]'"):
        load_upright_image("a.heic")


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("edit", [lambda x: x[:-2], lambda x: x[:-20], lambda x: x + b"appended by a camera"])
def test_a_jpeg_with_a_damaged_end_is_read(edit, progressive):
    path = write_image("a.jpg", (160, 120), progressive=progressive)
    expected = np.asarray(load_upright_image(path))
    path.write_bytes(edit(path.read_bytes()))
    assert np.array_equal(np.asarray(load_upright_image(path))[:96], expected[:96])
    assert decoding.read_image_metadata(str(path)).size == (160, 120)


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_a_near_infrared_band_is_not_alpha(suffix):
    bands = np.random.default_rng(0).integers(10, 200, (48, 64, 4), np.uint8)
    Image.fromarray(bands).save(f"a.{suffix}")
    assert np.array_equal(load_upright_image(f"a.{suffix}"), bands[..., :3])
    bands[:24, :, 3], bands[24:40, :, 3] = 0, 255  # a cut-out with a soft edge
    Image.fromarray(bands).save(f"a.{suffix}")
    assert (np.asarray(load_upright_image(f"a.{suffix}"))[:24] == 255).all()
