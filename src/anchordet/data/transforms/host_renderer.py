"""Render `Crops` with Pillow, which antialiases and is the fastest renderer on a CPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from anchordet.data.batches import Crops
from anchordet.data.images.decoding import FILL_COLOUR, load_upright_image
from anchordet.data.record import Record
from anchordet.data.transforms.device_renderer import MIN_CACHED_SIDE
from anchordet.data.transforms.image_pyramid import REDUCING_GAP
from anchordet.data.transforms.resizing import MAX_BATCH_PIXELS, Resize

MAX_CACHE_BYTES = 1 << 30
BYTES_PER_PIXEL = 4  # of Pillow's RGB images


@dataclass
class HostRenderer:
    """Decodes the images of `records`, and keeps up to `MAX_CACHE_BYTES` of them in an LRU cache."""

    records: Sequence[Record]
    resize: Resize
    coarse_scales: Sequence[float] = ()  # of pyramid levels 1 and up

    def __post_init__(self) -> None:
        max_pixel_count = max(prod(self._get_stored_size(record)) for record in self.records)
        self.cache_capacity = max(1, MAX_CACHE_BYTES // (BYTES_PER_PIXEL * max_pixel_count))
        self.is_decode_bound = self.cache_capacity < len(self.records) and max_pixel_count > MAX_BATCH_PIXELS

    def __getstate__(self) -> dict[str, Any]:
        """Omit the LRU cache, which cannot be pickled."""
        return {name: value for name, value in vars(self).items() if name != "load_cached_image"}

    @cached_property
    def load_cached_image(self) -> Callable[[int], Image.Image]:
        return lru_cache(self.cache_capacity)(self._load_image)

    def render_crops(self, crops: Crops) -> Tensor:
        """Return (N, height, width, 3) uint8 pixels. `crops.image_indices` index `records`."""
        size = crops.shape[::-1]
        canvases = [Image.new("RGB", size, FILL_COLOUR) for _ in range(len(crops.flips))]
        destinations = (crops.destination_boxes.numpy() * np.tile(size, 2)).round().astype(int)
        indices, sources, flips = crops.image_indices.numpy(), crops.source_boxes.numpy(), crops.flips.numpy()
        for key in map(tuple, crops.is_used.nonzero().tolist()):
            image = self.load_cached_image(int(indices[key]))
            _paste_tile(canvases[key[0]], image, sources[key], destinations[key], flips[key])
        return torch.from_numpy(np.stack([np.asarray(canvas) for canvas in canvases]))

    def get_cached_sizes(self) -> list[tuple[int, int]]:
        """Return the width and height of each image in an `ImageCache`, level by level."""
        return [self._get_stored_size(record, scale) for scale in (1, *self.coarse_scales) for record in self.records]

    def load_flat_pixels(self, indices: list[int]) -> Tensor:
        """Return the images at `indices` of `get_cached_sizes` as one (pixel count, 3) uint8 `ImageCache` chunk."""
        keys = (divmod(index, len(self.records)) for index in indices)
        images = (self._load_image(index, (1, *self.coarse_scales)[level]) for level, index in keys)
        return torch.from_numpy(np.concatenate([np.asarray(image).reshape(-1, 3) for image in images]))

    def _get_stored_size(self, record: Record, level_scale: float = 1) -> tuple[int, int]:
        """Return the resized width and height, but at most the original: only a tile is ever upscaled."""
        scale = min(1, self.resize.get_scale(record.width, record.height) * level_scale)
        return max(MIN_CACHED_SIDE, round(record.width * scale)), max(MIN_CACHED_SIDE, round(record.height * scale))

    def _load_image(self, index: int, level_scale: float = 1) -> Image.Image:
        size = self._get_stored_size(self.records[index], level_scale)
        image = load_upright_image(str(self.records[index].image), 2 * min(size), self.resize.intensity)
        return image.resize(size, Image.Resampling.BILINEAR)


def _paste_tile(canvas: Image.Image, image: Image.Image, source: NDArray, destination: NDArray, flip: bool) -> None:
    """Resample the `source` box, in fractions of `image`, into the `destination` box, in pixels of `canvas`."""
    size = destination[2:] - destination[:2]
    scale = size / (source[2:] - source[:2])
    # The range of the tile's pixels that the image covers completely.
    start = np.ceil(-source[:2] * scale - 1e-6).clip(0).astype(int)
    end = np.floor((1 - source[:2]) * scale + 1e-6).clip(max=size).astype(int)
    if (end > start).all():
        box = ((source[:2] + np.stack([start, end]) / scale).clip(0, 1) * image.size).ravel()
        tile = image.resize(tuple(end - start), Image.Resampling.BILINEAR, tuple(box), REDUCING_GAP)
        if flip:
            tile = tile.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            start[0] = size[0] - end[0]
        canvas.paste(tile, tuple(destination[:2] + start))
