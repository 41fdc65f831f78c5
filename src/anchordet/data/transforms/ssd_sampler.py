"""The source boxes of SSD's geometric augmentation, sampled for a whole batch on its device.

Every source box is an (x1, y1, x2, y2) in fractions of its image, and may extend beyond the image.
"""

import torch
from torch import Tensor

from anchordet.boxes import Targets
from anchordet.boxes.geometry import compute_iou, convert_to_centre_size, convert_to_corners
from anchordet.boxes.structures import gather_rows

MAX_ZOOM_OUT = 4.0
MIN_CROP_SCALE = 0.3
CONSTRAINT_COUNT = 4  # IoU constraints sampled for each image
TRIALS_PER_CONSTRAINT = 12
NO_CROP = 6  # the last constraint; 0 accepts any IoU, and 1 to 5 require 0.1, 0.3, 0.5, 0.7 and 0.9


def sample_letterbox_boxes(boxes: Tensor, aspect_ratios: Tensor, output_aspect_ratio: float) -> Tensor:
    """Extend (N, 4) `boxes` at a random offset to `output_aspect_ratio`. `aspect_ratios` are the images', (N, 1)."""
    sizes = boxes[:, 2:] - boxes[:, :2]
    relative_ratios = sizes[:, :1] / sizes[:, 1:] * aspect_ratios / output_aspect_ratio
    padded_sizes = sizes * torch.cat([1 / relative_ratios, relative_ratios], 1).clamp(min=1)
    starts = boxes[:, :2] - (padded_sizes - sizes) * torch.rand_like(sizes)
    return torch.cat([starts, starts + padded_sizes], 1)


def sample_jittered_boxes(count: int, zoom: float, device: torch.device) -> Tensor:
    """Return (count, 4) boxes whose log scale varies by up to `zoom`, and each log side by a further `zoom / 2`."""
    noise = torch.rand(3, count, 2, device=device) - 0.5
    sizes = (zoom * (2 * noise[0, :, :1] + noise[1])).exp()
    return convert_to_corners(0.5 + noise[2] * ((1 - sizes).abs() + zoom / 2), sizes)


def sample_zoom_out_boxes(count: int, device: torch.device) -> Tensor:
    """Return (count, 4) boxes that contain the image and are up to `MAX_ZOOM_OUT` times its size."""
    sides = 1 + (MAX_ZOOM_OUT - 1) * torch.rand(count, 1, device=device)
    starts = (1 - sides) * torch.rand(count, 2, device=device)
    return torch.cat([starts, starts + sides], 1)


def sample_iou_boxes(bounds: Tensor, image_sizes: Tensor, targets: Targets) -> Tensor:
    """Return the first random box in `bounds` that contains an object's centre and meets a random IoU with it.

    Args:
        bounds: (N, 4) boxes to sample inside. One is returned unchanged if no trial is accepted.
        image_sizes: (N, 2) widths and heights. A box's aspect ratio in pixels must be between 1/2 and 2.
        targets: (N, G) targets, in fractions of each image.
    """
    constraints = torch.randint(NO_CROP + 1, (len(bounds), CONSTRAINT_COUNT, 1), device=bounds.device)
    constraints = constraints.expand(-1, -1, TRIALS_PER_CONSTRAINT).flatten(1)
    noise = torch.rand(*constraints.shape, 4, device=bounds.device)
    bound_sizes = (bounds[:, 2:] - bounds[:, :2])[:, None]
    sizes = bound_sizes * (MIN_CROP_SCALE + (1 - MIN_CROP_SCALE) * noise[..., :2])
    starts = bounds[:, None, :2] + (bound_sizes - sizes) * noise[..., 2:]
    trials = torch.cat([starts, starts + sizes], 2)

    centres = convert_to_centre_size(targets.boxes)[0][:, None]
    has_centre = ((centres > starts[:, :, None]) & (centres < trials[:, :, None, 2:])).all(3) & targets.valid[:, None]
    has_iou = compute_iou(trials[:, :, None], targets.boxes[:, None]) >= 0.2 * constraints[..., None] - 0.1
    is_accepted = (has_centre & has_iou).any(2) | ~targets.valid.any(1, keepdim=True)
    widths, heights = (sizes * image_sizes[:, None]).unbind(2)
    is_accepted &= (widths < 2 * heights) & (heights < 2 * widths)

    trials = torch.where((constraints == NO_CROP)[..., None], bounds[:, None], trials)
    has_trial, first_indices = (is_accepted | (constraints == NO_CROP)).max(1, keepdim=True)
    return torch.where(has_trial, gather_rows(trials, first_indices)[:, 0], bounds)
