root: null            # a directory, an archive, a data.yaml, an annotation file or a list of them;
                      # null: the checkpoint's data, else the demo set
train_split: null     # the split to train on; null: train, trainval or default, else every image outside test
val_split: null       # the split to validate on; null: val, else a fifth of the training images
classes: null         # a subset of the classes, such as [cat,dog]; its order gives the model's class ids
format: null          # read only this label format, such as voc, coco or yolo; null: every format
box_format: null      # read each box's four numbers as xyxy, xywh or cxcywh; null: as the file's format defines
skip_bad: false       # skip the images whose file or annotation is invalid
wrong_size: stop      # when an annotation's size is not its image's: stop, scale or keep the boxes
unlabelled: auto      # images without a label file: background, or skip; auto: a few in YOLO are background
unlabelled_dir: null  # a directory of images and videos, for teacher= to label
years: []             # the years of a VOCdevkit; []: all its years
archives: []          # archives to download when there is no root
