# @package _global_
# The best detector that a CPU trains in minutes: only a head learns, on features computed once.
defaults:
  - override /backbone: dinov2
  - override /model: fpn_lite

cache_features: auto
