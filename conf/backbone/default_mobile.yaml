# What model=auto uses when nobody chooses a backbone: the one that its starter weights have.
_target_: anchordet.models.MobileBackbone
name: mobilenetv4_conv_small.e2400_r224_in1k
pretrained: true
