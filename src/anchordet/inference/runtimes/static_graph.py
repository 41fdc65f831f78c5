"""Run a graph from `nms=false`, which takes one image of one shape and leaves the NMS to a second graph."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from anchordet.data.images.decoding import FILL_COLOUR
from anchordet.data.transforms.resizing import Shape
from anchordet.inference.prediction import RawOutput
from anchordet.inference.runtimes.sessions import Runtime


def prepare_static_input(pixels: NDArray[np.uint8], shape: Shape) -> tuple[NDArray[np.float32], Shape]:
    """Return (1, 3, *shape) with the (height, width, 3) image at the top left, and the image's shape in it."""
    content_shape = pixels.shape[:2]
    if content_shape != shape:
        image = Image.fromarray(pixels)
        canvas = Image.new("RGB", shape[::-1], FILL_COLOUR)
        if image.height > shape[0] or image.width > shape[1]:
            image = ImageOps.contain(image, canvas.size, Image.Resampling.BILINEAR)
        canvas.paste(image)
        pixels = np.asarray(canvas)
        content_shape = image.size[::-1]
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32), content_shape


def run_static_graph(network: Runtime, postprocessor: Runtime, shape: Shape, batch: NDArray[Any]) -> RawOutput:
    """Return the detections, followed by the candidates that they were selected from."""
    outputs = []
    for pixels in batch:
        images, (height, width) = prepare_static_input(pixels, shape)
        boxes, scores = network.run(images)
        boxes = boxes * np.array([shape[1] / width, shape[0] / height] * 2, np.float32)
        outputs.append([*postprocessor.run(boxes, scores), boxes, scores])
    return [np.concatenate(column) for column in zip(*outputs, strict=True)]
