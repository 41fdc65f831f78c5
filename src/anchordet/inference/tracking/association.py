"""Link boxes from frame to frame with ByteTrack (Zhang et al., 2022), also where they move by more than their size.

Importing this module needs the extra `track`.
"""

from math import hypot
from typing import Any

import numpy as np
from numpy.typing import NDArray
from supervision import Detections
from trackers import BIoU, ByteTrackTracker
from trackers.utils.state_representations import XYXYStateEstimator

LOST_TRACK_BUFFER = 9  # frames at 30 fps; after a longer occlusion, `TrackLinker` extrapolates better
BOX_BUFFER, MIN_IOU = 0.2, 0.1  # of the buffered IoU
MIN_FIRST_IOU = 0.5  # for a track with one box; a lower IoU may be the next object, so it ranks by distance
DISTANCE_SIMILARITY = 0.01  # the scale of a match by distance, so that it never displaces a match by IoU
MAX_FIRST_STEP = 8.0  # the gating radius of a track with one box, in box sizes
MAX_STEP_ERROR = 0.5  # the gating radius of an older track, as a fraction of its predicted displacement
MAX_SIZE_RATIO = 1.5  # between a track and a box that is matched by distance
VELOCITY_VARIANCE = 1e4  # a new track's prior, in (pixels per frame) squared
ACCELERATION = 0.15  # the standard deviation of the velocity's change in one step, as a fraction of the speed
_TRANSLATION = np.tile(np.eye(2), (2, 2))  # the covariance of x1, y1, x2, y2 when opposite edges move together


class _UnknownVelocityEstimator(XYXYStateEstimator):
    """A Kalman filter that takes its velocity from its first two boxes. The library's prior is near 0."""

    def __init__(self, bbox: NDArray) -> None:
        super().__init__(bbox)
        covariance = np.eye(8)
        covariance[4:, 4:] += VELOCITY_VARIANCE * _TRANSLATION
        self.set_kf_covariances(state_covariance=covariance)

    def predict(self, frame_step: float = 1.0, frame_rate: float | None = None) -> None:
        """Add process noise in proportion to the speed, or the filter would lag behind a fast object that turns."""
        x1, y1, x2, y2, *velocities = self.kf.state[:, 0].tolist()
        speed = hypot(*velocities) / 2**0.5
        if speed * frame_step > max(x2 - x1, y2 - y1) / 2:
            noise = np.pad((ACCELERATION * speed) ** 2 * _TRANSLATION, (4, 0))
            self.set_kf_covariances(state_covariance=self.kf.state_covariance + noise)
        super().predict(frame_step, frame_rate)


class Associator(BIoU):
    """ByteTrack, and the similarity that it matches by: buffered IoU, or else the distance within a gating radius."""

    def __init__(self) -> None:
        super().__init__(BOX_BUFFER)
        self._byte_track = ByteTrackTracker(
            lost_track_buffer=LOST_TRACK_BUFFER,
            track_activation_threshold=0.5,
            high_conf_det_threshold=0.5,
            minimum_consecutive_frames=2,
            minimum_iou_threshold=DISTANCE_SIMILARITY,
            state_estimator_class=_UnknownVelocityEstimator,
            iou=self,
        )
        self._previous_boxes: list[tuple[Any, NDArray]] = []

    def assign_tracks(self, boxes: NDArray, is_confident: NDArray[np.bool_], seconds: float) -> NDArray[np.int64]:
        """Return the track id of each of the (K, 4) `boxes`, or -1. `seconds` must increase from call to call.

        Only a box that is true in the (K,) mask `is_confident` can start a track.
        """
        self._previous_boxes = [(track, track.get_state_bbox().copy()) for track in self._byte_track.tracks]
        detections = Detections(boxes, confidence=is_confident.astype(float), data={"index": np.arange(len(boxes))})
        track_ids = np.full(len(boxes), -1)
        if len(tracked := self._byte_track.update(detections, timestamp=seconds)):
            track_ids[np.asarray(tracked.data["index"], int)] = tracked.tracker_id
        return track_ids

    def _compute(self, boxes_1: NDArray, boxes_2: NDArray) -> NDArray:
        """The library's hook: the similarity of the tracks' predicted boxes to the detections."""
        # The hook receives boxes without their tracks, so each track is looked up by its predicted box.
        tracks_by_box = {
            track.get_state_bbox().tobytes(): (track, previous) for track, previous in self._previous_boxes
        }
        tracks, previous_boxes = zip(*(tracks_by_box[box.tobytes()] for box in boxes_1), strict=True)
        is_new = np.array([track.tracker_id < 0 for track in tracks])
        displacements = _get_centres(boxes_1) - _get_centres(np.array(previous_boxes))

        step_counts = np.array([min(track.time_since_update, 2) for track in tracks])  # 2 after a missed frame
        radii = MAX_STEP_ERROR * step_counts * np.linalg.norm(displacements, axis=1)
        radii[is_new] = MAX_FIRST_STEP * _get_sizes(boxes_1[is_new])
        similarities = self._score_pairs(boxes_1, boxes_2, radii, is_new)

        is_stable = np.array([track.number_of_successful_consecutive_updates > 2 for track in tracks])
        if is_new.any() and is_stable.any():  # on a conveyor or a road, a new object probably has the median velocity
            moved_boxes = boxes_1[is_new] + np.tile(np.median(displacements[is_stable], 0), 2)
            flow_similarities = self._score_pairs(moved_boxes, boxes_2, radii[is_new], is_new[is_new])
            similarities[is_new] = np.maximum(similarities[is_new], flow_similarities)
        return similarities

    def _score_pairs(self, track_boxes: NDArray, boxes: NDArray, radii: NDArray, is_new: NDArray) -> NDArray:
        ious = super()._compute(track_boxes, boxes)
        distances = np.linalg.norm(_get_centres(boxes) - _get_centres(track_boxes)[:, None], axis=2)
        closeness = (1 - distances / radii.clip(1e-6)[:, None]).clip(0)
        has_same_size = np.abs(np.log(_get_sizes(boxes) / _get_sizes(track_boxes)[:, None])) < np.log(MAX_SIZE_RATIO)
        is_gated = ((closeness > 0) & has_same_size) | (ious >= MIN_IOU)
        by_distance = DISTANCE_SIMILARITY * is_gated * (1 + closeness + 2 * ~is_new[:, None])
        return np.where(ious >= np.where(is_new, MIN_FIRST_IOU, MIN_IOU)[:, None], ious, by_distance)


def _get_centres(boxes: NDArray) -> NDArray:
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def _get_sizes(boxes: NDArray) -> NDArray:
    return (boxes[:, 2:] - boxes[:, :2]).max(1).clip(1)
