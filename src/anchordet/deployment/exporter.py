"""From a checkpoint to an ONNX file that has been checked against it and timed."""

import uuid
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from anchordet.checkpoints.format import Checkpoint
from anchordet.config.builder import build_resize
from anchordet.config.schema import ExportConfig
from anchordet.deployment import onnx_export
from anchordet.deployment.agreement import compute_agreement
from anchordet.deployment.quantisation import quantise_model
from anchordet.deployment.samples import ExportSamples, fit_to_frame
from anchordet.inference.detector import Detector
from anchordet.inference.prediction import Prediction
from anchordet.inference.runtimes.static_graph import prepare_static_input
from anchordet.inference.scale_selection import disable_pixel_scale
from anchordet.inference.tiling import get_max_tile_shape
from anchordet.system.console import log_info
from anchordet.system.errors import UserError
from anchordet.system.timing import measure_latencies

# The IoU and score gap within which two detections agree, and the fraction that must agree.
TOLERANCES = {"float32": (0.98, 0.002, 0.9), "float16": (0.9, 0.02, 0.8), "int8": (0.5, 0.2, 0.7)}
TIMING_SECONDS = 1.0


class ExportCandidate(NamedTuple):
    path: Path
    model_id: str  # ties the sidecar to this model
    precision: str
    detector: Detector
    latency_seconds: float  # from a JPEG file to boxes


def export_candidate(
    checkpoint: Checkpoint, config: ExportConfig, samples: ExportSamples, directory: Path
) -> ExportCandidate:
    """Write the model to `directory`. With `int8=true`, the int8 file is returned only if it is faster."""
    network = checkpoint.build_network()
    model_id = uuid.uuid4().hex
    resize = build_resize(checkpoint.config, network)
    resize = resize._replace(image_size=config.image_size or resize.image_size)
    shape = get_max_tile_shape(resize.get_shape(*samples.frame_size), checkpoint.config.crop_size)
    if config.nms:
        model, nms = onnx_export.export_onnx(network, resize, config.fp16), None
    else:
        model, nms = onnx_export.export_static_onnx(network, shape, config.fp16)
    models = {"float16" if config.fp16 else "float32": model}
    if config.int8:
        frames = (resize.load_image(image, resize.get_shape(*samples.frame_size))[0] for image in samples.calibration)
        tiles = (frame[: shape[0], : shape[1]].copy() for frame in frames)  # a view would keep its frame
        inputs = [tile[None] if config.nms else prepare_static_input(tile, shape)[0] for tile in tiles]
        prefixes = (onnx_export.WEIGHT_PREFIX + prefix for prefix in (network.NECK_PREFIX, network.HEAD_PREFIX))
        models["int8"] = quantise_model(model, inputs, *prefixes)

    def write_model(precision: str) -> tuple[Path, str, str, Detector]:
        content = onnx_export.add_metadata(models[precision], checkpoint, resize, model_id, nms, config.image_size)
        (path := directory / f"{precision}.onnx").write_bytes(content.SerializeToString())
        return path, model_id, precision, Detector.load(path, "cpu", runtime="onnxruntime")

    files = list(map(write_model, models))
    fit_to_frame(samples.verification[0], samples.frame_size).save(image_path := directory / "image.jpg", quality=90)
    seconds = measure_latencies([partial(detector.predict, image_path) for *_, detector in files], TIMING_SECONDS)
    candidates = [ExportCandidate(*file, latency) for file, latency in zip(files, seconds, strict=True)]
    return _select_precision(candidates[0], candidates[1], config.int8 == "always") if config.int8 else candidates[0]


def _select_precision(float_export: ExportCandidate, int8_export: ExportCandidate, always: bool) -> ExportCandidate:
    times = f"{1000 * int8_export.latency_seconds:.1f} ms against {1000 * float_export.latency_seconds:.1f} ms"
    if int8_export.latency_seconds < float_export.latency_seconds:
        speedup = float_export.latency_seconds / int8_export.latency_seconds
        log_info(f"int8 is {speedup:.2f} times as fast as float here: {times}.")
        return int8_export
    outcome = (
        "It is kept: int8=always." if always else "The file is float. For another machine, int8=always keeps int8."
    )
    log_info(f"int8 is no faster than float here: {times}. {outcome}")
    return int8_export if always else float_export


def _detect_at_view_scale(detector: Detector, images: list[Any]) -> list[Prediction]:
    """Rounding could make two runtimes select different scales, and their boxes would then not be comparable."""
    detector = Detector(detector.engine._replace(config=disable_pixel_scale(detector.config)))
    return [result for result in detector.predict_unfiltered(images) if isinstance(result, Prediction)]


def verify_export(original: Detector, candidate: ExportCandidate, samples: ExportSamples, static: bool) -> float:
    """Return the fraction of detections that agree. A `static` file is checked at its own input shape."""
    images: list[Any] = (
        [fit_to_frame(image, samples.frame_size) for image in samples.verification] if static else samples.verification
    )
    iou, score_gap, min_agreement = TOLERANCES[candidate.precision]
    expected, actual = (_detect_at_view_scale(detector, images) for detector in (original, candidate.detector))
    agreement = compute_agreement(expected, actual, iou, score_gap)
    if agreement is None:
        raise UserError(
            "The model finds nothing in the images, so the file cannot be checked. Name others with data.root="
        )
    if agreement < min_agreement:
        raise UserError(
            f"Only {agreement:.0%} of the exported model's best detections match the checkpoint's; nothing was written."
        )
    return agreement
