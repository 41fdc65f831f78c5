"""A backbone for timm's MobileNets, arranged to train quickly on a CPU."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from anchordet.models.backbones.timm_backbone import TimmBackbone
from anchordet.models.kernels.conv_bn import ConvBatchNorm
from anchordet.system.errors import UserError


class MobileBackbone(TimmBackbone):
    """Each batch norm is folded into the convolution before it.

    Depthwise kernels above 3 x 3, and their norms, train only with `train_large_kernels`: on a CPU their gradients
    take as long as all the others together. The default is what checkpoints without that key were trained with.
    """

    def __init__(
        self,
        name: str,
        strides: Sequence[int],
        image_size: int,
        pretrained: bool,
        dilated_top: bool = False,
        train_large_kernels: bool | None = False,
    ) -> None:
        if not name.startswith("mobilenetv4_conv"):
            raise UserError(f"This backbone is one of timm's mobilenetv4_conv models. For {name}, type backbone={name}")
        super().__init__(name, strides, image_size, pretrained)
        # timm would compute the stages after the last map too.
        self.body.blocks = self.body.blocks[: self.body.feature_info.get("stage")[-1]]
        for parent in list(self.body.modules()):
            for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
                if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                    # timm's norms hold their activation, which replaces the norm in the parent module.
                    setattr(parent, norm_name, getattr(norm, "act", nn.Identity()))
                    norm.act = nn.Identity()
                    is_trainable = train_large_kernels or conv.groups == 1 or conv.kernel_size[0] <= 3
                    setattr(parent, conv_name, ConvBatchNorm(conv, norm).requires_grad_(is_trainable))

    def freeze_blocks(self, block_count: int) -> None:
        """The blocks are the stem, then the stages that end at strides 4, 8 and 16, then the rest."""
        stages = self.body.blocks
        for part in [self.body.conv_stem, *stages[:3], stages[3:]][:block_count]:
            part.requires_grad_(False)
        super().freeze_blocks(0)  # and whatever no map uses
