"""The extra feature levels of SSD."""

from collections.abc import Sequence
from math import ceil

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from anchordet.boxes import Level
from anchordet.system.errors import UserError


class ExtraLevels(nn.Module):
    """SSD's neck: an L2-normalised first map, then ever smaller maps until there are `count`. For squares only."""

    def __init__(self, levels: Sequence[Level], image_size: int, count: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.full((levels[0].channels,), 20.0))
        self.levels, self.extras = list(levels), nn.ModuleList()
        while len(self.levels) < count:
            channels, step, cells, _ = self.levels[-1]
            width = 256 if self.extras else 512
            if 3 <= cells <= 5:
                stride, padding, cells, step = 1, 0, cells - 2, image_size / (cells - 2)
            else:
                # On one cell a stride changes nothing, and oneDNN gets its bfloat16 gradient wrong.
                stride, padding, cells, step = min(cells, 2), 1, ceil(cells / 2), min(2 * step, image_size)
            squeeze, shrink = (
                nn.Conv2d(channels, width // 2, 1),
                nn.Conv2d(width // 2, width, 3, stride, padding),
            )
            for layer in (squeeze, shrink):
                nn.init.xavier_uniform_(layer.weight)
            self.extras.append(nn.Sequential(squeeze, nn.ReLU(inplace=True), shrink, nn.ReLU(inplace=True)))
            self.levels.append(Level(width, step, cells, cells))

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        if maps[0].shape[2:] != (self.levels[0].height, self.levels[0].width):
            raise UserError("SSD's extra levels take only the square that they were built for. model=fpn takes any.")
        first = F.normalize(maps[0].permute(0, 2, 3, 1), dim=3) * self.scale
        outputs, x = [first.permute(0, 3, 1, 2), *maps[1:]], maps[-1]
        for extra in self.extras:
            x = extra(x)
            outputs.append(x)
        return outputs
