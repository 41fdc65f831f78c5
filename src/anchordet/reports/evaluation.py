"""Write the output of `evaluate` for one model: `metrics.json`, result files, `images.csv` and `report.html`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anchordet.evaluation.result_files import write_results
from anchordet.evaluation.scoring import EvaluationInput
from anchordet.metrics.error_analysis import ErrorAnalysis
from anchordet.metrics.outcomes import OUTCOME_KINDS, Outcomes, compute_outcomes
from anchordet.metrics.summary import PROTOCOL_DESCRIPTIONS, get_scalar_scores, get_score_titles
from anchordet.metrics.voc import DetectionMatches, match_detections
from anchordet.reports.advice import ERROR_DESCRIPTIONS, suggest_remedies
from anchordet.reports.cards import embed_images
from anchordet.reports.error_examples import ErrorExamples
from anchordet.reports.image_counts import count_outcomes, write_csv
from anchordet.reports.page import write_page
from anchordet.system.files import expand_path, write_json

MAX_MATRIX_CLASSES = 30
SLIDER_STEPS = 100
MAX_CURVE_POINTS = 120


def write_evaluation(output_directory: Path, evaluation: EvaluationInput, scores: dict[str, Any]) -> None:
    """Write the files for `evaluation` and its `scores`, the content of `metrics.json`, to `output_directory`."""
    detections, targets = evaluation.detections, evaluation.targets
    records, classes = evaluation.records, evaluation.classes
    write_json(output_directory / "metrics.json", scores)
    results_directory = output_directory / "detections"
    if results_directory.resolve() != expand_path(evaluation.name).resolve():  # never overwrite the input
        image_ids = [record.id for record in records]
        write_results(results_directory, evaluation.split, detections, image_ids, classes, evaluation.proposals)

    analysis = ErrorAnalysis(detections, targets, match_detections(detections, targets, len(classes)))
    outcomes = compute_outcomes(analysis)
    threshold = scores.get("f1", scores["best_f1"])["threshold"]
    image_counts = count_outcomes(outcomes, threshold, len(records))
    write_csv(output_directory / "images.csv", records, image_counts)

    # Scores in result files can lie outside [0, 1].
    steps = np.linspace(detections.score.min(initial=0), detections.score.max(initial=1), SLIDER_STEPS + 1).round(6)
    thresholds = np.union1d(steps, [threshold])
    confusion = _build_confusion_matrix(len(classes), outcomes, thresholds, threshold)
    examples = ErrorExamples(evaluation, targets, outcomes, thresholds, threshold)
    worst_images = examples.select_worst_images(image_counts["missed"] + image_counts["false"])
    crops, required_crops = examples.select_crops(confusion["labels"])
    overviews = embed_images(list(dict.fromkeys(worst_images + required_crops + crops)))  # in order of priority
    image_areas = np.array([record.width * record.height for record in records])
    write_page(
        output_directory / "report.html",
        "evaluation.html",
        evaluation=evaluation,
        scores=scores,
        scalar_scores=get_scalar_scores(scores),
        titles=get_score_titles(scores.get("monitor")),
        protocol=PROTOCOL_DESCRIPTIONS[scores["protocol"]],
        initial_step=int(np.searchsorted(thresholds, threshold)),
        totals=_format_totals(outcomes, thresholds),
        errors=_build_error_rows(
            analysis.compute_map_losses(threshold), suggest_remedies(evaluation.config), outcomes, thresholds
        ),
        classes=_build_class_rows(classes, scores["ap"], analysis.matches, outcomes, thresholds),
        sizes=analysis.compute_map_by_size(image_areas) if image_areas.all() else {},
        confusion=confusion,
        worst_images=[card for card in worst_images if card.src],
        crops=crops,
        overviews=overviews,
    )


def _format_totals(outcomes: Outcomes, thresholds: NDArray) -> dict[str, list[str]]:
    """Return the threshold, F1, precision and recall at each of `thresholds`."""
    true_positives, false_positives, false_negatives = (
        outcomes.count_by_threshold(mask, thresholds)[0]
        for mask in (outcomes.is_true_positive, outcomes.is_false_positive, outcomes.is_false_negative)
    )
    detection_counts = true_positives + false_positives
    columns = {
        "threshold": thresholds,
        "F1": 2 * true_positives / (detection_counts + true_positives + false_negatives),
        "precision": np.where(detection_counts > 0, true_positives / detection_counts.clip(1), np.nan),
        "recall": true_positives / (true_positives + false_negatives),
    }
    return {
        name: ["no detections" if np.isnan(value) else f"{value:.3f}" for value in values]
        for name, values in columns.items()
    }


def _count_errors(
    outcomes: Outcomes, thresholds: NDArray, detection_groups: NDArray, target_groups: NDArray, group_count: int
) -> list[dict]:
    """Return each group's `false_positives` and `false_negatives` at each of `thresholds`."""
    false_positives = outcomes.count_by_threshold(outcomes.is_false_positive, thresholds, detection_groups, group_count)
    false_negatives = outcomes.count_by_threshold(outcomes.is_false_negative, thresholds, target_groups, group_count)
    return [
        {"false_positives": false_positives[group].tolist(), "false_negatives": false_negatives[group].tolist()}
        for group in range(group_count)
    ]


