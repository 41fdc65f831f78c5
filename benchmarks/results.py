"""Time the methods of `Prediction`, tracking and pre-labels, on a small and a large input. No network runs.

python -m benchmarks.results
"""

import io
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
from PIL import Image

from anchordet import Detector, run
from anchordet.data.discovery.prelabel_manifest import PRELABEL_PATHS
from anchordet.data.transforms.resizing import Resize
from anchordet.inference.runtimes.engine import Engine

TEXTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (100, 100, 3), np.uint8)).resize((2000, 2000))


def create_mock_detector(object_count: int) -> Detector:
    """Return a detector of `object_count` boxes that move to the right and wrap around."""
    rng = np.random.default_rng(0)
    frames = count()
    corners, sides = rng.uniform(0, 0.95, (object_count, 2)), rng.uniform(0.02, 0.05, (object_count, 2))
    scores, labels = np.linspace(0.9, 0.6, object_count), rng.integers(0, 4, object_count)

    def run_mock_network(pixels: np.ndarray) -> list[np.ndarray]:
        moved = [(corners + np.array([next(frames) / 500, 0])) % 0.95 for _ in pixels]
        boxes = np.array([np.hstack([corner, corner + sides]) for corner in moved], np.float32)
        return [boxes, np.tile(scores, (len(pixels), 1)), np.tile(labels, (len(pixels), 1))]

    config = {"model": {"network": {"postprocessor": {"iou": 0.6, "keep": object_count}}}}
    return Detector(
        Engine(run_mock_network, Resize(32), ["ball", "goalkeeper", "player", "referee"], 0.5, config, None, 8)
    )


def measure_milliseconds(workload: Callable[[], Any], repeats: int = 1) -> float:
    """Return the minimum CPU time of `repeats` calls of `workload`."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        with redirect_stdout(io.StringIO()):
            workload()
        times.append(time.process_time() - start)
    return 1000 * min(times)


def time_methods(box_count: int) -> None:
    (prediction,) = create_mock_detector(box_count).predict(TEXTURE.crop((0, 0, 1920, 1080)))
    for name in ("plot", "crops", "table", "to_supervision"):
        print(f"{name}, {box_count} boxes: {measure_milliseconds(getattr(prediction, name), 3):.2f} ms")


def time_tracking(frame_count: int) -> None:
    predict = partial(create_mock_detector(25).predict, track=True)
    predict(frame := TEXTURE.crop((0, 0, 320, 180)))  # imports the tracker
    milliseconds = measure_milliseconds(partial(predict, [frame] * frame_count))
    print(f"tracking, {frame_count} frames: {milliseconds / frame_count:.2f} ms a frame")


def time_prelabels(image_count: int) -> None:
    """The images are frames of a panning camera, so that many are near-duplicates."""
    with (
        TemporaryDirectory() as directory,
        patch("anchordet.inference.factory.load_detector", lambda *_: create_mock_detector(25)),
    ):
        (source := Path(directory, "images")).mkdir()
        for index in range(image_count):
            x, y = 4 * (index % 400), 130 * (index // 400)
            TEXTURE.crop((x, y, x + 320, y + 180)).save(source / f"{index}.jpg")
        predict = partial(run, "predict", ckpt="mock", draw=False)
        measure_milliseconds(partial(predict, source=source / "0.jpg", output_dir=f"{directory}/warm-up"))
        for title, keys in (("no pre-labels", {}), ("four formats", dict.fromkeys(PRELABEL_PATHS, True))):
            milliseconds = measure_milliseconds(
                partial(predict, source=source, output_dir=f"{directory}/{title}", **keys)
            )
            print(f"{title}, {image_count} images: {milliseconds / image_count:.2f} ms an image")


if __name__ == "__main__":
    for timer, sizes in ((time_methods, (10, 1000)), (time_tracking, (100, 2000)), (time_prelabels, (50, 5000))):
        for size in sizes:
            timer(size)
