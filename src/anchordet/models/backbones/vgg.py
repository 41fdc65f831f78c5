"""VGG16, with the optional dilated fc6 and fc7 of SSD."""

from collections.abc import Sequence
from math import ceil

import torch
from torch import Tensor, nn

from anchordet.boxes import Level
from anchordet.models.backbones.base import Backbone
from anchordet.models.backbones.pretrained import load_vgg16_weights
from anchordet.system.devices import is_eager_cpu


class Vgg16(Backbone):
    """Strides 8, 16 and 32 are conv4_3, conv5_3 and pool5. With `dilated_top`, 16 is SSD's fc7."""

    LAYOUT = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # channels, convolutions

    def __init__(self, strides: Sequence[int], image_size: int, pretrained: bool, dilated_top: bool = False) -> None:
        super().__init__(image_size)
        layers: list[nn.Module] = []
        self.depths: list[int] = []  # how many layers lie before each map
        self.block_ends: list[int] = []
        self.levels = []
        channels = 3
        for block, (width, depth) in enumerate(self.LAYOUT):
            for _ in range(depth):
                layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU(inplace=True)]
                channels = width
            self.block_ends.append(len(layers))
            if block == 4 and dilated_top:
                fc6 = nn.Conv2d(512, 1024, 3, padding=6, dilation=6)
                fc7 = nn.Conv2d(1024, 1024, 1)
                layers += [nn.MaxPool2d(3, 1, 1), fc6, nn.ReLU(inplace=True), fc7, nn.ReLU(inplace=True)]
                channels = 1024
            self._add_level(2**block, strides, channels, len(layers))
            # Where nothing reads the map, pooling goes before the ReLU: same result, a quarter of the work.
            layers.insert(len(layers) - (2**block not in strides), nn.MaxPool2d(2, ceil_mode=True))
        self._add_level(32, strides, channels, len(layers))
        self.features = nn.Sequential(*layers[: self.depths[-1]])

        convolutions = [layer for layer in self.features if isinstance(layer, nn.Conv2d)]
        if pretrained:
            for layer, weights in zip(convolutions, load_vgg16_weights(), strict=False):
                layer.load_state_dict(weights)
        else:
            for layer in convolutions:
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")

    def _add_level(self, stride: int, requested_strides: Sequence[int], channels: int, depth: int) -> None:
        if stride in requested_strides:
            self.depths.append(depth)
            cells = ceil(self.image_size / stride)
            self.levels.append(Level(channels, stride, cells, cells))

    def maps(self, normalised: Tensor) -> list[Tensor]:
        # One image's large early maps stay in a CPU's cache; a batch's do not.
        early = min(self.block_ends[1] + 1, self.depths[0])
        groups = normalised.split(1) if is_eager_cpu(normalised) else [normalised]
        outputs = [self._run_layers(group, 0, early) for group in groups]
        x = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        maps = []
        for start, end in zip([early, *self.depths[:-1]], self.depths, strict=True):
            maps.append(x := self._run_layers(x, start, end))
        return maps

    def _run_layers(self, x: Tensor, start: int, end: int) -> Tensor:
        for layer in list(self.features)[start:end]:
            x = layer(x)
        return x

    def freeze_blocks(self, block_count: int) -> None:
        self.features[: [0, *self.block_ends[:4], len(self.features)][block_count]].requires_grad_(False)
