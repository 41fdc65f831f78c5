"""Run an engine on a batch of resized images of any shapes, selecting the scale of each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from anchordet.data.record import FileReadError
from anchordet.data.transforms.resizing import Resize
from anchordet.inference.multiscale import MIN_SCORE, PyramidDetector
from anchordet.inference.prediction import Prediction, build_predictions
from anchordet.inference.runtimes.engine import Engine
from anchordet.inference.scale_selection import ScaleSchedule, compare_confidence, get_pixel_scale_resize
from anchordet.inference.video.frames import Frame


class ResizedImage(NamedTuple):
    pixels: NDArray[np.uint8]  # (height, width, 3), at the view scale
    size: tuple[int, int]  # the width and height of the upright original
    source: Any  # the path or the in-memory image, which the pixel scale resizes again
    frame: Frame | None


class BatchDetector:
    """Detects in one sequence of batches. It is stateful: a video's scale carries over between batches."""

    def __init__(self, engine: Engine, min_score: float = MIN_SCORE, is_stream: bool = False) -> None:
        """With `is_stream`, consecutive in-memory images of one size count as the frames of a video."""
        self.engine = engine
        self.is_stream = is_stream
        self.schedule = ScaleSchedule()
        self.pyramid = PyramidDetector(engine, min_score)

    def detect_batch(self, batch: Sequence[ResizedImage | FileReadError]) -> list[Prediction | FileReadError]:
        """Return one result for each item of `batch`, in order. Images of one shape share a forward pass."""
        results: dict[int, Prediction | FileReadError] = {}
        indices_by_shape: dict[tuple[int, ...], list[int]] = {}
        images = {index: item for index, item in enumerate(batch) if isinstance(item, ResizedImage)}
        for index, image in images.items():
            try:
                if (prediction := self._detect_unusual_size(image)) is None:
                    indices_by_shape.setdefault(image.pixels.shape, []).append(index)
                else:
                    results[index] = prediction
            except FileReadError as error:  # the pixel scale decodes the file again
                results[index] = error
        for indices in indices_by_shape.values():
            results |= zip(indices, self._detect_at_view_scale([images[index] for index in indices]), strict=True)
        for index, result in results.items():
            if (frame := images[index].frame) and isinstance(result, Prediction):
                result.video, result.frame, result.seconds = frame.video, frame.number, frame.seconds
        return [item if isinstance(item, FileReadError) else results[index] for index, item in enumerate(batch)]

    def select_scale(self, view_result: Prediction) -> Prediction:
        """Return the more confident of a still image's `view_result` and its result at the pixel scale."""
        size = view_result.width, view_result.height
        if not (resize := get_pixel_scale_resize(self.engine.resize, self.engine.config, size)):
            return view_result
        pixel_result = self._detect_at_pixel_scale(view_result.source, resize)
        return pixel_result if compare_confidence(view_result.scores, pixel_result.scores) > 0 else view_result

    def _detect_unusual_size(self, image: ResizedImage) -> Prediction | None:
        """Return None if `image` needs only the view scale, at which it can be batched."""
        if not (resize := get_pixel_scale_resize(self.engine.resize, self.engine.config, image.size)):
            return None
        if not (image.frame or (self.is_stream and isinstance(image.source, Image.Image))):
            return self.select_scale(*self._detect_at_view_scale([image]))
        if (key := (image.frame and image.frame.video, image.size)) != self.schedule.key:
            self.schedule = ScaleSchedule(key)
        if not self.schedule.advance_frame():
            return self._detect_at_pixel_scale(image.source, resize) if self.schedule.advantage > 0 else None
        (view_result,) = self._detect_at_view_scale([image])
        pixel_result = self._detect_at_pixel_scale(image.source, resize)
        has_detection = any(len(result.above(self.engine.threshold)) for result in (view_result, pixel_result))
        advantage = compare_confidence(view_result.scores, pixel_result.scores)
        self.schedule.record_comparison(advantage, has_detection)
        return pixel_result if (self.schedule.advantage or advantage) > 0 else view_result

    def _detect_at_view_scale(self, images: Sequence[ResizedImage]) -> list[Prediction]:
        pixels, sizes, sources, _ = zip(*images, strict=True)
        return build_predictions(self.pyramid.detect_objects(np.stack(pixels)), sizes, self.engine.classes, sources)

    def _detect_at_pixel_scale(self, source: Any, resize: Resize) -> Prediction:
        pixels, size = resize.load_image(source)
        output = self.pyramid.detect_objects(np.stack([pixels]), self.engine.static_shape)
        return build_predictions(output, [size], self.engine.classes, [source])[0]
