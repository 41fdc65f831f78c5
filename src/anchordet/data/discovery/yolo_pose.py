"""Distinguish YOLO pose rows from polygon rows, which have the same syntax, when no `kpt_shape` declares them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

_BOX_FIELDS = 5  # with the class
_SAMPLE_ROWS = 1000  # of each directory
_SAMPLE_VERTICES = 24  # of each row, for the quadratic test of intersections


def find_pose_directories(lines_by_directory: Mapping[str, Iterable[str]]) -> set[str]:
    """Return the directories whose rows have keypoints. Rows of one length are tested together, across directories."""
    rows_by_length: dict[int, list[list[str]]] = defaultdict(list)
    directories_by_length = defaultdict(list)
    for directory, lines in lines_by_directory.items():
        long_rows = (row for line in lines if len(row := line.split()) > _BOX_FIELDS + 1 and row[0][0] != "#")
        rows = list(islice(long_rows, _SAMPLE_ROWS))
        if len(set(map(len, rows))) == 1:  # polygons mostly differ in length
            rows_by_length[len(rows[0])] += rows
            directories_by_length[len(rows[0])].append(directory)
    pose_lengths = (length for length, rows in rows_by_length.items() if _has_keypoints(rows))
    return {directory for length in pose_lengths for directory in directories_by_length[length]}


def _has_keypoints(rows: Sequence[Sequence[str]]) -> bool:
    """Whether rows of equal length are a box and its keypoints.

    Keypoints lie in the box of the first four values. A polygon can meet that by chance, but its second vertex is
    then in the box too, its edges do not cross, and its first vertex is not in the middle of the others.
    """
    try:
        values = np.array([row[1:] for row in rows], float)
    except ValueError:
        return False
    centres, sizes, keypoint_values = values[:, :2], values[:, 2:4], values[:, 4:]
    if keypoint_values.shape[1] == 4 and np.allclose(
        centres + keypoint_values[:, :2], sizes + keypoint_values[:, 2:], atol=0.005
    ):
        return False  # the corners of rotated boxes
    for dimensions in (count for count in (3, 2) if keypoint_values.shape[1] % count == 0):
        keypoints = keypoint_values.reshape(len(values), -1, dimensions)
        points = keypoints[..., :2]
        is_hidden = (points <= 0).all(2) | (keypoints[..., 2:] == 0).any(2)
        is_inside = (np.abs(points - centres[:, None]) <= 0.6 * sizes[:, None] + 0.005).all(2)
        if ((is_inside | is_hidden).all(1) & (centres + sizes / 2 <= 1.02).all(1)).mean() < 0.9:
            continue
        if keypoint_values.shape[1] % 2 or (dimensions == 3 and np.isin(keypoints[..., 2], (0, 1, 2)).all()):
            return True
        vertices = values[:, 2:].reshape(len(values), -1, 2)
        is_central = (np.abs(centres - (vertices.min(1) + vertices.max(1)) / 2) < np.ptp(vertices, axis=1) / 4).all(1)
        is_second_outside = (np.abs(sizes - centres) > sizes / 2).any(1)
        is_crossed = _is_self_intersecting(values.reshape(len(values), -1, 2))
        if is_second_outside.mean() >= 0.2 or is_central.mean() >= 0.5 or is_crossed.mean() > 0.05:
            return True
    return False


def _is_self_intersecting(polygons: NDArray) -> NDArray[np.bool_]:
    """For (N, vertices, 2) `polygons`, whether any two edges cross."""
    starts, ends = polygons[:, :_SAMPLE_VERTICES], np.roll(polygons, -1, axis=1)[:, :_SAMPLE_VERTICES]
    directions = (ends - starts)[:, :, None]

    def get_sides(points: NDArray) -> NDArray:
        """(N, edge, point): the cross product, whose sign is the point's side of the edge."""
        offsets = points[:, None] - starts[:, :, None]
        return directions[..., 0] * offsets[..., 1] - directions[..., 1] * offsets[..., 0]

    straddles = get_sides(starts) * get_sides(ends) < 0
    return np.any(straddles & straddles.transpose(0, 2, 1), axis=(1, 2))
