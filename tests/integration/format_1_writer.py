"""Run by test_migrations.py with the code of the commit that released format 1."""

import signal
import sys
from pathlib import Path

import numpy as np

from anchordet import Detector, run
from anchordet.training.module import DetectionModule

root, recipes = sys.argv[1], sys.argv[2:]
step = DetectionModule.training_step


def interrupt_step(self, batch):
    if self.schedule.progress.step == 3:
        signal.raise_signal(signal.SIGINT)
    return step(self, batch)


for index, recipe in enumerate(recipes):
    DetectionModule.training_step = step
    ckpt = run("train", f"data.root={root}", *recipe.split(), output_dir=f"{index}/complete")["ckpt"]
    (detections,) = Detector.load(ckpt, "cpu").predict(Path(root, "JPEGImages/val_0000.jpg"), 0)
    np.savez(
        f"{index}/detections.npz", boxes=detections.boxes, scores=detections.scores, class_ids=detections.class_ids
    )
    DetectionModule.training_step = interrupt_step
    try:
        run("train", f"data.root={root}", *recipe.split(), output_dir=f"{index}/interrupted")
    except KeyboardInterrupt:
        continue
run("export", ckpt="0/complete/checkpoints/last.ckpt", output_dir="0/onnx")
