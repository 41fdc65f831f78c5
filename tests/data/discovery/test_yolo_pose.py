"""Tests of `anchordet.data.discovery.yolo_pose`."""

import numpy as np
import pytest

from tests.data.builders import SIZE, encode_boxes, read_boxes, sample_boxes, write_yolo_rows


@pytest.mark.parametrize("sides", [(20, 70), (180, 230)])
@pytest.mark.parametrize(("keypoint_count", "visibility"), [(2, None), (4, None), (4, 1), (6, 0.9), (17, 2)])
def test_pose_rows_without_kpt_shape_give_their_boxes(keypoint_count, visibility, sides):
    boxes = sample_boxes(20, sides=sides)
    fractions = np.random.default_rng(1).random((20, keypoint_count, 2))
    points = (boxes[:, None, :2] + fractions * (boxes[:, 2:] - boxes[:, :2])[:, None]) / SIZE
    points = points if visibility is None else np.dstack([points, np.full((20, keypoint_count), visibility)])
    write_yolo_rows(np.hstack([encode_boxes(boxes, "cxcywh") / np.tile(SIZE, 2), points.reshape(20, -1)]))
    np.testing.assert_allclose(read_boxes(), boxes, atol=1e-3)


@pytest.mark.parametrize("vertex_count", [3, 4, 5, 8, 16])
@pytest.mark.parametrize("spread", [0, 0.3])
def test_polygons_of_equal_length_are_not_classified_as_keypoints(vertex_count, spread):
    rng = np.random.default_rng(vertex_count)
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False) + rng.uniform(0, 6, (20, 1))
    polygons = 0.5 + rng.uniform(-spread, spread, (20, 1, 2)) + 0.08 * np.dstack([np.cos(angles), np.sin(angles)])
    write_yolo_rows(polygons.reshape(20, -1))
    np.testing.assert_allclose(read_boxes(), np.hstack([polygons.min(1) * SIZE, polygons.max(1) * SIZE]), atol=1e-3)
