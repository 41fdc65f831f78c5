"""Render `Crops` on the training device by bilinear interpolation, without antialiasing or synchronisation."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from anchordet.data.batches import Crops, PaddedImages
from anchordet.data.images.decoding import FILL_COLOUR

MIN_CACHED_SIDE = 2  # pixels; bilinear interpolation reads two adjacent rows and columns


class ImageCache(NamedTuple):
    """Decoded images at every pyramid level, consecutive in a flat buffer."""

    pixels: Tensor  # (total pixel count, 3) uint8
    offsets: Tensor  # (level count, image count): the index of each image's first pixel
    sizes: Tensor  # (level count, image count, 2): width, height
    fill: Tensor  # (3,): the colour outside an image

    @classmethod
    def from_chunks(
        cls, sizes: Sequence[tuple[int, int]], chunks: Iterable[Tensor], device: torch.device, level_count: int
    ) -> "ImageCache":
        """`chunks` yields (pixel count, 3) tensors whose concatenation holds images of `sizes`, level by level."""
        size_table = torch.tensor(sizes).view(level_count, -1, 2)
        pixel_counts = size_table.prod(2).flatten()
        pixels = torch.empty(int(pixel_counts.sum()), 3, dtype=torch.uint8, device=device)
        start = 0
        for chunk in chunks:
            pixels[start : start + len(chunk)].copy_(chunk)
            start += len(chunk)
        offsets = (pixel_counts.cumsum(0) - pixel_counts).view(level_count, -1)
        return cls(pixels, offsets.to(device), size_table.to(device), torch.tensor(FILL_COLOUR).float().to(device))


def render_padded_crops(images: PaddedImages, crops: Crops, fill: Tensor) -> Tensor:
    """Render single-tile crops, crop i from image i.

    Returns:
        (N, 3, height, width) colours minus the (3, 1) `fill`, so that `grid_sample`'s zero padding is the fill colour.
    """
    _, height, width, _ = images.pixels.shape
    xs = crops.compute_source_points(crops.shape[1])[0][:, 0, 0] * images.sizes[:, :1] * (2 / width) - 1
    ys = crops.compute_source_points(crops.shape[0])[0][:, 0, 1] * images.sizes[:, 1:] * (2 / height) - 1
    grid = torch.view_as_real(torch.complex(xs[:, None], ys[:, :, None]))
    centred = images.pixels.flatten(2).float().sub_(fill[:, 0].repeat(width)).unflatten(2, (width, 3))
    return F.grid_sample(centred.permute(0, 3, 1, 2), grid, align_corners=False)


def render_cached_crops(cache: ImageCache, crops: Crops) -> Tensor:
    """Render square crops of four tiles each. Returns (N, side, side, 3) floats from 0 to 255."""
    side = crops.shape[0]
    centres = (torch.arange(side, device=cache.pixels.device) + 0.5) / side
    is_right = centres[None, None, :] > crops.destination_boxes[:, 0, 2, None, None]
    is_bottom = centres[None, :, None] > crops.destination_boxes[:, 0, 3, None, None]

    # Within a tile the two axes are independent, so these tensors are only (N, tile, axis, side).
    points, is_inside = crops.compute_source_points(side)
    sizes = cache.sizes[crops.levels, crops.image_indices][..., None]
    coordinates = (points * sizes - 0.5).clamp(min=0).minimum(sizes - 1)
    lower = coordinates.long().minimum(sizes - MIN_CACHED_SIDE)
    weights = coordinates - lower
    widths = sizes[:, :, 0]
    row_starts = cache.offsets[crops.levels, crops.image_indices][..., None] + lower[:, :, 1] * widths

    def expand_x(values: Tensor) -> Tensor:
        """Expand (N, tile, side) values of each tile's columns to (N, side, side)."""
        by_tile_row = torch.where(is_right, values[:, 1::2], values[:, ::2])
        return torch.where(is_bottom, by_tile_row[:, 1:], by_tile_row[:, :1])

    def expand_y(values: Tensor) -> Tensor:
        """Expand (N, tile, side) values of each tile's rows to (N, side, side)."""
        by_tile_column = torch.where(is_bottom.mT, values[:, 2:], values[:, :2]).mT
        return torch.where(is_right, by_tile_column[..., 1:], by_tile_column[..., :1])

    columns = expand_x(lower[:, :, 0])
    x_weights = expand_x(weights[:, :, 0])[..., None]
    y_weights = expand_y(weights[:, :, 1])[..., None]

    def interpolate_row(starts: Tensor) -> Tensor:
        indices = expand_y(starts) + columns
        return cache.pixels[indices].float().lerp(cache.pixels[1:][indices].float(), x_weights)

    pixels = interpolate_row(row_starts).lerp(interpolate_row(row_starts + widths), y_weights)
    is_image = expand_x(is_inside[:, :, 0]) & expand_y(is_inside[:, :, 1])
    return torch.where(is_image[..., None], pixels, cache.fill)
