"""`anchordet predict`."""

from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anchordet.cli.main import main
from anchordet.config.composition import ConfigRequest
from anchordet.config.schema import PredictConfig
from anchordet.system.console import format_count, log_info, show_progress
from anchordet.system.errors import UserError, import_optional
from anchordet.system.files import expand_path
from anchordet.system.signals import SignalGuard

if TYPE_CHECKING:
    from anchordet.inference.outputs.file_predictor import FilePredictor


def run(request: ConfigRequest) -> dict[str, Any]:
    """Write the outputs, and return the counts of images and objects, the threshold and the output directory."""
    config = request.validate_config(PredictConfig)  # before the slow imports

    from anchordet.cli.output_directory import lock_output_directory
    from anchordet.data.discovery.prelabel_manifest import PRELABEL_PATHS, migrate_manifest
    from anchordet.data.label_map import LabelMap
    from anchordet.inference.factory import load_detector
    from anchordet.inference.outputs.file_predictor import FilePredictor
    from anchordet.inference.outputs.predictions_file import open_predictions_file
    from anchordet.inference.outputs.prelabel_writer import PrelabelWriter
    from anchordet.inference.sources import is_video
    from anchordet.inference.tracking.tracker import Tracker

    formats = [name for name in PRELABEL_PATHS if getattr(config, name)]
    files, urls = _resolve_sources(config, formats)
    detector = load_detector(config, config.trainer.accelerator)
    detection_filter = detector.create_filter(
        config.threshold, config.classes, config.iou, config.agnostic_nms, config.max_detections
    )
    tracker = Tracker(detection_filter) if config.track else None
    label_map = LabelMap(**(detector.config.get("label_map") or {}))

    totals: Counter[str] = Counter()
    with SignalGuard() as guard, lock_output_directory(config.output_dir, "predict") as directory:
        migrate_manifest(directory)
        prelabels = (
            PrelabelWriter(directory, formats, detector.classes, detector.fingerprints, label_map) if formats else None
        )
        predictor = FilePredictor(
            detector, directory, detection_filter, config.draw, prelabels, tracker, config.drop, guard
        )
        predictor.check_no_overwrite(files)
        with (
            open_predictions_file(directory) as append_entry,
            show_progress("Predicting", None if urls or any(map(is_video, files)) else len(files)) as advance,
            closing(predictor.predict_files(files, urls)) as entries,  # closing finalises an unfinished video
        ):
            for entry in entries:
                append_entry(entry)
                totals.update(images=1, frames=int("frame" in entry), objects=len(entry["boxes"]))
                advance("page" not in entry, format_count(totals["images"], "image"))

    _print_summary(config, predictor, totals)
    if predictor.unreadable_files:
        unreadable = format_count(len(predictor.unreadable_files), "file")
        raise UserError(f"{unreadable}, listed above, could not be read. All other results were written.")
    return {
        "images": totals["images"],
        "objects": totals["objects"],
        "threshold": detection_filter.default_threshold,
        "output_dir": str(directory),
        **({"counts": predictor.counts} if config.track else {}),
    }


def _resolve_sources(config: PredictConfig, prelabel_formats: list[str]) -> tuple[list[Path], list[str]]:
    """Return the files of `config.source`, and its URLs and cameras. Raise UserError if an option cannot apply."""
    from anchordet.inference.sources import find_files, is_live_source, is_video, redact_url
    from anchordet.inference.urls import has_image_suffix

    if config.ckpt is None or config.source is None:
        raise UserError("predict needs ckpt=CHECKPOINT and source=IMAGE, DIRECTORY, GLOB, VIDEO, camera:0 or URL.")
    urls = list(filter(is_live_source, config.source))
    paths = [expand_path(source) for source in config.source if not is_live_source(source)]
    skipped_suffixes: Counter[str] = Counter()
    files = list(dict.fromkeys(file for path in paths for file in find_files(path, skipped_suffixes)))
    if skipped_suffixes:
        suffixes = ", ".join(suffix for suffix, _ in skipped_suffixes.most_common(8))
        log_info(f"Skipped {format_count(skipped_suffixes.total(), 'file')} of other types ({suffixes}).")
    if any(map(is_video, files)):
        import_optional("av", "video")
    elif config.track and all(map(has_image_suffix, urls)):
        sources = ",".join(map(redact_url, config.source))
        raise UserError(f"track=true tracks objects in a video, and source={sources} has none.")
    if prelabel_formats and (urls or all(map(is_video, files))):
        raise UserError(f"{prelabel_formats[0]}=true writes labels for image files, not for videos, URLs or cameras.")
    return files, urls


def _print_summary(config: PredictConfig, predictor: "FilePredictor", totals: Counter[str]) -> None:
    class_thresholds = config.threshold if isinstance(config.threshold, dict) else {}
    input_counts = {"image": totals["images"] - totals["frames"], "frame": totals["frames"]}
    inputs = " and ".join(format_count(count, noun) for noun, count in input_counts.items() if count) or "0 images"
    log_info(
        f"{format_count(totals['objects'], 'object')} in {inputs} "
        f"at threshold {predictor.detection_filter.default_threshold:.3f}"
        + "".join(f", {name} {threshold:g}" for name, threshold in class_thresholds.items())
    )
    for video, counts in predictor.counts.items():
        summary = ", ".join(f"{name} {count}" for name, count in sorted(counts.items()))
        log_info(f"Counted in {video}: {summary or 'nothing'}")
    drawings = f", and drawings in {predictor.output_directory / 'drawn'}" if config.draw and totals["images"] else ""
    log_info(f"Wrote {predictor.output_directory / 'predictions.json'}{drawings}")
    if predictor.prelabels and predictor.prelabels.records:
        log_info(predictor.prelabels.format_summary())


if __name__ == "__main__":
    main("predict")
