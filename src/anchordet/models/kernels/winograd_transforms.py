"""Winograd's transforms, from a map's pixels to its tiles' points and back.

F(m x m, 3 x 3) (Lavin and Gray, 2016) reads a tile of the input and a kernel as polynomials, and
evaluates both at (m + 2)² points, where convolving is multiplying.
"""

from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from math import ceil, prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

# By the side of an output tile, along one axis. The last point, infinity, is implied.
_POINTS = {
    2: (0, 1, -1),
    3: (0, 1, -1, 2),
    4: (0, 0.75, -0.75, 1.5, -1.5),  # in bfloat16, a third less error than whole numbers and halves
    5: (0, 1, -1, 2, -0.5, 0.5),
    6: (0, 1, -1, 2, -0.5, 0.5, -2),
}
TILE_SIDES = {torch.float32: (2, 3, 4, 5, 6), torch.bfloat16: (2, 4)}  # the others round too much


class WinogradTransforms(NamedTuple):
    """Each maps values to points. Its transpose maps points back."""

    input: Tensor  # along one axis
    output: Tensor  # along one axis
    kernel: Tensor  # along both


@cache
def build_transforms(side: int, dtype: torch.dtype, mirrored: bool = False) -> WinogradTransforms:
    def build_vandermonde(terms: int) -> Tensor:
        powers = torch.tensor(_POINTS[side], dtype=torch.float64)[:, None] ** torch.arange(terms)
        return torch.cat([powers, torch.eye(terms)[-1:]])

    interpolation = build_vandermonde(side + 2).inverse().T
    # With its denominators moved to the kernel and its zeros made exact, bfloat16 holds it without rounding.
    scale = torch.cat([interpolation[:-1, -2:-1], torch.ones(1, 1)])
    interpolation, kernel = (interpolation / scale).round(decimals=9), build_vandermonde(3) * scale
    input, output = (x.flip(1) if mirrored else x for x in (interpolation, build_vandermonde(side)))
    return WinogradTransforms(input.to(dtype), output.to(dtype), torch.kron(kernel, kernel).to(dtype))


def transform_to_points(x: Tensor, transform: Tensor, rows: int, by_tile: bool = False) -> Iterator[Tensor]:
    """(N, channels, H, W) to (points, tiles, channels), `rows` rows of tiles at a time. `by_tile` puts tiles first."""
    images, channels, height, width = x.shape
    lines, points = x.detach().permute(0, 2, 3, 1).contiguous().view(images * height, -1), len(transform) ** 2
    for down, across in _build_point_sums(images, height, width, rows, transform, by_tile):
        yield across(down(lines).view(-1, channels)).unflatten(0, (-1, points) if by_tile else (points, -1))


def transform_to_pixels(
    parts: Iterable[Tensor], shape: tuple[int, ...], transform: Tensor, rows: int, by_tile: bool
) -> Iterator[Tensor]:
    """The inverse of `transform_to_points`, for a map of `shape`. Each part gives its (lines, W, channels)."""
    images, channels, height, width = shape
    for points, (across, down) in zip(
        parts, _build_pixel_sums(images, height, width, rows, transform, by_tile), strict=True
    ):
        yield down(across(points.view(-1, channels)).view(-1, width * channels)).view(-1, width, channels)


class _WeightedSums:
    """Weighted sums of rows. As an embedding bag, gathering, padding and a transform are one pass that skips zeros."""

    def __init__(self, rows: Tensor, weights: Tensor) -> None:
        """They broadcast to (..., terms). A row of -1 lies outside the image."""
        rows, weights = (x.flatten(0, -2) for x in torch.broadcast_tensors(rows, weights))
        used = (rows >= 0) & (weights != 0)
        self.rows, self.weights = rows[used].int(), weights[used]
        self.starts = F.pad(used.sum(1).cumsum(0), (1, 0)).int()

    def __call__(self, x: Tensor) -> Tensor:
        return F.embedding_bag(
            self.rows, x, self.starts, mode="sum", per_sample_weights=self.weights, include_last_offset=True
        )


_SumsByChunk = list[tuple[_WeightedSums, _WeightedSums]]


@lru_cache(maxsize=128)
def _build_point_sums(
    images: int, height: int, width: int, rows: int, transform: Tensor, by_tile: bool
) -> _SumsByChunk:
    """For each part: sums down whole lines of pixels, then across them."""

    @cache
    def build_horizontal_sums(rows: int) -> _WeightedSums:
        indices = _unfold_tiles(_create_index_grid(rows, len(transform), width), transform)
        if by_tile:
            return _WeightedSums(indices.transpose(1, 2)[..., None, :], transform)
        return _WeightedSums(indices.transpose(0, 1)[:, None], transform[:, None, None])

    parts = _unfold_tiles(_create_index_grid(images, height), transform).flatten(0, 1).split(rows)
    return [(_WeightedSums(lines[:, None], transform), build_horizontal_sums(len(lines))) for lines in parts]


@lru_cache(maxsize=128)
def _build_pixel_sums(
    images: int, height: int, width: int, rows: int, transform: Tensor, by_tile: bool
) -> _SumsByChunk:
    """For each part: sums across, then down. Pixels beyond the image are left out."""
    points, side = transform.shape

    @cache
    def build_horizontal_sums(rows: int) -> _WeightedSums:
        columns, x = ceil(width / side), torch.arange(width)
        if by_tile:
            indices = _create_index_grid(rows, columns, points, points).transpose(1, 2)
        else:
            indices = _create_index_grid(points, points, rows, columns).permute(2, 0, 3, 1)
        return _WeightedSums(indices[:, :, x // side], transform.T[x % side])

    def build_vertical_sums(lines: Tensor) -> _WeightedSums:
        row, y = (lines >= 0).nonzero().unbind(1)
        return _WeightedSums(_create_index_grid(len(lines), points)[row], transform.T[y])

    parts = _unfold_tiles(_create_index_grid(images, height), transform).flatten(0, 1).split(rows)
    return [(build_horizontal_sums(len(lines)), build_vertical_sums(lines)) for lines in parts]


def _create_index_grid(*shape: int) -> Tensor:
    return torch.arange(prod(shape)).view(shape)


def _unfold_tiles(indices: Tensor, transform: Tensor) -> Tensor:
    """Cuts the last axis into the (tiles, span) that a transform reads."""
    side, span = len(transform) - 2, transform.shape[1]
    border = (span - side) // 2
    return F.pad(indices, (border, border + -indices.shape[-1] % side), value=-1).unfold(-1, span, side)
