"""Matrix products as oneDNN's 1 x 1 convolutions.

torch multiplies float32 with MKL, which on an AMD processor with AVX-512 runs at under half of oneDNN's rate.
"""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from anchordet.models.kernels import can_use_cpu_kernels

IS_FASTER = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_PADDING_STRIDE_DILATION = [0, 0], [1, 1], [1, 1]


class OneDnnLinear(nn.Linear):
    """An `nn.Linear` that predicts through oneDNN."""

    def forward(self, input: Tensor) -> Tensor:
        if (
            not (IS_FASTER and can_use_cpu_kernels(input))
            or torch.is_grad_enabled()
            or torch.is_autocast_enabled("cpu")
        ):
            return super().forward(input)
        y = F.conv2d(_reshape_to_pixels(input.reshape(-1, self.in_features)), self.weight[..., None, None], self.bias)
        return _reshape_to_rows(y).view(*input.shape[:-1], -1)


@cache
def can_pack_matrices() -> bool:
    """`pack_matrices` and `multiply_packed` use private operators, which any release of torch may drop or change."""
    try:
        return bool((multiply_packed(torch.ones(4, 2, 16), pack_matrices(torch.ones(2, 16, 16), 4)) == 16).all())
    except (AttributeError, RuntimeError, TypeError):
        return False


def pack_matrices(matrices: Tensor, rows: int) -> Tensor:
    """Lays out constant (count, in, out) matrices once, as torch's compiler does, for products with about `rows`."""
    count, inputs, _ = matrices.shape
    weight, shape = matrices.mT.reshape(-1, inputs, 1, 1), [1, count * inputs, rows, 1]
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *_PADDING_STRIDE_DILATION, count, shape)


def multiply_packed(stack: Tensor, packed: Tensor) -> Tensor:
    """(rows, count, in) to (rows, count, out). No gradient passes."""
    x, count = _reshape_to_pixels(stack.flatten(1)), stack.shape[1]
    y = torch.ops.mkldnn._convolution_pointwise(x, packed, None, *_PADDING_STRIDE_DILATION, count, "none", [], "")
    return _reshape_to_rows(y).unflatten(1, (count, -1))


def _reshape_to_pixels(rows: Tensor) -> Tensor:
    return rows.view(1, len(rows), 1, -1).permute(0, 3, 1, 2)


def _reshape_to_rows(pixels: Tensor) -> Tensor:
    return pixels[0, :, :, 0].T.contiguous()
