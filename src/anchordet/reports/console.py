"""Console output: a run's resolved settings, a model's scores, and a comparison of models."""

from collections.abc import Mapping, Sequence
from typing import Any

from anchordet.checkpoints.inheritance import get_backbone_name
from anchordet.config.autoconfig.recipe import TRAINER_LIMIT_KEYS
from anchordet.config.autoconfig.scale import measure_box_sizes
from anchordet.config.schema import RunConfig, TrainConfig
from anchordet.data.record import Record
from anchordet.metrics.summary import PROTOCOL_DESCRIPTIONS, format_scores, get_score_titles
from anchordet.reports.auxiliary_backbone_text import describe_auxiliary_backbone
from anchordet.system.console import format_count, log_info, print_table
from anchordet.system.devices import Hardware

CLASS_SCORE_KEYS = {"map": "ap", "ap50": "class_ap50", "ap50_95": "class_ap50_95"}


def print_run_summary(
    config: RunConfig, hardware: Hardware, train_records: Sequence[Record], requested: TrainConfig
) -> None:
    """Print the resolved `config`. `requested` is the config before resolution."""
    is_pretrained = config.backbone.get("pretrained") or config.init_from or config.resume
    input_size = f"{config.image_size} x {config.image_size} pixels"
    input_size = f"an area of {input_size}, at each image's aspect ratio" if config.keep_aspect else input_size
    model_name = config.model.name + (f" ({config.model.size})" if config.model.size else "")
    log_info(
        f"Model: {model_name} on {get_backbone_name(config)}{'' if is_pretrained else ' (random weights)'} "
        f"at {input_size}, {config.frozen} of 5 blocks frozen"
    )
    if config.windows:
        small, typical, large = (round(side * config.image_size) for side in measure_box_sizes(train_records)[:3])
        log_info(
            f"Scale: at that size a small box is {small} pixels, a typical one {typical} and a large one {large}, "
            f"so it trains on crops of {config.windows.size} pixels, {config.windows.mosaic:.0%} of them mosaics"
        )
        if scales := config.windows.coarse_scales:
            sizes = " and ".join(str(round(scale * config.image_size)) for scale in scales)
            log_info(f"Large objects: some boxes exceed a crop, so it also trains and predicts at image_size {sizes}")
    if requested.context or config.context:
        log_info(describe_auxiliary_backbone(config, hardware, train_records, requested.data.is_demo))
    if config.teacher:
        log_info(f"Teacher: feature distillation from {config.teacher}")
    limits = [f"{key}={value:g}" for key in ("epochs", "minutes") if (value := getattr(config, key))] + [
        f"{key}={value}" for key in TRAINER_LIMIT_KEYS if (value := getattr(config.trainer, key, None)) is not None
    ]
    precision = hardware.precision if config.trainer.precision == "auto" else config.trainer.precision
    log_info(
        f"Run: {' or '.join(limits)}, batches of {config.batch_size}, "
        f"{hardware.world_size} x {hardware.kind}, {precision}"
    )
    switches = (
        f"{key} {'on' if enabled else 'off'}"
        for key, enabled in config.augment
        if isinstance(enabled, bool) and not (config.windows and key in ("zoom_out", "crop"))
    )
    log_info(f"Augmentation: {', '.join(switches)}. If colour distinguishes the classes, set augment.colour=false")


def print_scores(scores: Mapping[str, Any]) -> None:
    """Print the result of `compute_metrics`, starting with the metric `scores["monitor"]`, or mAP without one."""
    monitor = scores.get("monitor")
    titles = get_score_titles(monitor)
    log_info(
        f"{format_scores(scores, monitor)} ({format_count(scores['images'], 'image')}; "
        f"mAP is {PROTOCOL_DESCRIPTIONS[scores['protocol']]})"
    )
    if monitor:
        log_info(f"{next(iter(titles.values()))} is model.monitor, the metric that selects best.ckpt.")
    if "recall" in scores:
        recalls = [(n, f"{value:.4f}", f"{scores['average_recall'][n]:.4f}") for n, value in scores["recall"].items()]
        print_table(("proposals", "recall at IoU 0.5", "average recall"), recalls)

    f1 = scores.get("f1", scores["best_f1"])
    titles["map"] = f"AP ({scores['protocol']})"
    # Each column has the values by class, and the value over all classes.
    columns = {titles[key]: (scores[CLASS_SCORE_KEYS[key]], scores[key]) for key in titles if key in CLASS_SCORE_KEYS}
    columns |= {key: (scores[f"class_{key}"], f1[key]) for key in ("precision", "recall")}
    rows = [
        (name, count, *("-" if values[name] is None else f"{values[name]:.4f}" for values, _ in columns.values()))
        for name, count in scores["objects"].items()
    ]
    total_row = ("(all)", sum(scores["objects"].values()), *(f"{total:.4f}" for _, total in columns.values()))
    print_table(("class", "objects", *columns), [*rows, total_row])
    log_info(f"Precision and recall are at IoU 0.5 and score threshold {f1['threshold']:.3f}.")


def print_comparison(comparison: Mapping[str, Any]) -> None:
    """Print the result of `write_comparison`, starting with the first model's monitored metric."""
    models = comparison["models"]
    for model in models:
        if model["short_name"] != model["name"]:
            log_info(f"{model['short_name']}: {model['name']}")
    rows = [
        _format_comparison_row(model, key, title)
        for key, title in get_score_titles(models[0].get("monitor")).items()
        for model in models
        if key in model
    ]
    print_table(("", "score", f"gain over {models[0]['short_name']}", ""), rows)
    log_info(
        f"In brackets: 95% bootstrap intervals over the {format_count(comparison['images'], 'image')}. "
        f"mAP is {PROTOCOL_DESCRIPTIONS[comparison['protocol']]}."
    )
    log_info(comparison["verdict"])


def _format_comparison_row(model: Mapping[str, Any], key: str, title: str) -> tuple[str, ...]:
    interval = model["intervals"].get(key)
    gain = model["gains"].get(key)
    return (
        f"{title} of {model['short_name']}",
        f"{model[key]:.3f}" + (" ({:.3f} to {:.3f})".format(*interval) if interval else ""),
        "{:+.3f} ({:+.3f} to {:+.3f})".format(gain["value"], *gain["interval"]) if gain else "",
        gain["verdict"] if gain else "",
    )
