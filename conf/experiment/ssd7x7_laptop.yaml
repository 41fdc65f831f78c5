# @package _global_
# The 441-prior model on frozen VGG16 features. Its head is linear, and sees them many times.
defaults:
  - override /model: ssd7x7

cache_features: auto
augment: {feature_dropout: 0.4, feature_zoom: 0.25}
optimiser: {lr: 1.0e-4}
