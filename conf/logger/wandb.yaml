# Needs pip install '.[wandb]'
wandb:
  _target_: lightning.pytorch.loggers.WandbLogger
  project: anchordet
  save_dir: ${output_dir}
  offline: false
