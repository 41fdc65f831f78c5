"""The type and range of every key. Defaults and descriptions are in `conf/`."""

import json
import re
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from anchordet.data.settings import DataSettings

ComponentConfig = dict[str, Any]  # a `_target_` and its arguments, for Hydra's `instantiate`
Auto = Literal["auto"]
ModelSize = Literal["full", "slim"]
FilePath = Annotated[str, Field(min_length=1)]
FilePaths = Annotated[list[FilePath], BeforeValidator(lambda v: v if isinstance(v, list) else [v]), Field(min_length=1)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
ImageSize = Annotated[int, Field(ge=32, le=4096)]
FrameSide = Annotated[int, Field(ge=1, le=12000)]  # keeps a frame within the limit on an image's pixels
ClassPair = Annotated[list[str], Field(min_length=2, max_length=2)]
BatchSize = Annotated[int, Field(ge=1, le=65536)]
Devices = Annotated[int, Field(ge=1, le=64)] | Auto | Literal[-1] | Annotated[list[int], Field(min_length=1)]


def _check_increasing(values: list[float]) -> list[float]:
    if values[0] >= values[1]:
        raise ValueError("the first value must be below the second")
    return values


IntensityRange = Annotated[list[float], Field(min_length=2, max_length=2), AfterValidator(_check_increasing)]


class FrozenConfig(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )


class ModelConfig(FrozenConfig):
    name: str
    image_size: ImageSize = 224
    proposals: bool
    features: ComponentConfig
    network: ComponentConfig
    starter: str | None = None  # the pretrained checkpoint that initialises a new run
    monitor: str = "val/map"  # the metric that selects the best checkpoint
    sizes: dict[ModelSize, ComponentConfig] | None = None  # for each size, its options and values for the nulls
    size: ModelSize | None = None
    fast_decode: bool = False  # decode JPEG files at a reduced size
    slice_weights: bool = False  # initialise a narrower neck and head from the source weights' leading channels
    max_crop_size: ImageSize = 384  # the upper limit of an automatic `windows.size`

    @model_validator(mode="before")
    @classmethod
    def _add_implied_options(cls, values: Any) -> Any:
        """Checkpoints and ONNX files of format 2 implied these options by `sizes` and `size`."""
        if not isinstance(values, dict) or "fast_decode" in values or not values.get("sizes"):
            return values
        slim_options = {"slice_weights": True, "max_crop_size": 192} if values.get("size") == "slim" else {}
        return {"fast_decode": True} | slim_options | values


class CropConfig(FrozenConfig):
    size: ImageSize | None = None
    mosaic: UnitInterval | None = None
    wide: UnitInterval | None = None
    zoom: Annotated[float, Field(ge=0, le=2)] = 0.3
    settle: UnitInterval | None = None
    coarse_scales: list[Annotated[float, Field(gt=0, lt=1)]] | None = None
    # Set by autoconfig: the minimum, median and maximum of sqrt(width * height) over the training images.
    image_sides: Annotated[list[PositiveFloat], Field(min_length=3, max_length=3)] | None = None


class AuxiliaryBackboneConfig(FrozenConfig):
    backbone: str | None = None
    image_size: ImageSize | None = None
    cached: bool | None = None


class DistillationConfig(FrozenConfig):
    backbone: str
    fraction: float = Field(gt=0, le=1)
    pretrained: bool = True


class AugmentConfig(FrozenConfig):
    flip: bool | Auto
    colour: bool
    zoom_out: bool
    crop: bool
    feature_dropout: float = Field(ge=0, lt=1)
    feature_zoom: UnitInterval
    feature_views: int = Field(ge=1, le=1000)
    full_at_epochs: NonNegativeFloat


class OptimiserConfig(FrozenConfig):
    name: Literal["adamw", "muon", "sgd"]
    lr: NonNegativeFloat
    backbone_lr: NonNegativeFloat
    weight_decay: NonNegativeFloat
    clip: NonNegativeFloat | None
    warmup: float = Field(ge=0, lt=1)
    decay: Literal["cosine", "linear"] = "cosine"
    fixed_norms: UnitInterval = 0.0
    drops: list[UnitInterval] | None
    muon_backbone: bool = False


class DeviceConfig(FrozenConfig):
    accelerator: str
    devices: Devices


class TrainerConfig(DeviceConfig):
    """Any other key goes to Lightning's Trainer, which checks it."""

    model_config = ConfigDict(extra="allow")
    num_nodes: PositiveInt
    precision: Literal["auto", "32-true", "bf16-mixed", "16-mixed", 32, "bf16", 16]  # boxes need float32
    compile: bool | Auto
    cache_images: bool | Auto = "auto"
    workers: Annotated[int, Field(ge=0, le=256)] | None


class CommandConfig(FrozenConfig):
    output_dir: FilePath | None
    trust: list[str]


class TrainConfig(CommandConfig):
    """The requested config. Autoconfig resolves the keys that are None or `auto`."""

    data: DataSettings
    model: ModelConfig
    backbone: ComponentConfig
    augment: AugmentConfig
    optimiser: OptimiserConfig
    trainer: TrainerConfig
    callbacks: dict[str, ComponentConfig | None] = {}
    logger: dict[str, ComponentConfig | None] = {}
    epochs: PositiveFloat | None
    minutes: PositiveFloat | None
    batch_size: BatchSize | None
    image_size: ImageSize | None
    few_images_size: ImageSize | None
    keep_aspect: bool
    intensity_range: IntensityRange | Literal["per_image", "bit_depth"] | None = "bit_depth"  # as in formats 1 and 2
    windows: CropConfig | None = None
    context: AuxiliaryBackboneConfig | None = None
    frozen: Annotated[int, Field(ge=0, le=5)] | None
    train_batch_norm: bool | None
    cache_features: bool | Auto
    anchors: Literal["default", "fit"]
    devices: Devices
    seed: int = Field(ge=0, le=2**32)
    resume: FilePath | None
    init_from: FilePath | None
    teacher: FilePath | None = None
    distillation: DistillationConfig | None = None
    latency_ms: PositiveFloat | None = None
    label_map: dict[str, Any] | None = None  # the dataset's declared class ids; set by training, see data/label_map.py
    overlapping_classes: list[ClassPair] | None = None  # set by autoconfig


class CheckConfig(TrainConfig):
    ckpt: FilePath | None = None


class RunConfig(TrainConfig):
    """The resolved config, which a checkpoint stores."""

    batch_size: BatchSize
    image_size: ImageSize
    frozen: int
    train_batch_norm: bool
    cache_features: bool

    @property
    def crop_size(self) -> int | None:
        return self.windows.size if self.windows else None


class InferenceConfig(CommandConfig):
    ckpt: FilePath | None
    trainer: DeviceConfig
    devices: Devices
    batch_size: BatchSize | None
    image_size: ImageSize | None


class EvaluateConfig(InferenceConfig):
    data: DataSettings
    ckpt: FilePaths | None  # type: ignore[assignment]
    detections: FilePaths | None
    split: str | None
    count_trained: bool
    protocol: Literal["voc07", "voc12", "coco"]


class SingleDeviceConfig(DeviceConfig):
    devices: Literal[1]


def _parse_class_thresholds(value: Any) -> Any:
    """Reads JSON, or `cat:0.3,dog:0.6`, where a name may hold commas. Hydra's own dictionaries refuse many names."""
    if not isinstance(value, str) or ":" not in value:
        return value
    with suppress(ValueError):
        return json.loads(value)
    text = value.strip("{} ")
    items = list(re.finditer(r"(.+?):([^:,]*)(?:,|$)", text))
    if not items or items[-1].end() < len(text):
        raise ValueError("every class needs a score, as in cat:0.3,dog:0.6")
    return {item[1].strip(" '\""): item[2].strip() for item in items}


class PredictConfig(InferenceConfig):
    trainer: SingleDeviceConfig
    source: FilePaths | None
    threshold: Annotated[UnitInterval | dict[str, UnitInterval] | None, BeforeValidator(_parse_class_thresholds)]
    classes: Annotated[list[str], Field(min_length=1)] | None
    iou: UnitInterval | None
    agnostic_nms: bool | None
    max_detections: PositiveInt | None
    draw: bool
    track: bool
    drop: bool
    voc: bool
    coco: bool
    yolo: bool
    label_studio: bool


class ExportConfig(CommandConfig):
    ckpt: FilePath | None
    data: DataSettings
    int8: bool | Literal["always"]
    fp16: bool
    nms: bool
    image_size: ImageSize | None
    frame: tuple[FrameSide, FrameSide] | None
