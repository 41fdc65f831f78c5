"""A 3 x 3 convolution with as few as a fifth of the multiplications, for CPUs."""

from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from anchordet.models.kernels import can_use_cpu_kernels, onednn
from anchordet.models.kernels.winograd_transforms import (
    TILE_SIDES,
    WinogradTransforms,
    build_transforms,
    transform_to_pixels,
    transform_to_points,
)
from anchordet.system.devices import has_cpu_feature

# With fewer input or output channels, the transforms cost more than they save.
# With AMX, bfloat16 is not expected to gain.
_MIN_CHANNELS = {torch.float32: 64} | ({} if has_cpu_feature("amx_tile") else {torch.bfloat16: 128})
_MIN_PIXELS = 14 * 14  # in a batch; four times this when the kernel must be transformed too
_KERNEL_COST = 35  # reading a kernel takes as long as multiplying this many tiles; thrice that to transform it
_CHUNK_BYTES = 1 << 21  # bytes of input handled at a time, so that intermediate results stay in the CPU cache


def _multiply_stack(matrix: Tensor, stack: Tensor) -> Tensor:
    """`matrix` times each of a stack. BLAS does these small products twice as fast as one very wide one."""
    return torch.bmm(matrix.expand(len(stack), -1, -1), stack)


def _transform_kernel(weight: Tensor, side: int, dtype: torch.dtype) -> Tensor:
    """(out, in, 3, 3) to (points, in, out)."""
    taps = weight.detach().permute(0, 2, 3, 1).to(dtype).flatten(1, 2)
    points = _multiply_stack(build_transforms(side, dtype).kernel, taps).transpose(0, 1)
    return (points if dtype == torch.float32 else points.contiguous()).mT  # or each bfloat16 product would copy it


