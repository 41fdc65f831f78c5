"""Create single-tile `Crops`, and map boxes through any `Crops`."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from anchordet.boxes import Targets
from anchordet.boxes.geometry import compute_area
from anchordet.data.batches import Crops
from anchordet.data.transforms.resizing import Shape

MIN_VISIBLE_FRACTION = 0.3  # of a box's area, for `is_visible`

# Takes (M, G, 4) unclipped boxes, in fractions of their tile, and (M, G) crowd flags. Returns the (M, G) boxes to keep.
KeepRule = Callable[[Tensor, Tensor], Tensor]


def create_full_boxes(count: int, device: torch.device) -> Tensor:
    """Return `count` boxes of (0, 0, 1, 1), without a copy from the host."""
    return F.pad(torch.ones(count, 2, device=device), (2, 0))


def create_crops(source_boxes: Tensor, shape: Shape, flips: Tensor | None = None) -> Crops:
    """Return single-tile crops of `shape`. Crop i shows `source_boxes[i]` of image i.

    Args:
        source_boxes: (N, 4), in fractions of each image.
        shape: The height and width of a crop.
        flips: (N, 1), true for a horizontal flip. The default is no flip.
    """
    indices = torch.arange(len(source_boxes), device=source_boxes.device)[:, None]
    levels = torch.zeros_like(indices)
    destination_boxes = create_full_boxes(len(source_boxes), source_boxes.device)[:, None]
    flips = levels.bool() if flips is None else flips
    return Crops(indices, source_boxes[:, None], destination_boxes, flips, levels, shape)


def is_centre_inside(boxes: Tensor, crowd: Tensor) -> Tensor:
    """SSD's `KeepRule`: keep an object whose centre is inside the tile, and every crowd region."""
    return ((boxes[..., :2] + boxes[..., 2:] - 1).abs() < 1).all(2) | crowd


def is_visible(boxes: Tensor, crowd: Tensor) -> Tensor:
    """A `KeepRule`: keep an object with over `MIN_VISIBLE_FRACTION` in the tile, and a crowd region with any part."""
    return compute_area(boxes.clamp(0, 1)) > MIN_VISIBLE_FRACTION * ~crowd * compute_area(boxes)


def transform_targets(targets: Targets, crops: Crops, keep: KeepRule = is_centre_inside) -> Targets:
    """Map boxes from images to crops, and clip them to their tiles.

    Args:
        targets: (N x T, G) targets, one row for each tile, in fractions of the tile's image.
        crops: N crops of T tiles.
        keep: Selects the boxes to keep. The others become padding.

    Returns:
        (N, T x G) targets, in fractions of each crop.
    """
    start, end = crops.oriented_boxes.reshape(-1, 1, 4).chunk(2, 2)
    first, second = ((corner - start) / (end - start) for corner in targets.boxes.chunk(2, 2))
    boxes = torch.cat([first.minimum(second), first.maximum(second)], 2)
    is_kept = keep(boxes, targets.crowd) & crops.is_used.reshape(-1, 1)

    start, end = crops.destination_boxes.reshape(-1, 1, 2, 2).chunk(2, 2)
    boxes = (start + boxes.clamp(0, 1).unflatten(2, (2, 2)) * (end - start)).flatten(2).to(targets.boxes.dtype)
    fields = (boxes, targets.labels, targets.valid & is_kept, targets.crowd & is_kept)
    return Targets(*(field.reshape(len(crops.flips), -1, *field.shape[2:]) for field in fields))
