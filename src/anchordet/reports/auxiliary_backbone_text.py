"""Explain whether a run has an auxiliary backbone (`context`), and the training budget that it requires."""

from collections.abc import Sequence
from math import ceil, inf

from anchordet.analysis.colour import has_colour_images
from anchordet.config.autoconfig.auxiliary_backbone import get_minimum_budget
from anchordet.config.autoconfig.recipe import FLOPS_PER_PIXEL
from anchordet.config.schema import RunConfig
from anchordet.data.record import Record
from anchordet.system.devices import Hardware


def describe_auxiliary_backbone(
    config: RunConfig, hardware: Hardware, train_records: Sequence[Record], is_demo: bool
) -> str:
    """Return the console line for the resolved `config` of a run whose requested config permitted a `context`."""
    min_flops = get_minimum_budget(train_records, hardware.is_gpu)
    budget = None if min_flops == inf else _format_budget(min_flops, config, hardware, len(train_records))
    if context := config.context:
        return (
            f"Context: auxiliary backbone {context.backbone} at {context.image_size} pixels, "
            f"run {'once for each image' if context.cached else 'for every crop'}. "
            + (f"By default, DINOv2 needs {budget}. " if budget else "")
            + "With context=null, predictions are several times faster and less accurate"
        )
    if is_demo:
        reason = "the demo set needs none"
    elif not config.backbone.get("pretrained"):
        reason = "backbone.pretrained=false"
    elif budget is None:
        reason = "the boxes are too small for its patches"
    elif not has_colour_images(train_records):
        reason = "the images are greyscale"
    else:
        reason = f"this run is too short: it needs {budget}"
    return f"Context: no DINOv2, since {reason}. context.image_size=224 adds it regardless"


def _format_budget(flops: float, config: RunConfig, hardware: Hardware, image_count: int) -> str:
    """Convert `flops` per device to each kind of limit that `config` sets, rounded up. Inverts the recipe's budget."""
    crop_count = flops * hardware.world_size / ((config.crop_size or config.image_size) ** 2 * FLOPS_PER_PIXEL)
    limits = [f"minutes={ceil(10 * flops / hardware.flops_per_second / 60) / 10:g}"]
    if getattr(config.trainer, "max_steps", None):
        limits.append(f"trainer.max_steps={ceil(crop_count / config.batch_size)}")
    if config.epochs or getattr(config.trainer, "max_epochs", None):
        limits.append(f"epochs={ceil(crop_count / image_count)}")
    return f"at least {' and '.join(limits)} on this machine"