def _get_chunk_rows(x: Tensor, side: int) -> int:
    """Wide layers take more tiles at a time, or reading their large kernel would dominate."""
    images, channels, height, width = x.shape
    rows, columns = images * ceil(height / side), ceil(width / side)
    return ceil(
        rows / ceil(rows * columns / max(_CHUNK_BYTES // (side**2 * channels * x.element_size()), channels // 2))
    )


def _apply_convolution(x: Tensor, kernel: Tensor, transforms: WinogradTransforms, bias: Tensor | int = 0) -> Tensor:
    """`kernel` is (points, in, out), or that packed."""
    (images, _, height, width), rows = x.shape, _get_chunk_rows(x, transforms.output.shape[1])
    packed = kernel.is_mkldnn
    multiply = onednn.multiply_packed if packed else torch.bmm
    out = x.new_empty(images, height, width, len(kernel) // len(transforms.kernel) if packed else kernel.shape[2])
    result, unwritten = out.permute(0, 3, 1, 2), out.flatten(0, 1)
    products = (multiply(part, kernel) for part in transform_to_points(x, transforms.input, rows, by_tile=packed))
    for lines in transform_to_pixels(products, result.shape, transforms.output, rows, by_tile=packed):
        torch.add(lines, bias, out=unwritten[: len(lines)])
        unwritten = unwritten[len(lines) :]
    return result


class _Winograd(torch.autograd.Function):
    """Both gradients are Winograd products too. The input is saved for them, not its tiles."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, side: int) -> Tensor:
        kernel = _transform_kernel(weight, side, x.dtype)
        ctx.save_for_backward(x, kernel)
        ctx.side = side
        # Detached, the result no longer counts as a view, so an in-place ReLU may follow.
        return _apply_convolution(x, kernel, build_transforms(side, x.dtype), bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, kernel), side = ctx.saved_tensors, ctx.side
        transforms, mirrored = build_transforms(side, x.dtype), build_transforms(side, x.dtype, mirrored=True)
        # The input's gradient takes the mirrored kernel. Mirroring every tile instead spares transforming that.
        x_grad = _apply_convolution(grad, kernel.mT, mirrored) if ctx.needs_input_grad[0] else None
        # A running sum in bfloat16 would lose its later terms, so there one product takes every tile.
        rows = _get_chunk_rows(x, side) if x.dtype == torch.float32 else x.numel()
        sums = grad.new_empty(kernel.mT.shape)
        pairs = zip(
            transform_to_points(grad, transforms.output, rows),
            transform_to_points(x, transforms.input, rows),
            strict=True,
        )
        for index, (grad_points, points) in enumerate(pairs):
            sums.baddbmm_(grad_points.mT, points, beta=min(index, 1))
        weight_grad = _multiply_stack(transforms.kernel.T, sums.transpose(0, 1)).unflatten(1, (3, 3))
        return x_grad, weight_grad.permute(0, 3, 1, 2), grad.sum((0, 2, 3)), None


class _FrozenKernel(NamedTuple):
    weight: Tensor  # that it was made from
    side: int
    dtype: torch.dtype
    points: Tensor


class WinogradConv2d(nn.Conv2d):
    """A 3 x 3 `nn.Conv2d` that keeps its input's size, and uses Winograd's algorithm where that is faster."""

    def __init__(self, in_channels: int, out_channels: int, dilation: int = 1, device: str | None = None) -> None:
        super().__init__(in_channels, out_channels, 3, padding=dilation, dilation=dilation, device=device)
        self.has_constant_weights = False  # if true, the cached kernel is not validated against the weights
        self._frozen_kernel: _FrozenKernel | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_frozen_kernel": None}  # a packed one can be neither copied nor pickled

    def forward(self, input: Tensor) -> Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else input.dtype
        if not self._should_use_winograd(input, dtype):
            return super().forward(input)
        input = input.to(dtype)
        step, (images, _, height, width) = self.dilation[0], input.shape
        if step == 1:
            return self._convolve_undilated(input)
        # A dilated convolution is a plain one on each of the image's interleaved grids.
        x = F.pad(input.permute(0, 2, 3, 1), (0, 0, 0, -width % step, 0, -height % step))
        grids = x.unflatten(2, (-1, step)).unflatten(1, (-1, step)).permute(0, 2, 4, 1, 3, 5).flatten(0, 2)
        grids = self._convolve_undilated(grids.permute(0, 3, 1, 2))
        x = grids.unflatten(0, (images, step, step)).permute(0, 4, 1, 5, 2, 3).reshape(*x.shape[:3], -1)
        return x[:, :height, :width].contiguous().permute(0, 3, 1, 2)

    def _should_use_winograd(self, x: Tensor, dtype: torch.dtype) -> bool:
        return (
            can_use_cpu_kernels(x)
            and dtype in _MIN_CHANNELS
            and min(self.in_channels, self.out_channels) >= _MIN_CHANNELS[dtype]
            and x[:, 0].numel() >= _MIN_PIXELS * (4 if self.weight.requires_grad else 1)
        )

    def _convolve_undilated(self, x: Tensor) -> Tensor:
        images, _, height, width = x.shape
        kernel_cost = _KERNEL_COST * (3 if self.weight.requires_grad else 1)
        side = min(
            TILE_SIDES[x.dtype],
            key=lambda m: (m + 2) ** 2 * (images * ceil(height / m) * ceil(width / m) + kernel_cost),
        )
        assert self.bias is not None
        bias = self.bias.to(x.dtype)
        if self.weight.requires_grad or bias.requires_grad or x.requires_grad:
            return _Winograd.apply(x, self.weight, bias, side)
        return _apply_convolution(x, self._get_cached_kernel(x, side), build_transforms(side, x.dtype), bias)

    def _get_cached_kernel(self, x: Tensor, side: int) -> Tensor:
        """A frozen layer's kernel is transformed once. Only comparing values notices every edit of the weights."""
        cached = self._frozen_kernel
        weight = self.weight.detach()
        if (
            not cached
            or (cached.side, cached.dtype) != (side, x.dtype)
            or not (self.has_constant_weights or weight.equal(cached.weight))
        ):
            points, tiles = _transform_kernel(weight, side, x.dtype), _get_chunk_rows(x, side) * ceil(x.shape[3] / side)
            points = (
                onednn.pack_matrices(points, tiles)
                if onednn.IS_FASTER and onednn.can_pack_matrices()
                else points.contiguous()
            )
            cached = _FrozenKernel(weight if self.has_constant_weights else weight.clone(), side, x.dtype, points)
            self._frozen_kernel = cached
        return cached.points
