# @package _global_
# The recipe that the 441-prior model was published with (DataWhale's Tiny_Detector).
defaults:
  - override /data: voc0712
  - override /model: ssd7x7

epochs: 230
batch_size: 32
frozen: 0
augment: {full_at_epochs: 0}
optimiser:
  name: sgd
  lr: 1.0e-3
  backbone_lr: 1.0e-3
  weight_decay: 5.0e-4
  clip: null
  warmup: 0.0
  drops: [0.652174, 0.826087]  # epochs 150 and 190
model:
  network:
    criterion:
      box_loss: {kind: l1}
