"""A `Detector` with fixed output, for tests that need no network."""

import json
from pathlib import Path
from unittest.mock import patch

import numpy as np

from anchordet import Detector, run
from anchordet.data.transforms.resizing import Resize
from anchordet.inference.runtimes.engine import Engine

ONE_BOX = [(0.1, 0.1, 0.5, 0.5, 0.9, 0)]


def create_detector(detections=ONE_BOX, classes=("cat", "dog"), on_batch=lambda: None, **config):
    """Every image gets `detections`: x1, y1, x2, y2 as fractions, the score and the class id, by descending score."""

    def run_network(pixels):
        on_batch()
        output = np.tile(np.array(detections, np.float32), (len(pixels), 1, 1))
        return output[..., :4], output[..., 4], output[..., 5].astype(np.int64)

    config["model"] = {"network": {"postprocessor": {"threshold": 0.01, "iou": 0.6, "keep": 100}}}
    return Detector(Engine(run_network, Resize(32), list(classes), 0.3, config, None, batch_size=1))


def run_predict(detector, *overrides, **keys):
    """Run the command with `detector` into `out`, and return the entries of predictions.json."""
    with patch("anchordet.inference.factory.load_detector", return_value=detector):
        run("predict", *overrides, ckpt="mock", output_dir="out", **keys)
    return read_entries()


def read_entries(path="out/predictions.json"):
    return json.loads(Path(path).read_text())
