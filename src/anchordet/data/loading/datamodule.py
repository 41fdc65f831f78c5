"""The LightningDataModule. It yields `DetectionBatch`es that are rendered, augmented and on the device."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import batched
from math import ceil, inf
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch.utils.data import DataLoader

from anchordet.data.batches import FeatureMaps, ImageBatch, SourceBatch
from anchordet.data.classes import convert_to_proposals, filter_classes
from anchordet.data.dataset import TrainingData, fetch_roots, load_training_data
from anchordet.data.loading.batch_builder import BatchBuilder, CropBatchBuilder, sample_batch_indices
from anchordet.data.loading.dataloader import create_batch_loader, unpack_batch
from anchordet.data.loading.detection_batch import DetectionBatch
from anchordet.data.loading.feature_store import FeatureKey, FeatureKind, FeatureStore
from anchordet.data.record import Record
from anchordet.data.settings import DataSettings
from anchordet.data.transforms.augmentation import Augmentation
from anchordet.data.transforms.crops import create_crops, transform_targets
from anchordet.data.transforms.device_renderer import ImageCache, render_cached_crops
from anchordet.data.transforms.feature_crops import crop_feature_maps
from anchordet.data.transforms.resizing import Resize
from anchordet.models import BackboneFeatures
from anchordet.models.backbones.auxiliary import FEATURE_STRIDE
from anchordet.system.console import show_progress
from anchordet.system.devices import Hardware, get_free_memory, use_seed

type Root = str | os.PathLike[str]
IMAGE_CACHE_FRACTION = 0.5  # of a GPU's free memory
CHUNK_PIXEL_COUNT = 1 << 22  # decoded by a worker in one task


class BatchKey(NamedTuple):
    batch_index: int  # of a training batch, counted over the whole run
    fraction_done: float = 0.0  # of the run, when the batch is used

    def derive_seeds(self, seed: int, rank: int) -> list[int]:
        """Return the seeds of the augmentation and of the loss. They make a resumed run equal an uninterrupted one."""
        return np.random.SeedSequence([seed, self.batch_index, rank]).generate_state(2).tolist()


@dataclass(frozen=True)
class DataPlan:
    """Everything that the batches depend on. `TrainingRun.plan_data` derives it from the resolved config."""

    dataset: TrainingData
    classes: Sequence[str]  # the model's, indexed by label
    test_records: Sequence[Record]
    batch_size: int  # over all processes
    get_batch_key: Callable[[], BatchKey]  # of the next training batch
    resize: Resize = field(default=Resize(224))
    seed: int = 0
    proposals: bool = False  # whether all objects share one class
    augmentation: Augmentation = field(default_factory=Augmentation)
    crop_options: dict[str, Any] | None = None  # of the crop sampler; None trains on whole images
    feature_strides: Sequence[float] = ()  # of the stored backbone maps; empty trains on pixels
    cache_images: bool | str = False  # `trainer.cache_images`
    use_compile: bool = False

    @cached_property
    def train(self) -> BatchBuilder:
        create = partial(CropBatchBuilder, crop_options=self.crop_options) if self.crop_options else BatchBuilder
        return self._create_builder(self.dataset.train, create)

    @cached_property
    def val(self) -> BatchBuilder:
        return self._create_builder(self.dataset.val)

    @cached_property
    def test(self) -> BatchBuilder:
        return self._create_builder(self.test_records)

    @property
    def batches_per_epoch(self) -> float:
        return len(self.dataset.train) / self.batch_size

    def _create_builder(self, records: Sequence[Record], create: Callable[..., Any] = BatchBuilder) -> BatchBuilder:
        class_ids = {name: label for label, name in enumerate(self.classes)}
        if self.proposals:
            return create(convert_to_proposals(list(records)), class_ids, self.resize)
        return create([filter_classes(record, class_ids) for record in records], class_ids, self.resize)


class DetectionData(LightningDataModule):
    """A dataset of labelled images, in any format that anchordet reads.

    >>> DetectionData("my/photos")
    >>> DetectionData(DataSettings(root="VOCdevkit", train_split="trainval", val_split="test"), batch_size=32)

    Args:
        root: One or more paths, the settings of a dataset, or a loaded one. None is the demo set.
        batch_size: Over all devices. By default it is chosen for the hardware.
        workers: The decoding processes of each device. By default they are chosen for the hardware.
    """

    plan: DataPlan
    feature_store: FeatureStore

    def __init__(
        self,
        root: Root | Sequence[Root] | DataSettings | TrainingData | None = None,
        batch_size: int | None = None,
        workers: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(root, DataSettings | TrainingData | None):
            root = DataSettings(str(root) if isinstance(root, str | os.PathLike) else list(map(str, root)))
        self.source = root or DataSettings()  # `setup` replaces settings with their dataset
        self.batch_size = batch_size
        self.workers = workers
        self.image_cache: ImageCache | None = None  # the decoded training images, on the device

    def prepare_data(self) -> None:
        if isinstance(self.source, DataSettings):
            fetch_roots(self.source)

    def setup(self, stage: str) -> None:
        """Take the plan from the run of a `DetectionModule`. Without one, use SSD's augmentation at 224 pixels."""
        trainer = self.trainer
        if run := getattr(trainer and trainer.lightning_module, "run", None):
            self.plan = run.plan_data(self.source, stage, get_hardware(trainer), self.batch_size)
        else:
            dataset = load_training_data(self.source) if isinstance(self.source, DataSettings) else self.source
            self.plan = DataPlan(dataset, dataset.classes, dataset.val, self.batch_size or 8, self._get_default_key)
        self.source = self.plan.dataset
        self.feature_store = FeatureStore(
            Path(trainer.default_root_dir if trainer else ""), get_hardware(trainer).devices
        )

    def teardown(self, stage: str) -> None:
        self.image_cache = None
        self.feature_store = FeatureStore(self.feature_store.directory)  # deletes the previous store's file

    @property
    def rank(self) -> int:
        return self.trainer.global_rank if self.trainer else 0

    @property
    def world_size(self) -> int:
        return self.trainer.world_size if self.trainer else 1

    @property
    def batch_size_per_process(self) -> int:
        return self.plan.batch_size // self.world_size

    def train_dataloader(self) -> DataLoader[Any]:
        plan = self.plan
        length = ceil(plan.batches_per_epoch)
        if plan.feature_strides:  # reading the store needs no workers
            return create_batch_loader(self._read_feature_batch, length, 0, False, self._generate_batch_keys)
        if isinstance(plan.train, CropBatchBuilder):
            self.image_cache = self.image_cache or self._build_image_cache(plan.train)
            plan.train.render_on_device = self.image_cache is not None
        arguments = plan.train, self.batch_size_per_process, plan.seed, self.rank, self.world_size
        build_batch = partial(_build_training_batch, *arguments)
        return create_batch_loader(build_batch, length, *self._get_loader_options(), self._generate_batch_keys)

    def val_dataloader(self) -> DataLoader[Any]:
        builder = self.plan.val
        return self._create_evaluation_loader(builder, sorted(self.get_shard(builder), key=builder.get_input_shape))

    def test_dataloader(self) -> DataLoader[Any]:
        return self._create_evaluation_loader(self.plan.test, self.get_shard(self.plan.test))

    predict_dataloader = test_dataloader

    def get_shard(self, builder: BatchBuilder) -> list[int]:
        """Return this process's image indices. Shards are not padded to equal lengths."""
        # A process without a batch would block the others, so it gets image 0, which it does not score.
        return list(range(self.rank, len(builder.records), self.world_size)) or [0]

    def load_batches(self, build_batch: Callable[[list[int]], Any], batches: list[list[int]]) -> Iterator[Any]:
        """Yield `build_batch(indices)` for each list of `batches`, computed by the workers."""
        return map(unpack_batch, self._create_loader(build_batch, batches))

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Add the stored features under each crop."""
        batch = unpack_batch(batch)
        if not isinstance(batch, SourceBatch):
            return batch
        return batch._replace(
            auxiliary_features=self._crop_features("auxiliary", batch),
            teacher_features=self._crop_features("teacher", batch),
        )

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Convert a loader's batch to a `DetectionBatch`."""
        if isinstance(batch, SourceBatch):
            return self._augment_batch(batch)
        if not isinstance(batch, ImageBatch):
            return batch
        builder = (
            self.plan.test if self.trainer and (self.trainer.testing or self.trainer.predicting) else self.plan.val
        )
        indices = [index for index in batch.indices if index % self.world_size == self.rank]  # see `get_shard`
        records = [builder.records[index] for index in indices]
        sources = [record.image for record in records]
        return DetectionBatch(batch.pixels.permute(0, 3, 1, 2), None, indices, records=records, sources=sources)

    def _augment_batch(self, batch: SourceBatch) -> DetectionBatch:
        plan = self.plan
        key = plan.get_batch_key()
        planned_epochs = key.batch_index / plan.batches_per_epoch / key.fraction_done if key.fraction_done else 0.0
        probability = plan.augmentation.get_distortion_probability(planned_epochs)
        if batch.source is None:
            assert self.image_cache is not None and batch.crops is not None
            render = torch.compile(render_cached_crops) if plan.use_compile else render_cached_crops
            batch = batch._replace(source=render(self.image_cache, batch.crops))
        with use_seed(key.derive_seeds(plan.seed, self.rank)[0], batch.targets.boxes.device):
            images, targets = plan.augmentation(batch, plan.train.training_shape, probability)
            generator = torch.Generator().set_state(torch.get_rng_state())
        inputs = BackboneFeatures(images, plan.train.training_shape) if isinstance(images, list) else images
        return DetectionBatch(
            inputs, targets, batch.indices, batch.auxiliary_features, batch.teacher_features, generator
        )

    def _crop_features(self, kind: FeatureKind, batch: SourceBatch) -> torch.Tensor | None:
        def read_map(image_index: int, level: int) -> torch.Tensor:
            return self.feature_store.read_maps(FeatureKey(kind, image_index))[level]

        if batch.crops is None or not self.feature_store.keys[kind]:
            return None
        return crop_feature_maps(read_map, batch.crops, FEATURE_STRIDE)

    def _read_feature_batch(self, batch_key: BatchKey | int) -> SourceBatch:
        plan = self.plan
        stored_keys = self.feature_store.keys["backbone"]
        batch_index = _convert_key(batch_key).batch_index
        positions = sample_batch_indices(len(stored_keys), self.batch_size_per_process, plan.seed, batch_index)
        keys = [stored_keys[position] for position in positions]
        maps = [torch.stack(level) for level in zip(*map(self.feature_store.read_maps, keys), strict=True)]
        height, width = plan.train.training_shape
        extents = [
            (features.shape[2] * (stride / width), features.shape[1] * (stride / height))
            for features, stride in zip(maps, plan.feature_strides, strict=True)
        ]
        indices = [key.image_index for key in keys]
        crops = create_crops(torch.tensor([key.source_box for key in keys]), (height, width))
        return SourceBatch(
            FeatureMaps(maps, extents), transform_targets(plan.train.build_targets(indices), crops), indices
        )

    def _build_image_cache(self, builder: CropBatchBuilder) -> ImageCache | None:
        """Return None if `cache_images` is false, or auto and the images do not fit. The host then renders crops."""
        if not (self.plan.cache_images and self.trainer):
            return None
        device = self.trainer.strategy.root_device
        sizes = builder.renderer.get_cached_sizes()
        pixel_count = sum(width * height for width, height in sizes)
        if self.plan.cache_images == "auto" and 3 * pixel_count > IMAGE_CACHE_FRACTION * get_free_memory(device):
            return None
        chunk_size = ceil(CHUNK_PIXEL_COUNT * len(sizes) / pixel_count)
        chunks = list(map(list, batched(range(len(sizes)), chunk_size)))
        with show_progress("Decoding images", len(chunks)) as advance:

            def load_chunks() -> Iterator[torch.Tensor]:
                for chunk in self.load_batches(builder.renderer.load_flat_pixels, chunks):
                    yield chunk
                    advance(1)

            return ImageCache.from_chunks(sizes, load_chunks(), device, len(builder.sampler.level_scales))

    def _create_evaluation_loader(self, builder: BatchBuilder, indices: list[int]) -> DataLoader[Any]:
        batch_size = self.batch_size_per_process
        if options := self.plan.crop_options:  # `batch_size` counts crops, which are smaller than images
            batch_size = max(1, batch_size * options["crop_size"] ** 2 // self.plan.resize.image_size**2)
        return self._create_loader(builder.build_resized_batch, builder.group_by_shape(indices, batch_size))

    def _create_loader(self, build_batch: Callable[[list[int]], Any], batches: list[list[int]]) -> DataLoader[Any]:
        return create_batch_loader(
            partial(_build_listed_batch, build_batch, batches), len(batches), *self._get_loader_options()
        )

    def _generate_batch_keys(self) -> Iterator[BatchKey]:
        """Workers run ahead of `fraction_done`. Its lower bound from the batch index does not depend on their count."""
        first_index = self.plan.get_batch_key().batch_index
        length = ceil(self.plan.batches_per_epoch)
        total = inf
        if trainer := self.trainer:
            limits = (trainer.max_steps * trainer.accumulate_grad_batches, (trainer.max_epochs or 0) * length)
            total = min((limit for limit in limits if limit > 0), default=inf)
        for index in range(first_index, first_index + length):
            yield BatchKey(index, max(self.plan.get_batch_key().fraction_done, index / total))

    def _get_default_key(self) -> BatchKey:
        return BatchKey(self.trainer.fit_loop.epoch_loop.batch_progress.total.completed if self.trainer else 0)

    def _get_loader_options(self) -> tuple[int, bool]:
        """Return the worker count, and whether to pin memory."""
        hardware = get_hardware(self.trainer)
        default_count = hardware.worker_count if hardware.is_gpu else 0
        return default_count if self.workers is None else self.workers, hardware.pins_memory


def get_hardware(trainer: Trainer | None) -> Hardware:
    """Return the devices that `trainer` uses; one CPU for None."""
    if trainer is None:
        return Hardware("cpu")
    return Hardware(trainer.strategy.root_device.type, trainer.num_devices, trainer.num_nodes)


def get_data_plan(trainer: Trainer) -> DataPlan | None:
    """Return the plan of `trainer`'s `DetectionData`, or None if the batches come from the user's own loaders."""
    data = trainer.datamodule  # type: ignore[attr-defined]
    return data.plan if isinstance(data, DetectionData) else None


def _convert_key(key: BatchKey | int) -> BatchKey:
    """With `overfit_batches`, Lightning substitutes a sampler of integers."""
    return BatchKey(key) if isinstance(key, int) else key


def _build_training_batch(
    builder: BatchBuilder, batch_size: int, seed: int, rank: int, world_size: int, key: BatchKey | int
) -> SourceBatch:
    batch_index, fraction_done = _convert_key(key)
    indices = sample_batch_indices(len(builder.records), batch_size, seed, batch_index * world_size + rank)
    return builder.build_training_batch(indices, [seed, batch_index, rank, world_size], fraction_done)


def _build_listed_batch(build_batch: Callable[[list[int]], Any], batches: list[list[int]], index: int) -> Any:
    return build_batch(batches[index])
