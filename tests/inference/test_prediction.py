"""Input types of `Detector`, filtering, and the conversions and drawings of a `Prediction`."""

import io
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import batched_nms

from anchordet import UserError
from anchordet.inference import drawing
from anchordet.inference.drawing import MAX_OCCLUDED_FRACTION, LabelledBox, draw_boxes
from anchordet.inference.filtering import suppress_overlaps
from anchordet.inference.prediction import Prediction
from anchordet.inference.video.frames import VideoWriter
from tests.helpers import draw_scene, write_file
from tests.mock_detector import create_detector, run_predict


@pytest.fixture
def clip():
    with VideoWriter(Path("clip.mkv")) as writer:
        for index in range(5):
            writer.write_frame(draw_scene(index, (96, 64)), index / 10)
    return "clip.mkv"


def make_prediction(boxes, scores, class_ids):
    columns = np.array(boxes, np.float32).reshape(-1, 4), np.array(scores, np.float32), np.array(class_ids, np.int64)
    return Prediction(*columns, ["cat", "dog"], 200, 100, Image.new("RGB", (200, 100)))


def test_bytes_files_and_bgr_frames_give_the_files_boxes(detector, photo):
    (expected,), frame = detector.predict(photo), np.array(Image.open(photo))[..., ::-1]
    with open(photo, "rb") as file:
        results = [detector.predict(x) for x in (photo.read_bytes(), file, [io.BytesIO(photo.read_bytes())])]
    for (prediction,) in [*results, detector.predict(frame, bgr=True), detector.stream(frame, bgr=True)]:
        np.testing.assert_allclose(prediction.boxes, expected.boxes, atol=0.01)
    with pytest.raises(UserError, match="the bytes given: not a JPEG"):
        detector.predict(b"nonsense")


def test_directories_and_globs_give_their_files_in_order(photo):
    detector = create_detector()
    for name in ("in/b.jpg", "in/a.jpg", "in/deep/[c].jpg"):
        write_file(name, photo.read_bytes())
    assert [Path(prediction.source).name for prediction in detector.predict("in")] == ["a.jpg", "b.jpg", "[c].jpg"]
    assert len(list(detector.stream("in/*.jpg"))) == 2
    assert len(detector.predict(["in/deep/[c].jpg", "in/deep"])) == 2


def test_a_video_gives_its_frames(clip):
    detector = create_detector()
    listed, streamed = detector.predict(clip, 0), list(detector.stream(clip, 0))
    assert [(prediction.frame, prediction.seconds) for prediction in listed] == [
        (n, pytest.approx(n / 10)) for n in range(5)
    ]
    assert not any(isinstance(prediction.source, Image.Image) for prediction in listed)
    assert listed[3][:0].plot().tobytes() == streamed[3].source.tobytes() != streamed[2].source.tobytes()


def test_a_stream_is_read_and_its_secrets_are_not_written(clip, monkeypatch, capsys):
    detector = create_detector()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=".")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://me:secret@127.0.0.1:{server.server_port}"
        try:
            entries = run_predict(detector, source=f"{url}/{clip}?token=secret")
            (error,) = detector.stream(f"{url}/none.mkv")
        finally:
            server.shutdown()
    assert len(entries) == 5
    assert Path("out/drawn/stream.mp4").exists()
    assert "none.mkv: cannot read" in str(error)
    assert "secret" not in Path("out/predictions.json").read_text() + str(error) + capsys.readouterr().out
    with pytest.raises(UserError, match="use stream"):
        detector.predict(0)


def test_the_command_and_the_api_filter_identically(photo):
    detections = [
        (0.6, 0.0, 0.9, 0.3, 0.9, 1),  # under its class's threshold
        (0.6, 0.6, 0.9, 0.9, 0.9, 2),  # of an excluded class
        (0.1, 0.1, 0.5, 0.5, 0.8, 0),
        (0.3, 0.1, 0.7, 0.5, 0.5, 0),  # overlaps the previous box
        (0.0, 0.6, 0.3, 0.9, 0.03, 0),
    ]
    detector = create_detector(detections, ("circle", "square", "triangle"))
    keys = {"threshold": {"circle": 0.02, "square": 1}, "classes": ["circle", "square"], "iou": 0.1}
    (prediction,) = detector.predict(photo, **keys)
    assert prediction.labels == ["circle", "circle"]
    assert prediction.scores.tolist() == pytest.approx([0.8, 0.03])
    overrides = ("threshold=circle:0.02,square:1", "classes=circle,square", "iou=0.1")
    for (entry,) in (run_predict(detector, source=photo, **keys), run_predict(detector, *overrides, source=photo)):
        assert entry["boxes"] == prediction.to_json()["boxes"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"threshold": 50}, "from 0 to 1"),
        ({"threshold": "high"}, "from 0 to 1"),
        ({"threshold": float("nan")}, "from 0 to 1"),
        ({"threshold": {"circle": -1}}, "from 0 to 1"),
        ({"threshold": {"circel": 0.5}}, "Did you mean 'circle'"),
        ({"classes": ["dog"]}, "Unknown class"),
        ({"iou": 0.99}, "at most"),
    ],
)
def test_invalid_options_are_rejected_before_iteration(photo, keys, message):
    detector = create_detector(classes=("circle", "square"))
    for method in (detector.predict, detector.stream):
        with pytest.raises(UserError, match=message):
            method(photo, **keys)


