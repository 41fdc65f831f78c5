"""The one place where a built network receives the fast CPU layers. Its state_dict and parameter order stay."""

import torch
from torch import nn

from anchordet.models.kernels.onednn import OneDnnLinear
from anchordet.models.kernels.winograd import WinogradConv2d


def optimise_layers[Module: nn.Module](network: Module) -> Module:
    """Replace eligible layers in place by subclasses that share their parameters, and convert to channels-last."""
    for name, layer in list(network.named_modules()):
        replacement: nn.Linear | nn.Conv2d
        if type(layer) is nn.Linear:
            replacement = OneDnnLinear(layer.in_features, layer.out_features, device="meta")
        elif type(layer) is nn.Conv2d and _supports_winograd(layer):
            replacement = WinogradConv2d(layer.in_channels, layer.out_channels, layer.dilation[0], device="meta")
        else:
            continue
        replacement.weight = layer.weight
        replacement.bias = layer.bias
        network.set_submodule(name, replacement.train(layer.training))
    return network.to(memory_format=torch.channels_last)


def mark_weights_constant(network: nn.Module) -> None:
    """Declare that no weight will change, so that cached Winograd kernels need no validation."""
    for layer in network.modules():
        if isinstance(layer, WinogradConv2d):
            layer.has_constant_weights = True


def _supports_winograd(layer: nn.Conv2d) -> bool:
    """True for a dense 3 x 3 convolution with a bias that preserves its input's size."""
    return (
        (layer.kernel_size, layer.stride, layer.groups, layer.padding_mode) == ((3, 3), (1, 1), 1, "zeros")
        and layer.padding == layer.dilation == layer.dilation[::-1]
        and layer.bias is not None
    )
