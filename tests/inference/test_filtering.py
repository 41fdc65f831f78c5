"""NMS across classes, the box limit, and thresholds by class name."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anchordet import Detector, UserError
from anchordet.config.autoconfig.class_overlap import find_overlapping_classes
from anchordet.data.record import CROWD, PLAIN, Record
from anchordet.metrics.box_pairs import find_overlapping_pairs
from anchordet.metrics.iou import compute_iou
from tests.helpers import write_image
from tests.mock_detector import create_detector, run_predict

IMAGE = np.zeros((40, 40, 3), np.uint8)
DOUBLE_LABEL = [(0.1, 0.1, 0.5, 0.5, 0.9, 0), (0.1, 0.11, 0.5, 0.5, 0.6, 1), (0.6, 0.6, 0.9, 0.9, 0.5, 1)]


@pytest.mark.parametrize(
    ("overlapping_classes", "options", "expected_scores"),
    [
        (None, {}, [0.9, 0.5]),
        ([], {}, [0.9, 0.5]),
        ([["cat", "dog"]], {}, [0.9, 0.6, 0.5]),
        ([["cat", "dog"]], {"agnostic_nms": True}, [0.9, 0.5]),
        ([], {"agnostic_nms": False}, [0.9, 0.6, 0.5]),
        ([], {"classes": ["dog"]}, [0.5]),
        ([], {"max_detections": 1}, [0.9]),
        ([], {"classes": ["dog"], "max_detections": 1}, [0.5]),
    ],
)
def test_one_object_gets_one_box_unless_the_labels_overlap(overlapping_classes, options, expected_scores):
    detector = create_detector(DOUBLE_LABEL, overlapping_classes=overlapping_classes)
    for (result,) in (detector.predict(IMAGE, **options), detector.stream(IMAGE, **options)):
        assert result.scores.tolist() == pytest.approx(expected_scores)
    assert len(next(detector.predict_unfiltered([IMAGE]))) == 3


def test_the_command_filters_results_and_prelabels():
    detector, source = create_detector(DOUBLE_LABEL), write_image("a.jpg")
    assert run_predict(detector, source=source, yolo=True)[0]["scores"] == [0.9, 0.5]
    assert len(Path("out/labels/a.txt").read_text().splitlines()) == 2
    assert run_predict(detector, "agnostic_nms=false", "max_detections=2", source=source)[0]["scores"] == [0.9, 0.6]


def test_results_are_not_truncated_to_keep():
    detections = [(x / 20, y / 20, (x + 1) / 20, (y + 1) / 20, 0.9, x % 2) for x in range(20) for y in range(20)]
    assert len(create_detector(detections).predict(IMAGE)[0]) == 400


@pytest.mark.parametrize("options", [{"max_detections": 0}, {"max_detections": 1.5}, {"agnostic_nms": "yes"}])
def test_invalid_options_are_rejected(options):
    with pytest.raises(UserError, match=next(iter(options))):
        create_detector().predict(IMAGE, **options)


@given(st.integers(0, 10**6), st.integers(0, 600), st.floats(0, 0.9))
def test_sweep_and_prune_finds_the_pairs_of_the_iou_matrix(seed, box_count, min_iou):
    random = np.random.default_rng(seed)
    corners = random.uniform(0, 200, (box_count, 2))
    boxes = np.hstack([corners, corners + random.uniform(5, 60, (box_count, 2))])
    expected = np.argwhere(np.triu(compute_iou(boxes[:, None], boxes) > min_iou, 1))
    assert sorted(find_overlapping_pairs(boxes, min_iou)[0].tolist()) == expected.tolist()


def create_record(offset, second_kind=PLAIN):
    boxes = np.array([[0, 0, 20, 20], [offset, 0, offset + 20, 20]], np.float32)
    return Record("a", "a", None, b"", 99, 99, ("rider", "person"), boxes, np.array([PLAIN, second_kind], np.uint8))


@pytest.mark.parametrize(
    ("overlap_count", "separate_count", "kind", "expected"),
    [
        (5, 45, PLAIN, [["person", "rider"]]),
        (1, 1, PLAIN, [["person", "rider"]]),
        (1, 30, PLAIN, []),
        (3, 500, PLAIN, []),
        (5, 0, CROWD, []),
    ],
)
def test_classes_overlap_only_if_it_is_more_than_an_annotation_error(overlap_count, separate_count, kind, expected):
    records = [create_record(1, kind)] * overlap_count + [create_record(12)] * separate_count
    assert find_overlapping_classes(records) == expected


def test_checkpoints_and_onnx_files_record_the_overlapping_classes(detector, exported):
    assert detector.config["overlapping_classes"] == Detector.load(exported["ckpt"]).config["overlapping_classes"] == []


@pytest.mark.parametrize("name", ["tench, Tinca tinca", "potter's wheel, 9:16", '"a" ${b} {c}\\', "猫", "7"])
def test_any_class_name_takes_a_threshold(name):
    detector = create_detector([(0, 0, 0.4, 0.4, 0.5, 1), (0.5, 0.5, 1, 1, 0.2, 0)], [name, "dog"])
    (entry,) = run_predict(detector, source=write_image("a.jpg"), threshold={name: np.float32(0.1), "dog": 0.6})
    assert entry["labels"] == detector.predict(IMAGE, {name: 0.1, "dog": 0.6})[0].labels == [name]


@pytest.mark.parametrize("text", ["tench, Tinca tinca:0.1,dog:0.6", "{'tench, Tinca tinca': 0.1, dog: 0.6}"])
def test_a_typed_threshold_may_have_commas_in_a_name(text):
    detector = create_detector([(0, 0, 0.4, 0.4, 0.5, 1), (0.5, 0.5, 1, 1, 0.2, 0)], ["tench, Tinca tinca", "dog"])
    assert run_predict(detector, f"threshold={text}", source=write_image("a.jpg"))[0]["scores"] == [0.2]
    with pytest.raises(UserError, match="every class needs a score"):
        run_predict(detector, "threshold=dog:0.5,cat", source="a.jpg")


def test_results_can_be_searched_for_in_a_list():
    results = create_detector(DOUBLE_LABEL).predict([IMAGE] * 3)
    assert [results.index(result) for result in results] == [0, 1, 2]
    assert results[0] not in results[1:]


def test_the_constructor_names_load_for_a_path():
    with pytest.raises(UserError, match=r"Detector\.load\('model\.onnx'\)"):
        Detector("model.onnx")
