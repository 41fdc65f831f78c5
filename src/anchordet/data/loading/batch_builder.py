"""Load records into padded batches, and sample the record indices of each batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import batched, groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anchordet.boxes import Targets
from anchordet.data.batches import Crops, ImageBatch, PaddedImages, SourceBatch, pad_targets
from anchordet.data.images.decoding import FILL_COLOUR
from anchordet.data.record import Record
from anchordet.data.transforms.crop_sampler import CropSampler
from anchordet.data.transforms.crops import is_visible, transform_targets
from anchordet.data.transforms.host_renderer import HostRenderer
from anchordet.data.transforms.resizing import Resize, Shape


@dataclass
class BatchBuilder:
    """Builds batches of whole images from indices into `records`."""

    records: Sequence[Record]
    class_ids: dict[str, int]
    resize: Resize

    @cached_property
    def training_shape(self) -> Shape:
        return self.resize.get_median_shape([(record.width, record.height) for record in self.records])

    def get_input_shape(self, index: int) -> Shape:
        return self.resize.get_shape(self.records[index].width, self.records[index].height)

    def group_by_shape(self, indices: Sequence[int], batch_size: int) -> list[list[int]]:
        """Split `indices`, in order, into batches of at most `batch_size` images with one input shape."""
        groups = groupby(indices, self.get_input_shape)
        return [list(batch) for _, group in groups for batch in batched(group, batch_size)]

    def build_targets(self, indices: list[int]) -> Targets:
        """Return (N, G) targets, in fractions of each image."""
        return pad_targets([self._get_objects(self.records[index]) for index in indices])

    def build_training_batch(
        self, indices: list[int], seed: Sequence[int] = (), fraction_done: float = 0.0
    ) -> SourceBatch:
        """Return the batch of the records at `indices`. Only `CropBatchBuilder` uses `seed` and `fraction_done`."""
        shapes = [self.get_input_shape(index) for index in indices]
        paths = [str(self.records[index].image) for index in indices]
        images = list(map(self.resize.load_training_image, paths, shapes))
        sizes = torch.tensor([image.shape[1::-1] for image in images], dtype=torch.float32)
        aspect_ratios = torch.tensor([[width / height] for height, width in shapes])
        pixels = _pad_images(images, (int(sizes[:, 1].max()), int(sizes[:, 0].max())))
        return SourceBatch(PaddedImages(pixels, sizes, aspect_ratios), self.build_targets(indices), indices)

    def build_resized_batch(self, indices: list[int], shape: Shape | None = None) -> ImageBatch:
        """Return images resized as for prediction, and letterboxed to `shape` (default: that of the first image)."""
        height, width = shape or self.get_input_shape(indices[0])
        images = []
        for index in indices:
            input_height, input_width = self.get_input_shape(index)
            scale = min(height / input_height, width / input_width)
            scaled_shape = max(1, round(input_height * scale)), max(1, round(input_width * scale))
            images.append(self.resize.load_image(str(self.records[index].image), scaled_shape)[0])
        source_boxes = torch.tensor([[0, 0, width / image.shape[1], height / image.shape[0]] for image in images])
        return ImageBatch(_pad_images(images, (height, width)), source_boxes, indices)

    def _get_objects(self, record: Record) -> tuple[NDArray[np.float32], NDArray[np.int64], NDArray[np.bool_]]:
        labels = np.array([self.class_ids[name] for name in record.names], np.int64)
        return record.normalised_boxes, labels, record.crowd


@dataclass
class CropBatchBuilder(BatchBuilder):
    """Builds training batches of crops and mosaics."""

    crop_options: Mapping[str, Any]  # keyword arguments of `CropSampler`
    render_on_device: bool = False  # leave `SourceBatch.source` empty

    def __post_init__(self) -> None:
        self.renderer = HostRenderer(self.records, self.resize, self.crop_options.get("coarse_scales", ()))
        self.sampler = CropSampler(
            self.records, self.resize.get_scale, **self.crop_options, reuse_images=self.renderer.is_decode_bound
        )

    def build_training_batch(
        self, indices: list[int], seed: Sequence[int] = (), fraction_done: float = 0.0
    ) -> SourceBatch:
        """Sample crops with `CropSampler.sample_crops`, which takes these arguments, and render them."""
        crops = self.sampler.sample_crops(indices, seed, fraction_done)
        pixels = None if self.render_on_device else self.renderer.render_crops(crops)
        targets = self._build_crop_targets(crops)
        # Pillow needs float64 to align a tile with the border of its image, but not every device supports it.
        crops = crops._replace(
            source_boxes=crops.source_boxes.float(), destination_boxes=crops.destination_boxes.float()
        )
        return SourceBatch(pixels, targets, crops.image_indices[:, 0].tolist(), crops)

    def _build_crop_targets(self, crops: Crops) -> Targets:
        """Return the targets of `crops`, without the boxes that the transform drops: they would slow the loss."""
        tile_objects = []
        for index, level in zip(crops.image_indices.flatten().tolist(), crops.levels.flatten().tolist(), strict=True):
            boxes, labels, crowd = self._get_objects(self.records[index])
            selection = self.sampler.find_level_objects(self.records[index], level)
            tile_objects.append((boxes[selection], labels[selection], crowd[selection]))
        targets = transform_targets(pad_targets(tile_objects), crops, is_visible)
        fields = (targets.boxes, targets.labels, targets.crowd, targets.valid | targets.crowd)
        rows = zip(*(field.numpy() for field in fields), strict=True)
        return pad_targets([(boxes[kept], labels[kept], crowd[kept]) for boxes, labels, crowd, kept in rows])


def _pad_images(images: list[NDArray[np.uint8]], shape: Shape) -> Tensor:
    pixels = np.empty((len(images), *shape, 3), np.uint8)
    pixels[:] = np.tile(np.array(FILL_COLOUR, np.uint8), (shape[1], 1))  # whole rows broadcast faster than one pixel
    for canvas, image in zip(pixels, images, strict=True):
        canvas[: image.shape[0], : image.shape[1]] = image
    return torch.from_numpy(pixels)


@lru_cache(maxsize=2)
def _get_epoch_permutation(image_count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(image_count)


def sample_batch_indices(image_count: int, batch_size: int, seed: int, batch_index: int) -> list[int]:
    """Return the record indices of one batch, from the concatenation of shuffled epochs.

    They depend only on the arguments, so a resumed run gets the batches of an uninterrupted one.
    """
    positions = range(batch_index * batch_size, (batch_index + 1) * batch_size)
    keys = (divmod(position, image_count) for position in positions)
    return [int(_get_epoch_permutation(image_count, seed, epoch)[offset]) for epoch, offset in keys]
