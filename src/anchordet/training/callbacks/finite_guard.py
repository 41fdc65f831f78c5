"""Stops a run whose loss is no longer finite, before that reaches a checkpoint."""

from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from anchordet.data.loading.datamodule import get_data_plan
from anchordet.system.errors import UserError

CHECK_INTERVAL_STEPS = 50  # on a GPU or in several processes, where a check synchronises
REMEDY = "The last checkpoint is from before that. Try a lower optimiser.lr and optimiser.backbone_lr."


class FiniteGuard(Callback):
    def __init__(self) -> None:
        self.unchecked: list[tuple[int, Tensor, list[int]]] = []  # (step, loss, image indices)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.unchecked.append((trainer.global_step, outputs["loss"], batch.indices))
        if (outputs["loss"].is_cpu and trainer.world_size == 1) or len(self.unchecked) >= CHECK_INTERVAL_STEPS:
            self._check_losses(trainer)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._check_losses(trainer)
        if not torch.stack([weight.detach().sum() for weight in pl_module.parameters()]).isfinite().all():
            raise UserError(f"The weights stopped being finite by step {trainer.global_step}.\n{REMEDY}")

    def _check_losses(self, trainer: Trainer) -> None:
        steps, self.unchecked = self.unchecked, []
        if not steps:
            return
        finite = torch.stack([loss for _, loss, _ in steps]).isfinite()
        if trainer.strategy.reduce_boolean_decision(bool(finite.all()), all=True):
            return
        first = int(trainer.strategy.all_gather(finite.int()).view(-1, len(steps)).amin(0).argmin())
        step, _, indices = steps[first]
        message = f"The loss stopped being finite at step {step}"
        if indices and (plan := get_data_plan(trainer)):
            indices = trainer.strategy.all_gather(torch.tensor(indices, device=finite.device)).flatten().tolist()
            files = sorted({plan.train.records[index].file for index in indices})
            message = "\n  ".join([f"{message}, on these files:", *files])
        raise UserError(f"{message}\n{REMEDY}")
