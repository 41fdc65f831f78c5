"""The progress bar."""

import time
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar

from anchordet.data.loading.datamodule import get_data_plan
from anchordet.metrics.summary import format_scores
from anchordet.system.console import log_info, show_progress

UPDATE_INTERVAL_SECONDS = 2.0


class RunProgress(ProgressBar):
    """Shows the whole run, which a time limit may end, where Lightning's bars show one epoch. It suits log files."""

    def __init__(self) -> None:
        super().__init__()
        self.training_bar = ExitStack()
        self.validation_bar = ExitStack()

    def disable(self) -> None:
        """Lightning calls this in all processes but the first, where `show_progress` is already silent."""

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.advance = self.training_bar.enter_context(show_progress("Training", 1.0, show_eta=False))
        self.start_time = 0.0
        self.start_fraction = self.shown_fraction = pl_module.fraction_done
        self.advance(self.start_fraction)

    def on_train_batch_start(self, *_: Any) -> None:
        if not self.start_time:  # not in `on_train_start`, where other callbacks may compute features
            self.start_time = time.monotonic()
            self._start_interval()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, *_: Any) -> None:
        self.batch_count += 1
        self.loss_sum += outputs["loss"] * trainer.accumulate_grad_batches
        now = time.monotonic()
        fraction = pl_module.fraction_done
        if not trainer.is_global_zero or (now - self.interval_start < UPDATE_INTERVAL_SECONDS and fraction < 1):
            return
        loss = float(self.loss_sum) / self.batch_count
        epoch = pl_module.run.progress.count_epochs(trainer)
        batch_size = plan.batch_size if (plan := get_data_plan(trainer)) else len(batch.images) * trainer.world_size
        throughput = self.batch_count * batch_size / (now - self.interval_start)
        for logger in trainer.loggers:
            logger.log_metrics({"train/images_per_second": throughput, "train/epoch": epoch}, trainer.global_step - 1)
        seconds_left = (now - self.start_time) * (1 - fraction) / max(fraction - self.start_fraction, 1e-6)
        status = (
            f"epoch {epoch:.1f}  loss {loss:.3f}  {throughput:.1f} img/s  {timedelta(seconds=round(seconds_left))} left"
        )
        self.advance(fraction - self.shown_fraction, status)
        self.shown_fraction = fraction
        self._start_interval()

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        total = sum(trainer.num_val_batches)
        self.advance_validation = self.validation_bar.enter_context(show_progress("Validating", total))

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self.advance_validation(1)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.validation_bar.close()
        if 0 < pl_module.fraction_done < 1 and not trainer.sanity_checking:
            scores = format_scores(pl_module.scores, pl_module.config.model.monitor)
            log_info(f"Epoch {trainer.current_epoch + 1}: validation {scores}")
        self._start_interval()

    def teardown(self, *_: Any, **__: Any) -> None:
        self.validation_bar.close()
        self.training_bar.close()

    on_exception = teardown

    def _start_interval(self) -> None:
        """Start a new interval over which the loss and the throughput are averaged."""
        self.batch_count = 0
        self.loss_sum = 0.0
        self.interval_start = time.monotonic()
