"""Render `Crops` from cached feature maps of whole images."""

from collections.abc import Callable
from math import ceil, isclose

import torch
from torch import Tensor

from anchordet.boxes.interpolation import compute_bilinear_weights, compute_sample_points
from anchordet.data.batches import Crops


def crop_feature_maps(get_map: Callable[[int, int], Tensor], crops: Crops, stride: int) -> Tensor:
    """Interpolate the features under each cell of square `crops`, on the host.

    Args:
        get_map: Returns the (rows, columns, channels) map of an image index and a pyramid level.
        crops: N crops.
        stride: The side of a cell, in crop pixels.

    Returns:
        (N, channels, cells, cells) float32 features, which are zero where a crop shows no image.
    """
    cell_count = ceil(crops.shape[0] / stride)
    points, is_inside = crops.compute_source_points(cell_count)
    output = torch.zeros(len(points), cell_count, cell_count, get_map(int(crops.image_indices[0, 0]), 0).shape[2])
    for key in map(tuple, is_inside.any(3).all(2).nonzero().tolist()):
        features = get_map(int(crops.image_indices[key]), int(crops.levels[key]))
        columns, x_weights, map_columns = _compute_axis_weights(points[key][0], is_inside[key][0], features.shape[1])
        rows, y_weights, map_rows = _compute_axis_weights(points[key][1], is_inside[key][1], features.shape[0])
        region = features[map_rows, map_columns].float()
        output[key[0], rows, columns] = x_weights @ (y_weights @ region.flatten(1)).unflatten(1, region.shape[1:])
    return output.permute(0, 3, 1, 2)


def resample_feature_maps(maps: Tensor, crops: Crops, extent: tuple[float, float], is_zoomed: bool) -> Tensor:
    """Render single-tile crops on the device, crop i from map i, at the resolution of the maps.

    Args:
        maps: (N, rows, columns, channels) features.
        crops: N crops.
        extent: The width and height of a map over those of the network's input.
        is_zoomed: False if every source box is the whole image.

    Returns:
        (N, channels, rows, columns) float32 features.
    """
    if not is_zoomed and isclose(extent[0], 1):  # flipped cells then coincide with cells
        return torch.where(crops.flips[..., None, None], maps.flip(2), maps).float().permute(0, 3, 1, 2)
    start, end = crops.oriented_boxes[:, 0].chunk(2, 1)

    def compute_weights(axis: int, cell_count: int) -> Tensor:
        boxes = torch.cat([start, start.lerp(end, extent[axis])], 1) / extent[axis]  # in fractions of the map
        points = compute_sample_points(boxes, cell_count)[:, axis]
        return compute_bilinear_weights(points * cell_count - 0.5, cell_count)

    # With hundreds of channels, a matrix product along each axis is much faster than `grid_sample`.
    resampled_rows = (compute_weights(1, maps.shape[1]) @ maps.float().flatten(2)).view(maps.shape)
    return (compute_weights(0, maps.shape[2])[:, None] @ resampled_rows).permute(0, 3, 1, 2)


def _compute_axis_weights(points: Tensor, is_inside: Tensor, map_length: int) -> tuple[slice, Tensor, slice]:
    """For one axis, return the crop's cells to fill, their interpolation weights, and the map's cells to read."""
    cells = is_inside.nonzero()[:, 0].tolist()
    coordinates = (points[is_inside] * map_length - 0.5).clamp(0, map_length - 1)
    map_cells = slice(int(coordinates.min()), int(coordinates.max()) + 2)
    return slice(cells[0], cells[-1] + 1), compute_bilinear_weights(coordinates, map_length)[:, map_cells], map_cells
