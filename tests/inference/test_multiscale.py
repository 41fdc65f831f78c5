"""Objects larger than a training crop, and images whose size is unlike training's."""

from math import log

import numpy as np
import pytest
from PIL import Image

from anchordet import Detector, run
from anchordet.config.autoconfig.recipe import apply_recipe
from anchordet.data.record import Record
from anchordet.data.transforms.resizing import Resize
from anchordet.inference.multiscale import merge_levels
from anchordet.inference.runtimes import torch_engine
from anchordet.inference.runtimes.engine import Engine
from anchordet.inference.scale_selection import compare_confidence
from anchordet.inference.video.frames import Frame
from anchordet.metrics.iou import compute_iou
from anchordet.system.devices import Hardware
from tests.helpers import compose_config, make_voc_xml, write_file

COLOURS = {"board": (255, 0, 0), "screw": (0, 255, 0)}
CROP_SIZE = 160


def resolve_config(objects, *keys, size=(1280, 960)):
    """`objects` are (class name, side) pairs in one image."""
    boxes = np.array([[0, 0, side, side] for _, side in objects], np.float32)
    names, kinds = tuple(name for name, _ in objects), np.zeros(len(objects), np.uint8)
    record = Record("a", "a", "a", b"", *size, names, boxes, kinds)
    return apply_recipe(compose_config("context=null", *keys), [record], Hardware("cpu"))


@pytest.mark.parametrize("model", ["auto", "nano"])
@pytest.mark.parametrize(
    ("large_objects", "scale_count"),
    [
        ([], 0),
        ([("board", 700)], 1),
        ([("screw", 900)], 1),
        ([("board", 350)], 1),
        ([("screw", 350)], 0),  # a rare box of about two crops is not worth a second pass
    ],
)
def test_a_class_with_oversized_boxes_gets_a_coarse_scale(model, large_objects, scale_count):
    config = resolve_config([("screw", 25)] * 40 + large_objects, f"model={model}")
    assert len(config.windows.coarse_scales) == scale_count
    for scale, (_, side) in zip(config.windows.coarse_scales, large_objects, strict=False):
        assert 0.6 < side * scale * config.image_size / np.sqrt(1280 * 960) / config.windows.size < 0.8


def test_a_wide_range_of_sizes_gets_several_coarse_scales():
    config = resolve_config([("screw", 20)] * 40 + [("chip", 300), ("board", 2800)], "model=auto", size=(4000, 3000))
    sides = np.array([300, 2800]) * config.windows.coarse_scales * config.image_size / np.sqrt(4000 * 3000)
    assert sides == pytest.approx([112, 112], abs=1)
    assert resolve_config([("a", 25)] * 20 + [("b", 700)], "windows.coarse_scales=[]").windows.coarse_scales == []


def test_nano_keeps_a_rare_small_class_visible():
    config = resolve_config([("board", 500)] * 20 + [("screw", 25)], "model=nano")
    assert 25 * config.image_size / np.sqrt(1280 * 960) >= 9.5
    assert (config.model.size, config.windows.size) == ("slim", 192)
    assert len(config.windows.coarse_scales) == 1


def draw_objects(size, *objects):
    """`objects` are (class name, x, y, side)."""
    image = Image.new("RGB", size)
    for name, x, y, side in objects:
        image.paste(COLOURS[name], (x, y, x + side, y + side))
    return image


