"""Prediction and export on images of several aspect ratios."""

import numpy as np
import pytest
from PIL import Image

from anchordet import Detector, run
from tests.helpers import TINY


@pytest.fixture(scope="module", params=["test_resnet", "test_vit"])
def checkpoint(request, shapes, tmp_path_factory):
    overrides = (
        *TINY[1:],
        f"backbone={request.param}",
        f"data.root={shapes}",
        "model=fpn",
        "image_size=96",
        "epochs=6",
    )
    return run("train", *overrides, output_dir=tmp_path_factory.mktemp("fpn"))["ckpt"]


def test_mixed_shapes_in_one_call_and_in_an_exported_file(checkpoint, shapes):
    image = Image.open(shapes / "JPEGImages/train_0000.jpg")
    images = [image, image.resize((100, 333)), image, image.resize((200, 200))]
    detector = Detector.load(checkpoint)
    expected_predictions = [detector.predict(image, 0)[0] for image in images]
    for path in (checkpoint, run("export", ckpt=checkpoint)["ckpt"]):
        for actual, expected in zip(Detector.load(path).predict(images, 0), expected_predictions, strict=True):
            np.testing.assert_allclose(actual.boxes[0], expected.boxes[0], atol=0.1)


def test_the_model_detects_the_same_objects_in_a_wider_image_at_another_size(trained, shapes):
    image = Image.open(shapes / "JPEGImages/train_0000.jpg")
    wide = Image.new("RGB", (1280, 240))
    for left in range(0, 1280, 320):
        wide.paste(image, (left, 0))
    (single,) = Detector.load(trained["ckpt"]).predict(image)
    (repeated,) = Detector.load(trained["ckpt"], image_size=320).predict(wide, 0.1)  # the same scale
    shifted = single.boxes[0] + [[left, 0, left, 0] for left in range(0, 1280, 320)]
    assert np.abs(shifted[:, None] - repeated.boxes).max(2).min(1).max() < 25
