"""Box features from networks that were not trained on the user's labels: the pretrained and auxiliary backbones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from hashlib import sha256
from itertools import islice
from math import ceil

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision.ops import roi_align

from anchordet.checkpoints.format import VOC_CHECKPOINT_PATH, Checkpoint
from anchordet.data.images.decoding import crop_regions
from anchordet.data.record import FileReadError, Record
from anchordet.inference.runtimes.engine import Engine
from anchordet.metrics.table import BoxTable
from anchordet.system.console import show_progress
from anchordet.system.devices import find_device, use_inference_precision
from anchordet.system.errors import UserError

CROP_SIDE = 96
CROP_MARGIN = 0.15  # of the box's width and height
BATCH_SIZE = 32
MAX_CACHE_BYTES = 1 << 30


@contextmanager
def open_feature_extractor(
    engine: Engine, records: Sequence[Record], device: str
) -> Iterator[Callable[[BoxTable], Tensor]]:
    """Yield a function from a table of boxes in `records` to their (boxes, channels) features.

    It appends the mean auxiliary features under each box, if `engine` has an auxiliary backbone. Run detection inside
    the block: the auxiliary maps are cached up to `MAX_CACHE_BYTES`, and so are not computed twice.
    """
    if engine.auxiliary_backbone is None:
        yield partial(extract_box_features, records, device)
        return
    torch_device = find_device(device)
    cached_maps: dict[bytes, Tensor] = {}

    def cache_features(_: object, inputs: tuple[Tensor], maps: Tensor) -> None:
        for pixels, features in zip(inputs[0], maps, strict=True):
            if 2 * features.numel() * len(cached_maps) < MAX_CACHE_BYTES:
                cached_maps[_compute_digest(pixels)] = features.half().cpu()

    def get_feature_map(record: Record) -> Tensor:
        pixels = torch.tensor(engine.resize.load_image(str(record.image))[0]).permute(2, 0, 1)
        if (features := cached_maps.get(_compute_digest(pixels))) is None:
            with torch.no_grad(), use_inference_precision(torch_device):
                features = engine.auxiliary_backbone(pixels[None].to(torch_device))[0].half().cpu()
        return features[None].float()

    def extract_with_auxiliary(boxes: BoxTable) -> Tensor:
        crops, images = extract_box_features(records, device, boxes), _group_by_image(boxes)
        means = crops.new_empty(len(boxes), engine.auxiliary_backbone.channels)
        with show_progress("Pooling auxiliary features", len(images)) as advance:
            for image, indices in images:
                record, features = records[image], get_feature_map(records[image])
                scale = np.divide((features.shape[3], features.shape[2]), (record.width, record.height))
                cells = torch.from_numpy(boxes.boxes[indices] * np.tile(scale, 2)).float()
                means[indices] = roi_align(features, [cells], 1, sampling_ratio=6, aligned=True).flatten(1).half()
                advance(1)
        return torch.cat([crops, means], 1)

    with engine.auxiliary_backbone.register_forward_hook(cache_features):
        yield extract_with_auxiliary


def extract_box_features(records: Sequence[Record], device: str, boxes: BoxTable) -> Tensor:
    """Return (boxes, channels) float16 features: the pooled backbone maps of each box's crop from `records`."""
    torch_device = find_device(device)
    network = Checkpoint.load(VOC_CHECKPOINT_PATH).build_network().prepare_for_inference().to(torch_device)
    order = np.argsort(boxes.image, kind="stable")
    crops = _load_crops(records, boxes)
    features = torch.empty(len(boxes), sum(level.channels for level in network.backbone_levels[1:]), dtype=torch.half)
    with show_progress("Extracting box features", len(boxes)) as advance, torch.no_grad():
        for indices in np.array_split(order, ceil(len(order) / BATCH_SIZE)):
            pixels = torch.from_numpy(np.stack(list(islice(crops, len(indices))))).to(torch_device).permute(0, 3, 1, 2)
            features[indices] = (
                torch.cat([x.mean((2, 3)) for x in network.extract_features(pixels)[1:]], 1).half().cpu()
            )
            advance(len(indices))
    return features


def _load_crops(records: Sequence[Record], boxes: BoxTable) -> Iterator[NDArray[np.uint8]]:
    """Yield each box's (CROP_SIDE, CROP_SIDE, 3) crop, in order of image index."""
    for image, indices in _group_by_image(boxes):
        record, image_boxes = records[image], boxes.boxes[indices]
        margin = CROP_MARGIN * (image_boxes[:, 2:] - image_boxes[:, :2]).clip(1)
        regions = (image_boxes + np.hstack([-margin, margin])).clip(0, [record.width, record.height] * 2)
        try:
            crops = crop_regions(
                str(record.image), (record.width, record.height), regions, [(CROP_SIDE, CROP_SIDE)] * len(image_boxes)
            )
        except FileReadError as error:
            raise UserError(str(error)) from error
        yield from map(np.asarray, crops)


def _group_by_image(boxes: BoxTable) -> list[tuple[int, NDArray[np.int64]]]:
    """Return each image index that has boxes, with the indices of its boxes."""
    order = np.argsort(boxes.image, kind="stable")
    images, starts = np.unique(boxes.image[order], return_index=True)
    return list(zip(images.tolist(), np.split(order, starts[1:]), strict=True))


def _compute_digest(pixels: Tensor) -> bytes:
    return sha256(pixels.permute(1, 2, 0).cpu().numpy().tobytes()).digest()