def find_runs(mask):
    """Return the (start, end) of each run of true values."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()


def build_detector(crop_config, image_size, best_sides=(112, 20), static_shape=None):
    """Return a detector with a mock network, and the list of its input shapes.

    The network finds squares of each class's colour, best at `best_sides` pixels and not at all at twice or half that.
    """
    shapes = []

    def run_network(pixels):
        boxes, scores = np.zeros((len(pixels), 200, 4), np.float32), np.zeros((len(pixels), 200), np.float32)
        labels = np.zeros((len(pixels), 200), np.int64)
        for index, image in enumerate(pixels):
            shapes.append(image.shape[:2])
            detections = []
            for label, best_side in enumerate(best_sides):
                mask = image[..., label] > 127
                for y1, y2 in find_runs(mask.any(1)):
                    for x1, x2 in find_runs(mask[y1:y2].any(0)):
                        score = 0.9 - abs(log(max(x2 - x1, y2 - y1) / best_side)) / log(2)
                        detections.append((max(score, 0), label, np.array([x1, y1, x2, y2]) / (image.shape[1::-1] * 2)))
            for box_index, values in enumerate(sorted(detections, key=lambda values: -values[0])):
                scores[index, box_index], labels[index, box_index], boxes[index, box_index] = values
        return boxes, scores, labels

    config = {"model": {"network": {"postprocessor": {"iou": 0.6}}}, "windows": {"size": CROP_SIZE} | crop_config}
    resize = Resize(image_size, True, 32)
    return Detector(Engine(run_network, resize, list(COLOURS), 0.5, config, None, 4, static_shape=static_shape)), shapes


def assert_detects(prediction, objects):
    expected = np.array([[x, y, x + side, y + side] for _, x, y, side in objects])
    ious = compute_iou(expected[:, None], prediction.boxes)
    assert ious.shape == (len(objects), len(objects)) and ious.max(1).min() > 0.8
    assert [prediction.labels[index] for index in ious.argmax(1)] == [name for name, *_ in objects]


def test_a_large_object_is_detected_whole_across_tiles():
    objects = [("board", 700, 650, 700), ("screw", 1014, 100, 20), ("screw", 1800, 1900, 20)]
    detector, shapes = build_detector({"coarse_scales": [0.16]}, 2048)
    assert_detects(detector.predict(draw_objects((2048, 2048), *objects))[0], objects)
    assert len(shapes) == 4 + 1


@pytest.mark.parametrize(
    ("fine", "coarse", "expected_scores"),
    [
        ((1, 1, 2, 2, 0.7), (1, 1, 5, 2, 0.6), [0.6]),  # a fragment of a long object
        ((1, 1, 2, 2, 0.7), (1, 1, 5, 2, 0.2), [0.7, 0.2]),  # a weak box around an object
        ((1, 1, 1.2, 1.2, 0.7), (1, 1, 5, 5, 0.8), [0.8, 0.7]),  # a small object on a large one
        ((1, 1, 1.9, 1.9, 0.7), (1, 1, 1.9, 1.95, 0.6), [0.7]),  # one object that fits both levels
        ((1, 1, 1.9, 1.9, 0.5), (1, 1, 1.9, 1.95, 0.6), [0.6]),
        ((1, 1, 1.2, 1.2, 0.7), (3, 3, 3.2, 3.2, 0.9), [0.7]),  # too small for the coarse level
    ],
)
def test_levels_merge_into_one_box_for_each_object(fine, coarse, expected_scores):
    columns = [(np.array([values[:4]]) / 8, np.array(values[4:]), np.zeros(1, int)) for values in (fine, coarse)]
    assert merge_levels(*columns, np.array([8, 8]))[1].tolist() == expected_scores


TRAINED_AT_640 = {"image_sides": [554.3] * 3}


def draw_screws(size, side):
    objects = [("screw", x, y, side) for x in range(40, size[0] - side, 7 * side) for y in (side, size[1] - 2 * side)]
    return draw_objects(size, *objects), objects


@pytest.mark.parametrize("static_shape", [None, (480, 640)])
@pytest.mark.parametrize(
    ("size", "side"), [((213, 160), 20), ((1920, 1440), 20), ((3000, 200), 20), ((3840, 2880), 120), ((320, 240), 10)]
)
def test_another_canvas_and_another_resolution_both_work(size, side, static_shape):
    detector, shapes = build_detector(TRAINED_AT_640, 554, (112, 20), static_shape)
    image, objects = draw_screws(size, side)
    assert_detects(detector.predict(image)[0], objects)
    assert not static_shape or (np.array(shapes[1:]) <= static_shape).all()


@pytest.mark.parametrize(
    ("crop_config", "size"), [(TRAINED_AT_640, (640, 480)), (TRAINED_AT_640, (500, 600)), ({}, (99, 99))]
)
def test_a_usual_size_and_a_model_without_recorded_sizes_cost_one_pass(crop_config, size):
    detector, shapes = build_detector(crop_config, 554)
    detector.predict(Image.new("RGB", size))
    assert len(shapes) == 1


def test_an_explicit_image_size_is_the_only_scale(monkeypatch):
    detector, shapes = build_detector(TRAINED_AT_640, 554)
    monkeypatch.setattr(torch_engine, "load_engine", lambda *_: detector.engine)
    Detector.load("model.ckpt", image_size=554).predict(Image.new("RGB", (213, 160)))
    assert shapes == [(480, 640)]


@pytest.mark.parametrize(("side", "empty_count"), [(20, 0), (10, 0), (20, 8)])
def test_a_video_compares_the_scales_on_few_frames(side, empty_count, monkeypatch):
    detector, shapes = build_detector(TRAINED_AT_640, 554)
    image, objects = draw_screws((320, 240), side)
    images = [Image.new("RGB", image.size)] * empty_count + [image] * (60 - empty_count)
    frames = [Frame(frame, index / 30, index, "a.mp4") for index, frame in enumerate(images)]
    monkeypatch.setattr("anchordet.inference.detector.read_inputs", lambda *_: iter(frames))
    results = list(detector.predict_unfiltered(["a.mp4"]))
    assert [result.frame for result in results] == list(range(60))
    for result in results[empty_count:]:
        assert_detects(result.above(0.5), objects)
    assert len(shapes) <= 60 + 5


@pytest.mark.parametrize(
    ("view_scores", "pixel_scores", "is_pixel_scale"),
    [
        ([0.9], [0.6] * 50, False),
        ([0.7, 0.7], [0.8] + [0.5] * 50, False),
        ([0.6, 0.5], [0.8] * 100, True),
        ([], [0.3], True),
        ([], [], False),
    ],
)
def test_confidence_is_not_a_count_of_boxes(view_scores, pixel_scores, is_pixel_scale):
    assert (compare_confidence(np.array(view_scores), np.array(pixel_scores)) > 0) == is_pixel_scale


@pytest.mark.slow
def test_training_learns_a_board_among_screws():
    random = np.random.default_rng(0)
    for index in range(8):
        x, y = random.integers(10, 120, 2).tolist()
        objects = [("board", x, y, 330 + 4 * index)]
        objects += [("screw", int(random.integers(500, 610)), 10 + 30 * step, 16) for step in range(15)]
        draw_objects((640, 480), *objects).save(write_file(f"data/JPEGImages/{index}.png", b""))
        boxes = [(name, x + 1, y + 1, x + side, y + side) for name, x, y, side in objects]
        write_file(f"data/Annotations/{index}.xml", make_voc_xml(*boxes, size=(640, 480)))
    keys = (
        "model=nano",
        "model.size=full",
        "windows.size=96",
        "batch_size=8",
        "trainer=cpu",
        "trainer.precision=32-true",
    )
    trained = run("train", *keys, "data.root=data", "trainer.max_steps=80")
    assert min(trained["ap"].values()) > 0.8
    assert run("evaluate", ckpt=trained["ckpt"], trainer="cpu")["ap50_95"] == pytest.approx(
        trained["ap50_95"], abs=0.01
    )
