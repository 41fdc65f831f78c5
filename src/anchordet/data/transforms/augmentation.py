"""Turn a `SourceBatch` into a network's inputs and targets, on its device and without synchronising with it."""

from dataclasses import dataclass
from functools import cache
from math import pi

import torch
from torch import Tensor
from torch.nn import functional as F

from anchordet.boxes import Targets
from anchordet.data.batches import Crops, FeatureMaps, PaddedImages, SourceBatch
from anchordet.data.images.decoding import FILL_COLOUR
from anchordet.data.transforms import ssd_sampler
from anchordet.data.transforms.crops import create_crops, create_full_boxes, transform_targets
from anchordet.data.transforms.device_renderer import render_padded_crops
from anchordet.data.transforms.feature_crops import resample_feature_maps
from anchordet.data.transforms.resizing import Shape

VIEW_ZOOM = 0.25  # the maximum change of log scale in `render_view`


@dataclass
class Augmentation:
    """Has a field for each `augment.*` key of conf/train.yaml, and `keep_aspect`.

    Random numbers come from torch's default generator, which the caller seeds for each batch. Changing their order
    changes the batches of a resumed run.
    """

    flip: bool = True
    colour: bool = True
    zoom_out: bool = True
    crop: bool = True
    feature_dropout: float = 0
    feature_zoom: float = 0
    feature_views: int = 1
    full_at_epochs: float = 0
    keep_aspect: bool = False

    def get_distortion_probability(self, planned_epochs: float) -> float:
        """Return the probability that an image gets more than a flip. Only a run long enough to overfit needs 1."""
        return min(1.0, planned_epochs / self.full_at_epochs) if self.full_at_epochs else 1.0

    def __call__(
        self, batch: SourceBatch, shape: Shape, probability: float = 1.0
    ) -> tuple[Tensor | list[Tensor], Targets]:
        """Return (N, 3, height, width) floats from 0 to 255, or (N, channels, rows, columns) maps, and their targets.

        Args:
            batch: Whole images, cached feature maps or rendered crops.
            shape: The height and width of the network's input. Rendered crops keep their own.
            probability: From `get_distortion_probability`. Rendered crops are always distorted.
        """
        source, targets = batch.source, batch.targets
        with torch.autocast(targets.boxes.device.type, enabled=False):
            if isinstance(source, FeatureMaps):
                return self._augment_features(source, targets, shape, probability)
            if isinstance(source, PaddedImages):
                return self._augment_images(source, targets, shape, probability)
            assert source is not None, "render batch.crops first"
            return self.augment_pixels(source.permute(0, 3, 1, 2), torch.ones_like(targets.valid[:, :1])), targets

    def augment_pixels(self, images: Tensor, is_selected: Tensor, is_centred: bool = False) -> Tensor:
        """Apply the photometric augmentations. The training images of every model pass through here.

        Args:
            images: (N, 3, height, width) colours from 0 to 255.
            is_selected: (N, 1), true for the images to distort.
            is_centred: Whether `FILL_COLOUR` has been subtracted from `images`.

        Returns:
            (N, 3, height, width) floats from 0 to 255.
        """
        images = images.float()
        if self.colour:
            images = jitter_colours(images, is_selected, is_centred)
        elif is_centred:
            images += _get_colour_constants(images.device)[0][..., None]
        return images

    def render_view(self, batch: SourceBatch, shape: Shape, flip: bool) -> tuple[Tensor, Crops]:
        """Return (N, 3, height, width) mildly distorted images whose features are to be cached, and their crops."""
        images = batch.source
        assert isinstance(images, PaddedImages)
        zoom = VIEW_ZOOM * (self.crop and self.zoom_out)
        boxes = ssd_sampler.sample_jittered_boxes(len(images.pixels), zoom, images.pixels.device)
        is_selected = torch.ones_like(images.aspect_ratios, dtype=torch.bool)
        return self._render_images(images, boxes, shape, is_selected & flip, is_selected)

    def _augment_images(
        self, images: PaddedImages, targets: Targets, shape: Shape, probability: float
    ) -> tuple[Tensor, Targets]:
        """Apply SSD's augmentation. Its geometric steps compose into one source box for each image."""
        count, device = len(images.pixels), images.pixels.device
        geometry_noise, zoom_noise, flip_noise, pixel_noise = torch.rand(4, count, 1, device=device)
        is_selected = geometry_noise < probability
        boxes = create_full_boxes(count, device)
        if self.zoom_out:
            zoomed_boxes = ssd_sampler.sample_zoom_out_boxes(count, device)
            boxes = torch.where(is_selected & (zoom_noise < 0.5), zoomed_boxes, boxes)
        if self.crop:
            boxes = torch.where(is_selected, ssd_sampler.sample_iou_boxes(boxes, images.sizes, targets), boxes)
        pixels, crops = self._render_images(images, boxes, shape, flip_noise < 0.5, pixel_noise < probability)
        return pixels, transform_targets(targets, crops)

    def _render_images(
        self, images: PaddedImages, boxes: Tensor, shape: Shape, flips: Tensor, is_selected: Tensor
    ) -> tuple[Tensor, Crops]:
        if self.keep_aspect:
            boxes = ssd_sampler.sample_letterbox_boxes(boxes, images.aspect_ratios, shape[1] / shape[0])
        crops = create_crops(boxes, shape, flips & self.flip)
        centred = render_padded_crops(images, crops, _get_colour_constants(boxes.device)[0])
        return self.augment_pixels(centred, is_selected, is_centred=True), crops

    def _augment_features(
        self, features: FeatureMaps, targets: Targets, shape: Shape, probability: float
    ) -> tuple[list[Tensor], Targets]:
        """Zoom, flip and drop channels. A flipped map only approximates a flipped image's, so flips are scaled too."""
        zoom = self.feature_zoom * probability
        boxes = ssd_sampler.sample_jittered_boxes(len(targets.boxes), zoom, targets.boxes.device)
        crops = create_crops(boxes, shape, torch.rand_like(boxes[:, :1]) < probability / 2 if self.flip else None)
        pairs = zip(features.maps, features.extents, strict=True)
        resampled = (resample_feature_maps(maps, crops, extent, self.feature_zoom > 0) for maps, extent in pairs)
        outputs = [F.dropout2d(maps, self.feature_dropout * probability, inplace=True) for maps in resampled]
        return outputs, transform_targets(targets, crops)


