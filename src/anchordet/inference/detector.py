"""`Detector`, the Python API for prediction, which the commands also use."""

import os
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from anchordet.data.record import FileReadError
from anchordet.data.transforms.resizing import MAX_SIDE, MIN_SIDE
from anchordet.inference.batching import BatchDetector, ResizedImage
from anchordet.inference.filtering import DetectionFilter, Threshold
from anchordet.inference.inputs import InputImage, expand_paths, has_frames, normalise_inputs, read_inputs
from anchordet.inference.multiscale import MIN_SCORE
from anchordet.inference.prediction import Prediction
from anchordet.inference.runtimes.engine import Engine
from anchordet.inference.scale_selection import disable_pixel_scale
from anchordet.inference.sources import is_live_source
from anchordet.inference.tracking.tracker import LOW_SCORE_FRACTION, Tracker, require_frame_sequence
from anchordet.inference.video.frames import DEFAULT_FPS, Frame, read_frame
from anchordet.inference.video.prefetch import PrefetchQueue
from anchordet.system.errors import UserError, require_training_packages

DECODER_THREAD_COUNT = min(os.cpu_count() or 1, 16)

type _Results = Generator[Prediction | FileReadError, None, None]
type _Postprocessor = Callable[[Prediction], Prediction]


class Detector:
    """A trained model.

    >>> detector = Detector.load("outputs/RUN/checkpoints/last.ckpt")
    >>> (prediction,) = detector.predict("photo.jpg")
    >>> prediction.boxes, prediction.scores, prediction.labels
    """

    def __init__(self, engine: Engine) -> None:
        if isinstance(engine, str | os.PathLike):
            raise UserError(f"To load a model file, call Detector.load({os.fspath(engine)!r}).")
        self.engine = engine
        self.classes: list[str] = engine.classes
        self.threshold: float = engine.threshold  # the score with the best F1 on the validation split
        self.config: dict[str, Any] = engine.config  # of the training run
        self.fingerprints = engine.fingerprints  # of the run's training and held-out images
        self.batch_size: int = engine.batch_size
        self.runtime: str = engine.runtime  # such as torch, onnxruntime, onnxruntime CUDA or openvino

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: str = "auto",
        image_size: int | None = None,
        trust: Collection[str] = (),
        runtime: str = "auto",
    ) -> "Detector":
        """Load a model.

        Args:
            path: a checkpoint or an exported `.onnx` file.
            device: auto, cpu, gpu, mps or gpu:INDEX.
            image_size: every image is resized to the area of a square of this side. None uses the training size.
            trust: the packages whose classes the checkpoint may instantiate.
            runtime: for an ONNX file: onnxruntime, openvino, or auto for the fastest one installed.
        """
        path = Path(path).expanduser()
        if image_size is not None and not MIN_SIDE <= image_size <= MAX_SIDE:
            raise UserError(f"image_size must be from {MIN_SIDE} to {MAX_SIDE}, not {image_size}.")
        # The engines are imported lazily, so that an ONNX file needs no torch.
        if path.suffix.lower() == ".onnx":
            from anchordet.inference.runtimes import onnx_engine

            engine = onnx_engine.load_engine(path, device, image_size, runtime)
        elif runtime != "auto":
            raise UserError(f"runtime={runtime} is for ONNX files, and {path} is a checkpoint. Export it first.")
        else:
            require_training_packages("A checkpoint, unlike an ONNX file,")
            from anchordet.inference.runtimes import torch_engine

            engine = torch_engine.load_engine(path, device, trust)
        if image_size is not None:
            resize = engine.resize._replace(image_size=image_size)
            engine = engine._replace(resize=resize, config=disable_pixel_scale(engine.config))
        return cls(engine)

    def predict(
        self,
        images: Any,
        threshold: Threshold = None,
        *,
        classes: Collection[str] | None = None,
        iou: float | None = None,
        agnostic_nms: bool | None = None,
        max_detections: int | None = None,
        bgr: bool = False,
        track: bool = False,
    ) -> list[Prediction]:
        """Return a list with one `Prediction` for each image or video frame.

        Args:
            images: one of these, or a sequence of them: the path of an image, a directory or a video; a glob; an
                image's URL; an image file's bytes, or the open file; a PIL image; an array (height, width, channels);
                a tensor (channels, height, width). Arrays and tensors hold integers or floats.
            threshold: the minimum score, or one for each class name. None uses `self.threshold`.
            classes: the class names to keep. None keeps all.
            iou: the NMS threshold within a class. None uses the model's.
            agnostic_nms: True applies NMS across all classes, and False across none. With None, an object with boxes
                of two classes keeps the better one, unless those classes overlap in the training labels.
            max_detections: the maximum number of boxes in each image.
            bgr: arrays and tensors are in OpenCV's channel order instead of RGB.
            track: treat the images as consecutive frames, and set `ids` and `counts`.
        """
        detection_filter = self.create_filter(threshold, classes, iou, agnostic_nms, max_detections)
        postprocess = _create_postprocessor(detection_filter, track, images)
        inputs = _reject_live_sources(expand_paths(normalise_inputs(images)))
        predictions = []
        for result in self.predict_unfiltered(inputs, bgr, get_min_score(detection_filter, track)):
            if isinstance(result, FileReadError):
                raise UserError(str(result)) from result
            # A video's frames do not fit in memory, so `plot` decodes its frame again.
            if result.video and result.frame is not None:
                result.source = partial(read_frame, result.video, result.frame)
            predictions.append(postprocess(result))
        return predictions

    def stream(
        self,
        images: Any,
        threshold: Threshold = None,
        drop: bool = False,
        *,
        classes: Collection[str] | None = None,
        iou: float | None = None,
        agnostic_nms: bool | None = None,
        max_detections: int | None = None,
        bgr: bool = False,
        track: bool = False,
    ) -> Generator[Prediction | FileReadError, None, None]:
        """Like `predict`, as a generator with bounded memory. An unreadable file yields its error and is skipped.

        `images` may also be a camera index or a stream URL. These, videos and generators are read in a background
        thread, and no result waits for a later frame. With `drop`, only the newest of the frames that arrive while
        the detector or the caller is busy is processed. Invalid options raise here, before the first iteration.
        """
        detection_filter = self.create_filter(threshold, classes, iou, agnostic_nms, max_detections)
        postprocess = _create_postprocessor(detection_filter, track, images)
        images = normalise_inputs(images)
        may_block = drop or not isinstance(images, Collection) or any(map(has_frames, images))
        detect = partial(self.stream_unfiltered, drop=drop) if may_block else partial(self.predict_unfiltered)
        results = detect(expand_paths(images), bgr=bgr, min_score=get_min_score(detection_filter, track))
        return _postprocess_results(results, postprocess)

    def create_tracker(self, threshold: Threshold = 0.0, *, fps: float = DEFAULT_FPS) -> Tracker:
        """Return a tracker that keeps its state between calls: `tracker.update(detector.predict(frame)[0])`.

        Boxes under `threshold` can continue a track but not start one. `fps` times frames that have no timestamp.
        """
        return Tracker(self.create_filter(threshold, agnostic_nms=False), fps)

    def create_filter(
        self,
        threshold: Threshold = None,
        classes: Collection[str] | None = None,
        iou: float | None = None,
        agnostic_nms: bool | None = None,
        max_detections: int | None = None,
    ) -> DetectionFilter:
        """Return the filter that `predict` applies for these arguments."""
        return DetectionFilter(
            self.classes,
            self.threshold,
            self.engine.postprocessor_config["iou"],
            threshold,
            classes,
            iou,
            agnostic_nms,
            self.engine.max_detections if max_detections is None else max_detections,
            self.config.get("overlapping_classes"),
        )

    def predict_unfiltered(self, images: Iterable[Any], bgr: bool = False, min_score: float = MIN_SCORE) -> _Results:
        """Yield, for each of `images`, the network's top `keep` boxes and all others with a score >= `min_score`.

        No `DetectionFilter` is applied, as evaluation requires. The next batch decodes while the current one runs.
        """
        detect_batch = BatchDetector(self.engine, min_score).detect_batch
        inputs = read_inputs(images, bgr)
        first_inputs = list(islice(inputs, max(2, self.batch_size)))
        if len(first_inputs) < 2:  # a single image needs no thread pool
            yield from detect_batch(list(map(self._preprocess_image, first_inputs)))
            return
        inputs = chain(first_inputs, inputs)
        with ThreadPoolExecutor(DECODER_THREAD_COUNT) as pool:
            pending = pool.map(self._preprocess_image, islice(inputs, self.batch_size))
            while batch := list(pending):
                pending = pool.map(self._preprocess_image, islice(inputs, self.batch_size))
                yield from detect_batch(batch)

    def stream_unfiltered(
        self, images: Iterable[Any], drop: bool = False, bgr: bool = False, min_score: float = MIN_SCORE
    ) -> _Results:
        """Like `predict_unfiltered`, for `images` whose iteration may block. `drop` is as in `stream`."""
        detect_batch = BatchDetector(self.engine, min_score, is_stream=True).detect_batch
        with ThreadPoolExecutor(DECODER_THREAD_COUNT) as pool:
            # Each task returns one resized image. It starts on arrival, unless its frame may still be dropped.
            tasks = (
                partial(self._preprocess_image, image) if drop else pool.submit(self._preprocess_image, image).result
                for image in read_inputs(images, bgr)
            )
            with closing(PrefetchQueue(tasks, 1 if drop else self.batch_size, drop).read_batches()) as batches:
                for batch in batches:
                    yield from detect_batch([get_image() for get_image in batch])

    def _preprocess_image(self, image: InputImage) -> ResizedImage | FileReadError:
        if isinstance(image, FileReadError):
            return image
        source, frame = (image.image, image) if isinstance(image, Frame) else (image, None)
        try:
            return ResizedImage(*self.engine.resize.load_image(source), source, frame)
        except FileReadError as error:
            return error


def get_min_score(detection_filter: DetectionFilter, track: bool) -> float:
    """Return the lowest score that `detection_filter`, or with `track` a tracker that uses it, can keep."""
    return float(detection_filter.thresholds.min() * (LOW_SCORE_FRACTION if track else 1))


def _create_postprocessor(detection_filter: DetectionFilter, track: bool, images: Any) -> _Postprocessor:
    if not track:
        return detection_filter
    require_frame_sequence(images)
    return Tracker(detection_filter).update


def _postprocess_results(results: _Results, postprocess: _Postprocessor) -> _Results:
    with closing(results):
        yield from (result if isinstance(result, FileReadError) else postprocess(result) for result in results)


def _reject_live_sources(images: Iterable[Any]) -> Iterator[Any]:
    for image in images:
        if is_live_source(image):
            raise UserError("A camera or a stream may never end, so use stream() instead of predict().")
        yield image
