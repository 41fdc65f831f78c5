"""A training run: from a request, through the resolved config, to the network and the data plan."""

from collections.abc import Collection, Sequence
from functools import cached_property
from math import ceil
from typing import Any

from anchordet.checkpoints.format import Checkpoint
from anchordet.checkpoints.inheritance import compose_training_config, get_inherited_fingerprints
from anchordet.checkpoints.transfer import transfer_weights
from anchordet.config.autoconfig.recipe import should_compile
from anchordet.config.autoconfig.scale import collect_object_boxes
from anchordet.config.builder import build_network, build_resize
from anchordet.config.composition import compose_request
from anchordet.config.overrides import convert_to_overrides, quote_overrides
from anchordet.config.schema import RunConfig, TrainConfig
from anchordet.data.classes import PROPOSAL_CLASS
from anchordet.data.dataset import TrainingData, load_training_data
from anchordet.data.evaluation_data import load_test_records
from anchordet.data.loading.datamodule import DataPlan
from anchordet.data.settings import DataSettings
from anchordet.data.splits.fingerprints import Fingerprints, build_fingerprints, merge_fingerprints
from anchordet.data.transforms.augmentation import Augmentation
from anchordet.models import DetectionNetwork
from anchordet.system.console import log_info
from anchordet.system.devices import Hardware, use_seed
from anchordet.system.errors import UserError
from anchordet.training.distillation.pseudo_labels import add_pseudo_labels
from anchordet.training.resolution import resolve_config
from anchordet.training.schedule import TrainingProgress

MIN_ANCHOR_COVERAGE = 0.6
# `train` passes these keys to the Trainer or the DataModule, so they would have no effect on a DetectionModule.
TRAINER_AND_DATA_KEYS = "epochs minutes devices resume output_dir trainer callbacks logger search data"


