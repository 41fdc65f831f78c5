"""Run a checkpoint's network."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anchordet.checkpoints.format import Checkpoint
from anchordet.config.builder import build_resize
from anchordet.inference.runtimes.engine import Engine
from anchordet.models import DetectionNetwork
from anchordet.system.devices import find_device, use_inference_precision


def run_network(network: DetectionNetwork, pixels: Tensor, auxiliary_features: Tensor | None = None) -> list[Any]:
    """Implement `Engine.run` for (N, height, width, 3) uint8 `pixels` on the network's device.

    Returns the detections as arrays, followed by the candidates as tensors on that device.
    """
    with torch.inference_mode(), use_inference_precision(pixels.device):
        detections, candidates = network.predict_with_candidates(pixels.permute(0, 3, 1, 2), auxiliary_features)
        return [*(column.cpu().numpy() for column in detections), *(column.float() for column in candidates)]


def load_engine(path: Path, device: str, trust: Collection[str]) -> Engine:
    return create_engine(Checkpoint.load(path, trust), device)


def create_engine(checkpoint: Checkpoint, device: str) -> Engine:
    """`device` is auto, cpu, gpu, mps or gpu:NUMBER."""
    torch_device = find_device(device)
    network = checkpoint.build_network().to(torch_device).prepare_for_inference()
    return Engine(
        lambda pixels: run_network(network, torch.from_numpy(pixels).to(torch_device)),
        build_resize(checkpoint.config, network),
        checkpoint.classes,
        checkpoint.threshold,
        checkpoint.config.model_dump(),
        checkpoint.fingerprints,
        batch_size=4 if torch_device.type == "cpu" else 64,
        auxiliary_backbone=network.auxiliary_backbone,
    )
