"""`check ckpt=`: likely label errors."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from anchordet import Detector, UserError, run
from anchordet.analysis import box_features, leave_one_out
from anchordet.analysis.label_issue_ranking import rank_label_issues
from anchordet.analysis.label_issues import find_label_issues
from anchordet.analysis.reliability import measure_reliability
from anchordet.data.formats import voc
from anchordet.data.transforms.resizing import Resize
from anchordet.inference.prediction import Prediction
from anchordet.inference.runtimes.engine import Engine
from anchordet.metrics.overlaps import find_best_overlaps
from anchordet.metrics.table import BoxTable
from anchordet.reports.reliability_text import describe_reliability
from benchmarks import wrong_labels
from tests.helpers import read_records
from tests.metrics.helpers import sample_scene

IMAGE_COUNT = 40


def make_objects():
    """Three in each image, in a row, of three classes."""
    image, x = np.repeat(np.arange(IMAGE_COUNT), 3), np.tile([0, 40, 80], IMAGE_COUNT)
    label = np.random.default_rng(0).integers(0, 3, len(image))
    return BoxTable.from_detections(image, label, np.stack([x, 0 * x, x + 20, 0 * x + 20], 1), np.full(len(x), 0.9))


def rank_issues(predictions, targets, true_objects):
    def extract_features(boxes):
        """Return noisy one-hot features of the true class under each box, or of the background."""
        index, overlap = find_best_overlaps(boxes, boxes.image, true_objects, true_objects.image)
        features = torch.eye(4)[np.where(overlap > 0.2, true_objects.label[index], 3)].repeat(1, 4)
        return features + 0.1 * torch.randn_like(features)

    return rank_label_issues(
        predictions, targets, 3, 0.4, np.full((IMAGE_COUNT, 2), 200), np.ones(IMAGE_COUNT, bool), extract_features
    )


def test_each_cause_is_reported_and_correct_labels_are_not():
    true_objects, labels = make_objects(), make_objects()
    assert rank_issues(true_objects, labels, true_objects) == []
    labels.label[3] = (labels.label[3] + 1) % 3
    labels.boxes[6] += [10, 0, 10, 0]
    labels.boxes[9] += 150  # so the object has no label, and the label no object
    assert {tuple(issue) for issue in rank_issues(true_objects, labels, true_objects)} == {
        ("wrong class", 1, 3, -1, true_objects.label[3]),
        ("badly placed", 2, 6, 6, true_objects.label[6]),
        ("missing", 3, -1, 9, true_objects.label[9]),
        ("spurious", 3, 9, -1, -1),
    }


def test_memorised_wrong_class_is_reported():
    true_objects, labels = make_objects(), make_objects()
    labels.label[3] = (labels.label[3] + 1) % 3
    assert rank_issues(labels, labels, true_objects) == [("wrong class", 1, 3, -1, true_objects.label[3])]


def test_an_error_counts_for_more_in_a_training_image_with_few_labels():
    true_objects = make_objects()
    true_objects.label[:] = 0
    crowd = replace(true_objects[[0] * 40], boxes=np.tile([0.0, 100, 20, 120], (40, 1)))
    for crowded, sparse in ((0, 1), (1, 0)):
        everything = BoxTable.concatenate_tables([true_objects, replace(crowd, image=crowd.image + crowded)])
        labels = everything[~np.isin(np.arange(len(everything)), [0, 3])]
        assert [issue.image for issue in rank_issues(everything, labels, everything)] == [sparse, crowded]


@pytest.mark.parametrize(("detected_count", "level"), [(60, "high"), (30, "moderate"), (6, "low"), (0, "low")])
def test_trust_follows_the_models_recall_on_images_that_it_did_not_train_on(detected_count, level):
    labels, trained = make_objects(), np.arange(IMAGE_COUNT) < 20
    reliability = measure_reliability(labels[: 60 + detected_count], labels, "abc", 0.5, IMAGE_COUNT, trained)
    assert (reliability["level"], reliability["recall"], reliability["images"]) == (level, detected_count / 60, 20)
    assert reliability["precision"] == (1 if detected_count else None)
    assert f"it finds {detected_count / 60:.0%}" in describe_reliability(reliability)


def test_trust_is_limited_by_training_images_and_names_weak_classes():
    labels = make_objects()
    reliability = measure_reliability(
        labels[labels.label > 0], labels, "abc", 0.5, IMAGE_COUNT, np.ones(IMAGE_COUNT, bool)
    )
    assert (reliability["f1"] > 0.8, reliability["level"]) == (True, "moderate")
    assert "trained on 40" in describe_reliability(reliability)
    assert describe_reliability(reliability).endswith("Trust is low for a.")
    unknown = measure_reliability(labels, labels, "abc", 0.5, IMAGE_COUNT, None)
    assert (unknown["f1"], unknown["level"]) == (1, "moderate")
    assert "may have trained on" in describe_reliability(unknown)


def test_calibration_learns_which_classes_are_alike():
    predicted, labels = np.repeat([0, 0, 1, 2], [90, 10, 100, 100]), np.repeat([0, 1, 1, 2], [90, 10, 100, 100])
    probabilities = torch.from_numpy(
        leave_one_out.calibrate_logits(5 * np.eye(3, dtype=np.float32)[predicted], labels)
    ).softmax(1)
    assert probabilities[0].tolist() == pytest.approx([0.9, 0.1, 0], abs=0.02)


def test_difficult_boxes_and_crowds_are_not_issues():
    true_objects, labels = make_objects(), make_objects()
    labels = replace(labels, difficult=np.isin(np.arange(len(labels)), [0, 3]), crowd=np.arange(len(labels)) == 3)
    labels.label[0], labels.boxes[3] = 7, [0, 0, 200, 200]
    assert rank_issues(true_objects, labels[~np.isin(np.arange(len(labels)), [4, 5])], true_objects) == []


@given(st.integers(0, 10_000), st.integers(0, 30), st.integers(0, 12))
@pytest.mark.slow
def test_each_label_has_at_most_one_issue(seed, detections, boxes):
    predictions, targets = sample_scene(seed, detections, boxes)
    with np.errstate(all="raise", under="ignore"):
        issues = rank_issues(predictions, targets, make_objects())
    indices = [issue.target_index for issue in issues if issue.cause != "missing"]
    assert len(indices) == len(set(indices))
    assert not targets.difficult[indices].any()
    assert targets.image[indices].tolist() == [issue.image for issue in issues if issue.cause != "missing"]


@given(st.integers(0, 10_000))
def test_leave_one_out_ignores_the_samples_own_label(seed):
    rng = np.random.default_rng(seed)
    features, extra_features = torch.from_numpy(rng.normal(size=(30, 50))).half(), rng.normal(size=(30, 2))
    labels = rng.integers(0, 3, 30)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(leave_one_out, "LOGIT_SCALES", [1])
        before = leave_one_out.predict_leave_one_out(features, extra_features, labels, 3)
        patch.setattr(leave_one_out, "CHUNK_SIZE", 7)
        labels[0] = (labels[0] + 1) % 3
        after = leave_one_out.predict_leave_one_out(features, extra_features, labels, 3)
    assert after[0] == pytest.approx(before[0], abs=1e-3)
    assert np.abs(after[1:] - before[1:]).max() > 0.01


def test_check_points_at_a_removed_box_and_ignores_a_class_that_the_model_lacks(shapes, trained):
    shutil.copytree(shapes, "data")
    corrupted, renamed = [record for record in read_records("data") if record.id.startswith("train")][:2]
    for record, names in ((corrupted, corrupted.names[:-1]), (renamed, ["stranger"] * len(renamed.names))):
        kept = zip(names, record.boxes.tolist(), strict=False)
        voc.write_annotation(Path(record.file), Path(record.image), (record.width, record.height), kept)
    issues = run("check", "data.root=data", ckpt=trained["ckpt"], output_dir="out")["suspects"]
    assert json.loads(Path("out/summary.json").read_text())["suspects"] == issues
    removed = {"image": Path(corrupted.image).name, "box": corrupted.boxes[-1].tolist(), "cause": "missing"}
    assert wrong_labels.find_detected_errors([removed], issues, ("missing",), 3) == [removed]
    assert renamed.image not in [issue["image"] for issue in issues]


def test_check_reads_the_models_own_data_unless_told_otherwise(shapes, trained):
    assert run("check", ckpt=trained["ckpt"])["root"] == str(shapes)
    assert "suspects" not in run("check", f"data.root={shapes}", init_from=trained["ckpt"])
    for ckpt, message in (("absent.ckpt", "is not a file"), ("voc", "include none of the model's")):
        with pytest.raises(UserError, match=message):
            run("check", f"data.root={shapes}", ckpt=ckpt, output_dir="out")
    assert not Path("out").exists()


@pytest.mark.slow
def test_proposals_show_missing_labels_of_any_class(shapes):
    records = read_records(shapes)
    predictions = [
        Prediction(
            record.boxes,
            np.full(len(record.names), 0.9),
            np.zeros(len(record.names), int),
            ["object"],
            record.width,
            record.height,
        )
        for record in records
    ]
    config = {"model": {"proposals": True}}
    perfect = Detector(Engine(None, None, ["object"], 0.5, config, None, 1))
    perfect.predict_unfiltered = lambda _: predictions
    first = replace(records[0], names=(), boxes=records[0].boxes[:0], kinds=records[0].kinds[:0])
    issues = find_label_issues(perfect, [first, *records[1:]], "cpu")["suspects"]
    assert sorted(issue["box"] for issue in issues) == sorted(records[0].boxes.tolist())
    assert {(issue["cause"], issue["suggested_label"]) for issue in issues} == {("missing", "object")}


class PixelBackbone(torch.nn.Module):
    """An auxiliary backbone whose features are the pixels."""

    channels, runs = 3, 0

    def forward(self, images):
        self.runs += len(images)
        return images.float()


@pytest.mark.parametrize(("cache_bytes", "run_count"), [(1 << 30, 2), (1, 3)])
@pytest.mark.slow
def test_auxiliary_features_are_pooled_and_recomputed_only_when_the_cache_is_full(monkeypatch, cache_bytes, run_count):
    monkeypatch.setattr(box_features, "MAX_CACHE_BYTES", cache_bytes)
    for name in ("red", "blue"):
        image = Image.new("RGB", (200, 100))
        image.paste(name, (100, 0, 200, 50))
        image.save(path := Path(f"{name}.png"))
        voc.write_annotation(
            path.with_suffix(".xml"), path, image.size, [(name, [120, 10, 180, 40]), ("black", [0, 60, 60, 90])]
        )
    records = sorted(read_records("."), key=lambda record: record.id)
    boxes = BoxTable.from_records(records, [1, 0], ["red", "blue", "black"])
    engine = Engine(None, Resize(64), [], 0.5, {}, None, 1, auxiliary_backbone=PixelBackbone())
    with box_features.open_feature_extractor(engine, records, "cpu") as extract_features:
        pixels = np.stack([engine.resize.load_image(str(record.image))[0] for record in records])
        engine.auxiliary_backbone(torch.from_numpy(pixels).permute(0, 3, 1, 2))
        features = extract_features(boxes)
    assert features[:, -3:].tolist() == [[255, 0, 0], [0, 0, 0], [0, 0, 255], [0, 0, 0]]
    assert torch.equal(features[:, :-3], box_features.extract_box_features(records, "cpu", boxes))
    assert engine.auxiliary_backbone.runs == run_count


def test_benchmark_injects_the_errors_that_it_reports(shapes, monkeypatch):
    monkeypatch.setattr(wrong_labels, "INJECTED_COUNTS", dict.fromkeys(wrong_labels.INJECTED_COUNTS, 2))
    errors = {
        Path(error["image"]).stem: error["cause"] for error in wrong_labels.inject_errors(shapes, Path("copy"), 0)
    }
    before, changes = {record.id: record for record in read_records(shapes)}, {}
    for after in read_records("copy"):
        original = before[Path(after.image).stem]
        if len(after.names) != len(original.names):
            changes[original.id] = "missing" if len(after.names) < len(original.names) else "spurious"
        elif after.names != original.names or (after.boxes != original.boxes).any():
            changes[original.id] = "wrong class" if after.names != original.names else "badly placed"
    assert changes == errors
    assert len(errors) == 8
