"""Run a model over labelled images, and list the labels that are likely to be wrong."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from anchordet.analysis.box_features import open_feature_extractor
from anchordet.analysis.label_issue_ranking import LabelIssue, rank_label_issues
from anchordet.analysis.reliability import measure_reliability
from anchordet.data.classes import collect_class_names, convert_to_proposals
from anchordet.data.record import Record
from anchordet.data.splits.fingerprints import TRAINED, is_unrecorded, match_fingerprints, unseal_fingerprints
from anchordet.evaluation.scoring import detect_images, find_common_classes
from anchordet.inference.detector import Detector
from anchordet.metrics.table import BoxTable


def find_label_issues(detector: Detector, records: list[Record], device: str) -> dict[str, Any]:
    """Return `suspects` and `reliability` for `summary.json`, for the classes that the model and the data share."""
    if all(record.difficult.all() for record in records):
        return {"suspects": [], "reliability": None}
    aligned = convert_to_proposals(records) if detector.config["model"]["proposals"] else records
    classes = find_common_classes(collect_class_names(aligned), detector.classes)
    # The other boxes count as difficult: they are never issues, and a detection on one is not a missing label.
    other_classes = {name for record in aligned for name in record.names} - set(classes)
    targets = BoxTable.from_records(aligned, range(len(aligned)), [*classes, *other_classes])
    targets = replace(targets, difficult=targets.difficult | (targets.label >= len(classes)))

    class_mapping = np.array([classes.index(name) if name in classes else -1 for name in detector.classes])
    fingerprints = unseal_fingerprints(detector.fingerprints, records) or detector.fingerprints
    is_trained = match_fingerprints(records, fingerprints) == TRAINED
    trained_mask = is_trained if fingerprints and not is_unrecorded(fingerprints) else None
    sizes = np.array([(record.width, record.height) for record in records])
    with open_feature_extractor(detector.engine, records, device) as extract_features:
        detections = detect_images(detector, [str(record.image) for record in records], range(len(records)))
        detections = detections.remap_indices(np.arange(len(records)), class_mapping)
        issues = rank_label_issues(
            detections, targets, len(classes), detector.threshold, sizes, is_trained, extract_features
        )
    names = [name for record in records for name in record.names]
    return {
        "suspects": [
            _serialise_issue(issue, records[issue.image], targets, names, detections, classes) for issue in issues
        ],
        "reliability": measure_reliability(
            detections, targets, classes, detector.threshold, len(records), trained_mask
        ),
    }


def _serialise_issue(
    issue: LabelIssue,
    record: Record,
    targets: BoxTable,
    names: Sequence[str],
    detections: BoxTable,
    classes: Sequence[str],
) -> dict[str, Any]:
    box = targets.boxes[issue.target_index].round(2).tolist() if issue.target_index >= 0 else None
    suggested_box = detections.boxes[issue.detection_index].round(2).tolist() if issue.detection_index >= 0 else None
    return {
        "image": record.image,
        "box": box or suggested_box,
        "cause": issue.cause,
        "label": names[issue.target_index] if box else None,
        "suggested_label": classes[issue.suggested_label] if issue.suggested_label >= 0 else None,
        "suggested_box": suggested_box,
        "file": record.file,
    }
