"""`Prediction`: one image's detections, in the pixels of the upright original."""

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from io import BytesIO
from math import ceil, floor
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from anchordet.data.images.decoding import load_upright_image
from anchordet.data.record import FileReadError
from anchordet.inference.drawing import LabelledBox, create_thumbnail, draw_boxes, get_class_colour
from anchordet.metrics.table import BoxTable
from anchordet.system.errors import UserError, import_optional, make_choice_error

MAX_NOTEBOOK_SIDE = 1024  # pixels
RawOutput = Sequence[NDArray[Any]]  # (N, K, 4) boxes as fractions of the image, (N, K) scores and (N, K) class ids


class Labels(list[str]):
    """A list of class names. Comparing it with one name gives a boolean mask, as an array does."""

    def __init__(self, names: Iterable[str], classes: Sequence[str]) -> None:
        super().__init__(names)
        self._classes = classes

    def __eq__(self, other: object) -> Any:
        return self._compute_mask(other) if isinstance(other, str) else list(self) == other

    def __ne__(self, other: object) -> Any:
        return ~self._compute_mask(other) if isinstance(other, str) else list(self) != other

    def _compute_mask(self, class_name: str) -> NDArray[np.bool_]:
        if class_name not in self._classes:  # not an error, since one script may serve models with different classes
            warnings.warn(str(make_choice_error("class", class_name, self._classes)), stacklevel=3)
        return np.array([name == class_name for name in self], bool)


