"""The keys of `python -m benchmarks`, and the data and hardware that all cases share."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch
from omegaconf import MISSING

from anchordet.config.builder import build_network
from anchordet.config.composition import compose_request
from anchordet.config.schema import TrainConfig
from anchordet.data.classes import collect_class_names
from anchordet.data.discovery.dataset_index import DatasetIndex
from anchordet.data.loading.batch_builder import BatchBuilder
from anchordet.data.record import Record
from anchordet.data.transforms.resizing import Resize
from anchordet.models import DetectionNetwork
from anchordet.system.devices import find_hardware
from anchordet.system.errors import UserError
from benchmarks.samples import write_split


@dataclass
class BenchmarkConfig:
    root: Path = MISSING  # a dataset with train and val splits
    only: list[str] = field(default_factory=list)  # empty: every measurement whose required key is set
    trainer: str = "cpu"  # or gpu
    photos: str = "plain"  # or large (12 megapixels), crowded (8 x 8 images in one)
    batch_size: int | None = None  # CPU 8, GPU 64
    frozen: int | None = None  # CPU 3, GPU 0
    rounds: int = 3
    ckpt: Path | None = None  # a trained ssd300 or ssd7x7
    detections: Path | None = None  # result files for root's test split
    target: float | None = None  # for time_to_map: the mAP to reach on root's test split
    images: int = 1000  # for predict_folder
    sizes: list[int] = field(default_factory=list)  # for scale, in images
    keys: list[str] = field(default_factory=list)  # for scale: overrides of train


class Setting:
    def __init__(self, config: BenchmarkConfig, temporary_directory: Path) -> None:
        self.config = config
        self.temporary_directory = temporary_directory
        self.hardware = find_hardware(config.trainer)
        self.device = self.hardware.kind
        self.on_gpu = self.hardware.is_gpu
        if self.hardware.precision == "16-mixed":
            raise UserError("The baseline's loop has no loss scaling, so a fair comparison needs a GPU with bfloat16.")
        self.compile = self.hardware.can_compile
        self.batch_size = config.batch_size or (64 if self.on_gpu else 8)
        self.frozen = config.frozen if config.frozen is not None else 0 if self.on_gpu else 3
        self.steps = 200 if self.on_gpu else 2  # per round

        # Large enough that a round validates only at its end. On a CPU, a single image keeps that validation short.
        self.sample_root = temporary_directory / "sample"
        for split, image_count in (("train", 2500 if self.on_gpu else 64), ("val", 2500 if self.on_gpu else 1)):
            write_split(self.dataset_index.read_records(split), self.sample_root / split, image_count, config.photos)

    @property
    def dataset_index(self) -> DatasetIndex:
        """Not cached: a setting is pickled for each case, and a COCO or YOLO index is not picklable."""
        return DatasetIndex(self.config.root.resolve())

    @cached_property
    def records(self) -> list[Record]:
        return DatasetIndex(self.sample_root).read_records("train")

    @cached_property
    def classes(self) -> list[str]:
        return collect_class_names(self.records)

    def create_batch_builder(self, size: int) -> BatchBuilder:
        return BatchBuilder(self.records, {name: label for label, name in enumerate(self.classes)}, Resize(size))

    def use_mixed_precision(self, enabled: bool = True) -> torch.autocast:
        has_bfloat16 = self.hardware.precision == "bf16-mixed"
        return torch.autocast(self.device, torch.bfloat16, enabled and has_bfloat16)


def build_untrained_network(model: str, class_count: int, frozen: int = 0) -> tuple[DetectionNetwork, int]:
    """Return `model` on pretrained VGG16 with `frozen` blocks frozen, and its input size."""
    config = compose_request("train", [f"model={model}"]).validate_config(TrainConfig)
    network = build_network(config, 1 if config.model.proposals else class_count, pretrained=True)
    network.freeze_backbone(frozen)
    return network, config.model.image_size
