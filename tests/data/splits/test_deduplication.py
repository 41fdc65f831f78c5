"""Only pixels make a duplicate, inside a dataset and against a run's fingerprints."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from anchordet.analysis.dataset_statistics import compute_dataset_statistics
from anchordet.data.dataset import load_training_data
from anchordet.data.evaluation_data import load_evaluation_data
from anchordet.data.images.decoding import read_image_metadata
from anchordet.data.settings import DataSettings
from anchordet.inference.outputs.label_priority import rank_for_labelling
from tests.helpers import (
    draw_scene,
    get_ids,
    read_records,
    write_file,
    write_labelled_image,
)

WIDTH, HEIGHT = 320, 240
ENCODINGS = {"png": ("png", {"compress_level": 1}), "q95": ("jpg", {"quality": 95}), "q75": ("jpg", {"quality": 75})}


def write_exposures(directory, seeds, encoding="q95", name="{}", noise=3):
    """One part under a fixed camera, with sensor noise. Odd seeds have a 9-pixel defect."""
    part = draw_scene(0, (WIDTH, HEIGHT))
    part.paste((170, 170, 160), (60, 50, 260, 190))
    suffix, options = ENCODINGS[encoding]
    for seed in seeds:
        rng, pixels = np.random.default_rng(seed), np.array(part, float)
        x, y = rng.integers((70, 60), (240, 170))
        pixels[y : y + 9, x : x + 9] -= 60 * (seed % 2)
        label = f"0 {(x + 4.5) / WIDTH} {(y + 4.5) / HEIGHT} {9 / WIDTH} {9 / HEIGHT}"
        path = write_file(f"{directory}/{name.format(seed)}.txt", label * (seed % 2))
        pixels += rng.normal(0, noise, pixels.shape)
        Image.fromarray(pixels.round().astype(np.uint8)).save(path.with_suffix(f".{suffix}"), **options)


def write_reencoded(source, stem, size=None, quality=80):
    write_file(f"{stem}.txt", Path(source).with_suffix(".txt").read_text())
    Image.open(source).resize(size or (WIDTH, HEIGHT)).save(f"{stem}.jpg", quality=quality)


def draw_textured_image(seed):
    """An image with detail at several scales."""
    cells = np.random.default_rng(seed).integers(0, 256, (18, 24, 3), np.uint8)
    return Image.blend(draw_scene(seed), Image.fromarray(cells).resize((192, 144), Image.Resampling.BICUBIC), 0.4)


def load_for_evaluation(run, root):
    return load_evaluation_data(DataSettings(root), "all", [], run.settings, run.fingerprints)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("validation_count", [2, 12])
def test_new_exposures_train_and_a_duplicate_among_them_does_not(encoding, validation_count):
    write_exposures("val", range(validation_count), encoding)
    write_exposures("train", range(20, 36), encoding)
    for seed in (0, 1):
        write_reencoded(f"val/{seed}.{ENCODINGS[encoding][0]}", f"train/copy{seed}")
    assert get_ids(load_training_data(DataSettings(".")).train) == [str(seed) for seed in range(20, 36)]


def write_low_noise_exposures(directory, seeds, noise):
    """A flat disc at 640 x 480, where JPEG quality 75 removes nearly all noise. Odd seeds have a defect."""
    part = Image.new("L", (640, 480), 70)
    ImageDraw.Draw(part).ellipse((128, 48, 511, 431), 170)
    for seed in seeds:
        rng = np.random.default_rng(seed)
        pixels = np.array(part.convert("RGB"), np.float32)
        x, y = rng.integers((200, 120), (440, 336))
        pixels[y : y + 9, x : x + 9] -= 50 * (seed % 2)
        label = f"0 {(x + 4.5) / 640} {(y + 4.5) / 480} {9 / 640} {9 / 480}"
        path = write_file(f"{directory}/{seed}.txt", label * (seed % 2))
        pixels += noise * rng.standard_normal(pixels.shape, np.float32)
        Image.fromarray(pixels.round().astype(np.uint8)).save(path.with_suffix(".jpg"), quality=75)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [1, 2])
def test_low_noise_exposures_are_not_duplicates(noise):
    write_low_noise_exposures("old/val", range(8), noise)
    write_low_noise_exposures("old/train", range(20, 40), noise)
    write_low_noise_exposures("new", range(100, 124), noise)
    for source, destination in (("old/val/0", "old/train/identical"), ("old/train/20", "new/identical")):
        for suffix in (".jpg", ".txt"):
            shutil.copy(source + suffix, destination + suffix)
    write_reencoded("old/val/1.jpg", "old/train/reencoded", (640, 480), quality=75)
    run = load_training_data(DataSettings("old"))
    assert get_ids(run.train) == [str(seed) for seed in range(20, 40)]
    assert get_ids(load_for_evaluation(run, "new").records) == [str(seed) for seed in range(100, 124)]


def test_an_exposure_with_a_nearly_mirrored_defect_is_not_a_duplicate():
    write_low_noise_exposures("old/train", [43], noise=2)
    write_low_noise_exposures("old/val", [1], noise=2)
    write_low_noise_exposures("new", [131], noise=2)
    run = load_training_data(DataSettings("old"))
    (exposure,) = read_records("new")
    box = run.train[0].boxes[0]
    assert 0 < np.abs(exposure.boxes[0] - [640 - box[2], box[1], 640 - box[0], box[3]]).max() < 2.5
    label = (0, 1 - (box[0] + 4.5) / 640, (box[1] + 4.5) / 480, 9 / 640, 9 / 480)
    write_labelled_image("new/mirrored.jpg", ImageOps.mirror(Image.open(run.train[0].image)), label, quality=75)
    assert get_ids(load_for_evaluation(run, "new").records) == ["131"]


def test_a_duplicate_with_the_cameras_own_encoding_is_excluded():
    write_exposures("val", range(8))
    write_exposures("train", range(20, 28))
    write_reencoded("val/0.jpg", "train/duplicate", quality=95)
    assert read_image_metadata("val/0.jpg").digest != read_image_metadata("train/duplicate.jpg").digest
    assert get_ids(load_training_data(DataSettings(".")).train) == [str(seed) for seed in range(20, 28)]


def test_resized_exposures_are_not_duplicates():
    write_exposures("val", range(16))
    write_exposures("large", range(20, 36))
    for path in (*Path("large").glob("*.jpg"), Path("val/0.jpg")):
        write_reencoded(path, f"train/small{path.stem}", (240, 180))
    shutil.rmtree("large")
    assert get_ids(load_training_data(DataSettings(".")).train) == [f"small{seed}" for seed in range(20, 36)]


def test_many_versions_of_one_image_are_duplicates():
    write_labelled_image("train/other.jpg", draw_textured_image(0))
    for index in range(16):
        version = ImageEnhance.Brightness(draw_textured_image(1)).enhance(0.7 + 0.03 * index)
        write_labelled_image(f"{'train' if index % 2 else 'val'}/{index}.jpg", version, quality=85)
    assert get_ids(load_training_data(DataSettings(".")).train) == ["other"]


@pytest.mark.parametrize("image_count", [40, 24])
def test_a_hold_out_has_good_and_defective_parts_and_loses_none(image_count):
    seeds = [seed for seed in range(40) if seed % 2 or seed < image_count]
    write_exposures(".", seeds)
    data = load_training_data(DataSettings("."))
    assert len(data.train + data.val) == len(seeds)
    for side in (data.train, data.val):
        assert {len(record.names) for record in side} == {0, 1}


@pytest.mark.parametrize("is_deleted", [False, True])
def test_new_exposures_are_scored(is_deleted, capsys):
    write_exposures("old", range(30))
    run = load_training_data(DataSettings("old"))
    write_exposures("new", range(100, 130))
    copied = [next(record for record in run.train if len(record.names) == count) for count in (0, 1)]
    for index, record in enumerate(copied):
        write_reencoded(record.image, f"copies/{index}")
    write_exposures("copies", [201])
    if is_deleted:
        shutil.rmtree("old")
    data = load_for_evaluation(run, "new")
    assert (len(data.records), data.excluded_count) == (30, 0)
    assert ("whose files are missing" in capsys.readouterr().out) is is_deleted
    if not is_deleted:
        assert get_ids(load_for_evaluation(run, "copies").records) == ["201"]


def test_check_and_prelabels_report_only_true_duplicates():
    write_exposures(".", range(16))
    write_reencoded("0.jpg", "copy")
    records = read_records()
    excluded_ids = set(get_ids(records)) - {records[index].id for index in rank_for_labelling(records, None)}
    assert excluded_ids in ({"0"}, {"copy"})
    notes = compute_dataset_statistics(DataSettings("."))[0]["notes"]
    assert len(notes) == 1
    assert all(name in str(notes) for name in ("/0.jpg", "/copy.jpg"))


AUGMENTATIONS = [
    lambda image: image.rotate(14, Image.Resampling.BILINEAR),
    lambda image: image.resize(image.size, box=(30, 10, 180, 125)).transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    lambda image: image.transform(image.size, Image.Transform.AFFINE, (1, 0.2, -14, 0, 1, 0)).convert("L"),
    lambda image: image.rotate(-8).transpose(Image.Transpose.ROTATE_90).filter(ImageFilter.GaussianBlur(1.5)),
    lambda image: Image.composite(
        image.point(lambda _: 0), image, draw_scene(9).convert("L").point(lambda v: 255 * (v > 160))
    ),
]


def test_a_roboflow_name_counts_only_with_the_same_pixels():
    for index, augment in enumerate(AUGMENTATIONS):
        write_labelled_image(f"valid/{index}_jpg.rf.a.jpg", draw_textured_image(index))
        write_labelled_image(f"train/{index}_jpg.rf.variant.jpg", augment(draw_textured_image(index)))
        write_labelled_image(f"train/{index}_jpg.rf.unrelated.jpg", augment(draw_textured_image(50 + index)))
    assert get_ids(load_training_data(DataSettings(".")).train) == [
        f"{index}_jpg.rf.unrelated" for index in range(len(AUGMENTATIONS))
    ]


@pytest.mark.slow
def test_a_fixed_cameras_exposures_with_colliding_roboflow_names_all_train():
    write_exposures("valid", range(4), name="part_jpg.rf.{}")
    write_exposures("train", range(10, 16), name="part_jpg.rf.{}")
    assert len(load_training_data(DataSettings(".")).train) == 6


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_roboflow_name_in_fingerprints_counts_only_with_the_same_pixels(is_deleted):
    write_labelled_image("old/valid/other.jpg", draw_textured_image(99))
    for index in range(3):
        write_labelled_image(f"old/train/{index}_jpg.rf.a.jpg", draw_textured_image(index))
        write_labelled_image(f"new/{index}_jpg.rf.variant.jpg", AUGMENTATIONS[index](draw_textured_image(index)))
        write_labelled_image(f"new/{index}_jpg.rf.unrelated.jpg", draw_textured_image(50 + index))
    write_labelled_image("new/copy.jpg", draw_textured_image(0), quality=50)
    run = load_training_data(DataSettings("old"))
    if is_deleted:
        shutil.rmtree("old")
    assert get_ids(load_for_evaluation(run, "new").records) == [f"{index}_jpg.rf.unrelated" for index in range(3)]


def test_fingerprints_without_locations_locate_files_under_the_runs_root():
    write_exposures("old/images", range(12))
    run = load_training_data(DataSettings("old"))
    run.fingerprints = {key: run.fingerprints[key] for key in ("version", "trained", "held_out", "unused")}
    write_reencoded(next(record for record in run.train if not record.names).image, "new/copy")
    write_exposures("new", [100, 101])
    assert get_ids(load_for_evaluation(run, "new").records) == ["100", "101"]
