"""The callbacks in `conf/callbacks/default.yaml`. Each also works in your own Trainer."""

from anchordet.training.callbacks.checkpointing import BestCheckpoint, LastCheckpoint
from anchordet.training.callbacks.convergence import ConvergenceSummary
from anchordet.training.callbacks.finite_guard import FiniteGuard
from anchordet.training.callbacks.image_logging import ValidationImageLogger
from anchordet.training.callbacks.interrupt import SaveOnInterrupt
from anchordet.training.callbacks.progress import RunProgress

__all__ = [
    "BestCheckpoint",
    "ConvergenceSummary",
    "FiniteGuard",
    "LastCheckpoint",
    "RunProgress",
    "SaveOnInterrupt",
    "ValidationImageLogger",
]