@given(st.integers(0, 10**6), st.floats(0.05, 0.9))
def test_suppress_overlaps_matches_torchvision(seed, iou):
    random = np.random.default_rng(seed)
    corners = random.uniform(0, 50, (30, 2))
    boxes = np.hstack([corners, corners + random.uniform(10, 50, (30, 2))])
    prediction = make_prediction(boxes, np.linspace(1, 0.1, 30), random.integers(2, size=30))
    kept = batched_nms(*map(torch.from_numpy, (prediction.boxes, prediction.scores, prediction.class_ids)), iou)
    iou_limits = np.where(np.eye(2), iou, np.inf)
    np.testing.assert_array_equal(suppress_overlaps(prediction, iou_limits).boxes, prediction.boxes[kept.numpy()])


@pytest.mark.parametrize("box_count", [0, 2])
def test_a_result_converts_to_a_table_to_supervision_and_to_jpeg(box_count):
    prediction = make_prediction([[1, 2, 30, 40], [50, 5, 90, 60]], [0.75, 0.5], [1, 0])[:box_count]
    expected = [["dog", 0.75, 1, 2, 30, 40], ["cat", 0.5, 50, 5, 90, 60]][:box_count]
    assert pd.DataFrame(prediction.table()).values.tolist() == expected
    converted = prediction.to_supervision()
    assert (converted.xyxy.tolist(), list(converted["class_name"])) == (prediction.boxes.tolist(), prediction.labels)
    assert Image.open(io.BytesIO(prediction._repr_jpeg_())).size == (200, 100)


@given(st.integers(0, 10**6))
def test_labels_never_occlude_small_objects(seed):
    random = np.random.default_rng(seed)
    corners = random.integers(0, 300, (25, 2))
    boxes = np.hstack([corners, corners + random.choice([8, 14, 40, 120], (25, 1))]).tolist()
    plain, labelled = (
        np.asarray(
            draw_boxes(
                Image.new("RGB", (900, 500)),
                [LabelledBox(box, text, (9, 255, 9), text[:3], text[:3]) for box in boxes],
                (900, 500),
            )
        )
        for text in ("", "goalkeeper 0.93")
    )
    is_occluded = (plain != labelled).any(2)
    assert is_occluded.any()
    for x1, y1, x2, y2 in (box for box in boxes if box[2] - box[0] < 20):
        assert is_occluded[y1:y2, x1:x2].mean() <= 3 * MAX_OCCLUDED_FRACTION  # a few labels may each touch it


def test_a_label_in_a_crowd_is_measured_only_against_its_neighbours(monkeypatch):
    monkeypatch.setattr(drawing, "compute_intersection", spy := Mock(wraps=drawing.compute_intersection))
    labelled_boxes = [
        LabelledBox((x, y, x + 30, y + 30), "a", (9, 255, 9)) for x in range(0, 800, 40) for y in range(0, 800, 40)
    ]
    draw_boxes(Image.new("RGB", (800, 800)), labelled_boxes, (800, 800))
    assert spy.call_count == len(labelled_boxes)
    assert max(len(call.args[1]) for call in spy.call_args_list) < 10


def test_a_misspelt_class_warns(recwarn):
    prediction = make_prediction([[1, 2, 30, 40]], [0.75], [1])
    assert (len(prediction[prediction.labels == "cat"]), len(recwarn)) == (0, 0)
    with pytest.warns(UserWarning, match="Did you mean 'dog'") as caught:
        assert (len(prediction[prediction.labels == "Dog"]), len(prediction[prediction.labels != "Dog"])) == (0, 1)
    assert [warning.filename for warning in caught] == [__file__] * 2


@pytest.mark.parametrize("operand", [1, ["cat", "dog"]])
def test_a_comparison_that_gives_no_mask_is_rejected(operand):
    prediction = make_prediction([[1, 2, 30, 40]], [0.75], [1])
    with pytest.raises(UserError, match="not a mask"):
        prediction[prediction.labels == operand]


def test_repr_is_one_line(photo, clip):
    detector = create_detector()
    prediction = make_prediction([[1, 2, 30, 40]] * 3, [0.9, 0.8, 0.7], [0, 1, 1])
    assert repr(prediction) == "<Prediction for an image, 200 x 100: dog 2, cat 1>"
    assert str(photo) in repr(detector.predict(photo)[0])
    assert repr(detector.predict(clip, 1)[2]) == "<Prediction for frame 2 of clip.mkv, 96 x 64: nothing>"


def test_the_summary_distinguishes_frames_from_images(photo, clip, capsys):
    write_file("in/photo.jpg", photo.read_bytes())
    write_file("in/clip.mkv", Path(clip).read_bytes())
    assert len(run_predict(create_detector(), source="in", draw=False)) == 6
    assert "in 1 image and 5 frames" in capsys.readouterr().out
