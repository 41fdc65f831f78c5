"""Fill the feature store before the first step, from a frozen backbone, an auxiliary backbone or a teacher."""

import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import batched, chain, islice
from math import inf, isqrt
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor
from torch.nn import functional as F

from anchordet.config.builder import build_resize
from anchordet.data.batches import ImageBatch
from anchordet.data.loading.batch_builder import BatchBuilder
from anchordet.data.loading.datamodule import DetectionData, get_data_plan
from anchordet.data.loading.feature_store import FeatureKey, FeatureKind
from anchordet.data.transforms.image_pyramid import downscale_images
from anchordet.data.transforms.resizing import MAX_BATCH_PIXELS, Resize
from anchordet.models.backbones.auxiliary import FEATURE_STRIDE
from anchordet.system.console import log_info, show_progress
from anchordet.system.devices import use_seed
from anchordet.training.distillation.cached import PcaProjection, resize_features
from anchordet.training.schedule import find_timer, pause_timer

# Fractions of the time limit.
MAX_PLAIN_TIME_FRACTION = 0.6  # backbone features of the unaugmented images stop here
MAX_VIEW_TIME_FRACTION = 0.5  # those of augmented views stop here
MAX_CHARGED_TIME_FRACTION = 0.5  # auxiliary and teacher features always finish, and count only up to here
EPOCHS_PER_VIEW = 15
AUXILIARY_BATCH_SIZE = 4
PCA_CELL_COUNT = 50_000  # the PCA of the teacher's features is fitted to the first images with this many cells

type ImageMaps = tuple[int, list[Tensor]]  # an image index, and a map for each pyramid level


class FeatureCache(Callback):
    """Computes whichever features the config stores. It does nothing with the user's own DataLoader."""

    def __init__(self) -> None:
        self.view_count = 0.0  # the mean number of stored backbone views of an image

    def state_dict(self) -> dict[str, Any]:
        return {"views": self.view_count}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.view_count = state_dict["views"]

    @torch.no_grad()
    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not (plan := get_data_plan(trainer)):
            return
        data, config = trainer.datamodule, pl_module.config  # type: ignore[attr-defined]
        if config.context and config.context.cached:
            _store_maps(trainer, data, "auxiliary", _extract_auxiliary_maps(pl_module, data))
        if config.teacher:
            _store_maps(trainer, data, "teacher", _extract_teacher_maps(pl_module, data))
        if config.cache_features and self.view_count:  # on resume: the same views, excluded from the time limit
            with pause_timer(trainer):
                self._store_backbone_maps(pl_module, data, self.view_count, inf)
        elif config.cache_features:
            batch_count = trainer.estimated_stepping_batches * trainer.accumulate_grad_batches  # may be infinite
            epochs = batch_count / plan.batches_per_epoch + 0.5
            view_count = max(1, int(min(epochs / EPOCHS_PER_VIEW, config.augment.feature_views)))
            timer = find_timer(trainer)
            self._store_backbone_maps(pl_module, data, view_count, (timer and timer.time_remaining()) or inf)

    def _store_backbone_maps(self, module: Any, data: DetectionData, max_view_count: float, seconds: float) -> None:
        """Store up to `max_view_count` views of each image of this process's shard, given `seconds` for the run."""
        store, seed = data.feature_store, module.config.seed
        start_time = time.monotonic()
        shuffled = list(range(len(data.plan.train.records)))
        random.Random(seed).shuffle(shuffled)
        indices = [shuffled[position] for position in data.get_shard(data.plan.train)]
        fraction_done = 0.0
        with show_progress("Computing features", 1.0) as advance, use_seed(seed, module.device):
            for keys, images in _generate_views(module, data, indices):
                with module.trainer.precision_plugin.forward_context():
                    maps = [x.permute(0, 2, 3, 1).half().cpu() for x in module.network.extract_features(images)]
                if not store.keys["backbone"]:
                    max_view_count = min(max_view_count, store.check_capacity([x[0] for x in maps], len(indices)))
                for key, *image_maps in zip(keys, *maps, strict=True):
                    store.write_maps(key, image_maps)
                self.view_count = len(store.keys["backbone"]) / len(indices)
                elapsed = (time.monotonic() - start_time) / seconds
                time_fraction = max(
                    elapsed / MAX_PLAIN_TIME_FRACTION, min(self.view_count, elapsed / MAX_VIEW_TIME_FRACTION)
                )
                previous, fraction_done = fraction_done, max(self.view_count / max_view_count, time_fraction)
                advance(fraction_done - previous)
                if fraction_done >= 1:
                    break
        if self.view_count < 1:
            stored_count = len(store.keys["backbone"])
            log_info(f"The budget leaves time for {stored_count:,} of {len(indices):,} images; training on those.")
        else:
            log_info(f"Features: each image unchanged, and {self.view_count - 1:.1f} distorted views of it")


