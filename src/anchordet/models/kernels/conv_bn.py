"""A convolution and its batch norm as one operation."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from anchordet.models.kernels import can_use_cpu_kernels


class ConvBatchNorm(nn.Module):
    """While the norm's statistics are fixed, it scales the small kernel and not the large map. It still learns."""

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.conv, self.norm = conv, norm

    def compute_fused_parameters(self) -> tuple[Tensor, Tensor]:
        """The weight and bias of the one convolution that does the work of both."""
        norm = self.norm
        assert norm.running_mean is not None and norm.running_var is not None and self.conv.bias is None
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        return self.conv.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale

    def forward(self, x: Tensor) -> Tensor:
        if self.norm.training:
            return self.norm(self._apply_convolution(x, self.conv.weight, None))
        return self._apply_convolution(x, *self.compute_fused_parameters())

    def _apply_convolution(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        conv = self.conv
        geometry: Any = conv.stride, conv.padding, conv.dilation, conv.groups
        if conv.groups > 1 and conv.stride != (1, 1) and x.requires_grad and can_use_cpu_kernels(x):
            # oneDNN's gradient of a strided depthwise convolution is fifty times slower in bfloat16.
            with torch.autocast("cpu", enabled=False):
                return F.conv2d(x.float(), weight, bias, *geometry).to(x.dtype)
        return F.conv2d(x, weight, bias, *geometry)


def fuse_conv_bn(network: nn.Module) -> None:
    """Replace each `ConvBatchNorm` in `network` by one frozen convolution, for inference."""
    for name, layer in list(network.named_modules()):
        if isinstance(layer, ConvBatchNorm):
            layer.conv.weight, layer.conv.bias = (
                nn.Parameter(x.detach(), False) for x in layer.compute_fused_parameters()
            )
            network.set_submodule(name, layer.conv)
