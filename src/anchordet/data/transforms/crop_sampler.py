"""Sample small square crops and 2 x 2 mosaics of resized images, mostly around objects.

The cost of a step is then independent of the image size, and little of it is spent on background.
An object that is longer than a crop is sampled at the pyramid level at which prediction detects it.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from anchordet.data.batches import Crops
from anchordet.data.record import Record

OBJECT_CROP_PROBABILITY = 0.75  # that a tile is positioned to contain an object
COARSE_BACKGROUND_PROBABILITY = 0.25  # that any other tile is sampled at a coarse pyramid level
MAX_LOG_STRETCH = 0.1  # the maximum difference between the log zoom of one axis and that of the tile
FINAL_ZOOM_STRENGTH = 0.15  # multiplies the log zoom and stretch in the last `settle` of a run
FINAL_FULL_ZOOM_PROBABILITY = 0.3  # that a crop keeps the full zoom then, so that other scales are not forgotten
MAX_OVERSIZE = 1.5  # a box's longer side over `crop_size`; beyond this, a crop shows too little of the box
CROPS_PER_LARGE_IMAGE = 16  # with `reuse_images`

Tile = tuple[int, NDArray[np.float64], NDArray[np.float64], bool, int]  # one entry of each tensor of `Crops`


@dataclass
class CropSampler:
    """Samples `Crops` from the sizes and boxes of `records`. It reads no pixels."""

    records: Sequence[Record]
    get_scale: Callable[[int, int], float]  # from an image's width and height to its resize factor
    crop_size: int
    zoom: float = 0.3  # the maximum change of a tile's log scale
    flip: bool = True
    mosaic: float = 0.0  # the probability that a crop is a mosaic
    wide: float = 0.0  # the probability that a batch has a quarter of the crops, as mosaics of twice `crop_size`
    settle: float = 0.0  # the last fraction of a run, in which `mosaic` is 0 and most crops have little zoom
    coarse_scales: Sequence[float] = ()  # of pyramid levels 1 and up, relative to level 0, descending
    reuse_images: bool = False  # sample a batch from few images, because decoding one takes longer than a step

    def __post_init__(self) -> None:
        self.level_scales = np.array([1, *self.coarse_scales], float)
        self.object_counts = Counter(key for record in self.records for key in self._get_sampling_keys(record))

    def sample_crops(self, indices: list[int], seed: Sequence[int], fraction_done: float = 0.0) -> Crops:
        """Return crops of four tiles each, with float64 boxes. Equal arguments give equal crops.

        Args:
            indices: The record of each crop's first tile.
            seed: The seed of the random number generator.
            fraction_done: The completed fraction of the run, for `settle`.
        """
        generator = np.random.default_rng(seed)
        is_settled = fraction_done > 1 - self.settle
        if self.reuse_images:
            indices = [indices[position // CROPS_PER_LARGE_IMAGE] for position in range(len(indices))]
        # Every cell of a small crop sees the crop's border. A network that relies on that fails on whole images.
        is_wide = self.wide and generator.random() < self.wide
        side = 2 * self.crop_size if is_wide else self.crop_size
        tiles: list[Tile] = []
        for index in indices[: max(2, len(indices) // 4)] if is_wide else indices:
            is_mosaic = is_wide or generator.random() < (0 if is_settled else self.mosaic)
            strength = FINAL_ZOOM_STRENGTH if is_settled and generator.random() >= FINAL_FULL_ZOOM_PROBABILITY else 1
            if is_mosaic:
                tiles += self._sample_mosaic(index, side, strength, generator)
            else:
                tile = self._sample_tile(index, (0, 0, side, side), side, strength, generator)
                tiles += [tile, *[(index, tile[1], np.ones(4), False, 0)] * 3]
        columns = [torch.from_numpy(np.array(column)).unflatten(0, (-1, 4)) for column in zip(*tiles, strict=True)]
        return Crops._make([*columns, (side, side)])

    def find_level_objects(self, record: Record, level: int) -> NDArray[np.bool_] | slice:
        """Index the objects of `record` that are targets at `level`. One that needs a coarser level is background."""
        if level == len(self.coarse_scales):
            return slice(None)
        return self._compute_oversizes(record) * self.level_scales[level] <= MAX_OVERSIZE

    def _sample_mosaic(self, index: int, side: int, strength: float, generator: Generator) -> list[Tile]:
        x, y = generator.integers(int(side * 0.35), int(side * 0.65), 2).tolist()
        destinations = [(0, 0, x, y), (x, 0, side, y), (0, y, x, side), (x, y, side, side)]
        other_indices = [index] * 3 if self.reuse_images else generator.integers(len(self.records), size=3).tolist()
        pairs = zip([index, *other_indices], destinations, strict=True)
        return [self._sample_tile(tile_index, box, side, strength, generator) for tile_index, box in pairs]

    def _sample_tile(
        self, index: int, destination: tuple[int, int, int, int], side: int, strength: float, generator: Generator
    ) -> Tile:
        """`destination` is in the pixels of a crop of `side`. `strength` multiplies the log zoom."""
        record = self.records[index]
        resized_size = np.array([record.width, record.height]) * self.get_scale(record.width, record.height)
        log_zoom = generator.uniform(-self.zoom, self.zoom) + generator.uniform(-MAX_LOG_STRETCH, MAX_LOG_STRETCH, 2)
        box, level, scale = self._sample_object(record, generator)
        size = np.subtract(destination[2:], destination[:2]) / np.exp(log_zoom) ** strength / resized_size / scale
        min_start, max_start = np.minimum(0, 1 - size), np.maximum(0, 1 - size)
        if box is not None:
            start = box[:2] + generator.random(2) * (box[2:] - size - box[:2])
        else:
            margin = size / 4 * (size < 1)  # without it, the borders of the image would rarely be sampled
            start = generator.uniform(min_start - margin, max_start + margin)
        start = start.clip(min_start, max_start)
        flip = self.flip and generator.random() < 0.5
        return index, np.concatenate([start, start + size]), np.divide(destination, side), flip, level

    def _sample_object(self, record: Record, generator: Generator) -> tuple[NDArray | None, int, float]:
        """Return the box that a tile must contain (None for any region), the tile's pyramid level and its scale."""
        if not (record.names and generator.random() < OBJECT_CROP_PROBABILITY):
            is_coarse = len(self.coarse_scales) and generator.random() < COARSE_BACKGROUND_PROBABILITY
            level = int(generator.integers(1, len(self.level_scales))) if is_coarse else 0
            return None, level, self.level_scales[level]
        keys = self._get_sampling_keys(record)
        weights = np.array([self.object_counts[key] for key in keys]) ** -0.5
        index = generator.choice(len(weights), p=weights / weights.sum())
        level = keys[index][1]
        oversize = self._compute_oversizes(record)[index] * self.level_scales[level]
        scale = self.level_scales[level] / (oversize if oversize > MAX_OVERSIZE else 1)
        return record.normalised_boxes[index], level, scale

    def _compute_oversizes(self, record: Record) -> NDArray[np.float64]:
        """Return each box's longer side in the resized image over `crop_size`; 0 for a crowd region."""
        sides = (record.boxes[:, 2:] - record.boxes[:, :2]).max(1) * ~record.crowd
        return sides.astype(float) * self.get_scale(record.width, record.height) / self.crop_size

    def _get_sampling_keys(self, record: Record) -> list[tuple[str, int]]:
        """Return each box's class name and the finest level at which it fits a crop, or else the coarsest."""
        levels = (self._compute_oversizes(record)[:, None] * self.level_scales[:-1] > 1).sum(1)
        return list(zip(record.names, levels.tolist(), strict=True))
