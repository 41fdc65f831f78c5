"""Write the output of `evaluate` for several models: a comparison, and a subdirectory for each model."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path, PurePath
from typing import Any

from anchordet.evaluation.scoring import EvaluationInput
from anchordet.metrics.bootstrap import MIN_IMAGES, RESAMPLE_COUNT, compare_models
from anchordet.metrics.summary import PROTOCOL_DESCRIPTIONS, SCORE_TITLES, get_score_titles
from anchordet.reports.evaluation import write_evaluation
from anchordet.reports.page import write_page
from anchordet.system.files import write_json

SHARED_KEYS = ("split", "protocol", "images", "objects", "left_out", "request")
RELATIONS = {"better": "better than", "worse": "worse than", "within noise": "within noise of"}


def write_comparison(
    output_directory: Path, evaluations: Sequence[EvaluationInput], scores: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    """Compare `evaluations` of the same images and classes, given their `scores`. Return `metrics.json`'s content."""
    baseline = evaluations[0]
    detections = [evaluation.detections for evaluation in evaluations]
    bootstrap_results = compare_models(scores, detections, baseline.targets, len(baseline.classes))
    short_names = shorten_names([evaluation.name for evaluation in evaluations])
    models: list[dict[str, Any]] = [
        {"name": evaluation.name, "short_name": short_names[index], "folder": f"model-{index + 1}"}
        | {key: value for key, value in scores[index].items() if key not in SHARED_KEYS}
        | bootstrap_results[index]
        for index, evaluation in enumerate(evaluations)
    ]
    verdict = format_verdict(models, scores[0]["images"])
    comparison = {key: scores[0][key] for key in SHARED_KEYS} | {"models": models, "verdict": verdict}
    write_json(output_directory / "metrics.json", comparison)
    for model, evaluation, model_scores in zip(models, evaluations, scores, strict=True):
        (output_directory / model["folder"]).mkdir(exist_ok=True)
        write_evaluation(output_directory / model["folder"], evaluation, model_scores)
    write_page(
        output_directory / "report.html",
        "comparison.html",
        scores=comparison,
        root=baseline.root,
        max_gain=max(abs(end) for model in models for gain in model["gains"].values() for end in gain["interval"]) or 1,
        protocol=PROTOCOL_DESCRIPTIONS[str(comparison["protocol"])],
        titles=get_score_titles(models[0].get("monitor")),
        resample_count=RESAMPLE_COUNT,
    )
    return comparison


def shorten_names(paths: Sequence[str]) -> list[str]:
    """Drop `checkpoints`, and the leading and trailing components common to all `paths`. Duplicates are numbered."""
    parts = [[part for part in PurePath(path).parts if part != "checkpoints"] or [path] for path in paths]
    for _ in ("leading", "trailing"):
        columns = list(zip(*parts, strict=False))[:-1]  # every name keeps at least one component
        common_count = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
        parts = [components[common_count:][::-1] for components in parts]
    names = [str(PurePath(*components)) for components in parts]
    return [f"{name} ({number})" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]


def format_verdict(models: Sequence[Mapping[str, Any]], image_count: int) -> str:
    """Compare each of `models` with the first in one sentence, by mAP and AP50-95.

    AP50 replaces mAP if that has no interval.
    """
    if image_count < MIN_IMAGES:
        return f"No verdict: a comparison needs {MIN_IMAGES} images, and this one has {image_count}."
    clauses = []
    for model in models[1:]:
        gains_by_verdict = defaultdict(list)
        for key in ("map" if "map" in model["gains"] else "ap50", "ap50_95"):
            gain = model["gains"][key]
            gains_by_verdict[gain["verdict"]].append(f"{SCORE_TITLES[key]} ({gain['value']:+.3f})")
        relations = (
            f"{RELATIONS[verdict]} {'it' if index else models[0]['short_name']} in {' and '.join(gains)}"
            for index, (verdict, gains) in enumerate(gains_by_verdict.items())
        )
        clauses.append(f"{model['short_name']} is {', but '.join(relations)}")
    return "; ".join(clauses) + "."
