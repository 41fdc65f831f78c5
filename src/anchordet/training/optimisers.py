"""Build SGD, AdamW or Muon over a network's parameter groups."""

from functools import partial
from typing import Any

from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from anchordet.config.schema import OptimiserConfig
from anchordet.models import DetectionNetwork
from anchordet.training.muon import Muon

OPTIMISERS: dict[str, Any] = {"adamw": AdamW, "muon": Muon, "sgd": partial(SGD, momentum=0.9)}


def build_optimiser(
    network: DetectionNetwork,
    settings: OptimiserConfig,
    fused: bool,
    bfloat16: bool = False,
    distillation: nn.Module | None = None,
) -> Optimizer:
    """Optimise `network` and the `distillation` head. Biases and normalisation parameters have no weight decay.

    `bfloat16` lets Muon orthogonalise in that type; pass it when the run's precision is bfloat16.
    """
    groups = [
        {
            "params": parameters,
            "lr": settings.backbone_lr if role.in_backbone else settings.lr,
            "weight_decay": settings.weight_decay * role.is_matrix,
            "hidden": role.is_hidden,
        }
        for role, parameters in network.get_parameter_groups(settings.muon_backbone, distillation).items()
    ]
    optimiser = OPTIMISERS[settings.name](groups, fused=fused or None)  # False would also disable `foreach`
    optimiser.bfloat16 = bfloat16
    # On resume, only the per-parameter state is loaded. Learning rates and `fused` follow the current settings.
    optimiser.register_load_state_dict_pre_hook(lambda current, saved: current.state_dict() | {"state": saved["state"]})
    return optimiser
