defaults:
  - common
  - _self_
  - trainer: auto
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

ckpt: null            # a checkpoint or an ONNX file; voc is the pretrained VOC detector
source: null          # an image, directory, glob, video, URL or camera:0, or a list, as in [a.jpg,b.jpg]
threshold: null       # the minimum score, or one for each class: cat:0.3,dog:0.6; null: the best F1 on validation
classes: null         # keep only these classes, as in classes=cat,dog
iou: null             # drop a box that overlaps a better one of its class by more; null: the model's
agnostic_nms: null    # NMS across classes; null: one box for each object, unless the training labels overlap too
max_detections: null  # keep at most this many boxes in each image, best first; null: no limit
draw: true            # write images and video with the boxes drawn
track: false          # give each object in a video an id, and count the objects
drop: false           # skip frames to keep up with a camera or stream
voc: false            # write pre-labels as VOC XML
coco: false           # write pre-labels as COCO JSON
yolo: false           # write pre-labels as YOLO text
label_studio: false   # write pre-labels as Label Studio tasks
devices: 1            # prediction uses one device; trainer=cpu, gpu or mps selects its type
batch_size: null      # images in each forward pass; null: chosen for the device
image_size: null      # images are scaled to the area of a square of this side; null: the training size
