"""Accuracy against latency: exported models and a YOLO baseline, from a file to boxes, one image at a time.

    python -m benchmarks.real_time SET [SET ...] --models DIRECTORY --plot curves.png

For the dataset directory NAME, DIRECTORY/NAME holds anchordet's `model.onnx`, and a `baseline-SIZE.onnx` for each long
side of the baseline. anchordet runs at `SCALES` times its training size. Scores are on `val`.
"""

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cv2
from matplotlib.figure import Figure

from anchordet import Detector
from anchordet.data.classes import collect_class_names
from anchordet.data.discovery.dataset_index import DatasetIndex
from anchordet.data.record import Record
from anchordet.inference.prediction import convert_to_table
from anchordet.metrics.metric import DetectionMetric
from anchordet.metrics.table import BoxTable
from anchordet.system.console import print_table
from anchordet.system.timing import measure_latencies
from benchmarks.baseline_onnx import Yolo
from benchmarks.deployment import map_items

SCALES = (0.8, 1, 1.2)
TIMED_IMAGES = 10
TIMING_SECONDS = 10


class Point(NamedTuple):
    size: int
    milliseconds: float
    ap50_95: float


def _compute_ap(model: Any, records: list[Record]) -> float:
    predictions = [model.predict(record.image, 0.001)[0] for record in records]
    indices = list(range(len(records)))
    metric = DetectionMetric(model.classes, "voc07")
    metric.update(
        convert_to_table(predictions, indices), BoxTable.from_records(records, indices, model.classes), len(indices)
    )
    return metric.compute()["ap50_95"]


def measure_curves(root: Path, directory: Path) -> tuple[list[Point], list[Point]]:
    """Return anchordet's curve and the baseline's. The timings of all models are interleaved."""
    records = DatasetIndex(root).read_records("val")
    load_detector = partial(Detector.load, directory / "model.onnx", "cpu", runtime="onnxruntime")
    training_size = load_detector().config["image_size"]
    classes = sorted(collect_class_names(DatasetIndex(root).read_records("train")))
    models: list[tuple[int, Any]] = [
        (size, load_detector(size)) for size in (round(training_size * scale) for scale in SCALES)
    ]
    baseline_files = sorted(
        (int(path.stem.removeprefix("baseline-")), path) for path in directory.glob("baseline-*.onnx")
    )
    models += [(size, Yolo(path, size, classes)) for size, path in baseline_files]
    images = [record.image for record in records[:: -(-len(records) // TIMED_IMAGES)]]
    times = measure_latencies([partial(map_items, model.predict, images) for _, model in models], TIMING_SECONDS)
    rows = zip(models, times, strict=True)
    points = [Point(size, 1000 * time / len(images), _compute_ap(model, records)) for (size, model), time in rows]
    return points[: len(SCALES)], points[len(SCALES) :]


def plot_curves(results: dict[str, tuple[list[Point], list[Point]]], path: Path) -> None:
    figure = Figure((2.7 * len(results), 3), layout="constrained")
    panels = figure.subplots(1, len(results), squeeze=False)[0]
    for panel, (name, curves) in zip(panels, results.items(), strict=True):
        for points, label, marker, label_offset in zip(curves, ("anchordet", "YOLO11n"), "os", (4, -10), strict=True):
            panel.plot(*zip(*(point[1:] for point in points), strict=True), marker=marker, label=label)
            for size, *position in points:
                panel.annotate(str(size), position, (4, label_offset), textcoords="offset points", fontsize=7)
        max_latency = max(point.milliseconds for points in curves for point in points)
        panel.margins(y=0.18)
        panel.set(title=name, xlabel="ms from file to boxes", xlim=(0, 1.25 * max_latency))
    panels[0].set_ylabel("AP50-95")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)


def main(sets: list[Path], models: Path, plot_path: Path | None) -> None:
    results = {root.name: measure_curves(root, models / root.name) for root in sets}
    rows = []
    for name, (anchordet_curve, baseline_curve) in results.items():
        default_point = anchordet_curve[SCALES.index(1)]
        best = max(baseline_curve, key=lambda point: point.ap50_95)
        for model, points in (("anchordet", anchordet_curve), ("baseline", baseline_curve)):
            for point in points:
                speedup = (
                    f"{best.milliseconds / default_point.milliseconds:.2f}x"
                    if point is default_point
                    else "best" * (point is best)
                )
                rows.append((name, model, point.size, f"{point.milliseconds:.1f}", f"{point.ap50_95:.3f}", speedup))
    print_table(("set", "model", "size", "ms", "AP50-95", "speed"), rows)
    if plot_path:
        plot_curves(results, plot_path)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--plot", type=Path, dest="plot_path")
    cv2.setNumThreads(1)  # as Pillow has
    main(**vars(parser.parse_args()))
