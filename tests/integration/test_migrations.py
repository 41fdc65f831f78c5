"""Files of formats 1 and 2, written by the releases that had them, which are taken from the project's history."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from anchordet import DetectionModule, Detector, run
from anchordet.checkpoints.format import FORMAT_VERSION, Checkpoint
from tests.helpers import TINY, load_weights

RELEASES, TESTS = {1: "4f6f80a", 2: "8cb09bc"}, Path(__file__).parent
COMMON = " ".join([*TINY, "image_size=72", "epochs=2", "augment.full_at_epochs=3"])
RECIPES = [
    "model=fpn",
    "model=ssd7x7 anchors=fit",
    "model=rpn optimiser.name=sgd",
    "model=ssd300",
    "model=faster_rcnn model.network.roi_head.hidden=32",
    "model=fpn_lite backbone=test_vit",
    "experiment=laptop backbone=test_vit",
]
# `keep=10` makes the box limit, and nano's shortlist, drop boxes.
CROP_KEYS = "trainer=cpu trainer.precision=32-true batch_size=4 epochs=2 image_size=128 windows.settle=0"
CROP_RECIPES = [
    "model=nano model.size=slim model.network.postprocessor.keep=10",
    "model=auto context=null",
]


def write_files(version, directory, shapes, recipes):
    archive = ["git", "-C", TESTS.parents[1], "archive", RELEASES[version], "src", "conf"]
    if (source := subprocess.run(archive, capture_output=True)).returncode:
        assert not os.environ.get("CI"), "CI needs the project's history"
        pytest.skip("needs the project's git history")
    subprocess.run(["tar", "x", "-C", directory], input=source.stdout, check=True)
    (directory / "conf").rename(directory / "src/anchordet/conf")
    line = [sys.executable, TESTS / f"format_{version}_writer.py", shapes, *recipes]
    subprocess.run(line, cwd=directory, env=os.environ | {"PYTHONPATH": str(directory / "src")}, check=True)
    return directory


@pytest.fixture(scope="module")
def format_1_directory(shapes, build_once):
    recipes = [f"{COMMON.replace('backbone=test_resnet', '') if 'backbone=' in r else COMMON} {r}" for r in RECIPES]
    return build_once("format_1", lambda directory: write_files(1, directory, shapes, recipes))


@pytest.fixture(scope="module")
def format_2_directory(shapes, build_once):
    recipes = [f"{CROP_KEYS} {recipe}" for recipe in CROP_RECIPES]
    return build_once("format_2", lambda directory: write_files(2, directory, shapes, recipes))


def assert_same_detections(path, recorded, shapes, pixels, image=None):
    """Return how many more boxes the file gives today, without the limit of `keep`."""
    detector, expected = Detector.load(path, "cpu"), np.load(recorded)
    image = image or shapes / "JPEGImages/val_0000.jpg"
    (limited,), (unlimited,) = (
        detector.predict_unfiltered([image], min_score=1),
        detector.predict(image, 0, agnostic_nms=False),
    )
    assert len(limited) >= len(expected["scores"]) > 0
    assert set(limited.scores) <= set(unlimited.scores) or detector.config["model"]["proposals"]
    assert detector.classes in (["circle", "square", "triangle"], ["object"])
    np.testing.assert_allclose(limited.scores[: len(expected["scores"])], expected["scores"], atol=1e-4)
    np.testing.assert_allclose(limited.boxes[:5], expected["boxes"][:5], atol=pixels)
    assert limited.class_ids[:5].tolist() == expected["class_ids"][:5].tolist()
    return len(unlimited) - len(expected["scores"])


def test_checkpoints_predict_the_same_boxes_and_resume_to_the_same_weights(format_1_directory, shapes, subtests):
    for index, recipe in enumerate(RECIPES):
        with subtests.test(recipe):
            complete, interrupted = (
                format_1_directory / f"{index}/{name}/checkpoints/last.ckpt" for name in ("complete", "interrupted")
            )
            assert_same_detections(complete, format_1_directory / f"{index}/detections.npz", shapes, 1e-3)
            assert torch.load(interrupted, weights_only=True)["progress"]["step"] == 4
            assert run("train", resume=interrupted)["ckpt"] == str(interrupted)
            assert torch.load(interrupted, weights_only=True)["anchordet_format"] == FORMAT_VERSION
            torch.testing.assert_close(load_weights(interrupted), load_weights(complete), atol=1e-6, rtol=1e-5)

    checkpoint = format_1_directory / "0/complete/checkpoints/last.ckpt"
    assert_same_detections(
        format_1_directory / "0/onnx/model.onnx", format_1_directory / "0/detections.npz", shapes, 0.05
    )
    assert (
        run("evaluate", ckpt=format_1_directory / "0/onnx/model.onnx")["images"]
        == run("evaluate", ckpt=checkpoint)["images"]
        == 5
    )
    assert run("train", f"data.root={shapes}", init_from=checkpoint, epochs=0.3)["images"] == 5
    assert DetectionModule.load_from_checkpoint(checkpoint).classes == ["circle", "square", "triangle"]


@pytest.mark.parametrize("index", range(len(CROP_RECIPES)))
def test_format_2_checkpoints_predict_the_same_boxes_and_resume(index, format_2_directory, shapes):
    directory = format_2_directory / str(index)
    complete, interrupted = (directory / name / "checkpoints/last.ckpt" for name in ("complete", "interrupted"))
    assert_same_detections(complete, directory / "detections.npz", shapes, 1e-3)
    crop = Image.open(shapes / "JPEGImages/val_0000.jpg").crop((0, 0, 120, 90))
    assert_same_detections(complete, directory / "crop.npz", shapes, 1e-3, crop)
    assert Checkpoint.load(interrupted).step == 4
    assert Checkpoint.load(interrupted).config.windows.coarse_scales == []
    run("train", resume=interrupted)
    assert torch.load(interrupted, weights_only=True)["anchordet_format"] == FORMAT_VERSION
    torch.testing.assert_close(load_weights(interrupted), load_weights(complete), atol=1e-4, rtol=1e-4)


def test_a_format_2_onnx_file_gives_the_same_boxes_and_those_beyond_its_limit(format_2_directory, shapes):
    checkpoint, file = (format_2_directory / name for name in ("0/complete/checkpoints/last.ckpt", "0/onnx/model.onnx"))
    recorded = format_2_directory / "0/detections.npz"
    expected_count, count = (assert_same_detections(path, recorded, shapes, 0.05) for path in (checkpoint, file))
    assert count == expected_count > 0
