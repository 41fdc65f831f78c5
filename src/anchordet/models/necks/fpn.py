"""A feature pyramid network (Lin et al., 2017)."""

from collections.abc import Sequence
from math import ceil, log2

from torch import Tensor, nn
from torch.nn import functional as F

from anchordet.boxes import Level
from anchordet.models.backbones.base import find_nearest_stride


class FeaturePyramid(nn.Module):
    """A feature pyramid. A stride that the backbone lacks is made from its nearest map."""

    def __init__(self, levels: Sequence[Level], strides: Sequence[int], width: int) -> None:
        super().__init__()
        input_strides = [level.stride for level in levels]
        self.sources = [find_nearest_stride(input_strides, stride) for stride in strides]
        self.levels, self.laterals = [], nn.ModuleList()
        for stride, source in zip(strides, self.sources, strict=True):
            channels, step, rows, columns = levels[source]
            factor = 2 ** round(log2(stride / input_strides[source]))
            lateral: list[nn.Module] = [nn.Conv2d(channels, width, 1)]
            if factor < 1:
                lateral = [nn.ConvTranspose2d(channels, width, round(1 / factor), round(1 / factor))]
            elif factor > 1:
                lateral.insert(0, nn.AvgPool2d(factor, ceil_mode=True))
            self.laterals.append(nn.Sequential(*lateral, nn.GroupNorm(8, width)))
            self.levels.append(Level(width, step * factor, ceil(rows / factor), ceil(columns / factor)))

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        outputs = [lateral(maps[source]) for lateral, source in zip(self.laterals, self.sources, strict=True)]
        for fine in reversed(range(len(outputs) - 1)):
            outputs[fine] = outputs[fine] + F.interpolate(outputs[fine + 1], outputs[fine].shape[2:])
        return outputs
