"""The LightningModule. It trains and validates any network that has the `DetectionNetwork` interface."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from anchordet.boxes import Detections, Targets
from anchordet.checkpoints.format import FORMAT_KEY, FORMAT_VERSION, Checkpoint
from anchordet.config.builder import build_resize
from anchordet.config.schema import RunConfig
from anchordet.data.batches import ImageBatch, SourceBatch
from anchordet.data.loading.datamodule import get_data_plan, get_hardware
from anchordet.data.loading.detection_batch import DetectionBatch, TorchvisionAdapter
from anchordet.inference.batching import BatchDetector
from anchordet.inference.detector import Detector
from anchordet.inference.prediction import Prediction, build_predictions, convert_to_table
from anchordet.inference.runtimes.engine import Engine
from anchordet.inference.runtimes.torch_engine import run_network
from anchordet.metrics.metric import DetectionMetric
from anchordet.metrics.summary import get_scalar_scores
from anchordet.metrics.table import BoxTable
from anchordet.models import DetectionNetwork
from anchordet.system.devices import disable_autotuning, use_seed
from anchordet.system.errors import UserError
from anchordet.training.distillation.cached import CachedDistillation
from anchordet.training.distillation.online import FeatureDistillation
from anchordet.training.feature_cache import FeatureCache
from anchordet.training.optimisers import build_optimiser
from anchordet.training.run import TrainingRun
from anchordet.training.schedule import compute_lr_factor
from anchordet.training.sync_batchnorm import replace_sync_batchnorm_plugin


class DetectionModule(LightningModule):
    """Trains on a `DetectionData`, or on DataLoaders of torchvision-style `(images, targets)`.

    >>> DetectionModule("ssd7x7")
    >>> DetectionModule("fpn", "optimiser.lr=1e-3", backbone="resnet18", classes=["cat", "dog"])

    The network depends on the data, so it exists only after `setup`.

    Args:
        model: A model's name, or a `TrainingRun`.
        overrides: `train`'s keys for the model, as `key=value` strings.
        classes: The class name of each label. Your own DataLoader needs it.
        keys: More of `train`'s keys.
    """

    network: DetectionNetwork

    def __init__(
        self, model: str | TrainingRun | None = None, *overrides: str, classes: Sequence[str] = (), **keys: Any
    ) -> None:
        super().__init__()
        if not isinstance(model, TrainingRun):
            model = TrainingRun.from_overrides([f"model={model}", *overrides] if model else overrides, keys, classes)
        self.run = model
        self.threshold = 0.5  # the score with the best F1 in the latest validation
        self.scores: dict[str, Any] = {}  # of the latest validation or test
        self.scored_step = -1
        self.scored_image_count = 0  # by this process, in the current validation or test

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | PathLike[str], map_location: Any = "cpu", trust: Collection[str] = ()
    ) -> "DetectionModule":
        """Unlike Lightning's version, this migrates older formats, and imports only the packages in `trust`."""
        checkpoint = Checkpoint.load(checkpoint_path, trust)
        module = cls(TrainingRun.from_checkpoint(checkpoint, trust))
        module.threshold = checkpoint.threshold
        module._build_modules()
        return module.to(map_location)

    @property
    def config(self) -> RunConfig:
        return self.run.config

    @property
    def classes(self) -> list[str]:
        return self.run.classes

    @property
    def fraction_done(self) -> float:
        return self.run.progress.fraction_done

    def setup(self, stage: str) -> None:
        replace_sync_batchnorm_plugin(self.trainer.strategy)
        if not get_data_plan(self.trainer):  # a DetectionData has called this with its dataset
            self.run.prepare_model(None, stage, get_hardware(self.trainer))
        if not hasattr(self, "network"):
            self._build_modules()
        if stage == "fit" and not self.trainer.global_step:
            self.run.progress.restore_state()

    def _build_modules(self) -> None:
        config = self.config
        self.network = self.run.network
        self.network.freeze_backbone(config.frozen, config.train_batch_norm)
        with use_seed(config.seed):
            self.imitation = CachedDistillation(self.network.levels) if config.teacher else None  # a state_dict key
            options = config.distillation and config.distillation.model_dump()
            self.distillation = FeatureDistillation(self.network.levels, **options) if options else None
        self.metric = DetectionMetric(self.classes, "voc07", config.model.proposals)
        self.adapter = TorchvisionAdapter(self.classes, build_resize(config, self.network), config.model.proposals)
        self.save_hyperparameters(config.model_dump(exclude={"logger"}))

    def configure_callbacks(self) -> list[Callback]:
        requested = self.run.requested
        return [FeatureCache()] if requested.cache_features or requested.context or requested.teacher else []

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        if isinstance(batch, SourceBatch | ImageBatch):  # `DetectionData` converts these after the transfer
            return super().transfer_batch_to_device(batch, device, dataloader_idx)
        if self.trainer.training:
            return self.adapter.convert_training_batch(batch, device)
        first_index = self.scored_image_count * self.trainer.world_size + self.global_rank
        return self.adapter.convert_evaluation_batch(batch, device, first_index, self.trainer.world_size)

    def forward(self, images: Tensor) -> Detections:
        """Detect objects in (N, 3, height, width) `images`, RGB from 0 to 255."""
        return self.network.predict(images)

    def training_step(self, batch: DetectionBatch) -> Tensor:
        compute_loss = compute_compiled_loss if self.run.use_compile else _compute_loss
        distillation = self.distillation if batch.teacher_features is None else self.imitation
        arguments = batch.images, batch.targets, batch.auxiliary_features, distillation, batch.teacher_features
        with use_seed(
            self.run.progress.get_batch_key().derive_seeds(self.config.seed, self.global_rank)[1], self.device
        ):
            if batch.generator:
                torch.set_rng_state(batch.generator.get_state())
            terms = compute_loss(self.network, *arguments)  # type: ignore[arg-type]
        self.run.progress.record_batch()
        loss = torch.stack([value for name, value in terms.items() if name.endswith("_loss")]).sum()
        self.log("train/loss", loss, prog_bar=loss.is_cpu)  # a progress bar would wait for a GPU at every step
        self._log_details(terms)
        return loss

    def configure_optimizers(self) -> Any:
        use_fused = self.trainer.precision != "16-mixed"  # a fused optimiser unscales gradients only after clipping
        use_bfloat16 = self.trainer.precision == "bf16-mixed"
        distillation = self.imitation or self.distillation
        optimiser = build_optimiser(self.network, self.config.optimiser, use_fused, use_bfloat16, distillation)
        return [optimiser], [{"scheduler": LambdaLR(optimiser, lambda _: self._get_lr_factor()), "interval": "step"}]

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if self.run.use_compile and self.global_step <= 1:
            self.run.progress.record_setup_time(self.trainer)  # the first step compiles
        self.run.progress.update_fraction(self.trainer)
        scheduler.step()

    def on_train_start(self) -> None:
        if self.global_step:
            self.run.progress.update_fraction(self.trainer)
        else:
            self.run.progress.record_setup_time(self.trainer)
        self.network.train()  # a previous fit may have frozen batch norm
        for group in self.trainer.optimizers[0].param_groups:  # a resumed run may have new limits
            group["lr"] = group["initial_lr"] * self._get_lr_factor()

    def on_train_batch_start(self, *_: Any) -> None:
        if self.fraction_done > 1 - self.config.optimiser.fixed_norms:
            self.network.freeze_batch_norm()

    def on_train_batch_end(self, *_: Any) -> None:
        if self.fraction_done >= 1:
            self.trainer.should_stop = True  # Lightning then validates, even in the middle of an epoch

    def _get_lr_factor(self) -> float:
        settings = self.config.optimiser
        return compute_lr_factor(self.global_step, self.fraction_done, settings.warmup, settings.drops, settings.decay)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip by the Trainer's value, else by `optimiser.clip`. Lightning's clipping refuses fused optimisers."""
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        limit = (self.config.optimiser.clip if gradient_clip_val is None else gradient_clip_val) or torch.inf
        if gradient_clip_algorithm == "value":
            torch.nn.utils.clip_grad_value_(weights, limit)
            limit = torch.inf
        self._log_details({"gradient_norm": torch.nn.utils.clip_grad_norm_(weights, limit)})

    def _log_details(self, values: dict[str, Tensor]) -> None:
        """Log only at the steps that the loggers record: each `log` call adds about 1% to a fast step."""
        interval = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        if interval and (self.global_step + 1) % interval == 0:
            self.log_dict({f"train/{name}": value.float() for name, value in values.items()})

    def validation_step(self, batch: DetectionBatch) -> Any:
        """Return each image's `Prediction`, for callbacks."""
        predictions = self._predict_batch(batch)
        targets = BoxTable.from_records(batch.records, range(len(batch.records)), self.classes)
        targets = replace(targets, image=np.array(batch.indices, np.int64)[targets.image])
        self.metric.update(convert_to_table(predictions, batch.indices), targets, len(batch.indices))
        self.scored_image_count += len(batch.indices)
        return predictions

    def on_validation_epoch_end(self) -> None:
        if not self.trainer.sanity_checking:  # its few images may have no objects
            stage = "test" if self.trainer.testing else "val"
            self.scores = self.metric.compute()
            values = {f"{stage}/{name}": value for name, value in get_scalar_scores(self.scores).items()}
            self.log_dict(values, prog_bar=True, sync_dist=True)
            self.threshold = self.scores["best_f1"]["threshold"] if stage == "val" else self.threshold
            self.scored_step = self.global_step
        self.metric.reset()
        self.scored_image_count = 0

    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end

    def predict_step(self, batch: DetectionBatch) -> list[Prediction]:
        """Return what `Detector.predict` would for each image."""
        return list(map(Detector(self._create_engine()).create_filter(), self._predict_batch(batch)))

    def _create_engine(self) -> Engine:
        config = self.config.model_dump(include={"model", "windows", "overlapping_classes"})
        return Engine(self._run_network, self.adapter.resize, self.classes, self.threshold, config, None, 1)

    def _predict_batch(self, batch: DetectionBatch) -> list[Prediction]:
        """Run the same pyramid, tiling and scale selection as `Detector`."""
        if not batch.records:
            return []
        detector = BatchDetector(self._create_engine())
        sizes = [(record.width, record.height) for record in batch.records]
        predictions: list[Prediction] = []
        with disable_autotuning():
            for images in batch.images if isinstance(batch.images, list) else [batch.images]:
                output = detector.pyramid.detect_objects(images.permute(0, 2, 3, 1))
                part = slice(len(predictions), len(predictions) + len(images))
                predictions += build_predictions(output, sizes[part], self.classes, batch.sources[part])
            return list(map(detector.select_scale, predictions))

    def _run_network(self, images: Tensor | NDArray[np.uint8]) -> list[Any]:
        """The auxiliary backbone is most of the work, and runs in the Trainer's precision, as in training."""
        pixels = torch.as_tensor(images).to(self.device)
        backbone = self.network.auxiliary_backbone
        return run_network(self.network, pixels, backbone(pixels.permute(0, 3, 1, 2)).float() if backbone else None)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint |= {
            FORMAT_KEY: FORMAT_VERSION,
            "classes": self.classes,
            "threshold": self.threshold,
            "history": self.run.fingerprints,
            "setup_seconds": self.run.progress.setup_seconds,
            "DetectionData": {"batches_done": self.run.progress.batch_count},
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint["classes"] != self.classes:
            raise UserError("The checkpoint has other classes than the data. Use DetectionModule.load_from_checkpoint.")
        self.threshold = checkpoint["threshold"]
        self.run.progress.restore_state(checkpoint["DetectionData"]["batches_done"], checkpoint["setup_seconds"])
        checkpoint["lr_schedulers"] = []  # the learning rate follows from the current config and `fraction_done`


def _compute_loss(network: DetectionNetwork, *arguments: Any) -> dict[str, Tensor]:
    return network.compute_loss(*arguments)


def compute_compiled_loss(
    network: DetectionNetwork, images: Tensor, targets: Targets, *arguments: Any, **options: Any
) -> dict[str, Tensor]:
    """Return `network.compute_loss(images, targets, *arguments)`, compiled with `torch.compile`'s `options`."""
    for tensor in targets:
        torch._dynamo.maybe_mark_dynamic(tensor, 1)  # the box count, so that one graph serves every batch
    return torch.compile(_compute_loss, **options)(network, images, targets, *arguments)
