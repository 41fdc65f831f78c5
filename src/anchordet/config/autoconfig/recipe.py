"""The rules that turn a requested config into a resolved one."""

from collections.abc import Sequence
from math import ceil, inf
from typing import Any

from anchordet.config.autoconfig import model_size, scale
from anchordet.config.autoconfig.auxiliary_backbone import choose_auxiliary_backbone
from anchordet.config.autoconfig.class_overlap import find_overlapping_classes
from anchordet.config.schema import RunConfig, TrainConfig
from anchordet.data.record import Record
from anchordet.models.backbones.base import BLOCK_COUNT
from anchordet.system.devices import Hardware
from anchordet.system.errors import UserError

SMALL_DATASET_SIZE = 1000  # training images; below this the batch size is halved
TINY_DATASET_SIZE = 500  # below this `few_images_size` applies
MIN_COMPILE_IMAGES = 300_000
MIN_COMPILE_MINUTES = 10
CPU_PIXELS_PER_STEP = 300_000  # summed over a batch of crops
FLOPS_PER_PIXEL = 60_000  # training on one crop pixel takes as long as this many operations of a transformer
MIN_CPU_CROP_COUNT = 30_000  # in a CPU run with no limit given
TRAINER_LIMIT_KEYS = ("max_epochs", "max_steps", "max_time")


def apply_recipe(
    requested: TrainConfig, records: Sequence[Record], hardware: Hardware, has_colour: bool = True
) -> RunConfig:
    """Resolve the keys that depend only on the annotations and the hardware.

    Args:
        requested: The composed config.
        records: The training records. They may be empty if `requested.windows` is None.
        hardware: The devices of the run.
        has_colour: Whether the images are in colour.
    """
    _check_compatibility(requested)
    image_count = len(records)
    world_size = hardware.world_size
    is_pretrained = requested.backbone.get("pretrained", False)
    is_demo = requested.data.is_demo
    values = requested.model_dump()
    if requested.windows:
        values |= _resolve_crop_settings(requested, records, hardware)
    elif requested.model.sizes:
        values["model"] = model_size.apply_model_size(values["model"], requested.model.size or "full")

    cache_features = bool(requested.cache_features) and requested.frozen in (None, BLOCK_COUNT)
    if requested.frozen is None:
        pretrained_block_count = 2 if hardware.is_gpu or requested.windows else 3
        values["frozen"] = BLOCK_COUNT if cache_features else pretrained_block_count if is_pretrained else 0
    if requested.train_batch_norm is None:
        values["train_batch_norm"] = not is_pretrained and requested.init_from is None
    if values["image_size"] is None:
        is_tiny = 0 < image_count < TINY_DATASET_SIZE
        values["image_size"] = (is_tiny and requested.few_images_size) or requested.model.image_size
    size_per_process = (32 if hardware.is_gpu else 8) // (2 if image_count < SMALL_DATASET_SIZE else 1)
    batch_size = values["batch_size"] or world_size * size_per_process
    values |= {"cache_features": cache_features, "batch_size": ceil(batch_size / world_size) * world_size}
    if records and not has_limit(requested):
        min_epochs, min_samples = (50, 30_000) if hardware.is_gpu else (12, 10_000) if cache_features else (10, 3000)
        if requested.windows:
            min_epochs, min_samples = (200, 200_000) if hardware.is_gpu else (30, MIN_CPU_CROP_COUNT)
        values["epochs"] = 4 if is_demo and not hardware.is_gpu else max(min_epochs, ceil(min_samples / image_count))

    if requested.context and not requested.resume:
        budget = _estimate_flop_budget(requested, values, image_count, hardware) if is_pretrained and not is_demo else 0
        values["context"] = choose_auxiliary_backbone(requested.context, records, budget, hardware.is_gpu, has_colour)

    max_box_count = max((len(record.names) for record in records), default=0)
    for component in map(values["model"]["network"].get, ("postprocessor", "proposer")):
        if component and "keep" in component:
            component["keep"] = max(component["keep"], 2 * max_box_count)
    return RunConfig.model_validate(values | {"overlapping_classes": find_overlapping_classes(records)})


