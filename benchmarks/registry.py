"""The measurements, by their name in `only=`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks import commands, components, prediction, training
from benchmarks.harness import Round, run_benchmark
from benchmarks.prediction import BASELINE, UNCAPPED
from benchmarks.setting import Setting
from benchmarks.time_to_map import measure_time_to_map


class Measurement(NamedTuple):
    title: str
    run: Callable[[Setting], None]
    required_key: str = "root"  # the measurement is skipped if this key is not set


def _create_comparison(
    case: Callable[[bool, Setting], Round], baseline: str = "torchvision"
) -> Callable[[Setting], None]:
    return partial(run_benchmark, {"anchordet": partial(case, True), baseline: partial(case, False)})


def _create_training_measurement(model: str) -> Measurement:
    cases = {
        "anchordet": partial(training.prepare_anchordet, model),
        "torchvision, defaults": partial(training.prepare_baseline, model, False),
        "torchvision, best": partial(training.prepare_baseline, model, True),
    }
    return Measurement(f"training {model}, files to weights (img/s)", partial(run_benchmark, cases))


_UPPER_BOUND_CASES = {
    "from files": partial(training.prepare_anchordet, "ssd7x7", frozen=0),
    "on resident tensors": training.prepare_resident_tensors,
    "convolution ceiling": training.prepare_upper_bound,
}
_NMS_CASES = {kind: partial(prediction.prepare_postprocessing, kind) for kind in ("anchordet", BASELINE, UNCAPPED)}
MEASUREMENTS = {
    **{model: _create_training_measurement(model) for model in ("ssd7x7", "rpn", "ssd300", "faster_rcnn")},
    "ceiling": Measurement("ssd7x7 with all layers trained (img/s)", partial(run_benchmark, _UPPER_BOUND_CASES)),
    "augment": Measurement(
        "decode and SSD augmentation at 300, one core (img/s)", _create_comparison(components.prepare_augmentation)
    ),
    "loss": Measurement(
        "matching and loss on the CPU, 8,732 priors, batch 32 (batches/s)",
        _create_comparison(components.prepare_criterion),
    ),
    "xml": Measurement("parsing VOC XML (thousand files/s)", _create_comparison(components.prepare_xml_parsing)),
    "map": Measurement(
        "mAP (thousand detections/s)", _create_comparison(components.prepare_metric, "torchmetrics"), "detections"
    ),
    "parity": Measurement("detections of 16 images, with the same weights", prediction.check_parity, "ckpt"),
    "nms": Measurement("decoding and NMS (img/s)", partial(run_benchmark, _NMS_CASES), "ckpt"),
    "predict": Measurement(
        "one image, warm, file to boxes (img/s)",
        partial(prediction.benchmark_files, prediction.prepare_single_image, ["onnx", "int8"], True),
        "ckpt",
    ),
    "predict_folder": Measurement(
        "a directory, from the command line (img/s)",
        partial(prediction.benchmark_files, prediction.prepare_directory, ["int8"], False),
        "ckpt",
    ),
    "evaluate": Measurement(
        "val, files to mAP, once the model is loaded (img/s)",
        partial(run_benchmark, {"anchordet": prediction.prepare_evaluation}),
        "ckpt",
    ),
    "start_up": Measurement("start-up of train", commands.time_start_up),
    "scale": Measurement("large datasets", commands.measure_scaling, "sizes"),
    "time_to_map": Measurement("mAP on test after a time budget", measure_time_to_map, "target"),
}
