# check takes the keys of train, and says what train would do with them.
defaults:
  - train
  - _self_

ckpt: null  # a checkpoint or an ONNX file, with which to look for wrong labels
