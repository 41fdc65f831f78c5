"""Run by test_migrations.py with the code of the commit that released format 2."""

import signal
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from anchordet import Detector, run
from anchordet.training.module import DetectionModule

root, recipes = sys.argv[1], sys.argv[2:]
step = DetectionModule.training_step


def interrupt_step(self, batch):
    if self.global_step == 3:
        signal.raise_signal(signal.SIGINT)
    return step(self, batch)


for index, recipe in enumerate(recipes):
    DetectionModule.training_step = step
    ckpt = run("train", f"data.root={root}", *recipe.split(), output_dir=f"{index}/complete")["ckpt"]
    image = Image.open(Path(root, "JPEGImages/val_0000.jpg"))
    sources = {"detections": image.filename, "crop": image.crop((0, 0, 120, 90))}
    for name, detections in zip(sources, Detector.load(ckpt, "cpu").predict(list(sources.values()), 0), strict=True):
        np.savez(
            f"{index}/{name}.npz", boxes=detections.boxes, scores=detections.scores, class_ids=detections.class_ids
        )
    DetectionModule.training_step = interrupt_step
    with suppress(KeyboardInterrupt):
        run("train", f"data.root={root}", *recipe.split(), output_dir=f"{index}/interrupted")
run("export", ckpt="0/complete/checkpoints/last.ckpt", output_dir="0/onnx")