def _check_compatibility(config: TrainConfig) -> None:
    """Raise a UserError for keys that exclude each other."""
    if config.latency_ms and not config.model.sizes:
        raise UserError(f"latency_ms= needs model=nano. model={config.model.name} comes in one size.")
    crop_conflicts = {
        "cache_features": config.cache_features,
        "keep_aspect=false": not config.keep_aspect,
        "anchors=fit": config.anchors == "fit",
        "augment.crop=false": not config.augment.crop,
        "augment.zoom_out=false": not config.augment.zoom_out,
    }
    if config.windows and (key := next(filter(crop_conflicts.get, crop_conflicts), None)):
        raise UserError(
            f"model={config.model.name} trains on crops, which rules out {key}. "
            "Omit that key, or choose another model, such as model=ssd7x7."
        )
    if config.teacher and not config.windows:
        raise UserError("teacher= needs a student that trains on crops: model=nano or model=auto.")
    if config.distillation and (config.teacher or not config.windows):
        raise UserError("distillation needs model=auto or model=nano, and cannot be combined with teacher=.")
    if config.context and not config.windows:
        raise UserError("context needs a model that trains on crops, such as model=auto.")
    if config.cache_features is True and config.frozen not in (None, BLOCK_COUNT):
        raise UserError(f"cache_features=true freezes the whole backbone, so it cannot go with frozen={config.frozen}.")


def _resolve_crop_settings(requested: TrainConfig, records: Sequence[Record], hardware: Hardware) -> dict[str, Any]:
    assert requested.windows
    box_sizes = scale.measure_box_sizes(records)
    model = requested.model.model_dump()
    image_size = requested.image_size or scale.choose_image_size(box_sizes)
    if requested.model.sizes:
        size, image_size = model_size.choose_model_and_image_size(box_sizes, requested.model.size, requested.image_size)
        model = model_size.apply_model_size(model, size)
    crop_size = requested.windows.size or min(scale.choose_crop_size(box_sizes, image_size), model["max_crop_size"])
    crop_config = {
        "size": crop_size,
        "mosaic": scale.choose_mosaic_probability(box_sizes, image_size, crop_size),
        "wide": scale.choose_wide_probability(image_size, crop_size),
        "settle": scale.choose_settle_fraction(box_sizes),
        "coarse_scales": scale.choose_coarse_scales(records, image_size, crop_size),
        **requested.windows.model_dump(exclude_none=True),
        "image_sides": scale.measure_image_sides(records),
    }
    crop_config["coarse_scales"].sort(reverse=True)
    size_per_process = 64 if hardware.is_gpu else max(4, round(CPU_PIXELS_PER_STEP / crop_size**2))
    batch_size = requested.batch_size or size_per_process * hardware.world_size
    return {"model": model, "image_size": image_size, "windows": crop_config, "batch_size": batch_size}


def _estimate_flop_budget(
    requested: TrainConfig, values: dict[str, Any], image_count: int, hardware: Hardware
) -> float:
    """Return the floating-point operations that one process has time for in a run on crops."""
    epochs = values["epochs"] or getattr(requested.trainer, "max_epochs", None) or -1  # -1 is Lightning's "no limit"
    steps = getattr(requested.trainer, "max_steps", None) or -1
    limits = [count for count in (epochs * image_count, steps * values["batch_size"]) if count > 0]
    crop_count = min(limits, default=inf if requested.minutes else MIN_CPU_CROP_COUNT)
    flops = crop_count / hardware.world_size * values["windows"]["size"] ** 2 * FLOPS_PER_PIXEL
    return min(flops, 60 * (requested.minutes or inf) * hardware.flops_per_second)


def has_limit(config: TrainConfig) -> bool:
    """Return whether `config` limits the run by epochs, steps or time."""
    limits = [getattr(config.trainer, name, None) for name in TRAINER_LIMIT_KEYS]
    return any(limit is not None for limit in (config.epochs, config.minutes, *limits))


def should_compile(config: RunConfig, image_count: int, hardware: Hardware, is_single_graph: bool) -> bool:
    """Evaluate `trainer.compile`. The stored config keeps `auto`, since a run may resume on other hardware."""
    if config.trainer.compile != "auto":
        return config.trainer.compile
    epochs = config.epochs or getattr(config.trainer, "max_epochs", None) or (inf if config.minutes else 0)
    is_long_run = epochs * image_count >= MIN_COMPILE_IMAGES and (config.minutes or inf) >= MIN_COMPILE_MINUTES
    return is_long_run and is_single_graph and hardware.can_compile
