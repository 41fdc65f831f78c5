"""Write the report of `check`: dataset statistics, file problems and label issues."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from anchordet.analysis.label_source import LabelSource
from anchordet.data.record import Record
from anchordet.inference.drawing import get_class_colour
from anchordet.metrics.iou import compute_area, compute_intersection
from anchordet.reports.cards import (
    FALSE_NEGATIVE_COLOUR,
    FALSE_POSITIVE_COLOUR,
    TARGET_COLOUR,
    BoxOverlay,
    Card,
    embed_images,
)
from anchordet.reports.page import write_page
from anchordet.reports.reliability_text import describe_agreement, describe_reliability
from anchordet.system.console import format_count

SAMPLE_IMAGE_COUNT = 12
MAX_LABEL_ISSUES = 300
MAX_NEIGHBOURS = 20  # other labels drawn in the crop of a label issue
SIDE_BIN_EDGES = np.array([0, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8, np.inf])
RATIO_BIN_EDGES = np.array([0, 1 / 4, 1 / 2, 2 / 3, 1.5, 2, 4, np.inf])


def write_dataset_report(path: Path, summary: dict[str, Any], records: Sequence[Record]) -> None:
    """Write the HTML report of `summary`, the content of `summary.json`, and of the dataset's `records` to `path`."""
    normalised_boxes = np.concatenate([np.zeros((0, 4)), *(record.normalised_boxes for record in records)])
    boxes = np.concatenate([np.zeros((0, 4)), *(record.boxes for record in records)])
    aspect_ratios = (boxes[:, 2] - boxes[:, 0]) / (boxes[:, 3] - boxes[:, 1]).clip(1e-6)
    colours = {name: "rgb({} {} {})".format(*get_class_colour(label)) for label, name in enumerate(summary["classes"])}
    sample_cards = [
        Card(
            record,
            format_count(len(record.names), "object"),
            [
                BoxOverlay(box.tolist(), name, colours[name])
                for name, box in zip(record.names, record.boxes, strict=True)
            ],
        )
        for record in _select_samples(records, summary)
    ]
    records_by_image = {record.image: record for record in records}
    issues = summary.get("suspects", [])[:MAX_LABEL_ISSUES]
    label_source = LabelSource()
    issue_cards = [
        _build_issue_card(rank, issue, records_by_image[issue["image"]], label_source, summary["reliability"])
        for rank, issue in enumerate(issues, 1)
    ]
    write_page(
        path,
        "dataset.html",
        summary=summary,
        size_bins=_compute_histogram(np.sqrt(compute_area(normalised_boxes)), SIDE_BIN_EDGES, "{:.0%}"),
        aspect_ratio_bins=_compute_histogram(aspect_ratios, RATIO_BIN_EDGES, "{:.2g}"),
        overviews=embed_images(issue_cards + sample_cards),
        sample_cards=sample_cards,
        issue_cards=issue_cards,
        reliability=summary.get("reliability") and describe_reliability(summary["reliability"]),
        causes=Counter(issue["cause"] for issue in issues),
    )


def _build_issue_card(
    rank: int, issue: dict[str, Any], record: Record, label_source: LabelSource, reliability: dict[str, Any]
) -> Card:
    """Return a crop of `issue`, an entry of `suspects` in `summary.json`, that quotes its label file."""
    cause, label, suggested_label = issue["cause"], issue["label"], issue["suggested_label"]
    distances = np.abs(record.boxes - issue["box"]).max(1)
    overlays = []
    details = []
    if label:
        overlays.append(BoxOverlay(issue["box"], label, FALSE_POSITIVE_COLOUR))
        index = (distances + (np.array(record.names) != label)).argmin()  # equal boxes can differ in class
        details.append(("this label", label_source.quote_label(record, int(index))))
    if issue["suggested_box"]:
        overlays.append(BoxOverlay(issue["suggested_box"], suggested_label, FALSE_NEGATIVE_COLOUR, dashed=True))
        details.append(("predicted box", label_source.format_box(record, issue["suggested_box"])))
    if (name := suggested_label or label) in reliability["classes"]:
        details.append((f"the model on {name}", describe_agreement(reliability["classes"][name])))
    description = f"{label}, but predicted as {suggested_label}" if cause == "wrong class" else label or suggested_label
    tags = f"error {cause.replace(' ', '-')}"
    card = Card(record, f"{rank}. {cause}: {description}", overlays, is_crop=True, tags=tags, details=details)
    # Added after the crop region is fixed. They show whether the object already has a label.
    neighbours = record.boxes[(compute_intersection(record.boxes, np.array(card.region)) > 0) & (distances > 0.01)]
    card.overlays += [BoxOverlay(box, "", TARGET_COLOUR) for box in neighbours[:MAX_NEIGHBOURS].tolist()]
    return card


def _compute_histogram(values: np.ndarray, edges: np.ndarray, edge_format: str) -> list[tuple[str, int]]:
    names = [edge_format.format(edge) for edge in edges[1:-1]]
    titles = [f"under {names[0]}", *map("{} to {}".format, names, names[1:]), f"{names[-1]} and over"]
    return list(zip(titles, np.histogram(values, edges)[0].tolist(), strict=True))


def _select_samples(records: Sequence[Record], summary: dict[str, Any]) -> list[Record]:
    """Select records with annotation warnings first, then one for each of the rarest classes, then arbitrary ones."""
    warning_files = {note["file"] for note in summary["notes"]}
    shuffled = sorted(records, key=lambda record: record.digest)
    record_by_class = {name: record for record in shuffled for name in record.names}
    candidates = (
        [record for record in shuffled if record.file in warning_files][: SAMPLE_IMAGE_COUNT // 3]
        + [record_by_class[name] for name in sorted(record_by_class, key=summary["classes"].get)[:SAMPLE_IMAGE_COUNT]]
        + shuffled[:SAMPLE_IMAGE_COUNT]
    )
    return list({record.id: record for record in candidates}.values())[:SAMPLE_IMAGE_COUNT]
