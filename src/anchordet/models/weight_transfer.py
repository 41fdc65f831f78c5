"""Copy the compatible part of another network's state_dict."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from anchordet.models.backbones.timm_backbone import TimmBackbone
from anchordet.models.detectors.base import DetectionNetwork

AUXILIARY_BACKBONE_PREFIX = "backbone.context."
AUXILIARY_FUSION_PREFIX = "neck.context."
POSITION_EMBEDDING_KEY = "backbone.body.pos_embed"


class TransferOptions(NamedTuple):
    copy_classifier: bool  # the class logits have the same meaning in both networks
    copy_auxiliary_fusion: bool  # both networks have the same auxiliary backbone
    resample_position_embedding: bool  # to this network's image size
    slice_weights: bool  # take the leading channels of a wider neck and head


def copy_matching_weights(
    network: DetectionNetwork, weights: Mapping[str, Tensor], options: TransferOptions
) -> tuple[int, bool]:
    """Copy each tensor of `weights` whose name and shape match, except those of the frozen auxiliary backbone.

    Returns the number of copied tensors, and whether they include the whole backbone.
    """
    copied_count = 0
    is_backbone_complete = True
    for name, target in network.state_dict().items():
        if (
            name.startswith(AUXILIARY_BACKBONE_PREFIX)
            or (name.startswith(AUXILIARY_FUSION_PREFIX) and not options.copy_auxiliary_fusion)
            or (network.is_classifier_tensor(name, target) and not options.copy_classifier)
        ):
            continue
        if (source := weights.get(name)) is not None:
            if options.resample_position_embedding and name == POSITION_EMBEDDING_KEY:
                source = _resample_position_embedding(network, source, token_count=target.shape[1])
            if options.slice_weights and name.startswith((network.NECK_PREFIX, network.HEAD_PREFIX)):
                source = source[tuple(map(slice, target.shape))]
        if source is not None and source.shape == target.shape:
            target.copy_(source)
            copied_count += 1
        elif name.startswith("backbone."):
            is_backbone_complete = False
    return copied_count, is_backbone_complete


def _resample_position_embedding(network: DetectionNetwork, embedding: Tensor, token_count: int) -> Tensor:
    """Resample a plain transformer's (1, tokens, channels) `embedding` to the patch grid of `network`."""
    from timm.layers import resample_abs_pos_embed

    if not (isinstance(network.backbone, TimmBackbone) and network.backbone.is_plain_transformer):
        return embedding
    _, _, height, width = network.backbone_levels[0]
    return resample_abs_pos_embed(embedding, [height, width], num_prefix_tokens=token_count - height * width)
