"""Initialise a network from another run's weights."""

from collections.abc import Sequence
from typing import Any

from anchordet.checkpoints.format import Checkpoint
from anchordet.config.builder import build_network, get_backbone_name, is_same_class
from anchordet.config.schema import RunConfig
from anchordet.models import DetectionNetwork
from anchordet.models.kernels.layer_replacement import optimise_layers
from anchordet.models.weight_transfer import TransferOptions, copy_matching_weights
from anchordet.system.errors import UserError


def check_same_backbone(config: RunConfig, source: Checkpoint) -> None:
    if (name := get_backbone_name(config)) != (source_name := get_backbone_name(source.config)):
        raise UserError(
            f"init_from={source.path} has the backbone {source_name}, but this run asks for {name}. "
            f"Add backbone={source_name}, or leave init_from out."
        )


def transfer_weights(config: RunConfig, classes: Sequence[str], source: Checkpoint) -> tuple[DetectionNetwork, str]:
    """Build a network with every matching tensor of `source`, and the classifier weights of classes with equal names.

    Also returns a summary of what was copied.
    """
    check_same_backbone(config, source)
    components, source_components = config.model.network, source.config.model.network
    # Class logits have the same meaning only in the same kind of detector, under the same class loss.
    has_same_logits = is_same_class(components, source_components) and is_same_class(
        components["criterion"]["class_loss"], source_components["criterion"]["class_loss"]
    )
    options = TransferOptions(
        copy_classifier=has_same_logits,
        copy_auxiliary_fusion=_get_auxiliary_name(config) == _get_auxiliary_name(source.config),
        # An embedding that never trained is reloaded from timm, which avoids a second resampling.
        resample_position_embedding=not (source.config.frozen and source.config.backbone.get("pretrained")),
        slice_weights=config.model.slice_weights and is_same_class(components["neck"], source_components["neck"]),
    )
    class_count = len(source.classes if has_same_logits else classes)
    for pretrained in (False, True):  # pretrained weights are downloaded only if `source` lacks a backbone tensor
        network = build_network(config, class_count, pretrained, pretrained_auxiliary=True)
        copied_count, is_backbone_complete = copy_matching_weights(network, source.weights, options)
        if is_backbone_complete:
            break

    source_indices = {name: index for index, name in enumerate(source.classes) if has_same_logits}
    if has_same_logits:
        network.replace_classifier([source_indices.get(name) for name in classes])
    return optimise_layers(network), (
        f"{copied_count} of {len(network.state_dict())} tensors, "
        f"and the scores of {len(source_indices.keys() & classes)} of {len(classes)} classes"
    )


def _get_auxiliary_name(config: RunConfig) -> Any:
    return config.context and config.context.backbone
