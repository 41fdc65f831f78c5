"""Time the evaluation report, a comparison and the ranking of label issues, on synthetic images and detections.

    python -m benchmarks.reports IMAGES DIRECTORY

Each image is 500 x 375, with 3 objects of 20 classes and 100 detections. No detector runs. It needs Chromium.
"""

import io
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from playwright.sync_api import sync_playwright

from anchordet import run
from anchordet.analysis.box_features import extract_box_features
from anchordet.analysis.label_issue_ranking import rank_label_issues
from anchordet.data.discovery.dataset_index import DatasetIndex
from anchordet.data.formats import voc
from anchordet.evaluation.result_files import write_results
from anchordet.metrics.table import BoxTable

IMAGE_SIZE = (500, 375)
OBJECT_COUNT = 3
DETECTION_COUNT = 100
CLASSES = [f"class{label:02}" for label in range(20)]


def sample_boxes(rng: np.random.Generator, count: int) -> np.ndarray:
    corner = rng.integers(0, (300, 175), (count, 2))
    return np.hstack([corner, corner + rng.integers(30, 200, (count, 2))])


def draw_images(directory: Path, image_count: int) -> None:
    """Draw ellipses on a noise texture, so that the JPEG sizes resemble those of photographs."""
    rng = np.random.default_rng(0)
    texture = Image.fromarray(rng.integers(0, 256, (400, 400, 3), np.uint8)).resize((2000, 2000))
    directory.mkdir(parents=True)
    for index in range(image_count):
        x, y = rng.integers(0, 1500, 2).tolist()
        image = texture.crop((x, y, x + IMAGE_SIZE[0], y + IMAGE_SIZE[1]))
        objects = list(zip(rng.integers(0, 20, OBJECT_COUNT), sample_boxes(rng, OBJECT_COUNT).tolist(), strict=True))
        for label, box in objects:
            ImageDraw.Draw(image).ellipse(box, f"hsl({18 * label},80%,50%)")
        image.save(path := directory / f"{index}.jpg")
        voc.write_annotation(
            path.with_suffix(".xml"), path, IMAGE_SIZE, [(CLASSES[label], box) for label, box in objects]
        )


def sample_detections(targets: BoxTable, image_count: int, seed: int) -> BoxTable:
    """Return a jittered detection for each target, 20% with a random class, and random boxes with low scores."""
    rng = np.random.default_rng(seed)
    count = image_count * (DETECTION_COUNT - OBJECT_COUNT)
    labels = np.where(rng.random(len(targets)) < 0.2, rng.integers(0, 20, len(targets)), targets.label)
    jittered = targets.image, labels, targets.boxes + rng.normal(0, 5, targets.boxes.shape), rng.random(len(targets))
    background = np.arange(count) % image_count, rng.integers(0, 20, count), sample_boxes(rng, count)
    return BoxTable.concatenate_tables(
        [BoxTable.from_detections(*jittered), BoxTable.from_detections(*background, rng.beta(1, 15, count))]
    )


@contextmanager
def print_duration(title: str) -> Iterator[None]:
    start = time.process_time()
    with redirect_stdout(io.StringIO()):
        yield
    print(f"{title}: {time.process_time() - start:.1f} s of CPU time")


def time_in_browser(report: Path) -> None:
    """Time the load of `report` and a slider step. The CPU time covers all threads of the renderer process."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"]).new_page()
        (session := page.context.new_cdp_session(page)).send("Performance.enable")
        paint_script = "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"
        page.goto(report.resolve().as_uri())
        load_seconds = page.evaluate(paint_script) / 1000
        metrics = {metric["name"]: metric["value"] for metric in session.send("Performance.getMetrics")["metrics"]}
        print(f"report: {report.stat().st_size / 1e6:.1f} MB, drawn after {load_seconds:.2f} s", end=" ")
        print(f"({metrics['ProcessTime']:.2f} s of the page's CPU time)")
        step_script = "const start = performance.now(); threshold.stepDown(); updatePage(); document.body.offsetHeight;"
        step_milliseconds = page.evaluate(f"() => {{ {step_script} return performance.now() - start }}")
        print(f"a step of the slider: {step_milliseconds:.0f} ms")


def main(image_count: int, directory: Path) -> None:
    draw_images(directory / "data/val", image_count)
    records = DatasetIndex((directory / "data").resolve()).read_records("val")
    targets = BoxTable.from_records(records, range(image_count), CLASSES)
    results = [str(directory / name) for name in ("first", "second")]
    for seed, path in enumerate(results):
        detections = sample_detections(targets, image_count, seed)
        write_results(Path(path), "val", detections, [record.id for record in records], CLASSES, False)
    for title, sources in (("evaluate", results[0]), ("compare", results)):
        with print_duration(title):
            run("evaluate", data={"root": directory / "data"}, detections=sources, output_dir=directory / title)
    with print_duration("label issues"):
        sizes = np.full((image_count, 2), IMAGE_SIZE)
        extract_features = partial(extract_box_features, records, "cpu")
        rank_label_issues(detections, targets, len(CLASSES), 0.4, sizes, np.ones(image_count, bool), extract_features)
    time_in_browser(directory / "evaluate/report.html")


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
