defaults:
  - common
  - _self_
  - data: default
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

ckpt: null          # the checkpoint to export
image_size: null  # null: the one that the model trained at
int8: false       # true: where it measures faster than float; always: also where not. Calibrates on the training images
fp16: false       # half the size, for GPUs and NPUs
nms: true         # false: a static graph that gives every anchor's box, for TensorRT, Core ML and NPU compilers
frame: null       # [width,height] of the pictures to come: fixes the shape for nms=false. null: the data's median