def _generate_views(module: Any, data: DetectionData, indices: list[int]) -> Iterator[tuple[list[FeatureKey], Tensor]]:
    """Yield keys and (N, 3, height, width) inputs: first the unaugmented images, then one view of each at a time."""
    builder = data.plan.train
    shape = builder.training_shape
    batches = list(map(list, batched(indices, data.batch_size_per_process)))
    for view_index in range(module.config.augment.feature_views + 1):
        build_batch = builder.build_training_batch if view_index else partial(builder.build_resized_batch, shape=shape)
        for batch in data.load_batches(build_batch, batches):
            batch = module.transfer_batch_to_device(batch, module.device, 0)
            if view_index:
                images, crops = data.plan.augmentation.render_view(batch, shape, flip=view_index % 2 == 1)
                source_boxes = crops.oriented_boxes[:, 0]
            else:
                images, source_boxes = batch.pixels.permute(0, 3, 1, 2), batch.source_boxes
            pairs = zip(batch.indices, source_boxes.tolist(), strict=True)
            yield [FeatureKey("backbone", index, view_index, tuple(box)) for index, box in pairs], images


def _store_maps(trainer: Trainer, data: DetectionData, kind: FeatureKind, image_maps: Iterator[ImageMaps]) -> None:
    """Store the maps of every training image. On resume, none of the time counts against the limit."""
    image_count = len(data.plan.train.records)
    with (
        pause_timer(trainer, 0.0 if trainer.global_step else MAX_CHARGED_TIME_FRACTION),
        show_progress(f"Computing {kind} features", image_count) as advance,
    ):
        for index, maps in image_maps:
            if not data.feature_store.keys[kind]:
                data.feature_store.check_capacity(maps, image_count)
            data.feature_store.write_maps(FeatureKey(kind, index), maps)
            advance(1)


def _extract_distributed(
    data: DetectionData,
    builder: BatchBuilder,
    batches: list[list[int]],
    extract: Callable[[ImageBatch], list[ImageMaps]],
) -> Iterator[ImageMaps]:
    """Yield the results of `extract` for all `batches` in every process, each of which computes only its shard."""
    results = map(extract, data.load_batches(builder.build_resized_batch, batches[data.rank :: data.world_size]))
    for _ in range(0, len(batches), data.world_size):
        gathered = [next(results, [])] * data.world_size
        if data.world_size > 1:
            torch.distributed.all_gather_object(gathered, gathered[0])
        yield from chain(*gathered)


def _extract_auxiliary_maps(module: Any, data: DetectionData) -> Iterator[ImageMaps]:
    """Yield (rows, columns, channels) maps. As in prediction, each level's come from its own downscaled pixels."""
    builder = data.plan.train

    def extract_batch(batch: ImageBatch) -> list[ImageMaps]:
        scales = module.config.windows.coarse_scales or []
        coarse_levels = (downscale_images(batch.pixels.numpy(), scale, builder.resize.stride) for scale in scales)
        levels = []
        for pixels in (batch.pixels, *map(torch.from_numpy, coarse_levels)):
            with module.trainer.precision_plugin.forward_context():
                features = module.network.auxiliary_backbone(pixels.to(module.device).permute(0, 3, 1, 2))
            levels.append(features.permute(0, 2, 3, 1).half().cpu())
        return [(index, maps) for index, *maps in zip(batch.indices, *levels, strict=True)]

    indices = sorted(range(len(builder.records)), key=builder.get_input_shape)
    return _extract_distributed(data, builder, builder.group_by_shape(indices, AUXILIARY_BATCH_SIZE), extract_batch)


def _extract_teacher_maps(module: Any, data: DetectionData) -> Iterator[ImageMaps]:
    """Yield (rows, columns, `TARGET_CHANNELS`) maps at the student's resolution."""
    config, teacher = module.config, module.run.teacher
    network = teacher.build_network().eval().to(module.device)
    resize = build_resize(teacher.config, network)
    resize = resize._replace(image_size=min(resize.image_size, isqrt(MAX_BATCH_PIXELS)))
    builder = BatchBuilder(data.plan.train.records, data.plan.train.class_ids, resize)
    student_resize = Resize(config.image_size, True, FEATURE_STRIDE)

    def extract_batch(batch: ImageBatch) -> list[ImageMaps]:
        (index,) = batch.indices
        shape = student_resize.get_shape(builder.records[index].width, builder.records[index].height)
        maps = []
        for scale in (1.0, *(config.windows.coarse_scales or [])):
            pixels = batch.pixels
            if scale < 1 and resize.keep_aspect:  # any other teacher takes only its fixed square
                pixels = torch.from_numpy(downscale_images(pixels.numpy(), scale, resize.stride))
            with module.trainer.precision_plugin.forward_context():
                parts = network.extract_teacher_features(pixels.to(module.device).permute(0, 3, 1, 2))
            grid = [max(1, round(side * scale) // FEATURE_STRIDE) for side in shape]
            maps.append(torch.cat([F.normalize(resize_features(part[0], grid), dim=0) for part in parts]).cpu())
        return [(index, maps)]

    batches = torch.randperm(len(builder.records), generator=torch.Generator().manual_seed(0))[:, None].tolist()
    results = _extract_distributed(data, builder, batches, extract_batch)
    sample_count = 1 + PCA_CELL_COUNT * FEATURE_STRIDE**2 // config.image_size**2
    sample = [(index, [features.half() for features in maps]) for index, maps in islice(results, sample_count)]
    project = PcaProjection([features for _, maps in sample for features in maps])
    for index, maps in chain(sample, results):
        yield index, list(map(project, maps))
