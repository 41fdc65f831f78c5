"""`latency_ms`: time the exported network on this machine, and choose the model size and image size that fit."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cache
from typing import get_args

import numpy as np
import torch

from anchordet.config.autoconfig import model_size, scale
from anchordet.config.autoconfig.model_size import MIN_DETECTABLE_PIXELS
from anchordet.config.autoconfig.recipe import apply_recipe
from anchordet.config.builder import build_network, build_resize
from anchordet.config.schema import ModelSize, RunConfig, TrainConfig
from anchordet.data.classes import collect_class_names
from anchordet.data.record import Record
from anchordet.deployment.onnx_export import export_onnx
from anchordet.inference.detector import Detector
from anchordet.inference.runtimes.engine import Engine
from anchordet.inference.runtimes.sessions import open_session, wrap_session
from anchordet.system.console import log_info
from anchordet.system.devices import Hardware, use_seed
from anchordet.system.errors import UserError, import_optional
from anchordet.system.launch import detect_external_launcher
from anchordet.system.timing import measure_latencies

TIMED_IMAGE_COUNT = 5
TIMING_SECONDS = 0.5


def fit_latency_limit(requested: TrainConfig, records: Sequence[Record], hardware: Hardware) -> TrainConfig:
    """Return `requested` with the best `model.size` and `image_size` that predict `records` within `latency_ms`."""
    limit = requested.latency_ms
    assert limit
    import_optional("onnxruntime", "onnx")
    if detect_external_launcher() or torch.distributed.is_initialized():
        raise UserError("Each process would time latency_ms anew. Give the model.size and image_size that check shows.")
    box_sizes = scale.measure_box_sizes(records)
    sizes = [requested.model.size] if requested.model.size else get_args(ModelSize)  # from the slowest to the fastest
    max_image_size = requested.image_size or scale.choose_image_size(box_sizes)
    image_sizes = range(requested.image_size or model_size.MIN_IMAGE_SIZE, max_image_size + 1, scale.SIZE_MULTIPLE)

    def build_candidate(size: ModelSize, image_size: int) -> TrainConfig:
        model = requested.model.model_copy(update={"size": size})
        return requested.model_copy(update={"model": model, "image_size": image_size})

    @cache
    def get_timer(size: ModelSize) -> Callable[[int], float]:
        return _create_timer(apply_recipe(build_candidate(size, max_image_size), records, hardware), records)

    def find_image_size(size: ModelSize) -> int:
        """Return the largest of `image_sizes` within the limit, or 0."""
        count = bisect_right(image_sizes, limit, key=get_timer(size))
        return image_sizes[count - 1] if count else 0

    is_decided = len(sizes) == 1 or find_image_size(sizes[0]) == max_image_size
    size = sizes[0] if is_decided else model_size.choose_model_size(box_sizes, find_image_size)
    if not (image_size := find_image_size(size)):
        raise UserError(
            f"latency_ms={limit:g} is too low. The fastest choice, model.size={sizes[-1]} at "
            f"image_size={image_sizes[0]}, takes {get_timer(sizes[-1])(image_sizes[0]):.1f} ms on this machine."
        )
    log_info(f"Latency: the {size} network at image_size={image_size} takes {get_timer(size)(image_size):.1f} ms here")
    log_info(f"Its cost: {_describe_cost(records, image_size, max_image_size)}")
    return build_candidate(size, image_size)


def _create_timer(config: RunConfig, records: Sequence[Record]) -> Callable[[int], float]:
    """Return a function from an `image_size` to the milliseconds per image file, on ONNX Runtime in float32."""
    classes = collect_class_names(records)
    with use_seed(0):
        network = build_network(config, len(classes), pretrained=False)
    resize = build_resize(config, network)
    run_session = wrap_session(open_session(export_onnx(network, resize).SerializeToString())).run
    paths = [str(record.image) for record in records[:: -(-len(records) // TIMED_IMAGE_COUNT)]]
    box_sizes = scale.measure_box_sizes(records)

    @cache
    def measure_milliseconds(image_size: int) -> float:
        crop_size = min(scale.choose_crop_size(box_sizes, image_size), config.crop_size or image_size)
        coarse_scales = scale.choose_coarse_scales(records, image_size, crop_size)
        values = config.model_dump() | {"windows": {"size": crop_size, "coarse_scales": coarse_scales}}
        detector = Detector(Engine(run_session, resize._replace(image_size=image_size), classes, 0.5, values, None, 1))
        (seconds,) = measure_latencies([lambda: [detector.predict(path) for path in paths]], TIMING_SECONDS)
        return 1000 * seconds / len(paths)

    return measure_milliseconds


def _describe_cost(records: Sequence[Record], image_size: int, max_image_size: int) -> str:
    if image_size == max_image_size:
        return "none, since a larger image_size would not be used"
    sides = np.sqrt(scale.compute_box_shapes(records).prod(1))
    return "; without the limit, ".join(
        f"at image_size={size} the median box has {np.median(sides) * size:.0f} pixels and "
        f"{np.mean(sides * size < MIN_DETECTABLE_PIXELS):.0%} of the boxes are under {MIN_DETECTABLE_PIXELS}"
        for size in (image_size, max_image_size)
    )