class TrainingRun:
    """What `DetectionModule` and `DetectionData` are each built from, so that neither writes to the other.

    Args:
        requested: The composed config.
        source: The checkpoint of `resume` or `init_from`.
        classes: The model's classes. By default they come from the dataset.
    """

    config: RunConfig  # set once, with `network`, by the first `prepare_model`
    network: DetectionNetwork

    def __init__(self, requested: TrainConfig, source: Checkpoint | None = None, classes: Sequence[str] = ()) -> None:
        if isinstance(classes, str) or not all(isinstance(name, str) for name in classes):
            raise UserError(f"classes={classes!r}: it should be a list of names.")
        if len(set(classes)) < len(classes):
            raise UserError(f"classes={classes!r}: each name should occur once.")
        self.requested = requested
        self.source = source
        self.classes = list(classes)
        self.progress = TrainingProgress()

    @classmethod
    def from_overrides(cls, overrides: Sequence[str], keys: dict[str, Any], classes: Sequence[str]) -> "TrainingRun":
        """Compose `train`'s config with the `key=value` strings `overrides` and the keyword arguments `keys`."""
        overrides = [*overrides, *convert_to_overrides(keys)]
        for key in (override.partition("=")[0].lstrip("+~") for override in overrides):
            if key.partition(".")[0] in TRAINER_AND_DATA_KEYS.split():
                raise UserError(f"DetectionModule does not use {key}: pass it to the Trainer or to DetectionData.")
        return cls(*compose_training_config(compose_request("train", quote_overrides(overrides))), classes)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, trust: Collection[str]) -> "TrainingRun":
        """Return the already resolved run of `checkpoint`. The caller's `trust` replaces the stored one."""
        config = checkpoint.config.model_copy(update={"trust": list(trust)})
        run = cls(config, classes=checkpoint.classes)
        run.config = config
        run.network = checkpoint.build_network()
        run.fingerprints = checkpoint.fingerprints
        return run

    @cached_property
    def teacher(self) -> Checkpoint | None:
        return Checkpoint.load(self.requested.teacher, self.requested.trust) if self.requested.teacher else None

    @cached_property
    def fingerprints(self) -> Fingerprints | None:
        """The images that the weights have learnt from, also through the teacher. None of them may validate."""
        fingerprints = get_inherited_fingerprints(self.requested, self.source)
        if self.requested.resume or not self.teacher:
            return fingerprints
        return merge_fingerprints(fingerprints, get_inherited_fingerprints(self.requested, self.teacher))

    def load_dataset(self, settings: DataSettings) -> TrainingData:
        """Read and split the dataset, consistently with the source checkpoint and the teacher."""
        keeps_classes = self.requested.resume and not self.requested.model.proposals
        known_classes = self.source.classes if self.source and keeps_classes else None
        return load_training_data(settings, known_classes=known_classes, fingerprints=self.fingerprints)

    def plan_data(
        self, data: DataSettings | TrainingData, stage: str, hardware: Hardware, batch_size: int | None = None
    ) -> DataPlan:
        """Return the description of the batches, after `prepare_model`.

        Args:
            data: A dataset, or the settings from which to load it.
            stage: Lightning's `fit`, `validate`, `test` or `predict`.
            hardware: The devices of the run.
            batch_size: Overrides the config's, over all processes.
        """
        dataset = data if isinstance(data, TrainingData) else self.load_dataset(data)
        test_records = load_test_records(dataset, self.fingerprints) if stage in ("test", "predict") else []
        if stage == "fit" and dataset.settings.unlabelled_path and not dataset.has_pseudo_labels:
            dataset = add_pseudo_labels(dataset, self.teacher, "gpu" if hardware.is_gpu else "cpu")
        self.prepare_model(dataset, stage, hardware, batch_size)
        config = self.config
        return DataPlan(
            dataset=dataset,
            classes=self.classes,
            test_records=test_records,
            resize=build_resize(config, self.network),
            batch_size=ceil((batch_size or config.batch_size) / hardware.world_size) * hardware.world_size,
            seed=config.seed,
            proposals=config.model.proposals,
            augmentation=Augmentation(**config.augment.model_dump(), keep_aspect=config.keep_aspect),
            crop_options=_get_crop_options(config),
            feature_strides=[level.stride for level in self.network.backbone_levels] if config.cache_features else [],
            cache_images=config.trainer.cache_images,
            use_compile=self.use_compile,
            get_batch_key=self.progress.get_batch_key,
        )

    def prepare_model(
        self, dataset: TrainingData | None, stage: str, hardware: Hardware, batch_size: int | None = None
    ) -> None:
        """On the first call, resolve the config and build the network. `dataset` is None for a user's DataLoader."""
        fingerprints = dataset.fingerprints if dataset else self.fingerprints or build_fingerprints([], [])
        if not hasattr(self, "config"):
            requested = self.requested.model_copy(update={"batch_size": batch_size or self.requested.batch_size})
            self.classes = self._select_classes(dataset)
            self.config = resolve_config(requested, self.source, dataset, hardware)
            self.network = self._initialise_network()
            self.fingerprints = fingerprints
            self.source = None  # frees its weights
            if dataset and not self.config.resume and self.network.matches_by_iou:
                self._log_anchor_coverage(dataset)
        if stage == "fit":
            new_classes = sorted(set(dataset.classes if dataset else ()) - set(self.classes))
            if new_classes and not self.config.model.proposals:
                raise UserError(f"The data has classes that the model lacks: {', '.join(new_classes)}. Use init_from=")
            self.fingerprints = fingerprints
        image_count = len(dataset.train) if dataset else 0
        self.use_compile = should_compile(self.config, image_count, hardware, self.network.IS_SINGLE_GRAPH)

    def _select_classes(self, dataset: TrainingData | None) -> list[str]:
        if self.requested.model.proposals:
            return [PROPOSAL_CLASS]
        if self.source and self.requested.resume:
            return self.source.classes
        if self.classes:
            return self.classes
        if not dataset:
            raise UserError("With your own DataLoader, name the labels: DetectionModule(..., classes=['cat', 'dog']).")
        if dataset.settings.selected_classes:  # `data.classes` gives the order
            return dataset.classes
        # The class ids of a packaged checkpoint, which is not a file at `path`, are unrelated to the user's.
        source_classes = self.source.classes if self.source and self.source.path.is_file() else []
        return dataset.label_map.get_model_classes(dataset.classes, source_classes)

    def _initialise_network(self) -> DetectionNetwork:
        config = self.config
        if self.source and config.resume:
            log_info(f"Resuming at step {self.source.step}")
            return self.source.build_network()
        with use_seed(config.seed):
            if not (checkpoint := self.source or _load_pretrained_checkpoint(config)):
                return build_network(config, len(self.classes), pretrained=True)
            network, summary = transfer_weights(config, self.classes, checkpoint)
        log_info(f"From {checkpoint.path}: {summary}" if self.source else f"Pretrained checkpoint: {checkpoint.path}")
        return network

    def _log_anchor_coverage(self, dataset: TrainingData) -> None:
        coverage = self.network.compute_anchor_coverage(collect_object_boxes(dataset.train))
        advice = ". Try anchors=fit, a larger image_size=, or model=fpn" if coverage < MIN_ANCHOR_COVERAGE else ""
        note = " (fitted)" if self.config.anchors == "fit" else advice
        log_info(f"Anchors: {self.network.anchors.shape[1]:,}, covering {coverage:.0%} of the boxes at IoU 0.5{note}")


def _get_crop_options(config: RunConfig) -> dict[str, Any] | None:
    if not config.windows:
        return None
    options = config.windows.model_dump(exclude={"size", "image_sides"}, exclude_none=True)
    return options | {"crop_size": config.windows.size, "flip": bool(config.augment.flip)}


def _load_pretrained_checkpoint(config: RunConfig) -> Checkpoint | None:
    """Return the checkpoint `model.starter`, unless the config has another backbone or random weights."""
    if not config.model.starter or not config.backbone.get("pretrained"):
        return None
    checkpoint = Checkpoint.load(config.model.starter, config.trust)
    ignored = {"train_large_kernels": None}  # it does not change the architecture
    return checkpoint if checkpoint.config.backbone | ignored == config.backbone | ignored else None