@dataclass(eq=False)  # compared by identity: arrays have no boolean value, and two images may have equal results
class Prediction:
    """The K detections in one image, by descending score. Indexing with a mask, a slice or an index selects some."""

    boxes: NDArray[np.float32]  # (K, 4): x1, y1, x2, y2, zero-based, right edge exclusive
    scores: NDArray[np.float32]  # (K,)
    class_ids: NDArray[np.int64]  # (K,) indices into `classes`
    classes: Sequence[str]
    width: int
    height: int
    source: Any = None  # the image's path, the image, or a function that returns it
    video: str | None = None  # the file or URL of a video frame
    frame: int | None = None  # the frame's index in `video`
    seconds: float | None = None  # the frame's timestamp
    ids: NDArray[np.int64] | None = None  # (K,) object ids with tracking; -1 until a track is confirmed
    counts: dict[str, int] | None = None  # with tracking, the cumulative object count of each class

    @property
    def labels(self) -> Labels:
        return Labels((self.classes[class_id] for class_id in self.class_ids), self.classes)

    def __repr__(self) -> str:
        summary = ", ".join(f"{name} {count}" for name, count in Counter(self.labels).most_common()) or "nothing"
        origin = self.source if isinstance(self.source, str) else "an image"
        origin = origin if self.frame is None else f"frame {self.frame} of {self.video}"
        return f"<Prediction for {origin}, {self.width} x {self.height}: {summary}>"

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, key: Any) -> "Prediction":
        if isinstance(key, str):
            raise UserError(f"To select a class, use result[result.labels == {key!r}]")
        if isinstance(key, bool):  # the value of `labels` compared with a number or a list
            raise UserError(f"{key} is not a mask. Use result.class_ids == ID, or numpy.isin(result.labels, NAMES)")
        indices = np.atleast_1d(np.arange(len(self))[key])
        return replace(
            self,
            boxes=self.boxes[indices],
            scores=self.scores[indices],
            class_ids=self.class_ids[indices],
            ids=None if self.ids is None else self.ids[indices],
        )

    def above(self, threshold: float) -> "Prediction":
        """Return the detections with a score of at least `threshold`."""
        return self[self.scores >= threshold]

    def plot(self, long_side: int | None = None) -> Image.Image:
        """Return a copy of the image with the boxes drawn, at full size or with a longer side of `long_side` pixels."""
        image = self._load_image(long_side or max(self.width, self.height))
        return self.draw_on(create_thumbnail(image, long_side) if long_side else image.copy())

    def draw_on(self, image: Image.Image) -> Image.Image:
        """Draw the boxes on `image` in place, and return it. It may be a resized copy of the original."""
        ids = np.full(len(self), -1) if self.ids is None else self.ids
        labelled_boxes = []
        for box, score, class_id, object_id in zip(self.boxes.tolist(), self.scores, self.class_ids, ids, strict=True):
            name = self.classes[class_id]
            detail, short_text = (f"#{object_id}", f"#{object_id}") if object_id >= 0 else (f"{score:.2f}", name)
            labelled_boxes.append(LabelledBox(box, f"{name} {detail}", get_class_colour(class_id), short_text, name))
        return draw_boxes(image, labelled_boxes, (self.width, self.height))

    def _repr_jpeg_(self) -> bytes:
        """IPython's display hook."""
        self.plot(min(max(self.width, self.height), MAX_NOTEBOOK_SIDE)).save(file := BytesIO(), "JPEG", quality=90)
        return file.getvalue()

    def table(self) -> dict[str, Any]:
        """Return the columns label, score, x1, y1, x2, y2 and, with tracking, id, for `pandas.DataFrame`."""
        coordinates = dict(zip(("x1", "y1", "x2", "y2"), self.boxes.T, strict=True))
        columns = {"label": list(self.labels), "score": self.scores, **coordinates}
        return columns if self.ids is None else columns | {"id": self.ids}

    def to_supervision(self) -> Any:
        """Convert to a `supervision.Detections`."""
        return import_optional("supervision", "track").Detections(
            xyxy=self.boxes.copy(),
            confidence=self.scores.copy(),
            class_id=self.class_ids.copy(),
            tracker_id=None if self.ids is None else self.ids.copy(),
            data={"class_name": np.array(self.labels, str)},
        )

    def crops(self) -> list[Image.Image]:
        """Return each box's crop of the image, at full resolution."""
        image = self._load_image(max(self.width, self.height))
        return [image.crop((floor(x1), floor(y1), ceil(x2), ceil(y2))) for x1, y1, x2, y2 in self.boxes.tolist()]

    def _load_image(self, min_side: int) -> Image.Image:
        try:
            return load_upright_image(self.source() if callable(self.source) else self.source, min_side)
        except FileReadError as error:
            raise UserError(str(error)) from error

    def to_json(self) -> dict[str, Any]:
        """Return this image's entry of `predictions.json`, without its `image` field."""
        return {
            **({} if self.seconds is None else {"frame": self.frame, "seconds": round(self.seconds, 4)}),
            "width": self.width,
            "height": self.height,
            "boxes": self.boxes.astype(float).round(3).tolist(),
            "scores": self.scores.astype(float).round(6).tolist(),
            "labels": list(self.labels),
            **({} if self.ids is None else {"ids": self.ids.tolist()}),
        }


def build_predictions(
    output: RawOutput, sizes: Sequence[tuple[int, int]], classes: Sequence[str], sources: Sequence[Any]
) -> list[Prediction]:
    """Scale the boxes of `output` to the originals' `sizes`, (width, height), and drop the padding, of score 0."""
    predictions = []
    for (width, height), source, boxes, scores, class_ids in zip(sizes, sources, *output, strict=False):
        pixel_boxes = boxes * np.array([width, height] * 2, np.float32)
        predictions.append(Prediction(pixel_boxes, scores, class_ids, classes, width, height, source)[scores > 0])
    return predictions


def convert_to_table(predictions: Sequence[Prediction], image_indices: Sequence[int]) -> BoxTable:
    """Concatenate `predictions` for the metrics. `image_indices` are their images' indices in the split."""
    return BoxTable.from_detections(
        np.repeat(np.array(image_indices, np.int64), np.array(list(map(len, predictions)), np.int64)),
        np.concatenate([np.zeros(0), *(prediction.class_ids for prediction in predictions)]),
        np.concatenate([np.zeros((0, 4)), *(prediction.boxes for prediction in predictions)]),
        np.concatenate([np.zeros(0), *(prediction.scores for prediction in predictions)]),
    )
