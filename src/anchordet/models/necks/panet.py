"""A neck with a top-down and a bottom-up path (PANet, Liu et al., 2018)."""

from collections.abc import Sequence
from itertools import pairwise
from operator import add

from torch import Tensor, nn
from torch.nn import functional as F

from anchordet.boxes import Level
from anchordet.models.kernels.conv_bn import ConvBatchNorm
from anchordet.models.necks.auxiliary_fusion import AuxiliaryFusion
from anchordet.system.errors import UserError


def _create_conv_bn(inputs: int, outputs: int, kernel: int, stride: int = 1) -> ConvBatchNorm:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False)
    return ConvBatchNorm(conv, nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layer = _create_conv_bn(width, width, 3)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layer(x).relu_()


class _Downsample(nn.Module):
    """Each 2 x 2 cells become one, so no position is lost. An odd side is rounded up, as the backbone's are."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.layer = _create_conv_bn(inputs, outputs, 2, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(F.pad(x, (0, 1, 0, 1)))  # an even side never reads the padding


class PANet(nn.Module):
    """Takes one map more than it returns: the finest is only added to the first level, for localisation.

    Each level has its width, and its number of residual convolutions on the paths `down` and `up`.
    With `context_channels`, an `AuxiliaryBackbone`'s features follow the maps.
    """

    def __init__(
        self,
        levels: Sequence[Level],
        widths: Sequence[int],
        down: Sequence[int],
        up: Sequence[int],
        context_channels: int = 0,
    ) -> None:
        super().__init__()
        if len(levels) != len(widths) + 1:
            raise UserError(f"This neck needs {len(widths) + 1} feature maps, and the backbone gives {len(levels)}.")
        self.levels = [level._replace(channels=width) for level, width in zip(levels[1:], widths, strict=True)]
        self.side_multiple = levels[-1].stride  # for other sides, coarse and fine cells do not line up
        self.edges = _Downsample(levels[0].channels, widths[0])
        self.laterals = nn.ModuleList(
            _create_conv_bn(a.channels, b, 1) for a, b in zip(levels[1:], widths, strict=True)
        )
        self.from_coarser = nn.ModuleList(_create_conv_bn(coarse, fine, 1) for fine, coarse in pairwise(widths))
        self.from_finer = nn.ModuleList(_Downsample(fine, coarse) for fine, coarse in pairwise(widths))
        self.down, self.up = (
            nn.ModuleList(nn.Sequential(*(_Residual(w) for _ in range(n))) for w, n in zip(widths, depths, strict=True))
            for depths in (down, up)
        )
        self.context = AuxiliaryFusion(context_channels, widths) if context_channels else None

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        inputs = [lateral(x) for lateral, x in zip(self.laterals, maps[1:], strict=False)]
        inputs[0] = inputs[0] + self.edges(maps[0])
        if self.context is None:
            return self._aggregate_paths(inputs)
        input_terms, output_terms = self.context(maps[-1], inputs)
        return list(map(add, self._aggregate_paths([inputs[0], *map(add, inputs[1:], input_terms)]), output_terms))

    def _aggregate_paths(self, outputs: list[Tensor]) -> list[Tensor]:
        for i in reversed(range(len(outputs))):
            if i + 1 < len(outputs):
                outputs[i] = outputs[i] + F.interpolate(self.from_coarser[i](outputs[i + 1]), outputs[i].shape[2:])
            outputs[i] = self.down[i](outputs[i])
        for i in range(1, len(outputs)):
            outputs[i] = self.up[i](outputs[i] + self.from_finer[i - 1](outputs[i - 1]))
        return [self.up[0](outputs[0]), *outputs[1:]]