def jitter_colours(images: Tensor, is_selected: Tensor, is_centred: bool) -> Tensor:
    """Change brightness, contrast, saturation and hue, each with probability 0.5, as one affine map of RGB.

    The arguments are those of `Augmentation.augment_pixels`. Contrast and saturation scale about `FILL_COLOUR`.
    """
    fill, to_yiq, from_yiq = _get_colour_constants(images.device)
    noise = torch.rand(2, 4, len(images), device=images.device)
    brightness, contrast, saturation, hue = (2 * noise[0] - 1) * (noise[1] < 0.5) * is_selected[:, 0]
    chroma = 1 + saturation / 2
    angle = hue * pi / 10
    cos, sin, zero = chroma * angle.cos(), chroma * angle.sin(), torch.zeros_like(angle)
    rotations = torch.stack([zero + 1, zero, zero, zero, cos, -sin, zero, sin, cos], 1).view(-1, 3, 3)
    matrices = (1 + contrast / 2)[:, None, None] * (from_yiq @ rotations @ to_yiq)
    offsets = fill + 32 * brightness[:, None, None]
    if is_centred:
        return torch.baddbmm(offsets, matrices, images.flatten(2)).view_as(images).clamp_(0, 255)
    # Rendered crops are channels-last. The transposed product keeps that layout, and needs no copy.
    pixels = torch.baddbmm((offsets - matrices @ fill).mT, images.flatten(2).mT, matrices.mT).clamp_(0, 255)
    return pixels.unflatten(1, images.shape[2:]).permute(0, 3, 1, 2)


@cache
def _get_colour_constants(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return the (3, 1) fill colour, the RGB to YIQ matrix and its inverse. Cached, because a copy synchronises."""
    to_yiq = torch.tensor([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
    fill = torch.tensor(FILL_COLOUR, dtype=torch.float32)[:, None]
    return fill.to(device), to_yiq.to(device), to_yiq.inverse().to(device)
