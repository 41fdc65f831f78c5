# @package _global_
# The default callbacks, and a stop once model.monitor no longer rises.
defaults: [default@callbacks, _self_]

callbacks:
  early_stopping:
    _target_: lightning.pytorch.callbacks.EarlyStopping
    monitor: ${oc.select:model.monitor,val/map}
    mode: max
    patience: 5  # validations

trainer:
  check_val_every_n_epoch: 1
