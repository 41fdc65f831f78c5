"""Flips are off exactly where a mirror swaps two classes."""

import random

import pytest
from PIL import Image, ImageDraw, ImageFont

from anchordet import Detector, run
from anchordet.analysis.mirror_symmetry import assess_flip_safety
from tests.helpers import QUICK, draw_scene, read_records, write_file, write_labelled_image


def draw_glyph(letter, mirrored=False, angle=0):
    mask = Image.new("L", (64, 64))
    ImageDraw.Draw(mask).text((32, 32), letter, 255, ImageFont.load_default(44), "mm", stroke_width=1)
    mask = mask.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else mask
    mask = mask.rotate(angle, Image.Resampling.BILINEAR)
    return mask.crop(mask.getbbox())


def draw_dataset(draw_mask, classes=2, side_is_class=False):
    rng = random.Random(0)
    for index in range(50):
        image, objects = draw_scene(index).point(lambda value: 150 + value // 3), []
        for side in range(2):
            label = side if side_is_class else rng.randrange(classes)
            mask, x, y = draw_mask(label, rng), 96 * side + rng.randrange(8, 40), rng.randrange(8, 80)
            image.paste(tuple(rng.randrange(90) for _ in range(3)), (x, y), mask)
            width, height = mask.size
            objects.append((label, (x + width / 2) / 192, (y + height / 2) / 144, width / 192, height / 144))
        write_labelled_image(f"data/{index}.jpg", image, *objects)
    return read_records("data")


def make_letter_sampler(text):
    return lambda label, rng: draw_glyph(text[label], angle=rng.uniform(-8, 8))


def test_two_mirrored_letters_among_others():
    assert {"'0'", "'3'"} <= set(assess_flip_safety(draw_dataset(make_letter_sampler("bxod"), 4)).reason.split())


def test_handed_parts_at_any_angle():
    assert not assess_flip_safety(draw_dataset(lambda label, rng: draw_glyph("F", label == 1, rng.uniform(0, 360))))


def test_classes_that_differ_only_by_side():
    assert not assess_flip_safety(draw_dataset(make_letter_sampler("oo"), side_is_class=True))


def test_classes_named_for_sides():
    write_file("data/classes.txt", "Left hand\nRight hand")
    assert not assess_flip_safety(draw_dataset(make_letter_sampler("ox")))


@pytest.mark.parametrize(
    "make_records",
    [
        lambda: draw_dataset(make_letter_sampler("oxT"), 3),
        lambda: draw_dataset(make_letter_sampler("oo")),
        lambda: draw_dataset(make_letter_sampler("ox"), side_is_class=True),
        lambda: draw_dataset(lambda label, rng: draw_glyph("Fk"[label], rng.random() < 0.5)),
    ],
    ids=["symmetric", "alike", "unlike on either side", "facing either way"],
)
def test_flips_are_safe(make_records):
    assert assess_flip_safety(make_records())


@pytest.mark.slow
def test_training_resolves_flip_unless_overridden():
    draw_dataset(make_letter_sampler("bd"))
    for keys, flips in (([], False), (["augment.flip=true"], True)):
        trained = run("train", *QUICK, "data.root=data", "epochs=0.1", *keys)
        assert Detector.load(trained["ckpt"]).config["augment"]["flip"] is flips


def draw_figure(faces_left, rng):
    """Random strokes of which only some lean, so that nearest neighbours rarely share a class."""
    mask = Image.new("L", (40, 56))
    for index in range(9):
        x, y, lean = rng.randrange(8, 32), rng.randrange(0, 36), 10 if index < 3 else rng.randrange(-12, 13)
        ImageDraw.Draw(mask).line((x - lean / 2, y, x + lean / 2, y + 20), 255, 2)
    return mask.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if faces_left else mask


def test_varied_objects_that_are_labelled_by_their_heading():
    assert not assess_flip_safety(draw_dataset(lambda label, rng: draw_figure(label == 1, rng)))


def test_varied_objects_with_labels_unrelated_to_their_heading():
    assert assess_flip_safety(draw_dataset(lambda label, rng: draw_figure(rng.random() < 0.5, rng)))


def test_opposite_headings_are_safe_where_tone_is_the_class():
    """As with black and white chess pieces, which perspective tilts in opposite directions."""
    rng = random.Random(0)
    for index in range(40):
        image, label = Image.new("L", (96, 96), 128), index % 2
        image.paste(255 * label, (16, 16), draw_glyph("B", label == 1, rng.uniform(-8, 8)).resize((64, 64)))
        write_labelled_image(f"data/{index}.png", image.rotate(index / 10), (label, 0.5, 0.5, 0.66, 0.66))
    assert assess_flip_safety(read_records("data"))


def test_classes_named_for_compass_directions():
    write_file("data/classes.txt", "eastbound\nwestbound")
    assert not assess_flip_safety(draw_dataset(make_letter_sampler("ox")))
