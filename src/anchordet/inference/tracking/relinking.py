"""Link short tracks into objects across occlusions, and count the objects."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from itertools import count

import numpy as np
from numpy.typing import NDArray

from anchordet.inference.prediction import Prediction

# A track is confirmed by `CONFIRMATION_SECONDS` of confident detections, within these bounds on their number.
CONFIRMATION_SECONDS = 0.5
CONFIRMATION_FRAMES = 8  # the upper bound: a false positive rarely lasts longer
MIN_CONFIRMATION_FRAMES = 4
MAX_OCCLUSION_SECONDS = 3.0  # an object that is lost for longer gets a new id
MIN_OCCLUSION_FRAMES = 5  # the same limit at a very low frame rate
TRAJECTORY_LENGTH = 45  # the number of frames over which the velocity is estimated
DRIFT = 1.5  # gating radius = box size + DRIFT x predicted displacement


@dataclass
class _Track:
    # Seconds, centre x, centre y and longer side, for each frame.
    trajectory: deque[tuple[float, ...]] = field(default_factory=lambda: deque(maxlen=TRAJECTORY_LENGTH))
    class_scores: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # summed over the frames
    confident_frame_count: int = 0
    object_id: int = -1  # until the track is confirmed
    counted_class: str | None = None

    @property
    def last_seen(self) -> float:
        return self.trajectory[-1][0]

    def compute_gating_distance(
        self, new_track: "_Track", image_size: tuple[int, int], max_gap_seconds: float
    ) -> float:
        """Return the distance from this track's extrapolated position to the start of `new_track`, in gating radii."""
        seconds, *position, _ = new_track.trajectory[0]
        if not 0 < seconds - self.last_seen <= max_gap_seconds:
            return np.inf
        # The median over long intervals: a box shrinks and slows in the last frames before an occlusion.
        trajectory = np.array(self.trajectory)
        lag = max(1, len(trajectory) // 2)
        differences = trajectory[lag:] - trajectory[:-lag]
        displacement = np.median(differences[:, 1:3] / differences[:, :1], 0) * (seconds - self.last_seen)
        if ((expected := trajectory[-1, 1:3] + displacement) < 0).any() or (expected > image_size).any():
            return np.inf  # the object has left the image
        gating_radius = trajectory[:, 3].max() + DRIFT * np.linalg.norm(displacement)
        return float(np.linalg.norm(expected - position) / gating_radius)


class TrackLinker:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._tracks: dict[int, _Track] = {}
        self._object_ids = count(1)

    def update_tracks(
        self, seconds: float, prediction: Prediction, track_ids: NDArray, is_confident: NDArray, frame_interval: float
    ) -> NDArray:
        """Return the (K,) object ids of the boxes of `prediction`, whose timestamp is `seconds`.

        `track_ids` and `is_confident` are (K,). Both kinds of id are -1 for none. `frame_interval` is in seconds.
        """
        min_frames = min(
            max(round(CONFIRMATION_SECONDS / frame_interval), MIN_CONFIRMATION_FRAMES), CONFIRMATION_FRAMES
        )
        max_gap_seconds = max(MAX_OCCLUSION_SECONDS, MIN_OCCLUSION_FRAMES * frame_interval)
        tracks = {
            index: self._tracks.setdefault(track_id, _Track())
            for index, track_id in enumerate(track_ids.tolist())
            if track_id >= 0
        }
        for index, track in tracks.items():
            x1, y1, x2, y2 = prediction.boxes[index].tolist()
            track.trajectory.append((seconds, (x1 + x2) / 2, (y1 + y2) / 2, max(x2 - x1, y2 - y1, 1)))
            track.class_scores[prediction.classes[prediction.class_ids[index]]] += float(prediction.scores[index])
            track.confident_frame_count += int(is_confident[index])
        object_ids = np.full(len(track_ids), -1)
        for index, track in tracks.items():
            if track.object_id < 0 and track.confident_frame_count >= min_frames:
                self._assign_object_id(track, (prediction.width, prediction.height), max_gap_seconds)
            if track.object_id >= 0:
                self._update_counts(track)
            object_ids[index] = track.object_id
        expiry_seconds = seconds - 2 * max_gap_seconds
        self._tracks = {track_id: track for track_id, track in self._tracks.items() if track.last_seen > expiry_seconds}
        return object_ids

    def _assign_object_id(self, track: _Track, image_size: tuple[int, int], max_gap_seconds: float) -> None:
        """Merge the nearest lost track within its gating radius into `track`, or else assign a new id."""
        distances = {
            track_id: candidate.compute_gating_distance(track, image_size, max_gap_seconds)
            for track_id, candidate in self._tracks.items()
            if candidate.object_id >= 0
        }
        if min(distances.values(), default=np.inf) > 1:
            track.object_id = next(self._object_ids)
            return
        lost_track = self._tracks.pop(min(distances, key=distances.__getitem__))
        track.object_id = lost_track.object_id
        track.counted_class = lost_track.counted_class
        track.trajectory = lost_track.trajectory + track.trajectory
        for name, score in lost_track.class_scores.items():
            track.class_scores[name] += score

    def _update_counts(self, track: _Track) -> None:
        """Count `track` under the class with the highest sum of scores."""
        self.counts.subtract([track.counted_class] if track.counted_class else [])
        track.counted_class = max(track.class_scores, key=track.class_scores.__getitem__)
        self.counts[track.counted_class] += 1
