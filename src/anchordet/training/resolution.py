"""`resolve_config`: the one function that decides a run's settings."""

from collections.abc import Sequence
from dataclasses import asdict
from inspect import signature
from pathlib import Path
from typing import Any

from anchordet.analysis.colour import has_colour_images
from anchordet.analysis.mirror_symmetry import assess_flip_safety
from anchordet.checkpoints.format import Checkpoint
from anchordet.checkpoints.transfer import check_same_backbone
from anchordet.config.autoconfig.recipe import apply_recipe
from anchordet.config.autoconfig.scale import collect_object_boxes
from anchordet.config.builder import build_network, check_pretrained_weights, get_builtin_class
from anchordet.config.schema import RunConfig, TrainConfig
from anchordet.data.dataset import TrainingData
from anchordet.data.images.decoding import measure_intensity
from anchordet.data.images.intensity import Intensity, fit_range
from anchordet.data.record import Record
from anchordet.system.console import log_info
from anchordet.system.devices import Hardware, use_seed
from anchordet.system.errors import UserError
from anchordet.training.latency import fit_latency_limit

INTENSITY_SAMPLE_COUNT = 200  # images


def resolve_config(
    requested: TrainConfig, source: Checkpoint | None, dataset: TrainingData | None, hardware: Hardware
) -> RunConfig:
    """Return the frozen config of a run, or raise a UserError if the run cannot start. Downloads nothing.

    Args:
        requested: The composed config, in which None and `auto` are unresolved.
        source: The checkpoint of `resume` or `init_from`.
        dataset: The training data, or None if the batches come from the user's own DataLoader.
        hardware: The devices of the run.
    """
    records = dataset.train if dataset else []
    requested = requested if dataset else _disable_dataset_options(requested)
    has_colour = bool(requested.context) and has_colour_images(records)
    config = apply_recipe(requested, records, hardware, has_colour)
    if requested.latency_ms and not requested.resume:
        requested = fit_latency_limit(requested, records, hardware)
        config = apply_recipe(requested, records, hardware, has_colour)
    if source:
        check_same_backbone(config, source)
    else:
        check_pretrained_weights(config)

    values = config.model_dump()
    if dataset:
        values |= {"data": dataset.settings, "label_map": asdict(dataset.label_map)}
    if config.teacher and (path := Path(config.teacher).expanduser()).is_file():
        values["teacher"] = str(path.resolve())  # the run may resume in another working directory
    if config.intensity_range is None:
        values["intensity_range"] = _fit_intensity(records)
    if config.augment.flip == "auto":
        if not (flip_safety := assess_flip_safety(records)):
            log_info(f"Flips are off, since {flip_safety.reason}.")
        values["augment"]["flip"] = bool(flip_safety)
    if not config.resume:
        values["backbone"] |= _resolve_backbone_options(config)
    if config.anchors == "fit" and not config.resume:
        with use_seed(config.seed):
            anchors = build_network(config, 1, pretrained=False).fit_anchors(collect_object_boxes(records))
        values["model"]["network"]["anchors"] |= {"scales": anchors.scales, "ratios": anchors.ratios}
    return RunConfig.model_validate(values)


def _disable_dataset_options(config: TrainConfig) -> TrainConfig:
    """Refuse the explicit keys that need a `DetectionData`, and turn off the model's defaults that do."""
    conflicts = {
        "teacher": config.teacher,
        "distillation": config.distillation,
        "latency_ms": config.latency_ms,
        "anchors=fit": config.anchors == "fit",
        "cache_features=true": config.cache_features is True,
        "context.backbone": config.context and config.context.backbone,
    }
    if keys := list(filter(conflicts.get, conflicts)):
        raise UserError(f"With your own DataLoader, omit {', '.join(keys)}, or pass a DetectionData instead.")
    return config.model_copy(update={"windows": None, "context": None, "cache_features": False})


def _fit_intensity(records: Sequence[Record]) -> Intensity:
    """Fit the intensity range to a sample of the images with objects. Background images may hold only noise."""
    paths = [str(record.image) for record in records if record.names]
    ranges = map(measure_intensity, paths[:: 1 + len(paths) // INTENSITY_SAMPLE_COUNT])
    intensity = fit_range([value_range for value_range in ranges if value_range])
    if not isinstance(intensity, str):
        log_info(f"Intensity range: samples from {intensity[0]:.6g} to {intensity[1]:.6g} become 0 to 255.")
    return intensity


def _resolve_backbone_options(config: RunConfig) -> dict[str, Any]:
    """Where the backbone has `train_large_kernels`, it is false only for pretrained weights with `frozen` above 0."""
    backbone_class = get_builtin_class(config.backbone)
    has_option = backbone_class and "train_large_kernels" in signature(backbone_class).parameters
    if not has_option or config.backbone.get("train_large_kernels") is not None:
        return {}
    return {"train_large_kernels": not config.backbone.get("pretrained") or config.frozen == 0}
