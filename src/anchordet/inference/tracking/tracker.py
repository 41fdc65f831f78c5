"""`Tracker`: object ids and counts over consecutive frames."""

from collections import deque
from collections.abc import Collection
from dataclasses import replace
from itertools import count, islice
from math import inf
from numbers import Real
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anchordet.data.record import FileReadError
from anchordet.inference.filtering import DetectionFilter
from anchordet.inference.inputs import expand_paths, has_frames, normalise_inputs
from anchordet.inference.prediction import Prediction
from anchordet.inference.tracking.relinking import CONFIRMATION_FRAMES, TrackLinker
from anchordet.inference.video.frames import DEFAULT_FPS
from anchordet.system.errors import UserError, import_optional

LOW_SCORE_FRACTION = 0.6  # a score of this fraction of the threshold can continue a track, but not start one
MAX_FRAME_INTERVAL = 0.1  # seconds; longer intervals are scaled down for association, so a track survives a miss


class Tracker:
    """Assigns ids to the results of consecutive frames, and counts the objects. A new video resets it."""

    def __init__(self, detection_filter: DetectionFilter, fps: float = DEFAULT_FPS) -> None:
        """`detection_filter` has the thresholds that start a track. `fps` times frames without a timestamp."""
        if isinstance(fps, bool) or not isinstance(fps, (int, float, Real)) or not 0 < fps < inf:
            raise UserError(f"fps must be a positive number, not {fps!r}.")
        import_optional("trackers", "track")
        self.detection_filter = detection_filter
        self.fps = float(fps)
        self._class_groups = _group_classes(len(detection_filter.thresholds), detection_filter.overlapping_class_ids)
        self.reset()

    def reset(self) -> None:
        """Discard all tracks and counts."""
        from anchordet.inference.tracking.association import Associator

        self._associators = {group: Associator() for group in np.unique(self._class_groups)}
        self._linker = TrackLinker()
        self._video: str | None = None
        self._frame = -1
        self._seconds = -inf
        self._association_seconds = 0.0
        self._intervals: deque[float] = deque(maxlen=15)

    def update(self, prediction: Prediction) -> Prediction:
        """Return the next frame's `prediction` with `ids` and `counts`."""
        if not isinstance(prediction, Prediction):
            raise UserError(f"update() takes one Prediction, as in predict(frame)[0], not {type(prediction).__name__}.")
        if prediction.video != self._video or (prediction.frame is not None and prediction.frame <= self._frame):
            self.reset()
        frame_interval = self._advance_clocks(prediction)

        prediction = self.detection_filter(prediction, LOW_SCORE_FRACTION)
        is_confident = prediction.scores >= self.detection_filter.thresholds[prediction.class_ids]
        track_ids = np.full(len(prediction), -1)
        for group, associator in self._associators.items():
            mask = self._class_groups[prediction.class_ids] == group
            local_ids = associator.assign_tracks(prediction.boxes[mask], is_confident[mask], self._association_seconds)
            track_ids[mask] = np.where(local_ids < 0, -1, local_ids * len(self._associators) + group)
        ids = self._linker.update_tracks(self._seconds, prediction, track_ids, is_confident, frame_interval)
        return replace(prediction, ids=ids, counts=dict(+self._linker.counts))[(ids >= 0) | is_confident]

    def _advance_clocks(self, prediction: Prediction) -> float:
        """Advance to the frame of `prediction`, and return the median of the recent frame intervals, in seconds."""
        self._video = prediction.video
        self._frame = self._frame + 1 if prediction.frame is None else prediction.frame
        seconds = self._frame / self.fps if prediction.seconds is None else prediction.seconds
        previous, self._seconds = self._seconds, max(seconds, self._seconds + 1e-3)  # ByteTrack skips a repeated time
        if previous == -inf:
            return 1 / self.fps
        self._intervals.append(self._seconds - previous)
        frame_interval = median(self._intervals)
        self._association_seconds += self._intervals[-1] * min(1, MAX_FRAME_INTERVAL / frame_interval)
        return frame_interval


def _group_classes(class_count: int, overlapping_pairs: Collection[tuple[int, int]]) -> NDArray[np.int64]:
    """Return each class's group, by greedy graph colouring. Classes that share boxes would swap tracks in a group."""
    groups = np.zeros(class_count, np.int64)
    for class_id in sorted({max(pair) for pair in overlapping_pairs}):
        used_groups = {groups[min(pair)] for pair in overlapping_pairs if max(pair) == class_id}
        groups[class_id] = next(group for group in count() if group not in used_groups)
    return groups


def require_frame_sequence(images: Any) -> None:
    """Raise UserError if `images` are too few stills to confirm a track, as in a loop with one call for each frame."""
    if not isinstance(images := normalise_inputs(images), Collection) or not 0 < len(images) < CONFIRMATION_FRAMES:
        return
    first_images = list(islice(expand_paths(images), CONFIRMATION_FRAMES))
    are_stills = not any(has_frames(image) or isinstance(image, FileReadError) for image in first_images)
    if are_stills and len(first_images) < CONFIRMATION_FRAMES:
        raise UserError(
            f"track=True keeps no state between calls, so it needs a video or at least {CONFIRMATION_FRAMES} frames. "
            "In a loop, use tracker = detector.create_tracker(), then tracker.update(detector.predict(frame)[0])."
        )
