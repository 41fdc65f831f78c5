"""A checkpoint for distribution: it predicts, exports and initialises runs, and reveals nothing about the data."""

import io
from pathlib import Path

import torch

from anchordet.checkpoints.format import FORMAT_KEY, FORMAT_VERSION, Checkpoint
from anchordet.data.splits.fingerprints import Fingerprints, complete_fingerprints, seal_fingerprints
from anchordet.system.files import open_atomic


def get_shareable_fingerprints(checkpoint: Checkpoint) -> Fingerprints:
    """Return what `evaluate` needs to find the run's hold-out, with no fingerprint or path."""
    return seal_fingerprints(complete_fingerprints(checkpoint.fingerprints, checkpoint.config.data.roots))


def write_shareable_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Omit the optimiser state, the image fingerprints and every setting that may hold a path."""
    config = checkpoint.config.model_dump()
    config |= {"output_dir": None, "resume": None, "init_from": None, "teacher": None, "callbacks": {}, "logger": {}}
    config["data"] = {"classes": config["data"]["classes"]}
    config["trainer"] = {key: config["trainer"][key] for key in type(checkpoint.config.trainer).model_fields}
    config["model"]["starter"] = None
    content = {
        FORMAT_KEY: FORMAT_VERSION,
        "hyper_parameters": config,
        "state_dict": {f"network.{name}": tensor for name, tensor in checkpoint.weights.items()},
        "classes": checkpoint.classes,
        "threshold": checkpoint.threshold,
        "history": get_shareable_fingerprints(checkpoint),
        "global_step": checkpoint.step,
    }
    torch.save(content, buffer := io.BytesIO())
    with open_atomic(path) as file:
        file.write(buffer.getbuffer())
