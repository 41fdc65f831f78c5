"""A YOLO baseline: an ONNX file in ONNX Runtime, with OpenCV's pre- and post-processing.

The file takes (1, 3, height, width) RGB from 0 to 1, at any multiple of 32. It returns (1, 4 + classes, cells):
centres and sizes in pixels, then scores.
"""

from pathlib import Path

import cv2
import numpy as np

from anchordet.inference.prediction import Prediction
from anchordet.inference.runtimes.sessions import open_session, wrap_session

STRIDE = 32
PADDING = (114,) * 3
NMS_IOU = 0.7
MAX_DETECTIONS = 300


class Yolo:
    def __init__(self, path: Path, long_side: int, classes: list[str]) -> None:
        self.run = wrap_session(open_session(path)).run
        self.long_side = long_side
        self.classes = classes

    def predict(self, path: str, threshold: float = 0.25) -> list[Prediction]:
        image = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
        height, width = image.shape[:2]
        scale = self.long_side / max(width, height)
        size = np.array([round(width * scale), round(height * scale)])
        (left, top), (right, bottom) = (leading_padding := -size % STRIDE // 2), -size % STRIDE - leading_padding
        padded = cv2.copyMakeBorder(
            cv2.resize(image, size), top, bottom, left, right, cv2.BORDER_CONSTANT, value=PADDING
        )
        output = self.run(cv2.dnn.blobFromImage(padded, 1 / 255))[0][0]
        candidates = output[:, output[4:].max(0) > threshold].T
        corners, sizes = candidates[:, :2] - candidates[:, 2:4] / 2, candidates[:, 2:4]
        scores, labels = candidates[:, 4:].max(1), candidates[:, 4:].argmax(1)
        kept = cv2.dnn.NMSBoxesBatched(np.hstack([corners, sizes]), scores, labels, threshold, NMS_IOU)
        kept = np.array(kept, int)[:MAX_DETECTIONS]
        boxes = (np.hstack([corners, corners + sizes])[kept] - [left, top] * 2) / scale
        return [Prediction(boxes.clip(0, [width, height] * 2), scores[kept], labels[kept], self.classes, width, height)]
