"""`anchordet check`. From Python it returns the problems; in a shell they also set the exit status to 1."""

from collections import Counter
from typing import Any

from anchordet.cli.main import main
from anchordet.config.composition import ConfigRequest
from anchordet.config.schema import CheckConfig
from anchordet.system.console import format_count, log_info, print_table
from anchordet.system.errors import UserError
from anchordet.system.files import expand_path, write_json


def run(request: ConfigRequest) -> dict[str, Any]:
    """Report on the dataset, and resolve the config as `train` would. Return the content of `summary.json`."""
    ckpt = request.validate_config(CheckConfig).ckpt  # refuses an invalid key before the slow imports

    from anchordet.analysis.dataset_statistics import compute_dataset_statistics
    from anchordet.analysis.label_issues import find_label_issues
    from anchordet.boxes.anchor_fitting import compute_coverage
    from anchordet.cli.output_directory import lock_output_directory
    from anchordet.config.autoconfig.scale import collect_object_boxes
    from anchordet.config.builder import build_network
    from anchordet.data.classes import expand_ignored_regions
    from anchordet.data.dataset import TrainingData, resolve_data_paths
    from anchordet.evaluation.provenance import get_provenance
    from anchordet.evaluation.scoring import list_devices, resolve_model_data
    from anchordet.inference.detector import Detector
    from anchordet.reports.console import print_run_summary
    from anchordet.reports.dataset import write_dataset_report
    from anchordet.training.distillation.pseudo_labels import check_teacher
    from anchordet.training.resolution import resolve_config
    from anchordet.training.trainer import create_run

    training_run, hardware = create_run(request.convert_to_training())
    requested = training_run.requested
    teacher = training_run.teacher
    directory = requested.output_dir and expand_path(requested.output_dir)
    if directory and (directory / "report.html").exists() and not (directory / "summary.json").exists():
        raise UserError(f"{directory / 'report.html'} is another command's report. Choose another output_dir=")
    settings = requested.data
    if ckpt:
        device = list_devices(requested.trainer)[0]
        detector = Detector.load(expand_path(ckpt), device, trust=requested.trust)
        settings = resolve_model_data(request, settings, ckpt, get_provenance(detector.config, detector.fingerprints))
    summary, records, train_records = compute_dataset_statistics(settings)
    if ckpt:
        summary |= {"ckpt": ckpt} | find_label_issues(detector, records, device)
    records = [expand_ignored_regions(record, []) for record in records]
    summary |= {"model": requested.model.name, "coverage": None, "fitted_coverage": None}

    config = None
    dataset = TrainingData(train_records or records, [], list(summary["classes"]), resolve_data_paths(settings))
    if not all(record.crowd.all() for record in records):
        if training_run.fingerprints and not (ckpt or summary["problems"]):
            dataset = training_run.load_dataset(settings)  # a source checkpoint or a teacher changes the split
        config = resolve_config(requested, training_run.source, dataset, hardware)
        if settings.unlabelled_path and not ckpt:
            check_teacher(dataset, teacher)
        network = build_network(config, 1, pretrained=False)
    if config and not config.windows:  # for a model that trains on crops, the scale is fitted to the anchors
        boxes = collect_object_boxes(records)
        summary["coverage"] = network.compute_anchor_coverage(boxes)
        summary["fitted_coverage"] = compute_coverage(
            network.fit_anchors(boxes), network.levels, network.input_spec.image_size, boxes
        )

    with lock_output_directory(requested.output_dir, "check") as output_directory:
        write_json(output_directory / "summary.json", summary)
        write_dataset_report(output_directory / "report.html", summary, records)

    _print_counts(summary)
    if config and not ckpt:  # with a checkpoint, this would be mistaken for a description of that model
        print_run_summary(config, hardware, dataset.train, requested)
    if not ckpt and all(record.crowd.all() for record in train_records):
        images = format_count(len(train_records), "training image")
        log_info(
            f"train would stop, since there are no objects in the {images}. "
            "Add labels, or choose other splits with data.train_split= and data.val_split="
        )
    _print_findings(summary)
    log_info(f"Report: {output_directory / 'report.html'}")
    return summary | {"output_dir": str(output_directory)}


def _print_counts(summary: dict[str, Any]) -> None:
    columns = [*summary["splits"].values(), summary]
    rows = [(name, *(column["classes"][name] for column in columns)) for name in summary["classes"]]
    print_table(("class", *summary["splits"], "all"), [("(images)", *(column["images"] for column in columns)), *rows])
    for line in summary["account"]:
        log_info(line)


def _print_findings(summary: dict[str, Any]) -> None:
    from anchordet.data.dataset import format_problems
    from anchordet.data.record import Problem
    from anchordet.reports.reliability_text import describe_reliability

    if summary["coverage"] is not None:
        log_info(
            f"{summary['model']}'s anchors cover {summary['coverage']:.0%} of the boxes at IoU 0.5; "
            f"with anchors=fit, {summary['fitted_coverage']:.0%}"
        )
    for kind, max_count in (("note", 10), ("problem", 100)):
        entries = [Problem(**entry) for entry in summary[f"{kind}s"]]
        log_info(format_count(len(entries), kind) + (f":\n{format_problems(entries, max_count)}" if entries else ""))
    if "ckpt" in summary:
        causes = Counter(issue["cause"] for issue in summary["suspects"])
        counts = ", ".join(f"{count:,} {cause}" for cause, count in causes.most_common())
        log_info(format_count(causes.total(), "label issue") + f", ranked in the report: {counts}" * bool(causes))
        if summary["reliability"]:
            log_info(describe_reliability(summary["reliability"]))


if __name__ == "__main__":
    main("check")
