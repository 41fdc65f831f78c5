"""The batch type that `DetectionModule` receives, and its conversion from a torchvision-style batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from anchordet.boxes import Targets
from anchordet.data.batches import pad_targets
from anchordet.data.images.decoding import FILL_COLOUR
from anchordet.data.record import CROWD, Record
from anchordet.data.transforms.resizing import Resize
from anchordet.system.errors import UserError


class DetectionBatch(NamedTuple):
    """A batch on the device. Training uses `targets`; evaluation uses `records` and `sources`."""

    # (N, 3, height, width) RGB from 0 to 255. In training it may be `BackboneFeatures`; in evaluation it is uint8, and
    # a list of such tensors if the shapes differ.
    images: Any
    targets: Targets | None  # in fractions of the input's width and height
    indices: Sequence[int]  # of the images in their split; empty when training on the user's own DataLoader
    auxiliary_features: Tensor | None = None  # (N, channels, rows, columns), from the feature store
    teacher_features: Tensor | None = None  # likewise
    generator: torch.Generator | None = None  # the CPU's random state after augmentation, which the loss continues
    records: Sequence[Record] = ()  # the ground truth, in the pixels of the original images
    sources: Sequence[Any] = ()  # each original image, as a path or a Pillow image


@dataclass(frozen=True)
class TorchvisionAdapter:
    """Converts `(images, targets)` to a `DetectionBatch`, resizing the images and augmenting nothing.

    Each image is a (3, height, width) RGB tensor, float from 0 to 1 or uint8. Each target has `boxes`, (M, 4) as x1,
    y1, x2, y2 in pixels, `labels`, (M,) indices into `classes`, and optionally `iscrowd`, (M,).
    """

    classes: Sequence[str]
    resize: Resize
    proposals: bool  # whether all objects share one class

    def convert_training_batch(self, batch: Any, device: torch.device) -> DetectionBatch:
        """Images of different input shapes are padded at the bottom and the right."""
        images, records = self._parse_batch(batch)
        shapes = [self.resize.get_shape(record.width, record.height) for record in records]
        height, width = np.max(shapes, 0).tolist()
        fill = torch.tensor(FILL_COLOUR, dtype=torch.float32).to(device, non_blocking=True)
        pixels = fill.repeat(len(images), height, width, 1).permute(0, 3, 1, 2)
        objects = []
        for canvas, image, record, shape in zip(pixels, images, records, shapes, strict=True):
            source = image.to(device, non_blocking=True)[None].float()
            canvas[:, : shape[0], : shape[1]] = F.interpolate(source, shape, mode="bilinear", antialias=True)[0]
            boxes = record.normalised_boxes * ([shape[1] / width, shape[0] / height] * 2)
            objects.append((boxes, list(map(self.classes.index, record.names)), record.crowd))
        targets = Targets(*(tensor.to(device, non_blocking=True) for tensor in pad_targets(objects)))
        return DetectionBatch(pixels, targets, ())

    def convert_evaluation_batch(self, batch: Any, device: torch.device, first_index: int, step: int) -> DetectionBatch:
        """Preprocess as `Detector.predict` does. The images get the indices from `first_index`, `step` apart."""
        images, records = self._parse_batch(batch)
        sources = [Image.fromarray(image.permute(1, 2, 0).cpu().numpy()) for image in images]
        groups = groupby((self.resize.load_image(source)[0] for source in sources), np.shape)
        pixels = [torch.from_numpy(np.stack(list(group))).to(device).permute(0, 3, 1, 2) for _, group in groups]
        indices = range(first_index, first_index + step * len(images), step)
        return DetectionBatch(pixels, None, list(indices), records=records, sources=sources)

    def _parse_batch(self, batch: Any) -> tuple[list[Tensor], list[Record]]:
        """Return uint8 images, and their targets as records."""
        is_pair = isinstance(batch, Sequence) and len(batch) == 2 and isinstance(batch[1], Sequence)
        if not is_pair or len(batch[0]) != len(batch[1]):
            raise UserError(
                "A batch should be (images, targets), with one dictionary in targets for each image. "
                "Give the DataLoader collate_fn=lambda samples: tuple(zip(*samples))"
            )
        images = list(map(_convert_image, batch[0]))
        return images, list(map(self._convert_target, batch[1], images))

    def _convert_target(self, target: Any, image: Tensor) -> Record:
        if not isinstance(target, Mapping) or not {"boxes", "labels"} <= target.keys():
            raise UserError("Each target should be a dictionary with the keys boxes and labels.")
        boxes = torch.as_tensor(target["boxes"]).float().numpy(force=True)
        labels = torch.as_tensor(target["labels"]).flatten().tolist()
        if boxes.shape != (len(labels), 4) and (boxes.size or labels):
            raise UserError(f"A target has {len(labels)} labels and boxes of shape {boxes.shape}, not (labels, 4).")
        if getattr(getattr(target["boxes"], "format", None), "name", "XYXY") != "XYXY":  # a tv_tensors.BoundingBoxes
            raise UserError(f"boxes has the format {target['boxes'].format.name}. Convert it to XYXY.")
        labels = [0] * len(labels) if self.proposals else labels
        if unknown_labels := sorted(set(labels) - set(range(len(self.classes)))):
            raise UserError(
                f"The labels {unknown_labels} are not indices into the {len(self.classes)} classes, from 0."
            )
        _, height, width = image.shape
        boxes = boxes.reshape(-1, 4)
        clipped = boxes.clip(0, [width, height] * 2).astype(np.float32)
        if not (is_valid := (clipped[:, 2:] > clipped[:, :2]).all(1)).all():
            raise UserError(
                f"The box {boxes[~is_valid][0].tolist()} has no area inside its image of {width} x {height}. "
                "Boxes should be x1, y1, x2, y2 in pixels."
            )
        kinds = CROWD * torch.as_tensor(target.get("iscrowd", [0] * len(labels))).bool().numpy(force=True)
        names = tuple(self.classes[int(label)] for label in labels)
        return Record("", "", None, b"", width, height, names, clipped, kinds.astype(np.uint8))


def _convert_image(image: Any) -> Tensor:
    if not isinstance(image, Tensor) or image.ndim != 3 or len(image) != 3:
        description = f"a tensor of shape {tuple(image.shape)}" if isinstance(image, Tensor) else type(image).__name__
        raise UserError(f"Each image should be a (3, height, width) tensor, not {description}.")
    image = image.as_subclass(Tensor)
    if image.dtype == torch.uint8:
        return image
    low, high = map(float, image.aminmax())
    if not -0.01 <= low <= high <= 1.01:
        raise UserError(
            f"An image has values from {low:.3g} to {high:.3g}. It should be uint8, or float from 0 to 1: "
            "the network normalises its input itself."
        )
    return (255 * image).round_().clamp_(0, 255).byte()
