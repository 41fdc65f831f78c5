"""Ctrl-C and SIGTERM finish the step, save, and stop."""

import signal
import threading
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from anchordet.checkpoints.trust import format_trust_argument
from anchordet.system.console import log_info
from anchordet.system.files import format_argument


class SaveOnInterrupt(Callback):
    """Lightning's OnExceptionCheckpoint saves wherever the signal lands, even halfway through an optimiser step."""

    def __init__(self, dirpath: str) -> None:
        self.path = Path(dirpath, "last.ckpt")
        self.interrupted = False

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.interrupted = False
        self.has_handlers = False
        self.previous_step = trainer.global_step

    def on_train_batch_start(self, *_: Any) -> None:
        # Before the first batch there is nothing to save. Lightning restores the handlers when the run ends.
        if not self.has_handlers and threading.current_thread() is threading.main_thread():
            self.has_handlers = True
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, self._handle_signal)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        has_stepped, self.previous_step = trainer.global_step > self.previous_step, trainer.global_step
        if has_stepped and trainer.strategy.reduce_boolean_decision(self.interrupted, all=False):
            trainer.save_checkpoint(self.path)
            self._stop_training(trainer)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self.interrupted:  # LastCheckpoint saved as the validation began
            self._stop_training(trainer)

    def _handle_signal(self, *_: Any) -> None:
        self.interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C does not wait

    def _stop_training(self, trainer: Trainer) -> None:
        keys = format_argument("resume", self.path) + format_trust_argument(dict(trainer.lightning_module.hparams))
        log_info(f"Saved at step {trainer.global_step}. To resume: python -m anchordet.train {keys}")
        raise KeyboardInterrupt
