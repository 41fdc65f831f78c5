# Add your own with +callbacks.NAME._target_=my_package.MyCallback, and drop one with ~callbacks.NAME
best:
  _target_: anchordet.training.callbacks.BestCheckpoint
  dirpath: ${output_dir}/checkpoints
  monitor: ${oc.select:model.monitor,val/map}
last:
  _target_: anchordet.training.callbacks.LastCheckpoint
  dirpath: ${output_dir}/checkpoints
  every_seconds: 30
interrupt:
  _target_: anchordet.training.callbacks.SaveOnInterrupt
  dirpath: ${output_dir}/checkpoints
guard:
  _target_: anchordet.training.callbacks.FiniteGuard
progress:
  _target_: anchordet.training.callbacks.RunProgress
verdict:
  _target_: anchordet.training.callbacks.ConvergenceSummary
pictures:
  _target_: anchordet.training.callbacks.ValidationImageLogger
  images: 4
