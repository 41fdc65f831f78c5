"""Any timm model as a backbone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from anchordet.boxes import Level
from anchordet.models.backbones.base import Backbone, find_nearest_stride
from anchordet.models.backbones.pretrained import create_timm_model
from anchordet.system.errors import UserError


class TimmBackbone(Backbone):
    """Any timm model with feature maps. A plain transformer gives one: two late blocks, concatenated.

    `dilated_top` has no effect: it names layers that only VGG has.
    """

    def __init__(
        self, name: str, strides: Sequence[int], image_size: int, pretrained: bool, dilated_top: bool = False
    ) -> None:
        try:
            with torch.device("meta"):
                meta_model: Any = create_timm_model(name, features_only=True)
        except (RuntimeError, AttributeError) as error:
            raise UserError(f"timm's '{name}' gives no feature maps: {error}") from error
        super().__init__(image_size, meta_model.pretrained_cfg["mean"], meta_model.pretrained_cfg["std"])

        available_strides = [info["reduction"] for info in meta_model.feature_info.info]
        self.is_plain_transformer = len(set(available_strides)) == 1
        if self.is_plain_transformer:
            indices = [len(available_strides) * 3 // 4 - 1, len(available_strides) - 1]
            self.side = round(image_size / available_strides[0]) * available_strides[0]
        else:
            deepest_first = available_strides[::-1]
            indices = sorted(
                {len(available_strides) - 1 - find_nearest_stride(deepest_first, stride) for stride in strides}
            )
            self.side = image_size
        fixed_size = meta_model.pretrained_cfg.get("fixed_input_size", False)
        resizable = hasattr(getattr(meta_model, "model", None), "dynamic_img_size")
        self.square_only = fixed_size and not resizable
        self.patch_size = available_strides[0] if self.is_plain_transformer else 1
        options: dict[str, Any] = {"img_size": self.side} if fixed_size else {}
        options |= {"dynamic_img_size": True} if resizable else {}
        options |= {"num_classes": 0} if self.is_plain_transformer else {"features_only": True, "out_indices": indices}
        self.body: Any = create_timm_model(name, pretrained, **options)
        self.indices = indices
        self.eval()
        with torch.no_grad():
            maps = self._extract_maps(torch.zeros(1, 3, self.side, self.side))
        self.levels = [
            Level(x.shape[1], available_strides[i] * image_size / self.side, x.shape[2], x.shape[3])
            for x, i in zip(maps, indices, strict=False)
        ]

    def maps(self, normalised: Tensor) -> list[Tensor]:
        shape = normalised.shape[2:]
        side, image_size = self.side, self.image_size
        if self.square_only:  # such as Swin: the input is resized to a square, and the maps are resized back
            maps = self._extract_maps(F.interpolate(normalised, (side, side), mode="bilinear"))
            cells = [[(pixels * level.width - 1) // image_size + 1 for pixels in shape] for level in self.levels]
            return [F.interpolate(x, size, mode="bilinear") for x, size in zip(maps, cells, strict=True)]
        if side != image_size:  # `image_size` is no whole number of patches
            normalised = F.interpolate(normalised, [pixels * side // image_size for pixels in shape], mode="bilinear")
        if self.is_plain_transformer:
            normalised = F.pad(
                normalised, (0, -normalised.shape[3] % self.patch_size, 0, -normalised.shape[2] % self.patch_size)
            )
        return self._extract_maps(normalised)

    def _extract_maps(self, x: Tensor) -> list[Tensor]:
        if self.is_plain_transformer:
            blocks = self.body.forward_intermediates(x, self.indices, norm=True, intermediates_only=True)
            return [torch.cat(blocks, 1).contiguous(memory_format=torch.channels_last)]
        channels_last = getattr(self.body, "output_fmt", "NCHW") == "NHWC"
        return [level.permute(0, 3, 1, 2) if channels_last else level for level in self.body(x)]
