"""Log the first validation images with their detections to TensorBoard, W&B and MLflow."""

from typing import Any

import numpy as np
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger, WandbLogger

from anchordet.inference.drawing import THUMBNAIL_SIDE
from anchordet.inference.prediction import Prediction


class ValidationImageLogger(Callback):
    def __init__(self, images: int = 4) -> None:
        self.image_count = images
        self.samples: list[Prediction] = []

    def on_validation_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        self.samples = [*self.samples, *outputs][: self.image_count]

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        samples, self.samples = self.samples, []
        step = trainer.global_step
        for index, prediction in enumerate(samples if trainer.is_global_zero and not trainer.sanity_checking else []):
            image = prediction.above(pl_module.threshold).plot(THUMBNAIL_SIDE)
            for logger in trainer.loggers:
                if isinstance(logger, TensorBoardLogger):
                    logger.experiment.add_image(f"val/{index}", np.asarray(image), step, dataformats="HWC")
                elif isinstance(logger, WandbLogger):
                    logger.log_image(f"val/{index}", [image], step)
                elif isinstance(logger, MLFlowLogger):
                    logger.experiment.log_image(logger.run_id, image, f"val/{index}-step-{step}.png")
