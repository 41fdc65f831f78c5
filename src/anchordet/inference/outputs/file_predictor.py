"""Predict on files and URLs, and write the drawings, pre-labels and counts beside `predictions.json`."""

import os
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from io import BytesIO
from itertools import count
from pathlib import Path
from typing import Any

from anchordet.data.discovery.file_index import has_predictions
from anchordet.data.images.decoding import load_upright_image, read_extra_pages
from anchordet.data.record import FileReadError
from anchordet.inference.detector import Detector, get_min_score
from anchordet.inference.filtering import DetectionFilter
from anchordet.inference.outputs.prelabel_writer import PrelabelWriter
from anchordet.inference.prediction import Prediction
from anchordet.inference.sources import get_output_stems, is_video
from anchordet.inference.tracking.tracker import Tracker
from anchordet.inference.urls import get_url_path, resolve_url
from anchordet.inference.video.frames import VideoWriter
from anchordet.system.console import log_error
from anchordet.system.errors import UserError
from anchordet.system.files import explain_write_errors, write_json
from anchordet.system.signals import SignalGuard

MIN_DRAWING_SIDE = 1400  # pixels; a larger JPEG is decoded at 1/2, 1/4 or 1/8 of its size for drawing
MAX_URL_STEM_LENGTH = 60  # characters, which keeps a file name under 255 bytes

type _Entries = Generator[dict[str, Any], None, None]  # of predictions.json


