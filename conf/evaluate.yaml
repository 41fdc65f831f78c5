defaults:
  - common
  - _self_
  - data: default
  - trainer: auto
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

ckpt: null        # a checkpoint or an ONNX file; [a,b] compares several with the first
detections: null    # in place of ckpt: a directory of the VOC devkit's result files, or several
split: null         # the split to score; null: the validation split
count_trained: false  # also score the images that the model trained on
protocol: voc07     # the AP protocol: voc07, voc12 or coco
devices: 1          # how many devices, or GPU indices such as [0,2]; trainer=cpu, gpu or mps selects their type
batch_size: null    # images in each forward pass; null: chosen for the device
image_size: null  # null: the size that the model trained at
