"""Object ids and counts, on synthetic detections with known ground truth."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from anchordet import Detector, UserError, run
from anchordet.inference.filtering import DetectionFilter
from anchordet.inference.prediction import Prediction
from anchordet.inference.tracking.tracker import Tracker
from anchordet.inference.video.frames import VideoWriter
from tests.mock_detector import create_detector

CLASSES = ["cat", "dog"]


def track_frames(frames, threshold=0.5, size=30, fps=30, overlapping_classes=None):
    """Each frame is a list of (x, y, score, class)."""
    detection_filter = DetectionFilter(CLASSES, threshold, 0.6, overlapping_classes=overlapping_classes)
    tracker = Tracker(detection_filter, fps)
    results = []
    for objects in frames:
        values = np.array(sorted(objects, key=lambda item: -item[2]), np.float32).reshape(-1, 4)
        boxes = np.hstack([values[:, :2], values[:, :2] + size])
        results.append(
            tracker.update(Prediction(boxes, values[:, 2], values[:, 3].astype(np.int64), CLASSES, 640, 480))
        )
    return results


@pytest.mark.parametrize("threshold", [0.1, 0.5])
def test_objects_keep_their_ids_through_a_crossing_and_an_occlusion(threshold):
    def get_objects(t):
        both = [(4 * t, 100, 1.8 * threshold, 0), (400 - 4 * t, 110, 1.6 * threshold, 1)]
        return [] if 70 < t < 85 else both

    results = track_frames(map(get_objects, range(100)), threshold)
    assert results[10].ids.tolist() == results[-1].ids.tolist() == [1, 2]
    assert results[-1].counts == {"cat": 1, "dog": 1}
    assert results[-1][1:].table()["id"].tolist() == [2]


@pytest.mark.parametrize(("step", "bar_width"), [(2, 80), (3, 120), (5, 160)])
def test_an_object_whose_box_shrinks_behind_an_occluder_keeps_its_id(step, bar_width):
    """The shrinking box halves a Kalman filter's velocity, so a longer `lost_track_buffer` alone loses the object."""
    tracker = Tracker(DetectionFilter(CLASSES, 0.5, 0.6))
    for x in range(100, 560, step):
        visible_spans = [(x, min(x + 40, 250)), (max(x, 250 + bar_width), x + 40)]
        boxes = np.array([[x1, 100, x2, 140] for x1, x2 in visible_spans if x2 - x1 >= 8], np.float32).reshape(-1, 4)
        scores = np.full(len(boxes), 0.9, np.float32)
        result = tracker.update(Prediction(boxes, scores, np.zeros(len(boxes), np.int64), CLASSES, 640, 480))
    assert (result.ids.tolist(), result.counts) == ([1], {"cat": 1})


def test_an_entering_object_is_not_linked_to_one_that_left():
    frames = [[(490 + 4 * t, 100, 0.9, 0)] for t in range(30)] + [[]] * 20
    frames += [[(610 - 4 * t, 110, 0.9, 0)] for t in range(30)]
    assert track_frames(frames)[-1].counts == {"cat": 2}


def test_low_scores_continue_a_track_but_start_none():
    results = track_frames([[(t, 0, 0.9 if t < 10 else 0.4, 0), (300, 300, 0.4, 1)] for t in range(100)])
    assert (results[-1].ids.tolist(), results[-1].counts) == ([1], {"cat": 1})


def test_a_short_track_is_not_counted_and_an_unstable_class_is_counted_once():
    def get_objects(t):
        return [(t, 0, 0.9, t < 8), (t + 1, 0, 0.6, t >= 8), *[(300, 300, 0.9, 1)] * (20 <= t < 24)]

    assert track_frames(map(get_objects, range(40)))[-1].counts == {"cat": 1}