@dataclass
class FilePredictor:
    detector: Detector
    output_directory: Path
    detection_filter: DetectionFilter
    draw: bool
    prelabels: PrelabelWriter | None = None
    tracker: Tracker | None = None
    drop: bool = False  # as in `Detector.stream`
    guard: SignalGuard = field(default_factory=SignalGuard)
    unreadable_files: list[str] = field(default_factory=list)
    counts: dict[str, dict[str, int]] = field(default_factory=dict)  # by tracked video, then by class

    def predict_files(self, files: list[Path], urls: Sequence[str] = ()) -> _Entries:
        """Yield an entry for each image, additional page and video frame. `urls` are images, streams and cameras.

        An entry is yielded before its other files are written, so that a write error does not lose it.
        """
        outputs = list(zip(files, get_output_stems(files), strict=True))
        yield from self._predict_images([(path, stem) for path, stem in outputs if not is_video(path)])
        for path, stem in outputs:
            if is_video(path):
                yield from self._predict_video(path, stem)
        yield from self._predict_urls(urls, {stem.casefold() for _, stem in outputs})

    def check_no_overwrite(self, files: list[Path]) -> None:
        """Raise UserError if predicting on `files` would overwrite a source, an annotation or a foreign file."""
        drawing_directory = (self.output_directory / "drawn").resolve()
        if self.draw and any(file.resolve().is_relative_to(drawing_directory) for file in files):
            raise UserError(
                f"The source is in {drawing_directory}, the drawings' directory. Choose another output_dir="
            )
        names = os.listdir(self.output_directory)
        if "predictions.json" in names and not has_predictions(str(self.output_directory), names):
            raise UserError(
                f"{self.output_directory / 'predictions.json'} is not anchordet's. Choose another output_dir="
            )
        if self.prelabels:
            self.prelabels.check_no_overwrite(get_output_stems(files))

    def _predict_images(self, outputs: list[tuple[Path, str]]) -> _Entries:
        try:
            for index, prediction in self._detect_objects([path for path, _ in outputs]):
                path, stem = outputs[index]
                yield {"image": str(path), **prediction.to_json()}
                if self.prelabels:
                    self.prelabels.add_prediction(path, stem, prediction)
                self._save_drawing(prediction, stem)
                if path.suffix.lower() in (".tif", ".tiff", ".gif"):
                    yield from self._predict_pages(path, stem)
        finally:
            if self.prelabels:
                self.prelabels.write_combined_files()

    def _predict_pages(self, path: Path, stem: str) -> _Entries:
        try:
            for page, image in enumerate(read_extra_pages(str(path), self.detector.engine.resize.intensity), 1):
                yield from self._predict_in_memory(image, {"image": str(path), "page": page}, f"{stem}.page{page}")
        except FileReadError as error:
            self._log_read_error(error)

    def _predict_urls(self, urls: Sequence[str], used_stems: set[str]) -> _Entries:
        for source in self.guard.iterate_items(map(resolve_url, urls)):
            if isinstance(source, FileReadError):
                self._log_read_error(source)
            elif isinstance(source, str):
                yield from self._predict_video(source, _reserve_stem("stream", used_stems))
            else:
                name = re.sub(r"[^\w-]", "_", get_url_path(source.url).stem)[:MAX_URL_STEM_LENGTH] or "image"
                yield from self._predict_in_memory(source, {"image": source.url}, _reserve_stem(name, used_stems))

    def _predict_in_memory(self, image: object, fields: dict[str, Any], stem: str) -> _Entries:
        """Yield the entry of a page or a downloaded image, which starts with `fields`."""
        for _, prediction in self._detect_objects([image]):
            yield fields | prediction.to_json()
            self._save_drawing(prediction, stem)

    def _predict_video(self, source: str | Path, stem: str) -> _Entries:
        """`source` is a file, a camera or a stream."""
        min_score = get_min_score(self.detection_filter, self.tracker is not None)
        if self.tracker:
            write_json(self.output_directory / "counts.json", self.counts)
        with (
            VideoWriter(self.output_directory / "drawn" / f"{stem}.mp4") as writer,
            closing(self.detector.stream_unfiltered([source], self.drop, min_score=min_score)) as results,
        ):
            for _, result in self._skip_read_errors(results):
                prediction = self.tracker.update(result) if self.tracker else self.detection_filter(result)
                yield {"image": prediction.video, **prediction.to_json()}
                if prediction.counts is not None and prediction.counts != self.counts.get(str(prediction.video)):
                    self.counts[str(prediction.video)] = prediction.counts
                    # Written on each change, since the disk may be full at the end.
                    write_json(self.output_directory / "counts.json", self.counts)
                if self.draw:
                    writer.write_frame(prediction.draw_on(prediction.source), prediction.seconds or 0.0)

    def _detect_objects(self, images: list[Any]) -> Iterator[tuple[int, Prediction]]:
        """Yield the index and the filtered prediction of each readable one of `images`."""
        min_score = get_min_score(self.detection_filter, track=False)
        with closing(self.detector.predict_unfiltered(images, min_score=min_score)) as results:
            yield from ((index, self.detection_filter(result)) for index, result in self._skip_read_errors(results))

    def _skip_read_errors(self, results: Iterator[Prediction | FileReadError]) -> Iterator[tuple[int, Prediction]]:
        """Enumerate the predictions in `results`, and log the errors. A signal can interrupt the wait for a result."""
        for index, result in enumerate(self.guard.iterate_items(results)):
            if isinstance(result, FileReadError):
                self._log_read_error(result)
            else:
                yield index, result

    def _save_drawing(self, prediction: Prediction, stem: str) -> None:
        if not self.draw:
            return
        image = prediction.draw_on(load_upright_image(prediction.source, MIN_DRAWING_SIDE))
        image.save(content := BytesIO(), "JPEG", quality=90)
        with explain_write_errors(path := self.output_directory / "drawn" / f"{stem}.jpg"):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                path.write_bytes(content.getbuffer())
            except OSError:
                path.unlink(missing_ok=True)
                raise

    def _log_read_error(self, error: FileReadError) -> None:
        self.unreadable_files.append(error.problem.file)
        log_error(str(error))


def _reserve_stem(name: str, used_stems: set[str]) -> str:
    """Return the first of `name`, `name`-2, ... that is not in `used_stems`, and add it there, case-folded."""
    candidates = (name if number == 1 else f"{name}-{number}" for number in count(1))
    stem = next(candidate for candidate in candidates if candidate.casefold() not in used_stems)
    used_stems.add(stem.casefold())
    return stem
