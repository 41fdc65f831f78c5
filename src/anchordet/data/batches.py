"""The padded batches that DataLoaders yield, and the crop description that samplers and renderers share."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from anchordet.boxes import Targets
from anchordet.boxes.geometry import compute_area


class Crops(NamedTuple):
    """N crops of T tiles. A tile copies the source box of an image to a destination box of the crop.

    T is 1, or 4 for 2 x 2 mosaics in row-major order. A tile whose destination box has no area is padding.
    """

    image_indices: Tensor  # (N, T), into the images that the renderer is given
    source_boxes: Tensor  # (N, T, 4), in fractions of the image; they may extend beyond it
    destination_boxes: Tensor  # (N, T, 4), in fractions of the crop
    flips: Tensor  # (N, T), true for a horizontal flip
    levels: Tensor  # (N, T), of the image pyramid
    shape: tuple[int, int]  # the height and width of each crop, in pixels

    @property
    def oriented_boxes(self) -> Tensor:
        """(N, T, 4) source boxes, with x1 and x2 exchanged where the tile is flipped."""
        x1, y1, x2, y2 = self.source_boxes.unbind(2)
        return torch.where(self.flips[..., None], torch.stack([x2, y1, x1, y2], 2), self.source_boxes)

    @property
    def is_used(self) -> Tensor:
        """(N, T), false for padding."""
        return compute_area(self.destination_boxes) > 0

    def compute_source_points(self, count: int) -> tuple[Tensor, Tensor]:
        """Map the centres of `count` equal columns and rows of each crop to the images of its tiles.

        Returns:
            (N, T, 2, count) x and y coordinates in fractions of the image, and a mask of that shape, which is true
            where the centre is inside the destination box and maps to a point inside the image.
        """
        centres = (torch.arange(count, device=self.flips.device) + 0.5) / count
        start, end = self.destination_boxes[..., None].chunk(2, 2)
        source_start, source_end = self.oriented_boxes[..., None].chunk(2, 2)
        points = source_start + (centres - start) / (end - start).clamp(min=1e-6) * (source_end - source_start)
        return points, (centres >= start) & (centres < end) & (points >= 0) & (points <= 1)


class PaddedImages(NamedTuple):
    pixels: Tensor  # (N, height, width, 3) uint8: each image at the top left, padded with FILL_COLOUR
    sizes: Tensor  # (N, 2): each image's width and height in `pixels`
    aspect_ratios: Tensor  # (N, 1): each image's width over its height at prediction


class FeatureMaps(NamedTuple):
    maps: list[Tensor]  # (N, rows, columns, channels) float16, for each level
    extents: list[tuple[float, float]]  # each map's width and height over the input's; above 1 if the input was padded


class SourceBatch(NamedTuple):
    """A training batch before `Augmentation`.

    `source` holds whole images, their cached features, or the (N, height, width, 3) pixels of `crops`. It is None if
    `crops` are yet to be rendered on the device.
    """

    source: PaddedImages | FeatureMaps | Tensor | None
    targets: Targets  # in fractions of each image or crop
    indices: list[int]  # of the records in their split; for a mosaic, of its first tile
    crops: Crops | None = None
    auxiliary_features: Tensor | None = None  # (N, channels, cells, cells): the cached features under `crops`
    teacher_features: Tensor | None = None  # the same, from a teacher


class ImageBatch(NamedTuple):
    """Resized images without augmentation, for evaluation and feature extraction."""

    pixels: Tensor  # (N, height, width, 3) uint8
    source_boxes: Tensor  # (N, 4): the region that `pixels` shows, in fractions of each image
    indices: list[int]  # of the records in their split


def pad_targets(objects: Sequence[tuple[NDArray, ArrayLike, NDArray[np.bool_]]]) -> Targets:
    """Pad the (count, 4) boxes, (count,) labels and (count,) crowd flags of N images to (N, G) targets.

    G is the maximum count, and at least 2, because `torch.compile` specialises on a size of 1.
    """
    shape = (len(objects), max(2, *(len(image_boxes) for image_boxes, _, _ in objects)))
    boxes = np.zeros((*shape, 4), np.float32)
    labels = np.zeros(shape, np.int64)
    valid, crowd = np.zeros(shape, bool), np.zeros(shape, bool)
    for index, (image_boxes, image_labels, is_crowd) in enumerate(objects):
        key = index, slice(len(image_boxes))
        boxes[key], labels[key], valid[key], crowd[key] = image_boxes, image_labels, ~is_crowd, is_crowd
    return Targets(*map(torch.from_numpy, (boxes, labels, valid, crowd)))
