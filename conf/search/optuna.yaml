# @package _global_
# anchordet train -m search=optuna minutes=1 data.root=...   Needs pip install '.[optuna]'
defaults:
  - override /hydra/sweeper: optuna

hydra:
  sweeper:
    direction: maximize  # each run returns its final model.monitor
    n_trials: 20
    n_jobs: 1
    sampler: {seed: 0}
    params:
      optimiser.lr: tag(log, interval(1e-4, 1e-2))
      optimiser.weight_decay: tag(log, interval(1e-3, 0.2))
