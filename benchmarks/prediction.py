"""Benchmarks that need trained weights: NMS, prediction, evaluation, and parity with the baseline."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import nn

from anchordet import Detector
from anchordet.checkpoints.format import Checkpoint
from anchordet.data.classes import collect_class_names
from anchordet.inference.prediction import convert_to_table
from anchordet.metrics.summary import compute_metrics
from anchordet.metrics.table import BoxTable
from anchordet.models import DetectionNetwork
from anchordet.system.memory import keep_freed_memory
from benchmarks import baseline_predict, baselines
from benchmarks.harness import Round, create_timed_round, run_benchmark, run_command
from benchmarks.samples import write_split
from benchmarks.setting import Setting

BASELINE = "torchvision"  # by default it keeps 400 candidates per class, which loses some detections
UNCAPPED = "torchvision, same result"


def _load_trained_pair(setting: Setting) -> tuple[DetectionNetwork, nn.Module, int]:
    checkpoint = Checkpoint.load(setting.config.ckpt)
    network = checkpoint.build_network().requires_grad_(False).eval()
    size = checkpoint.config.image_size
    baseline = baselines.build_baseline(checkpoint.config.model.name, network, size, len(checkpoint.classes))
    return network.to(setting.device), baseline.eval().to(setting.device), size


def _get_model_path(kind: str, setting: Setting) -> Path:
    return setting.config.ckpt if kind == "checkpoint" else setting.temporary_directory / kind / "model.onnx"


def benchmark_files(case: Callable[[str, Setting], Round], exports: list[str], warm_up: bool, setting: Setting) -> None:
    """Run `case` for the checkpoint, each of `exports` and the baseline. Exporting is excluded from peak memory."""
    for kind in exports:
        if not (directory := _get_model_path(kind, setting).parent).exists():
            int8 = "always" if kind == "int8" else "false"
            run_command("anchordet.export", f"ckpt={setting.config.ckpt}", f"int8={int8}", f"output_dir={directory}")
    run_benchmark({kind: partial(case, kind) for kind in ("checkpoint", *exports, BASELINE)}, setting, warm_up)


def _load_pair_and_images(setting: Setting, image_count: int) -> tuple[DetectionNetwork, nn.Module, torch.Tensor]:
    network, baseline, size = _load_trained_pair(setting)
    pixels = setting.create_batch_builder(size).build_resized_batch(list(range(image_count))).pixels
    return network, baseline, pixels.permute(0, 3, 1, 2).to(setting.device)


def prepare_postprocessing(kind: str, setting: Setting) -> Round:
    network, baseline, images = _load_pair_and_images(setting, 8)
    logits, offsets, anchors = network.compute_outputs(network.extract_features(images), images.shape[2:])
    size = images.shape[2]
    if kind == "anchordet":
        keep_freed_memory()
    if kind == UNCAPPED:
        baseline.topk_candidates = logits.shape[1]
    outputs = {"cls_logits": logits, "bbox_regression": offsets}
    pixel_anchors = [network.anchors[0] * size] * 8

    def run_case() -> object:
        if kind == "anchordet":
            return network.postprocessor(*network.criterion.decode_candidates(logits, offsets, anchors))
        return baseline.postprocess_detections(outputs, pixel_anchors, [(size, size)] * 8)

    return create_timed_round(lambda: [run_case() for _ in range(10)], 80)


def prepare_single_image(kind: str, setting: Setting) -> Round:
    images = [record.image for record in setting.records[: 200 if setting.on_gpu else 8]]
    if kind == BASELINE:
        baseline = _load_trained_pair(setting)[1]
        return create_timed_round(
            lambda: [baseline_predict.predict_image(baseline, image, setting.device) for image in images], len(images)
        )
    detector = Detector.load(_get_model_path(kind, setting), setting.config.trainer)
    return create_timed_round(lambda: [detector.predict(image) for image in images], len(images))


def prepare_directory(kind: str, setting: Setting) -> Round:
    """Time a whole command, including its start-up, without drawing."""
    image_count = setting.config.images
    output_directory = Path(tempfile.mkdtemp(dir=setting.temporary_directory))
    directory = write_split(setting.records, output_directory / "images", image_count)
    if kind == BASELINE:
        torch.save(_load_trained_pair(setting)[1], output_directory / "baseline.pt")
        command = (
            "benchmarks.baseline_predict",
            output_directory / "baseline.pt",
            directory,
            output_directory / "detections.json",
            setting.device,
        )
    else:
        keys = {
            "ckpt": _get_model_path(kind, setting),
            "source": directory,
            "draw": False,
            "output_dir": output_directory,
        }
        command = ("anchordet.predict", f"trainer={setting.config.trainer}", *(f"{k}={v}" for k, v in keys.items()))
    return lambda: image_count / run_command(*command)[0]


def prepare_evaluation(setting: Setting) -> Round:
    records = setting.dataset_index.read_records("val")
    detector = Detector.load(setting.config.ckpt, setting.config.trainer)
    records = records if setting.on_gpu else records[:32]
    indices = range(len(records))
    classes = sorted({*detector.classes, *collect_class_names(records)})

    def run_case() -> object:
        detections = convert_to_table(list(detector.predict_unfiltered(record.image for record in records)), indices)
        return compute_metrics(
            detections, BoxTable.from_records(records, indices, classes), classes, len(indices), "voc07", False
        )

    return create_timed_round(run_case, len(records))


def check_parity(setting: Setting) -> None:
    """Count the equal detections on identical pixels, with the baseline's candidate limit removed."""
    network, baseline, images = _load_pair_and_images(setting, 16)
    baseline.topk_candidates = network.anchors.shape[1]
    match_count = counts = 0
    for image in images:
        detections = network(image[None])
        (reference,) = baseline([image / 255])
        match_count += baselines.count_matching_detections(detections, reference, images.shape[2])
        counts += torch.tensor([(detections.scores > 0).sum(), len(reference["scores"])])
    print(f"  anchordet finds {counts[0]}, torchvision {counts[1]}; {match_count} are the same")
