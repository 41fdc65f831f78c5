"""`anchordet export`."""

import tempfile
from pathlib import Path
from typing import Any

from anchordet.cli.main import main
from anchordet.config.composition import ConfigRequest
from anchordet.config.schema import ExportConfig
from anchordet.system.console import format_count, log_info, print_table
from anchordet.system.errors import UserError, import_optional
from anchordet.system.files import expand_path, format_argument, open_atomic

MAX_SCORED_IMAGES = 200  # at most; `evaluate` scores them all


def run(request: ConfigRequest) -> dict[str, Any]:
    config = request.validate_config(ExportConfig)
    if config.ckpt is None:
        raise UserError("export needs ckpt=CHECKPOINT.")
    if config.int8 and config.fp16:
        raise UserError("Choose either int8 or fp16.")
    import_optional("onnxruntime", "onnx")

    from anchordet.checkpoints.format import Checkpoint
    from anchordet.checkpoints.sharing import write_shareable_checkpoint
    from anchordet.cli.output_directory import lock_output_directory
    from anchordet.deployment.exporter import export_candidate, verify_export
    from anchordet.deployment.samples import sample_dataset, sample_demo_set
    from anchordet.evaluation.provenance import get_provenance, merge_run_data_settings
    from anchordet.evaluation.scoring import score_model_variants
    from anchordet.inference.detector import Detector
    from anchordet.inference.runtimes.sidecar import write_sidecar

    checkpoint = Checkpoint.load(config.ckpt, config.trust)
    run_config = checkpoint.config.model_dump()
    data = merge_run_data_settings(request, config.data, get_provenance(run_config, None).data)
    has_explicit_data = config.data.root is not None or bool(config.data.archives)
    has_data = has_explicit_data or (bool(data.roots) and all(expand_path(root).exists() for root in data.roots))
    if config.int8 and not has_data:
        raise UserError("int8 calibrates on training images, and the run's are not here. Name them with data.root=")
    if not has_data:
        log_info("The run's data is not here, so the file is checked on drawn shapes. For its AP, add data.root=")
    samples = sample_dataset(data, checkpoint.fingerprints) if has_data else sample_demo_set()
    samples = samples._replace(frame_size=config.frame or samples.frame_size)

    with tempfile.TemporaryDirectory() as temporary_directory:
        candidate = export_candidate(checkpoint, config, samples, Path(temporary_directory))
        content = candidate.path.read_bytes()
    original = Detector.load(checkpoint.path, "cpu", config.image_size, config.trust)
    agreement = verify_export(original, candidate, samples, static=not config.nms)
    try:
        scores = score_model_variants([original, candidate.detector], data, MAX_SCORED_IMAGES) if has_data else []
    except UserError as error:
        log_info(f"AP is not measured. {error}")
        scores = []

    with lock_output_directory(config.output_dir, "export") as output_directory:
        with open_atomic(path := output_directory / "model.onnx") as target:
            target.write(content)
        write_sidecar(path, run_config, checkpoint.fingerprints, candidate.model_id)
        write_shareable_checkpoint(checkpoint, shareable := output_directory / "shareable.ckpt")
    results = {
        "ckpt": str(path),
        "shareable": str(shareable),
        "precision": candidate.precision,
        "megabytes": len(content) / 1e6,
        "latency_ms": 1000 * candidate.latency_seconds,
        "agreement": agreement,
        "output_dir": str(output_directory),
    }
    for prefix, metrics in zip(("checkpoint_", ""), scores, strict=False):
        results |= {
            "images": metrics["images"],
            f"{prefix}ap50": metrics["ap50"],
            f"{prefix}ap50_95": metrics["ap50_95"],
        }
    _print_results(results, samples.frame_size)
    return results


def _print_results(results: dict[str, Any], frame: tuple[int, int]) -> None:
    log_info(f"Wrote {results['ckpt']}: {results['precision']}, {results['megabytes']:.1f} MB.")
    log_info(f"A JPEG of {frame[0]} x {frame[1]} takes {results['latency_ms']:.1f} ms on this CPU, from file to boxes.")
    log_info(f"{results['agreement']:.0%} of its best detections match the checkpoint's.")
    if "images" in results:
        rows = [
            [name, f"{results[f'{prefix}ap50']:.3f}", f"{results[f'{prefix}ap50_95']:.3f}"]
            for name, prefix in (("checkpoint", "checkpoint_"), ("model.onnx", ""))
        ]
        print_table([f"on {format_count(results['images'], 'validation image')}", "AP50", "AP50-95"], rows)
    log_info(f"Wrote {results['shareable']}: the checkpoint without its optimiser and its data's paths.")
    log_info(f"Next: python -m anchordet.evaluate {format_argument('ckpt', results['ckpt'])}")


if __name__ == "__main__":
    main("export")
