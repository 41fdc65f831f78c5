"""Heads map levels to (N, A, outputs) logits and (N, A, 4) offsets, in the anchors' order."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from anchordet.boxes import Level


def _create_predictor(channels: int, outputs: int, kernel: int, std: float, bias: Tensor | None = None) -> nn.Conv2d:
    layer = nn.Conv2d(channels, outputs, kernel, padding=kernel // 2 if kernel % 2 else "same")
    nn.init.normal_(layer.weight, std=std)
    layer.bias = nn.Parameter(torch.zeros(outputs) if bias is None else bias)
    return layer


def _flatten_by_anchor(maps: list[Tensor], values_per_anchor: int) -> Tensor:
    return torch.cat([x.permute(0, 2, 3, 1).flatten(1) for x in maps], 1).unflatten(1, (-1, values_per_anchor))


class ConvHead(nn.Module):
    """Two convolutions for each level (SSD), after a hidden one if `hidden` is not 0 (RPN).

    Every head gets its `levels`, the anchors `per_cell` of each, and `prior`: the logits that an
    anchor should start with.
    """

    def __init__(
        self,
        levels: Sequence[Level],
        per_cell: Sequence[int],
        prior: Tensor,
        kernel: int,
        init_std: float,
        hidden: int = 0,
    ) -> None:
        super().__init__()
        self.outputs = len(prior)
        self.stems, self.scores, self.offsets = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for level, anchors in zip(levels, per_cell, strict=True):
            stem = [_create_predictor(level.channels, hidden, 3, init_std), nn.ReLU(inplace=True)] if hidden else []
            channels = hidden or level.channels
            self.stems.append(nn.Sequential(*stem))
            self.scores.append(
                _create_predictor(channels, anchors * len(prior), kernel, init_std, prior.repeat(anchors))
            )
            self.offsets.append(_create_predictor(channels, anchors * 4, kernel, init_std))

    def forward(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        maps = [stem(x) for stem, x in zip(self.stems, maps, strict=True)]
        scores = [layer(x) for layer, x in zip(self.scores, maps, strict=True)]
        offsets = [layer(x) for layer, x in zip(self.offsets, maps, strict=True)]
        return _flatten_by_anchor(scores, self.outputs), _flatten_by_anchor(offsets, 4)


class SharedHead(nn.Module):
    """One tower of residual convolutions and one pair of predictors for all levels."""

    def __init__(
        self, levels: Sequence[Level], per_cell: Sequence[int], prior: Tensor, dilations: Sequence[int]
    ) -> None:
        super().__init__()
        width = levels[0].channels
        anchors = per_cell[0]
        self.outputs = len(prior)
        self.tower = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation),
                nn.GroupNorm(8, width),
                nn.ReLU(inplace=True),
            )
            for dilation in dilations
        )
        self.scores = _create_predictor(width, anchors * len(prior), 1, 0.01, prior.repeat(anchors))
        self.offsets = _create_predictor(width, anchors * 4, 1, 0.001)

    def forward(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        for block in self.tower:
            maps = [x + block(x) for x in maps]
        return _flatten_by_anchor([self.scores(x) for x in maps], self.outputs), _flatten_by_anchor(
            [self.offsets(x) for x in maps], 4
        )
