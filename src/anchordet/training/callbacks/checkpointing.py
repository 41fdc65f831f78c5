"""When `last.ckpt` and `best.ckpt` are saved."""

from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint


class LastCheckpoint(ModelCheckpoint):
    """Saves every `every_seconds`, and at the start and the end of the run and of each validation."""

    def __init__(self, dirpath: str, every_seconds: float = 30) -> None:
        interval = timedelta(seconds=every_seconds)
        super().__init__(dirpath, "last", train_time_interval=interval, enable_version_counter=False)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        self.previous_step = trainer.global_step
        self.save_last_checkpoint(trainer)

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if trainer.global_step > self.previous_step:  # accumulated gradients are not saved, so wait for the optimiser
            super().on_train_batch_end(trainer, *args, **kwargs)
        self.previous_step = trainer.global_step

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self._last_global_step_saved != trainer.global_step:
            self.save_last_checkpoint(trainer)

    def save_last_checkpoint(self, trainer: Trainer) -> None:
        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._save_checkpoint(trainer, self.format_checkpoint_name({}))

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.save_last_checkpoint(trainer)

    on_validation_start = on_validation_end


class BestCheckpoint(ModelCheckpoint):
    """Keeps its best score after the run directory has moved, where ModelCheckpoint would overwrite a better file."""

    state_key = "BestCheckpoint"

    def __init__(self, dirpath: str, monitor: str = "val/map", mode: str = "max") -> None:
        super().__init__(
            dirpath, "best", monitor, mode=mode, save_on_train_epoch_end=False, enable_version_counter=False
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        path = self.format_checkpoint_name({})
        score = state_dict["best_model_score"]
        if score is not None and Path(path).exists() and state_dict.get("monitor", self.monitor) == self.monitor:
            self.best_model_path = self.kth_best_model_path = path
            self.best_model_score = self.kth_value = torch.as_tensor(score)
            self.best_k_models = {path: self.kth_value}