@pytest.mark.parametrize(("fps", "size", "step"), [(10, 13, 20), (30, 8, 40), (5, 13, 60), (1, 30, 90), (0.2, 30, 2)])
def test_fast_objects_keep_their_ids_at_any_frame_rate(fps, size, step):
    frames = [[(6 + step * t, y, 0.9, 0) for y in (50, 150, 250)] for t in range(min(30, 630 // step))]
    del frames[-2][1]  # a missed detection
    results = track_frames(frames, size=size, fps=fps)
    assert results[-1].counts == {"cat": 3}
    assert results[-3].ids.tolist() == results[-1].ids.tolist() == [1, 2, 3]


def test_objects_that_follow_each_other_on_a_fast_conveyor_are_each_counted():
    def get_objects(t):
        positions = [(25 * (t - 3 * index), 40 + 37 * (index % 4)) for index in range(12)]
        return [(x, y, 0.9, 0) for x, y in positions if 0 <= x < 630]

    assert track_frames(map(get_objects, range(70)), size=13, fps=10)[-1].counts == {"cat": 12}


def test_an_object_is_not_linked_to_a_neighbour_that_takes_its_position():
    frames = [[(30 + 20 * t, 100, 0.9, 0), (11 + 20 * t, 109, 0.9, 0)] for t in range(20)]
    assert track_frames(frames, size=13, fps=10)[-1].ids.tolist() == [1, 2]


def test_scattered_false_positives_are_not_linked_into_objects():
    random = np.random.default_rng(0)
    frames = [[(*random.uniform(0, 450, 2), 0.9, 0)] for _ in range(200)]
    assert track_frames(frames, size=13, fps=10)[-1].counts == {}


def test_classes_that_share_a_box_keep_their_own_ids():
    frames = [[(3 * t, 50, 0.8 + 0.1 * (t % 2), 0), (3 * t, 50, 0.85, 1)] for t in range(21)]
    results = track_frames(frames, overlapping_classes=[CLASSES])
    assert results[-1].counts == {"cat": 1, "dog": 1}
    assert len({pair for result in results[10:] for pair in zip(result.labels, result.ids, strict=True)}) == 2


def test_create_tracker_keeps_its_state_between_calls():
    detector, frame = create_detector([(0.1, 0.1, 0.5, 0.5, 0.1, 1)]), np.zeros((40, 40, 3), np.uint8)
    tracker = detector.create_tracker()
    results = [tracker.update(detector.predict(frame, 0.05)[0]) for _ in range(10)]  # under the model's threshold
    assert (results[-1].ids.tolist(), results[-1].counts) == ([1], {"dog": 1})
    assert detector.predict([frame] * 10, 0.05, track=True)[-1].counts == {"dog": 1}
    with pytest.raises(UserError, match="one Prediction"):
        tracker.update(detector.predict(frame))


@pytest.mark.parametrize("shape", [(40, 40, 3), (4, 40, 40, 3)])
def test_tracking_in_separate_calls_names_create_tracker(shape):
    detector = create_detector()
    for method in (detector.predict, detector.stream):
        with pytest.raises(UserError, match=r"create_tracker\(\)"):
            method(np.zeros(shape, np.uint8), track=True)


def test_the_command_and_the_api_count_each_video_separately(trained, shapes):
    photo = Image.open(shapes / "JPEGImages/train_0000.jpg")
    for name in ("in/a.mp4", "in/b.mp4"):
        with VideoWriter(Path(name)) as writer:
            for index in range(12):
                writer.write_frame(photo.rotate(0, translate=(index // 2, 0)), index / 30)
    counts = run("predict", ckpt=trained["ckpt"], source="in", track=True, output_dir="out", trainer="cpu")["counts"]
    last = Detector.load(trained["ckpt"], "cpu").predict("in", track=True)[-1]
    assert (
        counts
        == json.loads(Path("out/counts.json").read_text())
        == dict.fromkeys(("in/a.mp4", "in/b.mp4"), last.counts)
    )
    assert sum(last.counts.values()) >= 1
    assert json.loads(Path("out/predictions.json").read_text())[-1]["ids"] == last.ids.tolist()
    with pytest.raises(UserError, match="in a video"):
        run("predict", ckpt=trained["ckpt"], source=shapes / "JPEGImages", track=True)