def _build_error_rows(
    losses: dict[str, float], remedies: dict[str, str], outcomes: Outcomes, thresholds: NDArray
) -> list[dict]:
    """Return a table row for each error kind, by descending AP50 loss."""
    counts = _count_errors(outcomes, thresholds, outcomes.kind, outcomes.kind, len(OUTCOME_KINDS))
    rows = [
        {"kind": kind, "index": index, "loss": losses[kind], **counts[index]}
        | {"description": ERROR_DESCRIPTIONS[kind], "remedy": remedies[kind]}
        for index, kind in enumerate(OUTCOME_KINDS)
        if kind in losses
    ]
    return sorted(rows, key=lambda row: -row["loss"])


def _build_class_rows(
    classes: Sequence[str], class_ap: dict[str, Any], matches: DetectionMatches, outcomes: Outcomes, thresholds: NDArray
) -> list[dict]:
    """Return a table row for each class that has targets, by ascending AP."""
    counts = _count_errors(outcomes, thresholds, outcomes.predicted_label, outcomes.target_label, len(classes))
    rows = [
        {"label": label, "name": name, "ap": class_ap[name], "curve": _format_pr_curve(matches, label), **counts[label]}
        for label, name in enumerate(classes)
        if class_ap[name] is not None
    ]
    return sorted(rows, key=lambda row: row["ap"])


def _format_pr_curve(matches: DetectionMatches, label: int) -> str:
    """Return the precision-recall curve of the class `label` as the points of an SVG polygon in a 100 x 100 box."""
    recall, precision = matches.compute_pr_curve(label)
    if not len(recall):
        return ""
    indices = np.unique(np.linspace(0, len(recall) - 1, MAX_CURVE_POINTS).astype(int))
    points = [(0, 0), (0, precision[0]), *zip(recall[indices], precision[indices], strict=True), (recall[-1], 0)]
    return " ".join(f"{100 * x:.1f},{100 - 100 * y:.1f}" for x, y in points)


def _build_confusion_matrix(
    class_count: int, outcomes: Outcomes, thresholds: NDArray, initial_threshold: float
) -> dict[str, Any]:
    """Return the matrix of the `MAX_MATRIX_CLASSES` classes with the most errors. The last label, -1, is background."""
    errors = outcomes[~outcomes.is_true_positive & outcomes.select_at_threshold(initial_threshold)]
    error_labels = np.concatenate([errors.target_label, errors.predicted_label])
    error_counts = np.bincount(error_labels[error_labels >= 0], minlength=class_count)
    labels = [*np.sort(np.argsort(-error_counts, kind="stable")[:MAX_MATRIX_CLASSES]).tolist(), -1]
    size = len(labels)
    matrix_indices = np.full(class_count + 1, -1)
    matrix_indices[labels] = np.arange(size)
    rows, columns = matrix_indices[outcomes.target_label], matrix_indices[outcomes.predicted_label]
    counts = outcomes.count_by_threshold((rows >= 0) & (columns >= 0), thresholds, rows * size + columns, size * size)
    return {
        "labels": labels,
        "rows": counts.reshape(size, size, -1).tolist(),
        "is_truncated": class_count > MAX_MATRIX_CLASSES,
    }
