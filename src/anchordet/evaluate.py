"""`anchordet evaluate`."""

import json
from pathlib import Path
from typing import Any

from anchordet.cli.main import main
from anchordet.config.composition import ConfigRequest
from anchordet.config.schema import EvaluateConfig
from anchordet.system.console import log_info
from anchordet.system.errors import UserError, import_optional
from anchordet.system.files import expand_path


def run(request: ConfigRequest) -> dict[str, Any]:
    """Score the checkpoints or result files of `request`, write the report, and return the metrics."""
    cfg = request.validate_config(EvaluateConfig)
    if (cfg.ckpt is None) == (cfg.detections is None):
        raise UserError("evaluate needs either ckpt=CHECKPOINT or detections=DIRECTORY.")
    if cfg.protocol == "coco":
        import_optional("faster_coco_eval", "coco")
    paths = cfg.ckpt or cfg.detections or []
    if "," in paths[0] and not expand_path(paths[0]).exists():
        raise UserError(f"{paths[0]} does not exist. To compare several, put them in brackets: [{paths[0]}]")
    sources = [str(expand_path(path).resolve()) for path in paths]
    request_summary = {
        "of": sources if len(sources) > 1 else sources[0],
        "data": [str(expand_path(root).resolve()) for root in cfg.data.roots],
        **{key: getattr(cfg, key) for key in ("split", "protocol", "count_trained", "image_size")},
    }
    if cfg.output_dir is not None:
        _check_no_overwrite(expand_path(cfg.output_dir), request_summary, sources)

    from anchordet.cli.output_directory import lock_output_directory
    from anchordet.evaluation.scoring import compute_scores, load_result_files, restrict_to_common, run_models
    from anchordet.reports.comparison import write_comparison
    from anchordet.reports.console import print_comparison, print_scores
    from anchordet.reports.evaluation import write_evaluation

    evaluations = run_models(request, cfg, paths) if cfg.ckpt else [load_result_files(cfg, path) for path in paths]
    evaluations = restrict_to_common(evaluations)
    scores = [compute_scores(evaluation, cfg.protocol) | {"request": request_summary} for evaluation in evaluations]

    with lock_output_directory(cfg.output_dir, "evaluate") as output_directory:
        _check_no_overwrite(
            output_directory, request_summary, sources
        )  # again, since another command may have written there meanwhile
        if len(evaluations) == 1:
            write_evaluation(output_directory, evaluations[0], result := scores[0])
            print_scores(result)
        else:
            print_comparison(result := write_comparison(output_directory, evaluations, scores))
    log_info(f"Report: {output_directory / 'report.html'}")
    return result | {"output_dir": str(output_directory)}


def _check_no_overwrite(output_directory: Path, request_summary: dict[str, Any], sources: list[str]) -> None:
    """Raise `UserError` if `output_directory` has results of anything but `request_summary`. `sources` are inputs."""
    names = ["metrics.json", "report.html", "images.csv", "detections"]
    names += [f"model-{number}" for number in range(1, len(sources) + 1) if len(sources) > 1]
    existing = [
        path for name in names if (path := output_directory / name).exists() and str(path.resolve()) not in sources
    ]
    try:
        is_repeated = json.loads((output_directory / "metrics.json").read_bytes())["request"] == request_summary
    except (OSError, ValueError, KeyError, TypeError):
        is_repeated = False
    if (output_directory / "checkpoints").is_dir():
        raise UserError(
            f"{output_directory} is a training run's directory, with its own metrics.json. "
            f"Try output_dir={output_directory / 'evaluation'}"
        )
    if existing and not is_repeated:
        raise UserError(f"{existing[0]} holds other results, which would be lost. Choose another output_dir=")


if __name__ == "__main__":
    main("evaluate")
