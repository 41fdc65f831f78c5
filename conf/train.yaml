defaults:
  - common
  - _self_
  - data: default
  - backbone: default
  - model: default
  - trainer: default
  - callbacks: default
  - logger: default
  - checkpoint: null  # resume= and init_from= put their checkpoint's settings here, below your overrides
  - experiment: null
  - search: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# null: chosen from the hardware and the amount of data (docs/configuration.md).
epochs: null        # passes over the training images; null: chosen from the data and the hardware
minutes: null       # a time limit; with epochs too, whichever ends first
batch_size: null    # over all devices together; null: chosen for the hardware
image_size: null    # the input's side in pixels; null: chosen from the boxes, or the model's
few_images_size: null   # the model's size under 500 training images, where more pixels are affordable
keep_aspect: false  # true: images keep their shape, with image_size x image_size pixels; false: they become squares
intensity_range: null  # [low,high]: the samples of a 16-bit or float image that become 0 and 255; null: fitted; per_image
windows: null       # a model that sets this trains on crops of each image (docs/auto.md)
context: null       # a model that sets this may add a frozen DINOv2 as an auxiliary backbone (docs/auto.md)
frozen: null        # backbone blocks that do not train, 0 to 5
train_batch_norm: null  # whether the backbone's batch norm learns statistics; null: only from random weights
cache_features: false   # freeze the backbone and compute its features once; auto: unless frozen= trains some of it
anchors: default    # fit: fit scales and ratios to the training boxes
devices: 1          # how many devices, or GPU indices such as [0,2]; trainer=cpu, gpu or mps selects their type
seed: 0             # of the initial weights, the batch order and the augmentation
resume: null        # a checkpoint whose run to continue
init_from: null     # a checkpoint whose weights start a new run
teacher: null       # a slower model's checkpoint, to learn from as well (docs/nano.md)
distillation: null  # for pretraining: a frozen transformer whose features the network learns (docs/pretraining.md)
latency_ms: null    # fit the model to this time from a file to its boxes, on this machine (docs/nano.md)

trainer:
  _target_: lightning.pytorch.Trainer
  num_nodes: 1      # machines in the job; any argument of Lightning's Trainer also works, such as trainer.max_steps=100
  precision: auto   # mixed where the hardware has it; or 32-true, bf16-mixed, 16-mixed
  compile: auto     # true or false; auto: on a GPU, for long single-stage runs
  cache_images: auto  # keep the decoded images on the device and render crops there; auto: on a GPU, if they fit
  workers: null     # decoding processes for each device; null: none on a CPU, the spare cores on a GPU

augment:
  flip: auto            # true or false; auto: unless a mirror turns one class into another
  colour: true      # random changes of colour; false where colour is the class
  zoom_out: true    # random shrinking onto a larger canvas
  crop: true        # random crops
  feature_dropout: 0.5  # the probability of dropping a feature channel; with cache_features only
  feature_zoom: 0.0  # random zoom of cached features; it helps a linear head, not a deep one
  feature_views: 8  # the most views of each image that cache_features stores
  full_at_epochs: 50  # a shorter run is distorted less, in proportion

optimiser:
  name: adamw       # adamw, muon or sgd
  lr: 3.0e-4        # the peak learning rate
  backbone_lr: 1.0e-4  # the backbone's peak learning rate; a model or backbone may set its own
  weight_decay: 0.05  # the optimiser's weight decay
  clip: 10.0        # the gradient's norm; null for none
  warmup: 0.05      # the fraction of the run over which the learning rate rises
  fixed_norms: 0.0  # the final fraction of the run, in which every batch norm keeps its statistics
  decay: cosine     # the learning rate's schedule, cosine or linear; either ends at 0
  muon_backbone: false  # Muon also updates the backbone, which then needs train_batch_norm=true
  drops: null       # instead of decay, the fractions of the run at which the learning rate falls tenfold
