"""The progress of a run, by steps or by time, and the learning rate schedule."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import cos, pi

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer

from anchordet.data.loading.datamodule import BatchKey, get_data_plan

MIN_WARMUP_STEPS = 20


@dataclass
class TrainingProgress:
    """The only holder of a run's position. `DetectionModule` advances it; everything else reads it."""

    batch_count: int = 0  # completed training batches of one process
    fraction_done: float = 0.0
    setup_seconds: float = 0.0  # the part of the time limit that the schedule excludes

    def get_batch_key(self) -> BatchKey:
        """Return the key of the next training batch."""
        return BatchKey(self.batch_count, self.fraction_done)

    def count_epochs(self, trainer: Trainer) -> float:
        """Return the number of completed passes over the training images."""
        plan = get_data_plan(trainer)
        return self.batch_count / (plan.batches_per_epoch if plan else trainer.num_training_batches)

    def restore_state(self, batch_count: int = 0, setup_seconds: float = 0.0) -> None:
        """Continue from a checkpoint's values, or with no arguments from the start."""
        self.batch_count = batch_count
        self.setup_seconds = setup_seconds
        self.fraction_done = 0.0

    def record_batch(self) -> None:
        self.batch_count += 1

    def record_setup_time(self, trainer: Trainer) -> None:
        """Exclude the time until now from the schedule, so that set-up does not consume the warm-up."""
        self.setup_seconds = timer.time_elapsed() if (timer := find_timer(trainer)) else 0.0

    def update_fraction(self, trainer: Trainer) -> None:
        """All processes must call this together."""
        self.fraction_done = compute_fraction_done(trainer, self.setup_seconds)


def find_timer(trainer: Trainer) -> Timer | None:
    """Return the callback that enforces the time limit, if there is one."""
    timers = (callback for callback in trainer.callbacks if isinstance(callback, Timer))  # type: ignore[attr-defined]
    return next((timer for timer in timers if timer.time_remaining() is not None), None)


@contextmanager
def pause_timer(trainer: Trainer, max_fraction: float = 0.0) -> Iterator[None]:
    """Charge the block to the time limit only up to `max_fraction` of the remaining time."""
    timer = find_timer(trainer)
    max_elapsed = timer.time_elapsed() + max_fraction * (timer.time_remaining() or 0) if timer else 0
    yield
    if timer:
        timer.load_state_dict({"time_elapsed": {"train": min(max_elapsed, timer.time_elapsed())}})
        timer.on_train_start(trainer, trainer.lightning_module)


def compute_fraction_done(trainer: Trainer, setup_seconds: float) -> float:
    """Return the larger of the fractions of the steps and of the time after `setup_seconds`, from 0 to 1."""
    fraction = trainer.global_step / max(1, trainer.estimated_stepping_batches)
    if timer := find_timer(trainer):
        elapsed = timer.time_elapsed() - setup_seconds
        remaining = timer.time_remaining() or 0.0
        # The processes' clocks differ, and all must use one learning rate.
        fraction = max(fraction, trainer.strategy.broadcast(elapsed / (elapsed + remaining) if remaining > 0 else 1.0))
    return min(fraction, 1.0)


def compute_lr_factor(
    step: int, fraction_done: float, warmup: float, drops: list[float] | None, decay: str = "cosine"
) -> float:
    """Return the multiplier of the peak learning rate.

    Args:
        step: The number of completed optimiser steps.
        fraction_done: The progress of the run, from 0 to 1.
        warmup: The fraction of the run that the linear warm-up takes.
        drops: The fractions at which the learning rate is divided by 10, or None to use `decay`.
        decay: `cosine` or `linear`. Both end at 0.
    """
    factor = min(1.0, max(fraction_done / warmup, 0.01), (step + 1) / MIN_WARMUP_STEPS) if warmup else 1.0
    if drops is None:
        return factor * (1 - fraction_done if decay == "linear" else (1 + cos(pi * fraction_done)) / 2)
    return factor * 0.1 ** sum(fraction_done >= drop for drop in drops)
