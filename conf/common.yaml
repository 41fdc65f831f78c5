# What every command shares. Commands create their own output directory, so Hydra creates none.
output_dir: null  # null: a new directory under outputs/
trust: []         # your packages, whose code a checkpoint may name

hydra:
  output_subdir: null
  run: {dir: .}
  sweep: {dir: "outputs/sweep-${now:%Y%m%d-%H%M%S}", subdir: .}
