"""Anchor-based object detection. `Detector` predicts; `run` runs any command from Python."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anchordet.cli.jobs import run
    from anchordet.data.loading.datamodule import DetectionData
    from anchordet.data.settings import DataSettings
    from anchordet.inference.detector import Detector, Prediction
    from anchordet.system.errors import UserError
    from anchordet.training.module import DetectionModule

__all__ = ["DataSettings", "DetectionData", "DetectionModule", "Detector", "Prediction", "UserError", "run"]
_MODULES = {
    "DataSettings": "data.settings",
    "DetectionData": "data.loading.datamodule",
    "DetectionModule": "training.module",
    "Detector": "inference.detector",
    "Prediction": "inference.detector",
    "UserError": "system.errors",
    "run": "cli.jobs",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `anchordet --help` does not import torch.
    if name not in _MODULES:
        raise AttributeError(f"module 'anchordet' has no attribute '{name}'")
    return getattr(import_module(f"anchordet.{_MODULES[name]}"), name)
